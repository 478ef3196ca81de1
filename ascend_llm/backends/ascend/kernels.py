"""The kernels that can compute each operator, best first. Plain PyTorch comes after them all."""

import dataclasses

from ascend_llm.backends.shapes import DeltaShape, IndexerShape, OperatorShapes, SigmoidRouting

NPU_PAGE_SIZE = 128  # the one size that every attention layout takes

PLAIN = "plain PyTorch"
UNFUSED = "separate operators"
FUSED_ATTENTION = "npu_fused_infer_attention_score"
PACKED_CAUSAL = f"{FUSED_ATTENTION} (TND, causal)"
BATCHED_CAUSAL = f"{FUSED_ATTENTION} (BSND, causal)"
FULL_MASK = f"{FUSED_ATTENTION} (BSND, full mask)"
SCORE_BIAS = f"{FUSED_ATTENTION} (BSND, mask as pse_shift)"
ON_LATENTS = f"{FUSED_ATTENTION} (BSND, with query_rope)"
LATENT_STORE, INDEXER, SPARSE = (
    "npu_kv_rmsnorm_rope_cache",
    "npu_lightning_indexer",
    "npu_sparse_flash_attention",
)
BY_COUNTS = "npu_grouped_matmul (counts)"
BY_RUNNING_SUMS = "npu_grouped_matmul (running sums)"
SWIGLU_BY_COUNTS = "npu_grouped_matmul_swiglu_quant_v2 (NZ, counts)"
SWIGLU_BY_RUNNING_SUMS = "npu_grouped_matmul_swiglu_quant (NZ, running sums)"
WEIGHT_ONLY = "npu_grouped_matmul (weight only)"
WITH_OFFSETS = "npu_grouped_matmul (weight only, with offsets)"
OFFSETS_APART = "npu_grouped_matmul (weight only, and a second product for the offsets)"
INT8_ROWS = "npu_grouped_matmul (int8 by int4)"
RECURRENT_DELTA, CHUNKED_DELTA = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
UPDATE_DURING_REPLAY, UPDATE_BEFORE_REPLAY = "during the replay", "before the replay"

DENSE_KERNELS = {
    "linear": [],  # torch's own operators, checked because nothing works without them
    "sampling": [],
    "rms_norm": ["npu_rms_norm"],
    "add_rms_norm": ["npu_add_rms_norm"],
    "rope": ["npu_apply_rotary_pos_emb", "npu_rotary_mul"],
    "kv_write": ["npu_scatter_pa_kv_cache", "npu_scatter_nd_update_"],
    "causal_attention": [PACKED_CAUSAL, BATCHED_CAUSAL, FULL_MASK],
    "tree_attention": [FULL_MASK, SCORE_BIAS],
    "swiglu": ["npu_swiglu"],
}
MOE_KERNELS = {
    "gating": ["npu_moe_gating_top_k_softmax", "npu_moe_gating_top_k_softmax_v2"],
    "routing": ["npu_moe_init_routing_v2", "npu_moe_init_routing"],
    "grouped_matmul": [BY_COUNTS, BY_RUNNING_SUMS],
    "finalize": ["npu_moe_token_unpermute", "npu_moe_finalize_routing"],
}
LATENT_KERNELS = {
    "latent_products": [],
    "rotate": ["npu_rotary_mul"],
    "latent_write": ["npu_scatter_nd_update_"],
    "latent_store": [LATENT_STORE],
    "latent_attention": [ON_LATENTS],
    "indexer": [INDEXER],
    "sparse_attention": [SPARSE],
}
DELTA_KERNELS = {
    "convolution": [],
    "delta_step": [RECURRENT_DELTA],
    "delta_chunks": [CHUNKED_DELTA],
    "delta_drafts": [],
}
# These do the work of several other operators, which take over if they fail.
FUSED_KERNELS = {
    "quantized_routing": ["npu_moe_init_routing_v2"],
    "quantized_swiglu": [SWIGLU_BY_COUNTS, SWIGLU_BY_RUNNING_SUMS],
    "dynamic_norm": ["npu_add_rms_norm_dynamic_quant"],
    "static_norm": ["npu_add_rms_norm_quant"],
}
GROUPED_KERNELS = {
    "w4a16_matmul": ["npu_weight_quant_batchmatmul"],
    "w8a16_matmul": ["npu_weight_quant_batchmatmul"],
    "w4a16_grouped_matmul": [WEIGHT_ONLY],
    "asymmetric_grouped_matmul": [WITH_OFFSETS, OFFSETS_APART],
    "w8a16_grouped_matmul": [WEIGHT_ONLY],
    "w4a8_grouped_matmul": [INT8_ROWS, WEIGHT_ONLY],
}
QUANTIZED_KERNELS = {
    "dynamic_quant": ["npu_dynamic_quant"],
    "static_quant": ["npu_quantize"],
    "dynamic_matmul": ["npu_quant_matmul"],
    "static_matmul": ["npu_quant_matmul"],
    "dynamic_grouped_matmul": [BY_COUNTS, BY_RUNNING_SUMS],
    "static_grouped_matmul": [BY_COUNTS, BY_RUNNING_SUMS],
    **FUSED_KERNELS,
    **GROUPED_KERNELS,
}
VENDOR_KERNELS = DENSE_KERNELS | MOE_KERNELS | DELTA_KERNELS | LATENT_KERNELS | QUANTIZED_KERNELS
VENDOR_KERNELS["sigmoid_gating"] = ["npu_moe_gating_top_k"]
# The operators that each quantised format needs, in a dense matrix and in experts.
LINEAR_OPERATORS = {
    "w8a8_dynamic": ("dynamic_quant", "dynamic_matmul", "dynamic_norm"),
    "w8a8_static": ("static_quant", "static_matmul", "static_norm"),
    "w4a16": ("w4a16_matmul",),
    "w4a8": ("w4a16_matmul",),
    "w8a16": ("w8a16_matmul",),
}
EXPERT_OPERATORS = {
    "w8a8_dynamic": ("dynamic_quant", "dynamic_grouped_matmul", "quantized_routing", "quantized_swiglu"),
    "w8a8_static": ("static_grouped_matmul",),
    "w4a16": ("w4a16_grouped_matmul", "asymmetric_grouped_matmul"),
    "w4a8": ("dynamic_quant", "w4a8_grouped_matmul"),
    "w8a16": ("w8a16_grouped_matmul",),
}


class Choices(dict[str, str]):
    """Each operator's kernel. An operator for which none was chosen is plain."""

    def __missing__(self, operator: str) -> str:
        return PLAIN

    def is_fused(self, operator: str) -> bool:
        return self[operator] in FUSED_KERNELS[operator]


def first_choices(candidates: dict[str, list[str]], shapes: OperatorShapes) -> Choices:
    """Without a self-check."""
    skipped = tentative(shapes)
    return Choices(
        {name: next(k for k in kernels if k not in skipped) for name, kernels in candidates.items()}
    )


def tentative(shapes: OperatorShapes) -> set[str]:
    """Kernels that a sound installation may lack. Only a trial chooses one, and failing it is no fault."""
    kernels = {SWIGLU_BY_COUNTS, RECURRENT_DELTA, CHUNKED_DELTA}  # not in torch-npu 2.7.1
    kernels.add(WITH_OFFSETS)  # CANN's page rules it out, and torch_npu's does not
    if shapes.group_sizes != (256,):  # the documented size. vllm-ascend also passes a scale for each output
        kernels.add(INT8_ROWS)
    if shapes.head_size not in (128, 192):  # the documented sizes. CANN takes more, depending on its release
        kernels.add(PACKED_CAUSAL)
    return kernels


def candidates_for(shapes: OperatorShapes, dtype: str) -> dict[str, list[str]]:
    """Only the operators that the model uses, and only the kernels that may take its sizes."""
    used = {*DENSE_KERNELS, *MOE_KERNELS} if shapes.experts else set(DENSE_KERNELS)
    if shapes.delta:
        used.update(DELTA_KERNELS)
    if shapes.latent_size:
        used -= {"rope", "kv_write", "causal_attention", "tree_attention"}
        used |= LATENT_KERNELS.keys() - (
            {"latent_attention"} if shapes.indexer else {"indexer", "sparse_attention"}
        )
    if shapes.sigmoid_routing:
        used = used - {"gating"} | {"sigmoid_gating"}
    for name in shapes.linear_formats:
        used.update(LINEAR_OPERATORS.get(name, ()))
    for name in shapes.expert_formats:
        used.update(EXPERT_OPERATORS.get(name, ()))

    candidates = {}
    ruled_out = _ruled_out(shapes, dtype)
    for operator, kernels in VENDOR_KERNELS.items():
        if operator not in used:
            continue
        if operator in QUANTIZED_KERNELS and dtype == "float32":  # their results have 16 bits
            kernels = []
        if operator in GROUPED_KERNELS and not _takes_groups(operator, shapes):
            kernels = []
        fallback = UNFUSED if operator in FUSED_KERNELS else PLAIN
        candidates[operator] = [*(kernel for kernel in kernels if kernel not in ruled_out), fallback]
    if shapes.uses_graphs:  # last, because its probe uses the attention that has passed
        candidates["graph_update"] = [UPDATE_DURING_REPLAY, UPDATE_BEFORE_REPLAY]
    return candidates


def _takes_groups(operator: str, shapes: OperatorShapes) -> bool:
    if operator == "w8a16_grouped_matmul":  # it has only a scale for each output
        return not any(shapes.group_sizes)
    fills_words = "grouped" not in operator or shapes.hidden_size % 8 == shapes.expert_size % 4 == 0
    return fills_words and all(size % 32 == 0 for size in shapes.group_sizes)


def _ruled_out(shapes: OperatorShapes, dtype: str) -> set[str]:
    kernels = set()
    if shapes.rotary_size not in (64, 128):
        kernels.add("npu_apply_rotary_pos_emb")
    if shapes.head_size > 256:
        kernels.add(PACKED_CAUSAL)
    if (
        shapes.hidden_size % 32 or shapes.expert_size % 16 or shapes.expert_size > 5120
    ):  # NZ tiles are 16 x 32
        kernels |= {SWIGLU_BY_COUNTS, SWIGLU_BY_RUNNING_SUMS}
    if dtype == "float32" or shapes.head_size % 16:
        kernels |= {PACKED_CAUSAL, BATCHED_CAUSAL, FULL_MASK, SCORE_BIAS}
    if shapes.delta:
        delta = DeltaShape(*shapes.delta)
        sizes = {delta.key_size, delta.value_size}
        if dtype != "bfloat16" or sizes != {128} or delta.value_heads > 64:
            kernels.add(CHUNKED_DELTA)
        # This one would round a float32 state after every token.
        if {dtype, shapes.state_dtype} != {"bfloat16"} or max(*sizes, delta.value_heads) > 256:
            kernels.add(RECURRENT_DELTA)
    if dtype == "float32" or (shapes.latent_size, shapes.head_size) != (512, 64) or shapes.heads > 128:
        kernels |= {ON_LATENTS, LATENT_STORE, SPARSE}
    if shapes.indexer:
        indexer = IndexerShape(*shapes.indexer)
        if dtype == "float32" or indexer.size != 128 or indexer.heads > 64 or indexer.top_k > 2048:
            kernels.add(INDEXER)
    if shapes.sigmoid_routing:
        groups = SigmoidRouting(*shapes.sigmoid_routing).groups
        size = shapes.experts // groups
        if size <= 2 or (size + -size % 32) * groups > 2048:
            kernels.add("npu_moe_gating_top_k")
    depths = (shapes.hidden_size, shapes.expert_size)
    if max(depths) > 18432 or any(
        size not in (0, 256) or depth % (size or 8) for size in shapes.group_sizes for depth in depths
    ):
        kernels.add(INT8_ROWS)
    if shapes.own:  # one takes no range of experts, and the other multiplies a stale row by zero
        kernels |= {"npu_moe_init_routing", "npu_moe_finalize_routing"}
    return kernels


def with_all_formats(shapes: OperatorShapes) -> OperatorShapes:
    return dataclasses.replace(
        shapes,
        linear_formats=tuple(LINEAR_OPERATORS),
        expert_formats=tuple(EXPERT_OPERATORS),
        group_sizes=(0,),
    )


# What stands in for a model where none is given.
QWEN3_30B = with_all_formats(
    OperatorShapes(
        2048, heads=32, kv_heads=4, head_size=128, experts=128, top_k=8, expert_size=768, uses_graphs=True
    )
)
