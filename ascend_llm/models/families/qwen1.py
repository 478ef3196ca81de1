"""The first Qwen models, whose RoPE depends on the length of the prompt."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.family import Family
from ascend_llm.models.names import TensorNames
from ascend_llm.models.rope import Rope, base_frequencies

# How far the makers took dynamic NTK: 2,048 positions to 16,384, and 8,192 to 32,768.
MAX_STRETCH = 8
MAX_STRETCHED_POSITIONS = 32768


class LogNRope(Rope):
    """Past the training length, sharpens attention by the logarithm of the length so far."""

    def __init__(self, frequencies: NDArray[np.floating], training_length: int) -> None:
        super().__init__(frequencies)
        self._training_length = training_length

    def query_scale(self, positions: list[int]) -> NDArray[np.float32]:
        ratio: NDArray[np.float64] = np.log(np.add(positions, 1.0)) / np.log(self._training_length)
        return np.maximum(ratio, 1).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Qwen1Config(ModelConfig):
    training_length: int
    ropes: tuple[Rope, ...]  # entry m serves prompts of up to training_length * 2^m tokens

    def rope_for(self, prompt_length: int) -> Rope:
        return self.ropes[min(_doublings(self.training_length, prompt_length), len(self.ropes) - 1)]


def _doublings(start: int, target: int) -> int:
    return (max(target - 1, 0) // start).bit_length()


def _read_config(fields: Fields) -> ModelConfig:
    """The second spelling of each key is that of August 2023, whose code also had other defaults."""
    early = fields.has("n_embd")
    hidden_size = fields.integer("hidden_size", "n_embd")
    heads = fields.integer("num_attention_heads", "n_head")
    head_size = fields.integer("kv_channels", default=hidden_size // heads)
    if heads * head_size != hidden_size or head_size % 2 or head_size < 4:
        raise fields.error(
            f"kv_channels ({head_size}) must be even, at least 4, and hidden_size ({hidden_size}) divided by "
            f"the number of heads ({heads})."
        )
    _refuse_variants(fields)

    max_positions = fields.integer("max_position_embeddings", "n_positions")
    training_length = fields.integer("seq_length", low=2)
    alphas = [1]
    if fields.flag("use_dynamic_ntk", default=not early):
        max_positions = max(max_positions, min(MAX_STRETCH * training_length, MAX_STRETCHED_POSITIONS))
        alphas = [2 ** (m + 1) - 1 for m in range(_doublings(training_length, max_positions) + 1)]
    base = fields.number("rotary_emb_base", default=10000.0)
    log_n = fields.flag("use_logn_attn", default=not early)
    ropes = []
    for alpha in alphas:
        frequencies = base_frequencies(base * alpha ** (head_size / (head_size - 2)), head_size)
        ropes.append(LogNRope(frequencies, training_length) if log_n else Rope(frequencies))

    other_biases = not fields.flag("no_bias", default=True)
    return Qwen1Config(
        model_type="qwen",
        vocab_size=fields.integer("padded_vocab_size", "vocab_size"),
        hidden_size=hidden_size,
        num_layers=fields.integer("num_hidden_layers", "n_layer"),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=head_size,
        mlp_size=fields.integer("intermediate_size", "ffn_hidden_size", low=2) // 2,  # it counts w1 and w2
        max_positions=max_positions,
        norm_epsilon=fields.number("layer_norm_epsilon", default=1e-5 if early else 1e-6),
        rope=ropes[0],
        attention_scale=head_size**-0.5,
        tied_embeddings=fields.flag("tie_word_embeddings"),
        qkv_bias=True,
        output_bias=other_biases,
        mlp_bias=other_biases,
        training_length=training_length,
        ropes=tuple(ropes),
    )


def _refuse_variants(fields: Fields) -> None:
    variants = {
        "visual": fields.has("visual"),
        "audio": fields.has("audio"),
        "rotary_pct": fields.number("rotary_pct", default=1.0) != 1,
        "pos_emb": fields.text("pos_emb", default="rotary") != "rotary",
        "apply_residual_connection_post_layernorm": fields.flag("apply_residual_connection_post_layernorm"),
    }
    for key in filter(variants.get, variants):
        raise fields.error(
            f"{key} = {fields.values[key]!r:.40} is not supported. Use a Qwen text model as published."
        )


QWEN1 = Family(
    _read_config,
    TensorNames(
        embedding="transformer.wte",
        final_norm="transformer.ln_f",
        layer="transformer.h.{}.",
        attention_norm="ln_1",
        fused_qkv="attn.c_attn",
        output="attn.c_proj",
        ffn_norm="ln_2",
        gate="mlp.w2",
        up="mlp.w1",
        down="mlp.c_proj",
        harmless=("rotary_emb.inv_freq", ".attn.masked_bias", ".attn.bias"),  # the last is the causal mask
    ),
    chat_format="chatml",
)
