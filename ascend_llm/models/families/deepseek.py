"""DeepSeek-V3 and V3.2, and Kimi K2, which has V3's architecture."""

from dataclasses import replace

from ascend_llm.backends.shapes import IndexerShape, SigmoidRouting
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.blocks.indexer import Indexer
from ascend_llm.models.blocks.latent import LatentAttention
from ascend_llm.models.blocks.sigmoid_moe import SigmoidMoe
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families.family import Family
from ascend_llm.models.families.llama import read_decoder
from ascend_llm.models.families.qwen import QWEN3_MOE
from ascend_llm.models.names import MtpNames
from ascend_llm.models.rope import yarn_score_factor

# ModelSlim adds "rot" for the MTP layer of a rotated model.
NAMES = replace(
    QWEN3_MOE.names,
    shared_expert="mlp.shared_experts.{}_proj",
    left_out=("rot.",),
    mtp=MtpNames("model.layers.{}.", "model.layers.{}.", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
)


def with_sigmoid_experts(config: ModelConfig, fields: Fields) -> ModelConfig:
    for key, only in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        if fields.has(key) and fields.values[key] != only:
            raise fields.error(f"{key} {fields.values[key]!r:.40} is not supported, only {only!r}.")
    config = replace(
        config, mtp_layers=fields.integer("num_nextn_predict_layers", "num_mtp_layers", default=1, low=0)
    )
    kinds = fields.texts("mlp_layer_types") or ["dense"] * min(
        fields.integer("first_k_dense_replace", low=0), config.num_layers
    )
    layers = frozenset(layer for layer in range(config.num_layers) if kinds[layer : layer + 1] != ["dense"])
    experts, top_k = fields.integer("n_routed_experts"), fields.integer("num_experts_per_tok")
    groups, top_groups = fields.integer("n_group"), fields.integer("topk_group")
    if experts % groups or experts < 2 * groups or not top_k <= top_groups * experts // groups <= experts:
        raise fields.error(
            f"{top_k} of {experts} experts cannot be chosen from {top_groups} of {groups} equal groups. "
            "Check num_experts_per_tok, n_routed_experts, topk_group and n_group."
        )
    size, renormalize = fields.integer("moe_intermediate_size"), fields.flag("norm_topk_prob", default=True)
    routing = SigmoidRouting(groups, top_groups, fields.number("routed_scaling_factor"))
    moe = SigmoidMoe(experts, top_k, size, renormalize, size * fields.integer("n_shared_experts"), routing)
    return replace(config, moe=moe, moe_layers=layers) if layers else config


def read_latent_decoder(fields: Fields, indexer: Indexer | None = None) -> ModelConfig:
    if fields.flag("attention_bias"):
        raise fields.error("attention_bias is not supported with latent attention.")
    unrotated, rotary = fields.integer("qk_nope_head_dim"), fields.integer("qk_rope_head_dim")
    config = read_decoder(
        Fields(fields.values | {"head_dim": rotary, "num_key_value_heads": None}, fields.origin)
    )
    if indexer and (indexer.shape.size < rotary or indexer.shape.size % 2):
        raise fields.error(f"index_head_dim must be even, and at least qk_rope_head_dim ({rotary}).")
    latent = LatentAttention(
        num_heads=config.num_heads,
        query_rank=fields.integer("q_lora_rank", default=None if indexer else 0),
        latent_size=fields.integer("kv_lora_rank"),
        unrotated_size=unrotated,
        rotary_size=rotary,
        value_size=fields.integer("v_head_dim"),
        scale=(unrotated + rotary) ** -0.5 * yarn_score_factor(fields),
        is_interleaved=fields.flag("rope_interleave", default=True),
        indexer=indexer,
    )
    return with_sigmoid_experts(replace(config, latent=latent, attention_scale=latent.scale), fields)


def read_indexer(fields: Fields, *, interleaved: bool) -> Indexer:
    shape = IndexerShape(*(fields.integer(key) for key in ("index_n_heads", "index_head_dim", "index_topk")))
    return Indexer(shape, fields.flag("indexer_rope_interleave", default=interleaved))


DEEPSEEK_V3 = Family(read_latent_decoder, NAMES)
DEEPSEEK_V32 = Family(
    lambda fields: read_latent_decoder(fields, read_indexer(fields, interleaved=False)), NAMES, "deepseek_v32"
)
