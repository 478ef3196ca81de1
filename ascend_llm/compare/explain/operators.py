"""Which of the vendor's operators computes a stage."""

from collections.abc import Mapping

from ascend_llm.compare.stages import EXPERT_ROWS, finalize_stage
from ascend_llm.runtime.layerwise import Section

# Each of the Ascend backend's operators, and the stages that it computes.
STAGES = {
    "rms_norm": "attn.q_norm attn.k_norm delta.norm mla.q_norm mla.latent",
    "add_rms_norm": "input attn_norm ffn_input ffn_norm output final_input final_norm",
    "rope": "attn.q_rope attn.k_rope",
    **dict.fromkeys(("kv_write", "causal_attention", "tree_attention"), "attn.context"),
    "swiglu": "mlp.act moe.act moe.shared.act",
    **dict.fromkeys(("gating", "sigmoid_gating"), "moe.topk_idx moe.topk_w"),
    "rotate": "mla.q_rope mla.k_rope mla.index_q_rope mla.index_k_rope",
    "indexer": "mla.selected",
    **dict.fromkeys(("latent_write", "latent_attention", "sparse_attention"), "mla.context"),
    "routing": "moe.counts moe.row_idx moe.expanded_x",
    **dict.fromkeys(("delta_step", "delta_chunks"), "delta.context"),
}
QUANTIZING = ("dynamic_quant", "static_quant")
DENSE_PRODUCTS = (*QUANTIZING, "dynamic_matmul", "static_matmul", "w4a16_matmul", "w8a16_matmul")


def vendor_operators(section: Section, stage: str, backend: Mapping[str, object]) -> list[str]:
    """backend: as it describes itself. Only the Ascend backend lists the kernels that it has chosen."""
    kernels = backend.get("forms")
    if not isinstance(kernels, dict):
        return []
    used = [operator for operator, stages in STAGES.items() if stage in stages.split()]
    if section.layer == 0 and stage in ("input", "attn_norm"):  # there is nothing to add yet
        used = ["rms_norm"] if stage == "attn_norm" else []
    elif stage == finalize_stage(section):
        used = ["finalize"]
    elif stage in section.products:
        grouped = [*QUANTIZING, *(operator for operator in kernels if operator.endswith("grouped_matmul"))]
        used = grouped if stage in EXPERT_ROWS else list(DENSE_PRODUCTS)
    names = (str(kernels.get(operator)) for operator in used)
    return list(dict.fromkeys(name for name in names if name.startswith("npu_")))
