"""Qwen3.5, Qwen3.6 and Qwen3-Next, in which most layers have a recurrent state in place of attention."""

from dataclasses import asdict, replace

from ascend_llm.backends.shapes import DeltaShape
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.blocks.delta import GatedDelta
from ascend_llm.models.blocks.shared_expert import MoeWithSharedExpert
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.family import Family
from ascend_llm.models.families.llama import read_decoder
from ascend_llm.models.families.qwen import QWEN3_MOE, with_experts
from ascend_llm.models.names import MtpNames

LINEAR, FULL = "linear_attention", "full_attention"
WIDEST_CONVOLUTION = 16  # that the cpu backend takes


def _read_hybrid(fields: Fields, *, is_stored_by_key_head: bool = False) -> ModelConfig:
    if not fields.flag("attn_output_gate", default=True):
        raise fields.error("attn_output_gate is false, but this family's attention always has a gate.")
    if (gate := fields.text("output_gate_type", default="silu")) not in ("silu", "swish"):
        raise fields.error(f"the output_gate_type {gate!r:.40} is not supported, only swish.")
    config = read_decoder(fields, default_head_size=256, default_positions=32768, default_rotary_share=0.25)
    layers = _linear_layers(fields, config.num_layers)
    delta = GatedDelta(_read_delta_shape(fields), is_stored_by_key_head) if layers else None
    return replace(config, delta=delta, delta_layers=layers, gated_attention=True, qk_norm=True)


def _linear_layers(fields: Fields, count: int) -> frozenset[int]:
    period = fields.integer("full_attention_interval", default=4)
    kinds = fields.texts("layer_types") or [LINEAR if (i + 1) % period else FULL for i in range(count)]
    if unknown := set(kinds) - {LINEAR, FULL}:
        raise fields.error(f"the layer type {min(unknown)!r:.40} is not supported, only {LINEAR} and {FULL}.")
    if len(kinds) != count:
        raise fields.error(f"layer_types has {len(kinds)} entries, but num_hidden_layers is {count}.")
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == LINEAR)


def _read_delta_shape(fields: Fields) -> DeltaShape:
    shape = DeltaShape(
        key_heads=fields.integer("linear_num_key_heads", default=16),
        value_heads=fields.integer("linear_num_value_heads", default=32),
        key_size=fields.integer("linear_key_head_dim", default=128),
        value_size=fields.integer("linear_value_head_dim", default=128),
        conv_width=fields.integer("linear_conv_kernel_dim", default=4, low=2),
    )
    if shape.value_heads % shape.key_heads:
        raise fields.error(
            f"linear_num_value_heads ({shape.value_heads}) must be a multiple of linear_num_key_heads "
            f"({shape.key_heads})."
        )
    if shape.conv_width > WIDEST_CONVOLUTION:
        raise fields.error(f"linear_conv_kernel_dim is {shape.conv_width}, above {WIDEST_CONVOLUTION}.")
    return shape


def _with_shared_expert(config: ModelConfig, fields: Fields) -> ModelConfig:
    config = with_experts(config, fields)
    if config.moe is None:
        return config
    size = fields.integer("shared_expert_intermediate_size")
    return replace(config, moe=MoeWithSharedExpert(**asdict(config.moe), shared_size=size))


def _read_qwen3_5_moe(fields: Fields) -> ModelConfig:
    # Every layer has experts, whatever these keys say, so no config gives the size of an MLP.
    fixed = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1, "intermediate_size": 1}
    fields = Fields(fields.values | fixed, fields.origin)
    return _with_shared_expert(_read_hybrid(fields), fields)


def _read_qwen3_next(fields: Fields) -> ModelConfig:
    fields = Fields({"norm_topk_prob": True} | fields.values, fields.origin)
    return _with_shared_expert(_read_hybrid(fields, is_stored_by_key_head=True), fields)


_MTP = MtpNames("mtp.layers.0.", "mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_BARE = replace(QWEN3_MOE.names, norm_offset=1.0, mtp=_MTP, left_out=("mtp.", "model.visual.", "visual."))
_WRAPPED = replace(
    _BARE,
    embedding="model.language_model.embed_tokens",
    final_norm="model.language_model.norm",
    layer="model.language_model.layers.{}.",
)
QWEN3_5 = Family(_read_hybrid, _BARE, wrapped_names=_WRAPPED)
QWEN3_5_MOE = Family(_read_qwen3_5_moe, _BARE, wrapped_names=_WRAPPED)
QWEN3_NEXT = Family(_read_qwen3_next, _BARE)
