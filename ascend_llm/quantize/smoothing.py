"""Chooses a divisor for each channel of a projection's input. The weights' columns are multiplied by it.

A token's largest channel sets the step to which all its channels are rounded, so a few outliers cost the
rest their precision. As in SmoothQuant, the divisor is (size in the input / size in the weights) ** strength.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.grouped import GroupedWeight
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.quantize.projections import Matmul, Projection
from ascend_llm.quantize.schemes import Scheme

STRENGTHS = (0.0, 0.25, 0.4, 0.5, 0.65, 0.8)
# An average starts from this many rows without outliers. They keep an expert that saw few tokens, or a
# channel that this text left at zero, from an extreme divisor. The weights need only be kept from zero.
PRIOR_TOKENS, PRIOR_OUTPUTS = 128, 0.1
TRIAL_TOKENS, TRIAL_OUTPUTS, TRIAL_EXPERTS = 128, 512, 4
MAX_DIVISOR = 1024  # a float16 weight that is multiplied or divided by more might not fit
MAX_OFFSET_DIVISOR = 64  # bfloat16 holds a weight near -1 in steps of 1/256
TINY = 1e-30


class ChannelPower:
    """Each channel's mean square over rows, for each matrix of a stack. A row counts relative to its own
    peak, as it is rounded, so the huge activations of a text's first token do not decide for all."""

    def __init__(self, matrices: int, channels: int) -> None:
        self._sums = torch.zeros(matrices, channels)
        self._rows = torch.zeros(matrices, 1)

    def add(self, matrix: int, rows: Tensor) -> None:
        squares = rows.square()
        self._sums[matrix] += squares.div_(squares.amax(1, keepdim=True).clamp(min=TINY)).sum(0)
        self._rows[matrix] += len(rows)

    def mean_squares(self, prior_rows: float) -> Tensor:
        """[matrices, channels], each matrix's up to a factor."""
        usual = self._sums.median(1, keepdim=True).values / self._rows.clamp(min=1)
        return self._sums + prior_rows * usual.clamp(min=1e-8)


@dataclass(frozen=True)
class Smoothing:
    strength: float
    divisors: Tensor  # [experts, in], or [1, in] if all have the same input

    def of(self, expert: int) -> Tensor:
        return self.divisors[expert % len(self.divisors)]


def divided_norm(norm: Tensor, offset: float, divisors: Tensor) -> Tensor:
    """What to store for a norm that multiplies by `norm + offset`."""
    return ((norm.float() + offset) / divisors - offset).to(norm.dtype)


def nudged_for_norm(divisors: Tensor, norm: Tensor, offset: float = 0.0) -> Tensor:
    """The norm's weights are divided and then stored in 16 bits. Returns the nearest divisors for which that
    needs no rounding, so that the norm undoes the weights' factors exactly."""
    norm = norm.repeat(divisors.shape[-1] // len(norm))  # one may serve every head
    quotients = divided_norm(norm, offset, divisors.clamp(max=MAX_OFFSET_DIVISOR) if offset else divisors)
    quotients = quotients.float() + offset
    return torch.where(quotients != 0, (norm.float() + offset) / quotients, 1.0)


def choose_smoothing(
    shards: Shards,
    scheme: Scheme,
    matmul: Matmul,
    norms: Mapping[str, Piece],
    in_inputs: ChannelPower,
    trial: list[Tensor],
) -> Smoothing:
    """Tries each strength. `trial` has inputs that `in_inputs` has not seen: [tokens, in] for each
    expert, or just one entry if all have the same input."""
    assert matmul.folding is not None
    into, heads = matmul.folding
    stack = matmul.stack if len(trial) > 1 else [[part for parts in matmul.stack for part in parts]]
    in_weights = ChannelPower(len(stack), trial[0].shape[1])
    busiest = sorted(range(len(trial)), key=lambda expert: -len(trial[expert]))
    # From the busier half, and not only its top, which has the best statistics.
    tried = [expert for expert in busiest[:: max(1, len(trial) // (2 * TRIAL_EXPERTS))] if len(trial[expert])]
    cases = []
    for expert, parts in enumerate(stack):
        weight = _sample_of_rows(shards, parts)
        in_weights.add(expert, weight)
        if expert in tried[:TRIAL_EXPERTS]:
            x = trial[expert][:: math.ceil(len(trial[expert]) / TRIAL_TOKENS)]
            cases.append((expert, x, weight, x @ weight.T))
    squares = [in_inputs.mean_squares(PRIOR_TOKENS), in_weights.mean_squares(PRIOR_OUTPUTS)]
    if heads:  # query heads that read one value head must have equal divisors
        grouped = [each.view(heads[0], -1, heads[1]) for each in squares]
        squares = [each.mean(1, keepdim=True).expand_as(each).reshape(1, -1) for each in grouped]
    ratios = (squares[0] / squares[1]).sqrt()
    ratios /= ratios.amin(1, keepdim=True)  # no activation grows, so none can overflow float16

    def smoothing_of(strength: float) -> Smoothing:
        divisors = (ratios**strength).clamp(max=MAX_DIVISOR)
        if into in norms:
            divisors = nudged_for_norm(divisors, shards.read(norms[into]), norms[into].offset)
        return Smoothing(strength, divisors)

    def error(smoothing: Smoothing) -> float:
        total = 0.0
        for expert, x, weight, exact in cases:
            divisors = smoothing.of(expert)
            rounded, rows = scheme.round(matmul, weight * divisors), x / divisors
            product = rounded.product(
                rounded.rounded_inputs(rows) if isinstance(rounded, GroupedWeight) else rows
            )
            total += relative_error(product, exact, exact)
        return total

    return min(map(smoothing_of, STRENGTHS), key=error)


def relative_error(result: Tensor, exact: Tensor, size: Tensor) -> float:
    """The mean over tokens of the squared error, as a share of the squares of `size`."""
    return float(((result - exact).square().sum(1) / size.square().sum(1).clamp(min=TINY)).mean())


def _sample_of_rows(shards: Shards, parts: list[Projection]) -> Tensor:
    step = math.ceil(sum(part.weight.sliced_shape[0] for part in parts) / TRIAL_OUTPUTS)
    return torch.cat([part.read(shards, slice(None, None, step)) for part in parts])
