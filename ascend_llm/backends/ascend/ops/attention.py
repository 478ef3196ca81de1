"""Calls of the vendor's fused attention over the paged cache."""

import itertools
from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend import kernels as forms
from ascend_llm.backends.torch_ops.attention import PagedCache, SequenceBatch, StepViews

BLOCKED_SCORE = -30000.0  # finite in float16, so that a fully blocked tile gives no NaN


@cache
def causal_pattern(device: torch.device) -> Tensor:
    """What sparse mode 3 takes for any length. True means blocked."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def attend_packed(query: Tensor, cache: PagedCache, views: StepViews, scale: float) -> Tensor:
    """All causal sequences in one call, whatever their lengths."""
    step = views.step
    sequences = slice(step.causal_sequences)
    ends = list(itertools.accumulate(step.host_query_lengths[sequences]))
    options = {"sparse_mode": 3, "atten_mask": causal_pattern(query.device), "actual_seq_lengths": ends}
    return _call(query[: views.causal_tokens], cache, views, sequences, scale, input_layout="TND", **options)


def attend_batched(
    query: Tensor, cache: PagedCache, views: StepViews, group: SequenceBatch, scale: float, form: str
) -> Tensor:
    batch = query[group.tokens].unflatten(0, (-1, group.queries))  # [sequences, queries, heads, head_size]
    options: dict[str, Any] = {}
    # A single query sees all its keys. It takes another kernel, which is reported to misread long masks.
    if group.queries > 1:
        options["actual_seq_lengths"] = [group.queries] * len(batch)
        if form == forms.BATCHED_CAUSAL:
            options |= {"sparse_mode": 3, "atten_mask": causal_pattern(query.device)}
        elif form == forms.FULL_MASK:
            options["atten_mask"] = views.once(("blocked", group), lambda: ~views.visible(group)[:, None])
        else:
            options["pse_shift"] = views.once(("bias", group), lambda: _bias(views.visible(group), batch))
    return _call(batch, cache, views, group.sequences, scale, input_layout="BSND", **options).flatten(0, 1)


def _bias(visible: Tensor, batch: Tensor) -> Tensor:
    """[sequences, heads, queries, slots]"""
    return (
        ((~visible).to(batch.dtype) * BLOCKED_SCORE)[:, None].expand(-1, batch.shape[2], -1, -1).contiguous()
    )


def _call(
    query: Tensor, cache: PagedCache, views: StepViews, sequences: slice, scale: float, **options: Any
) -> Tensor:
    out: Tensor
    out, _ = torch_npu.npu_fused_infer_attention_score(
        query.contiguous(),
        cache.keys.flatten(2),  # [pages, page_size, kv_heads * head_size]
        cache.values.flatten(2),
        block_table=views.step.page_table[sequences],
        block_size=views.page_size,
        actual_seq_lengths_kv=list(views.step.host_kv_lengths[sequences]),
        num_heads=query.shape[-2],
        num_key_value_heads=cache.keys.shape[2],
        scale=scale,
        **options,
    )
    return out
