"""Choosing experts, and sorting tokens by expert."""

from __future__ import annotations

import torch
from npu_sim import faults, runtime
from npu_sim.kernels.base import (
    FLOATS,
    Compute,
    kernel,
    poison,
    require,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)
from npu_sim.kernels.quantization import quantize_each_row
from torch import Tensor


def _check_gating(x: Tensor, finished: Tensor | None, k: int) -> None:
    require_dtype(FLOATS, x=x)
    require_rank((2, 3), x=x)
    require(0 < k <= min(x.shape[-1], 1024), f"k must lie in [1, {min(x.shape[-1], 1024)}], not {k}")
    require_dtype((torch.bool,), finished=finished)
    require_shape(x.shape[:-1], finished=finished)


def _top_k(scores: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    best, ids = scores.sort(dim=-1, descending=True, stable=True)  # ties go to the lower id
    ids = ids[..., :k].int()
    if finished is not None:
        ids = ids.masked_fill(finished[..., None], scores.shape[-1])
    return best[..., :k].contiguous(), ids.contiguous()


@kernel(on_310p=True)  # not documented there, but vllm-ascend calls it
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> Compute:
    _check_gating(x, finished, k)
    require_dtype((torch.float16,) if runtime.IS_310P else FLOATS, x=x)
    # It then gives invalid weights with no error: https://github.com/vllm-project/vllm-ascend/pull/11391
    overflows = runtime.IS_310P and x.shape[:-1].numel() > 1024

    def compute() -> tuple[Tensor, Tensor, Tensor]:
        weights, ids = _top_k(x.float().softmax(-1), finished, k)
        if overflows:
            weights = poison(weights.shape, weights.dtype)
        row_idx = torch.arange(ids.numel(), dtype=torch.int32, device=x.device).view(k, -1).T
        return weights.to(x.dtype), ids, row_idx.reshape(ids.shape).contiguous()

    return compute


@kernel()
def npu_moe_gating_top_k_softmax_v2(
    x: Tensor, k: int, finished: Tensor | None, renorm: int | None, output_softmax: bool | None
) -> Compute:
    _check_gating(x, finished, k)
    require(renorm in (None, 0, 1), f"renorm must be 0 or 1, not {renorm}")

    def compute() -> tuple[Tensor, Tensor, Tensor]:
        scores = x.float() if renorm else x.float().softmax(-1)
        weights, ids = _top_k(scores, finished, k)
        if renorm:
            weights = weights.softmax(-1)
        return weights.to(x.dtype), ids, scores if output_softmax and not renorm else scores.new_empty(0)

    return compute


@kernel()
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> Compute:
    if (norm_type, group_select_mode) != (1, 1):
        raise NotImplementedError(
            "The simulated NPU models only sigmoid scores, and groups by their best two."
        )
    require_dtype(FLOATS, x=x)
    require_rank((2,), x=x)
    require_dtype((x.dtype,), bias=bias)
    require_shape(x.shape[1:], bias=bias)
    size, rest = divmod(x.shape[1], group_count)
    require(not rest and size > 2 and (size + -size % 32) * group_count <= 2048, "the groups do not fit")
    require(1 <= k_group <= group_count and 1 <= k <= k_group * size, "k or k_group is out of range")

    def compute() -> tuple[Tensor, Tensor, Tensor]:
        shares = x.float().sigmoid()
        scores = shares if bias is None else shares + bias.float()
        by_group = scores.view(len(x), group_count, size)
        _, groups = _top_k(by_group.topk(2).values.sum(-1), None, k_group)
        is_kept = (groups[:, :, None] == torch.arange(group_count, device="cpu")).any(1)
        _, ids = _top_k(by_group.masked_fill(~is_kept[:, :, None], -torch.inf).flatten(1), None, k)
        weights = (scores if "bias_in_weights" in faults.active else shares).gather(1, ids.long())
        weights = weights / (weights.sum(-1, keepdim=True) + eps) * routed_scaling_factor
        return weights.to(x.dtype), ids, poison(x.shape, torch.float32)

    return compute


def _check_dispatch(x: Tensor, expert_idx: Tensor) -> None:
    require_rank((2,), x=x, expert_idx=expert_idx)
    require_dtype((torch.int32,), expert_idx=expert_idx)
    require(len(x) == len(expert_idx), f"x has {len(x)} rows but expert_idx has {len(expert_idx)}")


@kernel()
def npu_moe_init_routing(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> Compute:
    _check_dispatch(x, expert_idx)
    require_dtype(FLOATS, x=x)
    require_dtype((torch.int32,), row_idx=row_idx)
    require_shape(expert_idx.shape, row_idx=row_idx)
    require(x.numel() < 2**24, f"x must have fewer than 2^24 elements, not {x.numel()}")
    require(active_num >= 0, f"active_num must not be negative, but is {active_num}")
    tokens, k = expert_idx.shape

    def compute() -> tuple[Tensor, Tensor, Tensor]:
        require_range(0, tokens * k, row_idx=row_idx)
        sorted_experts, order = expert_idx.flatten().sort(stable=True)
        sources = row_idx.flatten()[order].long()
        index = poison((tokens * k,), torch.int32)
        index[sources] = torch.arange(tokens * k, dtype=torch.int32, device=x.device)
        return x[sources[: min(active_num, tokens) * k] % tokens], index, sorted_experts

    return compute


@kernel()
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Compute:
    ids = sorted_expert_for_source_row
    require_rank((1,), ids=ids)
    require_dtype((torch.int32,), ids=ids)
    require(0 < num_expert <= 2048, f"num_expert must lie in [1, 2048], not {num_expert}")
    require(len(ids) < 2**24, "there must be fewer than 2^24 ids")

    def compute() -> Tensor:
        require_range(0, num_expert + 1, ids=ids)  # the documents stop at one less, but not the vendor's test
        require((ids.diff() >= 0).all(), "the ids must be sorted")
        return ids.bincount(minlength=num_expert)[:num_expert].cumsum(0).int()

    return compute


@kernel(on_310p=True)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> Compute:
    _check_dispatch(x, expert_idx)
    if quant_mode not in (-1, 1):
        raise NotImplementedError("The simulated NPU models routing with quant_mode -1 or 1.")
    require(quant_mode == -1 or not runtime.IS_310P, f"{runtime.SOC} cannot quantise as it routes")
    require_dtype(FLOATS if runtime.IS_310P or quant_mode == 1 else (*FLOATS, torch.int8), x=x)
    require(expert_tokens_num_type in (0, 1, 2), "expert_tokens_num_type must be 0, 1 or 2")
    require(row_idx_type in (0, 1), "row_idx_type must be 0 or 1")
    require(active_num >= -1, f"active_num must be at least -1, not {active_num}")
    most = 5120 if expert_tokens_num_type == 2 else 10240
    require(0 < expert_num <= most, f"expert_num must lie in [1, {most}], not {expert_num}")
    require(
        len(active_expert_range) == 2,
        "pass active_expert_range: the wheel freezes its default at the first call, and can crash without it",
    )
    start, end = active_expert_range
    require(0 <= start < end <= expert_num, f"range [{start}, {end}) does not fit {expert_num} experts")
    if runtime.IS_310P:  # an older kernel, which is told neither the range nor the kind of index
        require((start, end) == (0, expert_num), f"{runtime.SOC} takes only the full range of experts")
        row_idx_type = 0
    total, k = expert_idx.numel(), expert_idx.shape[1]
    rows = total if active_num <= 0 else min(active_num, total)

    def expert_tokens(counts: Tensor) -> Tensor:
        if runtime.IS_310P:
            return counts.cumsum(0).int()
        if expert_tokens_num_type == 2:
            used = counts.nonzero()[:, 0]
            result = poison((expert_num, 2), torch.int64)
            result[: len(used)] = torch.stack((used + start, counts[used]), dim=1)
            result[len(used) : len(used) + 1] = 0
        else:
            result = counts if expert_tokens_num_type == 1 else counts.cumsum(0)
        return result if expert_tokens_num_flag else poison(result.shape, torch.int64)

    def compute() -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ids = expert_idx.flatten()
        require_range(0, expert_num + 1, expert_idx=ids)  # gating gives finished rows the id expert_num
        local = ((ids >= start) & (ids < end)).nonzero()[:, 0]
        sources = local[ids[local].argsort(stable=True)]
        picked, scales = x[sources[:rows] // k], poison((rows,), torch.float32)
        if quant_mode == 1:
            picked, scales[: len(sources)] = quantize_each_row(picked)
            if "unsorted_scales" in faults.active:
                scales[: len(sources)] = quantize_each_row(x[local[:rows] // k])[1]
        expanded = poison((rows, x.shape[1]), picked.dtype)
        expanded[: len(sources)] = picked
        index = torch.full((total,), -1, dtype=torch.int32, device=x.device)
        if row_idx_type == 0:
            index[sources] = torch.arange(len(sources), dtype=torch.int32, device=x.device)
        else:
            index[:] = ids.masked_fill(ids < start, expert_num + 1).argsort(
                stable=True
            )  # other ranks' come last
        counts = (ids[local] - start).bincount(minlength=end - start)
        last = poison((expert_num,), torch.int32) if runtime.IS_310P else scales
        return expanded, index, expert_tokens(counts), last

    return compute
