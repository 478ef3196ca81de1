"""Llama, whose config keys the other families share."""

from dataclasses import replace

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.blocks.moe import Moe
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.family import Family
from ascend_llm.models.rope import read_rope


def read_decoder(
    fields: Fields,
    default_head_size: int | None = None,
    default_positions: int = 2048,
    default_rotary_share: float | None = None,
) -> ModelConfig:
    hidden_size, heads = fields.integer("hidden_size"), fields.integer("num_attention_heads")
    kv_heads = fields.integer("num_key_value_heads", default=heads)
    head_size = fields.integer("head_dim", default=default_head_size or hidden_size // heads)
    if heads % kv_heads:
        raise fields.error(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})."
        )
    if head_size % 2 or not head_size:
        raise fields.error(f"RoPE needs an even head size, got {head_size}.")
    activation = fields.text("hidden_act", default="silu")
    if activation not in ("silu", "swish"):
        raise fields.error(f"the activation {activation!r} is not supported, only silu.")
    stated_positions = fields.integer("max_position_embeddings", default=default_positions)
    rope, max_positions = read_rope(fields, head_size, stated_positions, default_rotary_share)
    return ModelConfig(
        model_type=fields.text("model_type"),
        vocab_size=fields.integer("vocab_size"),
        hidden_size=hidden_size,
        num_layers=fields.integer("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        mlp_size=fields.integer("intermediate_size"),
        max_positions=max_positions,
        norm_epsilon=fields.number("rms_norm_eps", default=1e-6),
        rope=rope,
        attention_scale=head_size**-0.5,
        tied_embeddings=fields.flag("tie_word_embeddings"),
        qkv_bias=fields.flag("attention_bias"),
        output_bias=fields.flag("attention_bias"),
    )


def read_moe(fields: Fields, expert_size: int, renormalize: bool) -> Moe:
    experts, top_k = fields.integer("num_local_experts", "num_experts"), fields.integer("num_experts_per_tok")
    if top_k > experts:
        raise fields.error(f"num_experts_per_tok ({top_k}) exceeds the number of experts ({experts}).")
    return Moe(experts, top_k, expert_size, renormalize)


LLAMA = Family(lambda fields: replace(read_decoder(fields), mlp_bias=fields.flag("mlp_bias")))
