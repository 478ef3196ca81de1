"""The stages of a mixture of experts. Only `expert_loop` waits for the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ascend_llm.backends.shapes import SigmoidRouting


def gating(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    expert_ids = _best_first(logits.float())[:, :top_k]
    weights = logits.float().softmax(-1).gather(1, expert_ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights.to(logits.dtype), expert_ids.int()


def sigmoid_gating(
    logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, routing: SigmoidRouting
) -> tuple[Tensor, Tensor]:
    """The weights are float32."""
    shares = logits.float().sigmoid()
    scores = shares + bias
    if routing.top_groups < routing.groups:
        dropped = _best_first(group_scores(scores, routing.groups))[:, routing.top_groups :]
        penalties = scores.new_zeros(len(scores), routing.groups).scatter_(1, dropped, -math.inf)
        scores = (scores.view(*penalties.shape, -1) + penalties[:, :, None]).flatten(1)
    expert_ids = _best_first(scores)[:, :top_k]
    weights = shares.gather(1, expert_ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * routing.scale, expert_ids.int()


def group_scores(scores: Tensor, groups: int) -> Tensor:
    return scores.view(len(scores), groups, -1).topk(2).values.sum(-1)


def _best_first(scores: Tensor) -> Tensor:
    """Unlike topk, a stable sort gives ties to the lower id, as the vendor's operators do."""
    return scores.sort(dim=-1, descending=True, stable=True).indices


def forward_permutation(expert_ids: Tensor, own: range | None = None) -> tuple[Tensor, Tensor]:
    """The flat (token, slot) of each expanded row, and its inverse, the row of each (token, slot)."""
    # An NPU sorts integers on its slow control CPU. float32 holds these exactly.
    keys = expert_ids.flatten().float()
    if own is not None:
        elsewhere = (keys < own.start) | (keys >= own.stop)
        keys = keys.masked_fill(elsewhere, math.inf)
    order = keys.sort(stable=True).indices
    rows = torch.arange(len(order), dtype=torch.int32, device=order.device)
    row_index = torch.empty_like(rows).scatter_(0, order, rows)
    return order, row_index if own is None else row_index.masked_fill(elsewhere, -1)


def init_routing(
    x: Tensor, expert_ids: Tensor, experts: int, own: range | None = None, reader: object = None
) -> tuple[Tensor, Tensor, Tensor]:
    order, row_index = forward_permutation(expert_ids, own)
    own = own or range(experts)
    # bincount would wait for the device.
    counts = (expert_ids.reshape(-1, 1) == torch.arange(own.start, own.stop, device=x.device)).sum(0)
    return x.index_select(0, order // expert_ids.shape[1]), row_index, counts


def expert_loop(out: Tensor, counts: Tensor, product: Callable[[int, slice], Tensor]) -> Tensor:
    """Fills each expert's rows of `out` with `product(expert, rows)`."""
    start = 0
    for expert, count in enumerate(counts.tolist()):
        if count:
            rows = slice(start, start + count)
            out[rows] = product(expert, rows)
        start += count
    return out


def grouped_matmul(x: Tensor, stack: Tensor, counts: Tensor) -> Tensor:
    """stack: [experts, in, out]."""
    out = x.new_zeros(len(x), stack.shape[2])
    return expert_loop(out, counts, lambda expert, rows: x[rows] @ stack[expert])


def finalize(
    rows: Tensor,
    row_index: Tensor,
    weights: Tensor,
    expert_ids: Tensor | None = None,
    own: range | None = None,
) -> Tensor:
    if own is None:
        gathered = rows.index_select(0, row_index)
    else:
        gathered = rows.index_select(0, row_index.clamp(min=0)).masked_fill(row_index[:, None] < 0, 0)
    gathered = gathered.view(*weights.shape, -1)  # [tokens, top_k, hidden_size]
    return (gathered.float() * weights[..., None]).sum(1).to(rows.dtype)
