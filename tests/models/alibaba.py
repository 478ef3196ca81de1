"""Alibaba's own Qwen-1 code and vocabulary, as an independent reference, and tiny checkpoints made with it.

The packages are installed once into `.vendor_cache/`. Their modules need an older transformers to import, so
only their classes and functions are executed, unchanged.
"""

import ast
import base64
import functools
import importlib.util
import json
import math
import shutil
import typing
import unicodedata
from types import SimpleNamespace

import tiktoken
import torch
from safetensors.torch import save_file

from tests.vendor import installed

PACKAGES = ("modelscope==1.40.3", "modelscope-hub==0.5.1", "qwen-agent==0.0.34", "einops==0.8.2")
TRAINING_LENGTH = 16
BYTES_ONLY_VOCAB_SIZE = 275
END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258  # in a vocabulary of bytes
OCTOBER_CONFIG = {
    "architectures": ["QWenLMHeadModel"],
    "auto_map": {"AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel"},
    "model_type": "qwen",
    "bf16": False,
    "fp16": False,
    "fp32": False,
    "hidden_size": 128,
    "intermediate_size": 160,
    "kv_channels": 64,
    "layer_norm_epsilon": 1e-6,
    "max_position_embeddings": 256,
    "no_bias": True,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "onnx_safe": None,
    "rotary_emb_base": 10000,
    "rotary_pct": 1.0,
    "seq_length": TRAINING_LENGTH,
    "tie_word_embeddings": False,
    "use_dynamic_ntk": True,
    "use_flash_attn": "auto",
    "use_logn_attn": True,
    "vocab_size": BYTES_ONLY_VOCAB_SIZE,
}
AUGUST_NAMES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
    "intermediate_size": "ffn_hidden_size",
}


def packages():
    return installed(*PACKAGES)


def _execute(path, names, **scope):
    """Runs the module's definitions of these names, and nothing else of it."""
    body = []
    for node in ast.parse((packages() / path).read_text()).body:
        target = node.targets[0] if isinstance(node, ast.Assign) else None
        if getattr(node, "name", getattr(target, "id", None)) in names.split():
            node.decorator_list = []
            body.append(node)
    scope = {name: getattr(typing, name) for name in typing.__all__} | scope
    exec(compile(ast.Module(body, []), path, "exec"), scope)
    return SimpleNamespace(**scope)


class _PreTrainedModel(torch.nn.Module):
    """The little that QWenModel uses of its base class."""

    def __init__(self, config):
        super().__init__()
        self.config = config

    def post_init(self):
        self.eval()

    def get_head_mask(self, mask, layers):
        return [mask] * layers


@functools.cache
def _model_code():
    return _execute(
        "modelscope/models/nlp/qwen/backbone.py",
        "QWenModel QWenBlock QWenAttention QWenMLP RMSNorm RotaryEmbedding _rotate_half apply_rotary_pos_emb",
        torch=torch,
        nn=torch.nn,
        F=torch.nn.functional,
        math=math,
        importlib=importlib,
        QWenPreTrainedModel=_PreTrainedModel,
        rms_norm=None,
        flash_attn_unpadded_func=None,
    )


@functools.cache
def chat_code():
    path = "modelscope/models/nlp/qwen/qwen_generation_utils.py"
    return _execute(path, "make_context get_stop_words_ids", PreTrainedTokenizer=object)


def vocabulary_file():
    return packages() / "qwen_agent/utils/qwen.tiktoken"


@functools.cache
def tokenizer():
    code = _execute(
        "qwen_agent/utils/tokenization_qwen.py",
        "VOCAB_FILES_NAMES PAT_STR ENDOFTEXT IMSTART IMEND EXTRAS SPECIAL_START_ID SPECIAL_TOKENS "
        "_load_tiktoken_bpe QWenTokenizer",
        base64=base64,
        unicodedata=unicodedata,
        tiktoken=tiktoken,
    )
    return code.QWenTokenizer(vocabulary_file())


class Qwen1(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        settings = SimpleNamespace(
            **config,
            **{old: config[new] for new, old in AUGUST_NAMES.items()},
            padded_vocab_size=config["vocab_size"],
            pos_emb="rotary",
            params_dtype=None,
            attn_pdrop=0.0,
            embd_pdrop=0.0,
            apply_residual_connection_post_layernorm=False,
            output_attentions=False,
            output_hidden_states=False,
        )
        self.transformer = _model_code().QWenModel(settings)
        self.lm_head = torch.nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)

    @torch.no_grad()
    def logits(self, prompt, continuation=()):
        """One prefill, then a decode step for each further token: [tokens, vocab_size]."""
        past, rows = None, []
        for tokens in [prompt, *([token] for token in continuation)]:
            hidden, past = self.transformer(torch.tensor([tokens]), past, use_cache=True, return_dict=False)
            rows.append(self.lm_head(hidden[0]))
        return torch.cat(rows)


def write_qwen1(folder, *, august=False, real_vocabulary=False, generation=None, **overrides):
    """Saves a seeded float32 model, by default with a vocabulary of bytes, and returns it."""
    config = OCTOBER_CONFIG | ({"vocab_size": 151936} if real_vocabulary else {}) | overrides
    model = Qwen1(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_vector = parameter.ndim == 1
        parameter.data = 0.2 * noise + (".ln_" in name) if is_vector else noise * parameter.shape[-1] ** -0.5
    tensors = model.state_dict()
    if august:
        config = {AUGUST_NAMES.get(key, key): value for key, value in config.items()}
        tensors["transformer.h.0.attn.rotary_emb.inv_freq"] = torch.ones(32)
        tensors["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if real_vocabulary:
        shutil.copy(vocabulary_file(), folder)
    else:
        lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
        (folder / "qwen.tiktoken").write_text("".join(lines))
    defaults = {"chat_format": "chatml", "eos_token_id": 151643 if real_vocabulary else END_OF_TEXT}
    (folder / "generation_config.json").write_text(json.dumps(defaults | (generation or {})))
    return model
