"""Rounds weights to 4 bits, symmetrically, with a scale for each group of inputs.

Calibrated rounding is the method of GPTQ: inputs are rounded one at a time, the largest first, and each error
is made up for by the weights of later inputs that go together with that one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_llm.backends.grouped import GroupedWeight
from ascend_llm.errors import CheckpointError

LOWEST, HIGHEST = -8, 7
# A group's largest weight is tried at each of these many steps from 0. Beyond 8 it is cut off.
REACHES = (7.0, 7.5, 8.0, 8.5, 9.0, 9.6, 10.3)
SEARCHED_AT_ONCE = 1 << 17  # weights, so that the search stays in the cache
SPAN = 2048  # inputs, within which errors are made up for. It bounds the memory
BLOCK = 32  # inputs whose corrections are one matrix product
# Few tokens show correlations by chance. So the diagonal gains this much, times the inputs over the tokens.
SHRINKAGE = 1.0


def round_to_nearest(weight: Tensor, module: str, kind: str, group_size: int) -> GroupedWeight:
    """Quick, for trials. weight: float32 [out, in]."""
    groups = weight.unflatten(1, (-1, group_size or weight.shape[1]))
    scale = _nonzero(_peaks(groups, module) / LOWEST)
    values = (groups / scale).round_().clamp_(LOWEST, HIGHEST).sub_(LOWEST).to(torch.uint8)
    return GroupedWeight(kind, values.flatten(1), scale[..., 0])


def round_calibrated(
    weights: Tensor, inputs: Sequence[Tensor], module: str, group_size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """weights: float32 [matrices, out, in]. inputs: [tokens, in] for each.

    Returns unsigned values in the same shape, and scales [matrices, out, groups] in `dtype`.
    """
    depth = weights.shape[2]
    group_size = group_size or depth
    powers = torch.stack([_power(rows) for rows in inputs])  # [matrices, in]
    scales = torch.stack(
        [_search_scales(*pair, module, group_size) for pair in zip(weights, powers, strict=True)]
    )
    scales = _nonzero(scales.to(dtype))
    values = torch.empty(weights.shape, dtype=torch.uint8)
    for span in torch.arange(depth).tensor_split(-(-depth // SPAN)):
        order = span[powers[:, span].argsort(descending=True, stable=True)]  # [matrices, span]
        feedback = torch.stack([_feedback(*each) for each in zip(inputs, powers, order, strict=True)])
        matrices = torch.arange(len(weights))[:, None]
        steps = scales.mT.float()[matrices, order // group_size]
        rounded = _round_in_turn(weights.mT[matrices, order], steps, feedback)
        values.mT[matrices, order] = rounded.sub_(LOWEST).to(torch.uint8)
    return values, scales


def _peaks(groups: Tensor, module: str) -> Tensor:
    """With their signs. A negative scale then puts a positive peak on the side that has eight steps."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if not (high - low).isfinite().all():
        raise CheckpointError(f"{module} has weights that are not finite. Download the model again.")
    return torch.where(high > -low, high, low)


def _nonzero(scales: Tensor) -> Tensor:
    """Padding rows are all zero, and runtimes may divide by a scale."""
    return torch.where(scales.abs() > 1e-30, scales, 1)


def _power(rows: Tensor) -> Tensor:
    """Each input's sum of squares, plus their median: one that this text leaves quiet is loud in another."""
    power = rows.square().sum(0)
    return power + power.median().clamp(min=1e-12)


def _search_scales(weight: Tensor, power: Tensor, module: str, group_size: int) -> Tensor:
    """[out, groups]: those with the least squared error, where each input counts by its power."""
    importance, found = (power / power.max()).view(-1, group_size), []
    for groups in weight.unflatten(1, (-1, group_size)).split(max(1, SEARCHED_AT_ONCE // weight.shape[1])):
        peaks = _nonzero(_peaks(groups, module))
        shares, weighted = groups / -peaks, groups * importance
        best, most = peaks[..., 0] / LOWEST, torch.zeros(peaks.shape[:2])
        for reach in REACHES:
            steps = (shares * reach).round_().clamp_(LOWEST, HIGHEST)
            fit = torch.linalg.vecdot(steps, weighted)
            scale = fit / torch.linalg.vecdot(steps.square_(), importance)  # by least squares
            is_better = scale * fit > most  # the squared error that it removes
            best, most = torch.where(is_better, scale, best), torch.where(is_better, scale * fit, most)
        found.append(best)
    return torch.cat(found)


def _feedback(rows: Tensor, power: Tensor, order: Tensor) -> Tensor:
    """[later, earlier]: how much of an earlier input's error a later one takes over."""
    backwards = order.flip(0)
    sizes = power[backwards].sqrt()
    unit = rows[:, backwards] / sizes
    correlation = unit.T @ unit
    correlation.fill_diagonal_(1.01 + SHRINKAGE * len(order) / max(len(rows), 1))
    lower: Tensor = torch.linalg.cholesky(correlation).mul_(sizes[:, None])
    return (lower / lower.diagonal()).flip(0, 1).T.tril(-1)


def _round_in_turn(weights: Tensor, steps: Tensor, feedback: Tensor) -> Tensor:
    """weights, steps: [matrices, in, out]. They become the errors and the signed values."""
    for start in range(0, weights.shape[1], BLOCK):
        block = slice(start, start + BLOCK)
        wanted = torch.baddbmm(weights[:, block], feedback[:, block, :start], weights[:, :start])
        for at in range(start, start + wanted.shape[1]):
            own, step = slice(at, at + 1), steps[:, at : at + 1]
            target = wanted[:, at - start, None].baddbmm(feedback[:, own, start:at], weights[:, start:at])
            values = target.div_(step).round_().clamp_(LOWEST, HIGHEST)
            weights[:, own].addcmul_(values, step, value=-1)
            step.copy_(values)
    return steps
