"""Tiny seeded checkpoints, written by transformers, which is also their reference."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256  # ids below it are bytes
VOCAB_SIZE = 275  # past the tokenizer's last id, and no multiple of a vector's width
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}" + (
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "eos_token_id": END,
    "bos_token_id": None,
    "pad_token_id": None,
}
# Keys and values differ in size, and values fill one strip of the cpu backend's state and a part of another.
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 40,
    "rms_norm_eps": 4e-3,  # so small a head often reads almost nothing, whose rounding its norm would magnify
}
SHARED_EXPERT = {
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 56,
}
SIGMOID_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
LATENT = SIGMOID_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "head_dim": 8,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
DEEPSEEK = LATENT | {
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
# With fewer heads, ReLU would often tie keys at a score of zero.
INDEXER = {"index_n_heads": 32, "index_head_dim": 24, "index_topk": 8}
LATENT_FAMILIES = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")
FAMILY_SIZES = {
    "glm4_moe": SIGMOID_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER | {"indexer_types": ["full", "full", "shared"]},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | SHARED_EXPERT,
    "qwen3_next": HYBRID | SHARED_EXPERT,
    # With 16 experts and 2 for each token, short steps leave most experts empty.
    "qwen3_moe": {
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.05,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
}


def write_tiny(folder, model_type="qwen3_moe", *, seed=0, save=None, **overrides):
    """Saves a float32 model with a byte tokenizer, and returns it. `save` goes to save_pretrained."""
    sizes = copy.deepcopy(SIZES | FAMILY_SIZES.get(model_type, {}) | overrides)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    # The usual start (norms of 1, biases of 0, tiny weights) would hide a swapped or skipped tensor.
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(
            "A_log"
        ):  # from heads that remember for a hundred tokens to ones that forget at once
            parameter.data = 0.2 * noise + torch.linspace(-5, 1, len(noise))
        elif parameter.ndim == 1:
            adds_one = hasattr(config, "linear_key_head_dim") and "linear_attn" not in name
            parameter.data = 0.2 * noise + (
                "norm" in name and not adds_one and not name.endswith("k_norm.bias")
            )
        else:
            parameter.data = noise * parameter.shape[-1] ** -0.5 * (0.5 if "out_proj" in name else 1)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
    model.save_pretrained(folder, **(save or {}))
    write_tokenizer(folder)
    return model


def wrap_in_vision_model(folder):
    """Rewrites a hybrid text model as Qwen publishes it: under other names, with a vision tower and MTP."""
    text = json.loads((folder / "config.json").read_text())
    (architecture,), is_tied = text.pop("architectures"), text.pop("tie_word_embeddings")
    config = {
        "architectures": [architecture.replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "tie_word_embeddings": is_tied,
        "vision_config": {"depth": 1},
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    tensors |= {"model.visual.pos_embed.weight": torch.rand(4, 8), "mtp.fc.weight": torch.rand(96, 192)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_tokenizer(folder):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|start|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE})
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompt(length, seed=0):
    tokens = torch.randint(END, (length,), generator=torch.Generator().manual_seed(seed))
    return {"prompt_token_ids": tokens.tolist()}


@torch.no_grad()
def reference_logits(model, result):
    """What transformers gives for each of a result's output tokens, in one pass over the whole text."""
    tokens = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
    return model(torch.tensor([tokens])).logits[0, len(result.prompt_token_ids) - 1 :].float()
