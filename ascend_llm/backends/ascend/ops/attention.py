"""RoPE, and the vendor's fused attention over the paged cache."""

import itertools
from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend.kernels import BATCHED_CAUSAL, FULL_MASK, PACKED_CAUSAL, PLAIN
from ascend_llm.backends.torch_ops import attention as plain
from ascend_llm.backends.torch_ops.attention import PagedCache, SequenceBatch, StepViews

BLOCKED_SCORE = -30000.0  # finite in float16, so that a fully blocked tile gives no NaN


def rope(query: Tensor, key: Tensor, views: StepViews, kernel: str) -> tuple[Tensor, Tensor]:
    cos, sin = views.rotation
    if kernel == PLAIN:
        query, key = plain.rotate(query, cos, sin), plain.rotate(key, cos, sin)
    else:
        # As a batch of one, [1, tokens, heads, rotary_size], which every chip takes.
        turning = [x[..., : cos.shape[-1]].contiguous()[None] for x in (query, key)]
        if kernel == "npu_rotary_mul":
            turned = [torch_npu.npu_rotary_mul(x, cos[None], sin[None]) for x in turning]
        else:
            turned = torch_npu.npu_apply_rotary_pos_emb(*turning, cos[None], sin[None])
        query, key = plain.with_unrotated(turned[0][0], query), plain.with_unrotated(turned[1][0], key)
    return plain.scale_query(query, views.step), key


def write_kv(key: Tensor, value: Tensor, cache: PagedCache, views: StepViews, kernel: str) -> None:
    slots = views.step.slots
    if kernel == PLAIN:
        plain.write_kv(key, value, cache, views)
    elif kernel == "npu_scatter_nd_update_":
        for stored, new in ((cache.keys, key), (cache.values, value)):
            torch_npu.npu_scatter_nd_update_(stored.flatten(0, 1), slots[:, None], new.contiguous())
    else:
        # Newer releases default to a tiled layout. Older ones lack the argument, and go by the shapes.
        layout = {"cache_mode": "Norm"} if "cache_mode" in kv_write_schema() else {}
        torch_npu.npu_scatter_pa_kv_cache(
            key.contiguous(), value.contiguous(), cache.keys, cache.values, slots, **layout
        )


@cache
def kv_write_schema() -> str:
    return str(torch.ops.npu.npu_scatter_pa_kv_cache.default._schema)


def attend(
    query: Tensor, cache: PagedCache, views: StepViews, scale: float, causal_kernel: str, tree_kernel: str
) -> Tensor:
    # A call may not read more pages than its tensors have, and a shared page counts once for each reader.
    most, pool_pages = len(views.page_counts), cache.key_pool.shape[:2].numel()
    if sum(views.page_counts) > pool_pages:
        most = pool_pages // max(views.page_counts)
    parts = []
    if causal_kernel == PACKED_CAUSAL:
        causal = views.step.causal_sequences
        for first in range(0, causal, most):
            parts.append(_attend_packed(query, cache, views, slice(first, min(first + most, causal)), scale))
    for batch in views.batches:
        kernel = tree_kernel if batch.has_tree else causal_kernel
        if kernel == PLAIN:
            parts.append(plain.attend(query, cache, views, batch, scale))
        elif kernel != PACKED_CAUSAL:
            parts += [_attend_batched(query, cache, views, part, scale, kernel) for part in batch.split(most)]
    return plain.join(parts)


@cache
def causal_pattern(device: torch.device) -> Tensor:
    """What sparse mode 3 takes for any length. True means blocked."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _attend_packed(
    query: Tensor, cache: PagedCache, views: StepViews, sequences: slice, scale: float
) -> Tensor:
    """Causal sequences in one call, whatever their lengths."""
    lengths = views.step.host_query_lengths
    start, ends = sum(lengths[: sequences.start]), list(itertools.accumulate(lengths[sequences]))
    options = {"sparse_mode": 3, "atten_mask": causal_pattern(query.device), "actual_seq_lengths": ends}
    return _call(
        query[start : start + ends[-1]], cache, views, sequences, scale, input_layout="TND", **options
    )


def _attend_batched(
    query: Tensor, cache: PagedCache, views: StepViews, batch: SequenceBatch, scale: float, kernel: str
) -> Tensor:
    query = query[batch.tokens].unflatten(0, (-1, batch.queries))  # [sequences, queries, heads, head_size]
    options: dict[str, Any] = {}
    # A single query sees all its keys. It takes another kernel, which is reported to misread long masks.
    if batch.queries > 1:
        options["actual_seq_lengths"] = [batch.queries] * batch.size
        if kernel == BATCHED_CAUSAL:
            options |= {"sparse_mode": 3, "atten_mask": causal_pattern(query.device)}
        elif kernel == FULL_MASK:
            options["atten_mask"] = views.once(("blocked", batch), lambda: ~views.visible(batch)[:, None])
        else:
            options["pse_shift"] = views.once(("bias", batch), lambda: _bias(views.visible(batch), query))
    return _call(query, cache, views, batch.sequences, scale, input_layout="BSND", **options).flatten(0, 1)


def _bias(visible: Tensor, query: Tensor) -> Tensor:
    """Returns [sequences, heads, queries, slots]."""
    bias = (~visible).to(query.dtype) * BLOCKED_SCORE
    return bias[:, None].expand(-1, query.shape[2], -1, -1).contiguous()


def _call(
    query: Tensor, cache: PagedCache, views: StepViews, sequences: slice, scale: float, **options: Any
) -> Tensor:
    out: Tensor
    out, _ = torch_npu.npu_fused_infer_attention_score(
        query.contiguous(),
        cache.key_pool.flatten(0, 1).flatten(2),  # [pages, page_size, kv_heads * head_size]
        cache.value_pool.flatten(0, 1).flatten(2),
        block_table=views.pool_page_table(cache)[sequences],
        block_size=views.page_size,
        actual_seq_lengths_kv=list(views.step.host_kv_lengths[sequences]),
        num_heads=query.shape[-2],
        num_key_value_heads=cache.keys.shape[2],
        scale=scale,
        **options,
    )
    return out
