"""GLM-4.5 to 4.7, which have ordinary attention, and GLM-5, which has DeepSeek-V3.2's."""

from dataclasses import replace

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.deepseek import NAMES, read_indexer, read_latent_decoder, with_sigmoid_experts
from ascend_llm.models.families.family import Family
from ascend_llm.models.families.llama import read_decoder


def _read_glm4(fields: Fields) -> ModelConfig:
    config = read_decoder(fields, default_rotary_share=0.5)
    return with_sigmoid_experts(
        replace(config, qk_norm=fields.flag("use_qk_norm"), output_bias=False), fields
    )


def _read_glm5(fields: Fields) -> ModelConfig:
    config = read_latent_decoder(fields, read_indexer(fields, interleaved=True))
    layers, pattern = range(config.num_layers), fields.values.get("index_topk_pattern")
    period = fields.integer("index_topk_freq", default=1)
    offset = fields.integer("index_skip_topk_offset", default=2, low=0)
    kinds = fields.texts("indexer_types") or (list(pattern) if isinstance(pattern, str | list) else [])
    kinds = kinds or ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in layers]
    shared = frozenset(layer for layer, kind in zip(layers, kinds, strict=False) if kind in ("shared", "S"))
    if (
        len(kinds) < len(layers)
        or 0 in shared
        or any(kind not in ("full", "shared", "F", "S") for kind in kinds)
    ):
        raise fields.error(
            'indexer_types must say "full" or "shared" for each layer, and "full" for the first.'
        )
    return replace(config, shared_index_layers=shared)


GLM4_MOE = Family(_read_glm4, NAMES)
GLM_MOE_DSA = Family(_read_glm5, NAMES)
