"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.family import Family
from ascend_llm.models.families.llama import read_decoder, read_moe
from ascend_llm.models.names import FusedExperts, TensorNames


def _read_qwen(
    fields: Fields, default_head_size: int | None = None, *, all_layers_slide: bool = False
) -> ModelConfig:
    """A sliding window hides nothing from a text that fits in it, so it only limits the context."""
    config = read_decoder(fields, default_head_size, default_positions=32768)
    window = None
    # Qwen2.5 stores a size with the switch off. A null size means no window, and a missing one the default.
    if fields.flag("use_sliding_window") and fields.values.get("sliding_window", True) is not None:
        window = fields.integer("sliding_window", default=4096)
    layer_types = set(fields.texts("layer_types"))
    if unknown := layer_types - {"full_attention", "attention", "sliding_attention"}:
        raise fields.error(f"the layer type {min(unknown)!r:.40} is not supported, only full_attention.")
    if "sliding_attention" in layer_types and window is None:
        raise fields.error(
            "layer_types has sliding-window layers, but use_sliding_window and sliding_window give them no "
            "window. Restore the model's original file."
        )
    if window is None or window >= config.max_positions:
        return config
    if layer_types:
        some_slide = "sliding_attention" in layer_types
    else:
        some_slide = fields.integer("max_window_layers", default=28, low=0) < config.num_layers
    if not (some_slide or all_layers_slide):
        return config
    refusal = (
        f"{fields.origin}: sliding-window attention is supported only for texts that fit in the window. "
        f"Set max_model_len to {window} or less."
    )
    return replace(config, max_positions=window, window_refusal=refusal)


def _read_qwen3_moe(fields: Fields) -> ModelConfig:
    # For this family transformers does not look at max_window_layers.
    return with_experts(replace(_read_qwen(fields, all_layers_slide=True), qk_norm=True), fields)


def with_experts(config: ModelConfig, fields: Fields) -> ModelConfig:
    dense, period = fields.integers("mlp_only_layers"), fields.integer("decoder_sparse_step", default=1)
    layers = frozenset(i for i in range(config.num_layers) if i not in dense and (i + 1) % period == 0)
    if not layers or not fields.integer("num_local_experts", "num_experts", low=0):
        return config
    expert_size = fields.integer("moe_intermediate_size")
    return replace(
        config, moe=read_moe(fields, expert_size, fields.flag("norm_topk_prob")), moe_layers=layers
    )


QWEN2 = Family(lambda fields: replace(_read_qwen(fields), qkv_bias=True, output_bias=False))
QWEN3 = Family(lambda fields: replace(_read_qwen(fields, default_head_size=128), qk_norm=True))
QWEN3_MOE = Family(
    _read_qwen3_moe,
    TensorNames(
        fused_experts=(FusedExperts("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)
    ),
)
