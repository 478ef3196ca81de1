"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.family import Family, FusedExperts, TensorNames
from ascend_llm.models.families.llama import read_decoder, read_moe


def _read_full_attention(fields: Fields, default_head_size: int | None = None) -> ModelConfig:
    # Qwen2.5 stores a window size with the switch off.
    layer_types = fields.values.get("layer_types")
    if fields.flag("use_sliding_window") or (
        isinstance(layer_types, list) and "sliding_attention" in layer_types
    ):
        raise fields.error(
            "sliding-window attention (use_sliding_window, layer_types) is not supported. "
            "Use a model with full attention in every layer."
        )
    return read_decoder(fields, default_head_size)


def _read_qwen3_moe(fields: Fields) -> ModelConfig:
    config = replace(_read_full_attention(fields), qk_norm=True)
    dense, period = fields.integers("mlp_only_layers"), fields.integer("decoder_sparse_step", default=1)
    layers = frozenset(i for i in range(config.num_layers) if i not in dense and (i + 1) % period == 0)
    if not layers or not fields.integer("num_local_experts", "num_experts", low=0):
        return config
    expert_size = fields.integer("moe_intermediate_size")
    return replace(config, moe=read_moe(fields, expert_size, fields.flag("norm_topk_prob"), layers))


QWEN2 = Family(lambda fields: replace(_read_full_attention(fields), qkv_bias=True, output_bias=False))
QWEN3 = Family(lambda fields: replace(_read_full_attention(fields, default_head_size=128), qk_norm=True))
QWEN3_MOE = Family(
    _read_qwen3_moe,
    TensorNames(
        fused_experts=(FusedExperts("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)
    ),
)
