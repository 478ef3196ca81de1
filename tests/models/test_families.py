"""Each family against transformers, with each trap of its config.json as a case."""

import json
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_llm import SamplingParams
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.rope import read_rope
from tests.insides import executor_of
from tests.tiny import END, VOCAB_SIZE, edit_json, random_prompt, wrap_in_vision_model, write_tiny

PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, output_logits=True)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FUSED = {"save_original_format": False}
GONE = object()
# Router logits are about 1 in size, and float16 moves them by up to this much.
NEAR_TIE = 1e-2


@dataclass
class Case:
    model_type: str
    settings: dict = field(default_factory=dict)  # for transformers
    edits: dict = field(default_factory=dict)  # then made to config.json, without changing its meaning
    holds: str = ""  # a part of a tensor's name, to show which form was saved
    is_wrapped: bool = False


def rope(theta=1e4, **scaling):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **scaling}}


def old_rope(theta, scaling):
    return {"rope_parameters": GONE, "rope_theta": theta, "rope_scaling": scaling}


CASES = {
    "qwen2": Case("qwen2", holds="q_proj.bias"),
    "qwen2.5 with its window switched off": Case(
        "qwen2",
        {"tie_word_embeddings": True},
        {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0, "layer_types": GONE},
    ),
    "qwen2 without head_dim": Case("qwen2", {"hidden_size": 256}, {"head_dim": GONE}),
    "qwen2 yarn with the old type key": Case(
        "qwen2",
        rope(1e6, **YARN),
        old_rope(1e6, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}),
    ),
    "qwen3": Case("qwen3", holds="q_norm"),
    "qwen3 without head_dim": Case("qwen3", {"head_dim": 128}, {"head_dim": GONE}),
    "qwen3 tied, with biases": Case("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3 yarn added by hand": Case("qwen3", rope(1e6, **YARN), rope(1e6) | {"rope_scaling": YARN}),
    "qwen3 yarn with its own settings": Case(
        "qwen3", rope(**YARN, beta_fast=16, beta_slow=2, attention_factor=1.3, truncate=False)
    ),
    "moe per expert": Case("qwen3_moe", holds="experts.15.up_proj"),
    "moe fused": Case("qwen3_moe", {"save": FUSED}, holds="experts.gate_up_proj"),
    "moe with experts across shards": Case("qwen3_moe", {"save": {"max_shard_size": "200KB"}}),
    "moe with published key names": Case(
        "qwen3_moe",
        rope(5e6),
        old_rope(5000000, None)
        | {"num_local_experts": GONE, "num_experts": 16, "mlp_only_layers": None}
        | {"dtype": GONE, "torch_dtype": "bfloat16", "bos_token_id": END},
    ),
    "moe without norm_topk_prob": Case("qwen3_moe", {"norm_topk_prob": False}, {"norm_topk_prob": GONE}),
    "moe without head_dim": Case("qwen3_moe", {"hidden_size": 256}, {"head_dim": GONE}),
    "moe with dense layers": Case(
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        holds="layers.3.mlp.gate_proj",
    ),
    "moe with no experts": Case("qwen3_moe", {"num_experts": 0}, holds="layers.0.mlp.gate_proj"),
    "moe yarn, tied": Case("qwen3_moe", rope(1e6, **YARN) | {"tie_word_embeddings": True}),
    "qwen3.5": Case("qwen3_5_text", {"attention_bias": True}, holds="linear_attn.in_proj_z"),
    "qwen3.5 as published, tied": Case(
        "qwen3_5_text",
        rope(1e7, partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=[3, 3, 2])
        | {"tie_word_embeddings": True},
        holds="model.visual",
        is_wrapped=True,
    ),
    "qwen3.5 yarn on half a head": Case("qwen3_5_text", rope(1e6, **YARN, partial_rotary_factor=0.5)),
    "qwen3.5 moe per expert": Case("qwen3_5_moe_text", holds="experts.15.up_proj"),
    "qwen3.5 moe as published": Case(
        "qwen3_5_moe_text",
        {"save": FUSED},
        holds="language_model.layers.0.mlp.experts.down_proj",
        is_wrapped=True,
    ),
    "qwen3-next": Case("qwen3_next", {"linear_conv_kernel_dim": 3}, holds="in_proj_qkvz"),
    "qwen3-next with published key names": Case(
        "qwen3_next",
        {"layer_types": None, "num_hidden_layers": 4, "norm_topk_prob": False, "mlp_only_layers": [1]},
        old_rope(1e4, None)
        | {"layer_types": GONE, "full_attention_interval": 4, "partial_rotary_factor": 0.25},
    ),
    "granite": Case("granitemoe", holds="input_linear"),
    "granite fused, with biases": Case(
        "granitemoe", {"save": FUSED, "attention_bias": True}, holds="experts.gate_up_proj"
    ),
    "llama": Case("llama", {"num_key_value_heads": 4}, {"num_key_value_heads": GONE}),
    "llama with biases": Case(
        "llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-3}, holds="down_proj.bias"
    ),
    "llama3 scaling": Case("llama", rope(5e5, **LLAMA3), old_rope(5e5, LLAMA3)),
    "llama linear scaling": Case("llama", rope(rope_type="linear", factor=2.0)),
}


def write_case(folder, case):
    model = write_tiny(folder, case.model_type, **case.settings)
    if case.is_wrapped:
        wrap_in_vision_model(folder)
    config = json.loads((folder / "config.json").read_text()) | case.edits
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not GONE}))
    assert any(case.holds in name for path in folder.glob("*.safetensors") for name in load_file(path))
    return model


@torch.no_grad()
def logits_and_margins(model, tokens):
    """Also returns, for each token, how near any layer came to choosing another expert."""
    margins = [torch.full((len(tokens),), torch.inf)]

    def note(router, inputs):
        ranked = (inputs[0].view(len(tokens), -1) @ router.weight.T).sort(descending=True).values
        top_k = model.config.num_experts_per_tok
        margins.append(ranked[:, top_k - 1] - ranked[:, top_k])

    routers = [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]
    hooks = [router.register_forward_pre_hook(note) for router in routers]
    logits = model(torch.tensor([tokens])).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, torch.stack(margins).amin(0)


@pytest.mark.parametrize("name", CASES)
def test_prefill_and_decode_match_transformers(target, tmp_path, name):
    model = write_case(tmp_path, CASES[name])
    llm = target.llm(tmp_path, self_check="off", lookahead=None)
    prompts = [random_prompt(length, length) for length in (37, 1, 9)]
    prefills = llm.forward([prompt["prompt_token_ids"] for prompt in prompts])
    compared = 0
    for result, prefill in zip(llm.generate(prompts, PARAMS), prefills, strict=True):
        output = result.outputs[0]
        expected, margins = logits_and_margins(model, result.prompt_token_ids + output.token_ids[:-1])
        errors = (torch.cat([prefill[:-1].cpu(), output.logits]) - expected).abs().amax(1)
        agreeing = int((errors < target.tolerance).cumprod(0).sum())
        if agreeing < len(errors):  # from a flipped expert on, a 16-bit run is another valid run
            assert target.dtype != "float32" and margins[agreeing] < NEAR_TIE, errors
        compared += agreeing
    assert compared >= 20


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_tensors_header_outranks_the_configs_dtype(target, tmp_path, stored):
    model = write_tiny(tmp_path, "qwen3").to(stored)
    save_file(model.state_dict(), tmp_path / "model.safetensors")  # config.json still says float32
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # its frequencies were rounded too
    tokens = random_prompt(12)["prompt_token_ids"]
    expected, _ = logits_and_margins(model, tokens)
    logits = target.llm(tmp_path, self_check="off", lookahead=None).forward([tokens])[0].cpu()
    assert (logits - expected).abs().max() < target.tolerance
    assert (
        executor_of(target.llm(tmp_path, self_check="off", lookahead=None, dtype="auto")).backend.dtype
        == stored
    )


def test_end_tokens_are_the_union_of_both_configs(target, tmp_path):
    write_tiny(tmp_path, "qwen3")
    prompts = [random_prompt(5, seed) for seed in range(4)]
    results = target.llm(tmp_path, self_check="off", lookahead=None).generate(prompts, PARAMS)
    firsts = [result.outputs[0].token_ids[0] for result in results]
    assert len({*firsts, END}) == 5
    edit_json(tmp_path / "config.json", eos_token_id=firsts[0])
    edit_json(tmp_path / "generation_config.json", eos_token_id=firsts[1:3])
    results = target.llm(tmp_path, self_check="off", lookahead=None).generate(
        prompts, SamplingParams(temperature=0, max_tokens=1)
    )
    assert [result.outputs[0].finish_reason for result in results] == ["stop", "stop", "stop", "length"]


def test_no_bos_is_added_and_ids_without_text_do_not_fail(target, tmp_path):
    write_tiny(tmp_path, "qwen3", bos_token_id=END + 1)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"][: END + 2] = 0  # so only padding rows can win
    save_file(tensors, tmp_path / "model.safetensors")
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2)
    result = target.llm(tmp_path, self_check="off", lookahead=None).generate("Hi", params)[0]
    assert result.prompt_token_ids == list(b"Hi")
    assert all(END + 2 <= token < VOCAB_SIZE for token in result.outputs[0].token_ids)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("", "length")


def test_yarn_at_qwen3s_real_settings():
    scaling = YARN | {"original_max_position_embeddings": 32768}
    rope, positions = read_rope(
        Fields({"rope_theta": 1000000, "rope_scaling": scaling}, "config"), 128, 40960
    )
    assert rope.frequencies[[32, 63]] == pytest.approx([6.029411e-4, 3.102344e-7], rel=1e-6)
    assert (rope.magnitude, positions) == (pytest.approx(1.1386294), 131072)
