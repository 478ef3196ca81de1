from dataclasses import replace

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.family import Family
from ascend_llm.models.families.llama import read_decoder, read_moe
from ascend_llm.models.names import FusedExperts, TensorNames


def _read_config(fields: Fields) -> ModelConfig:
    config = read_decoder(fields)
    return replace(
        config,
        # Granite takes the softmax of the top K logits, which equals renormalising the full softmax.
        moe=read_moe(fields, config.mlp_size, renormalize=True),
        moe_layers=frozenset(range(config.num_layers)),
        attention_scale=fields.number("attention_multiplier", default=1.0),
        embedding_scale=fields.number("embedding_multiplier", default=1.0),
        residual_scale=fields.number("residual_multiplier", default=1.0),
        logits_divisor=fields.number("logits_scaling", default=1.0),
    )


_FORMS = [
    ("router.layer.weight", "input_linear.weight", "output_linear.weight"),
    ("router.weight", "experts.gate_up_proj", "experts.down_proj"),
]
GRANITE_MOE = Family(
    _read_config,
    TensorNames(
        # Quantised checkpoints need a name for each expert's projections.
        router="block_sparse_moe.router.layer",
        expert_gate="block_sparse_moe.experts.{}.gate_proj",
        expert_up="block_sparse_moe.experts.{}.up_proj",
        expert_down="block_sparse_moe.experts.{}.down_proj",
        fused_experts=tuple(FusedExperts(*(f"block_sparse_moe.{name}" for name in form)) for form in _FORMS),
    ),
)
