"""The ways in which each operator can be computed, best first. The last needs no operator of its own."""

import dataclasses

from ascend_llm.backends.shapes import OperatorShapes

PLAIN = "plain PyTorch"
NPU_PAGE_SIZE = 128  # the one size that every attention layout takes

FUSED_ATTENTION = "npu_fused_infer_attention_score"
PACKED_CAUSAL = f"{FUSED_ATTENTION} (TND, causal)"
BATCHED_CAUSAL = f"{FUSED_ATTENTION} (BSND, causal)"
FULL_MASK = f"{FUSED_ATTENTION} (BSND, full mask)"
SCORE_BIAS = f"{FUSED_ATTENTION} (BSND, mask as pse_shift)"
BY_COUNTS = "npu_grouped_matmul (counts)"
BY_RUNNING_SUMS = "npu_grouped_matmul (running sums)"
STAGED = "separate routing and quantisation"

VENDOR_FORMS = {
    "linear": [],  # torch's own operators, checked because nothing works without them
    "sampling": [],
    "rms_norm": ["npu_rms_norm"],
    "add_rms_norm": ["npu_add_rms_norm"],
    "rope": ["npu_apply_rotary_pos_emb", "npu_rotary_mul"],
    "kv_write": ["npu_scatter_pa_kv_cache", "npu_scatter_nd_update_"],
    "causal_attention": [PACKED_CAUSAL, BATCHED_CAUSAL, FULL_MASK],
    "tree_attention": [FULL_MASK, SCORE_BIAS],
    "swiglu": ["npu_swiglu"],
    "gating": ["npu_moe_gating_top_k_softmax", "npu_moe_gating_top_k_softmax_v2"],
    "routing": ["npu_moe_init_routing_v2", "npu_moe_init_routing"],
    "grouped_matmul": [BY_COUNTS, BY_RUNNING_SUMS],
    "finalize": ["npu_moe_token_unpermute", "npu_moe_finalize_routing"],
    "dynamic_quant": ["npu_dynamic_quant"],
    "static_quant": ["npu_quantize"],
    "dynamic_matmul": ["npu_quant_matmul"],
    "static_matmul": ["npu_quant_matmul"],
    "dynamic_grouped_matmul": [BY_COUNTS, BY_RUNNING_SUMS],
    "static_grouped_matmul": [BY_COUNTS, BY_RUNNING_SUMS],
    "quantized_routing": ["npu_moe_init_routing_v2"],
}
MOE_OPERATORS = ("gating", "routing", "grouped_matmul", "finalize")
GROUPED_OPERATORS = ("grouped_matmul", "dynamic_grouped_matmul", "static_grouped_matmul")
# By the flag of `OperatorShapes` that calls for them.
INT8_OPERATORS = {
    "dynamic_linear": ("dynamic_quant", "dynamic_matmul"),
    "static_linear": ("static_quant", "static_matmul"),
    "dynamic_experts": ("dynamic_quant", "dynamic_grouped_matmul", "quantized_routing"),
    "static_experts": ("static_grouped_matmul",),
}


def with_all_int8(shapes: OperatorShapes) -> OperatorShapes:
    return dataclasses.replace(shapes, **dict.fromkeys(INT8_OPERATORS, True))


def forms_for(shapes: OperatorShapes, dtype: str) -> dict[str, list[str]]:
    """Only the operators that the model uses, and only the forms documented for its sizes."""
    ruled_out = set()
    if shapes.head_size not in (64, 128):
        ruled_out.add("npu_apply_rotary_pos_emb")
    if shapes.head_size not in (128, 192):
        ruled_out.add(PACKED_CAUSAL)
    if dtype == "float32" or shapes.head_size % 16:
        ruled_out |= {PACKED_CAUSAL, BATCHED_CAUSAL, FULL_MASK, SCORE_BIAS}
    if shapes.own:  # one takes no range of experts, and the other multiplies a stale row by zero
        ruled_out |= {"npu_moe_init_routing", "npu_moe_finalize_routing"}
    int8 = {operator for operators in INT8_OPERATORS.values() for operator in operators}
    used = VENDOR_FORMS.keys() - int8 - set(() if shapes.experts else MOE_OPERATORS)
    used.update(*(operators for flag, operators in INT8_OPERATORS.items() if getattr(shapes, flag)))
    candidates = {}
    for operator, forms in VENDOR_FORMS.items():
        if operator in used:
            documented = [] if operator in int8 and dtype == "float32" else forms  # they give 16 bits
            last = STAGED if operator == "quantized_routing" else PLAIN
            candidates[operator] = [*(form for form in documented if form not in ruled_out), last]
    return candidates
