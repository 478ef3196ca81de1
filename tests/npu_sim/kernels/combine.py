"""Summing the experts' rows back into tokens."""

from __future__ import annotations

import torch
from npu_sim import faults
from npu_sim.kernels.base import (
    FLOATS,
    Compute,
    kernel,
    require,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)
from torch import Tensor


def _by_token(index: Tensor, k: int, slot_major: bool) -> Tensor:
    """[tokens * k] -> [tokens, k]"""
    return (index.reshape(k, -1).T if slot_major else index.reshape(-1, k)).long()


@kernel(on_310p=True)  # not documented there, but vllm-ascend calls it
def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Compute:
    require_dtype(FLOATS, permuted_tokens=permuted_tokens, probs=probs)
    require_dtype((torch.int32,), sorted_indices=sorted_indices)
    require_rank((2,), permuted_tokens=permuted_tokens, probs=probs)
    require_rank((1,), sorted_indices=sorted_indices)
    k = 1 if probs is None else probs.shape[1]
    require(0 < k <= 512, f"a token may have 1 to 512 experts, not {k}")
    if probs is not None:
        require_shape((probs.numel(),), sorted_indices=sorted_indices)

    def compute() -> Tensor:
        index = _by_token(sorted_indices, k, "slot_major:npu_moe_token_unpermute" in faults.active)
        weights = torch.ones_like(index).float() if probs is None else probs.float()
        skipped = weights == 0  # the kernel never loads these rows, so junk in them does no harm
        index = index.masked_fill(skipped, 0)
        require_range(0, len(permuted_tokens), sorted_indices=index)
        rows = permuted_tokens[index].float().masked_fill(skipped[..., None], 0)  # [tokens, k, hidden]
        return (rows * weights[..., None]).sum(1).to(permuted_tokens.dtype)

    return compute


@kernel()
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None,
) -> Compute:
    rows, index, experts = expanded_permuted_rows, expanded_src_to_dst_row, export_for_source_row
    mode = drop_pad_mode or 0
    require(mode in range(4), f"drop_pad_mode must be 0, 1, 2 or 3, not {mode}")
    padded = mode in (1, 3)
    require_dtype(FLOATS, expanded_permuted_rows=rows)
    require_dtype((rows.dtype,), skip1=skip1, skip2=skip2, bias=bias, scales=scales)
    require_dtype((torch.int32,), expanded_src_to_dst_row=index, expert_for_source_row=experts)
    require_rank((3,) if padded else (2,), expanded_permuted_rows=rows)
    require_rank((2,), bias=bias, scales=scales)
    require_rank((1,), expanded_src_to_dst_row=index)
    tokens, k = (len(index), 1) if scales is None else scales.shape
    hidden = rows.shape[-1]
    require_shape((tokens * k,), expanded_src_to_dst_row=index)
    require_shape((tokens, hidden), skip1=skip1, skip2=skip2)
    require_shape((tokens, k), expert_for_source_row=experts)
    if not padded:
        require_shape((tokens * k, hidden), expanded_permuted_rows=rows)
    require(skip1 is not None or skip2 is None, "skip2 needs skip1")
    if bias is not None:
        require(experts is not None, "bias needs the expert ids")
        require_shape((len(bias), hidden), bias=bias)

    def compute() -> Tensor:
        flat = rows.reshape(-1, hidden)
        require_range(-1 if padded else 0, len(flat), expanded_src_to_dst_row=index)
        picks = _by_token(index, k, mode < 2 or "slot_major:npu_moe_finalize_routing" in faults.active)
        terms = flat[picks].float().masked_fill(picks[..., None] < 0, 0)  # [tokens, k, hidden]
        if bias is not None and experts is not None:
            require_range(0, len(bias), expert_for_source_row=experts)
            terms += bias[experts.long()]
        if scales is not None:
            terms *= scales[..., None]
        return sum((skip for skip in (skip1, skip2) if skip is not None), terms.sum(1)).to(rows.dtype)

    return compute
