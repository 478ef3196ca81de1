"""Chooses a divisor for each channel of a projection's input. The weights' columns are multiplied by it.

A token's largest channel sets the step to which all its channels are rounded, so a few loud ones drown the
rest. The divisor is (loudness in the input / loudness in the weights) ** strength.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.checkpoint.shards import Shards
from ascend_llm.quantize.projections import Group, Projection, to_int8

STRENGTHS = (0.0, 0.25, 0.4, 0.5, 0.65, 0.8)
# Rows of even loudness that an average starts from. They keep an expert that saw few tokens, or a channel
# that this text left silent, from getting an extreme divisor. The weights need only be kept from zero.
PRIOR_TOKENS, PRIOR_OUTPUTS = 128, 0.1
TRIAL_TOKENS, TRIAL_OUTPUTS, TRIAL_EXPERTS = 128, 512, 4
MAX_DIVISOR = 1024  # a float16 weight that is multiplied or divided by more might not fit
TINY = 1e-30


class Loudness:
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


@dataclass(frozen=True)
class Source:
    """What makes the input, and will be divided in its place. It limits the divisors."""

    norm: Tensor | None = None  # the weight, as stored
    heads: tuple[int, int] | None = None  # (KV heads, head size): a value channel serves several query heads

    def pooled(self, squares: Tensor) -> Tensor:
        if self.heads is None:
            return squares
        grouped = squares.view(self.heads[0], -1, self.heads[1])
        return grouped.mean(1, keepdim=True).expand_as(grouped).reshape(1, -1)

    def exact(self, divisors: Tensor) -> Tensor:
        """The nearest ones whose quotients the norm's dtype holds, so that its rounding changes nothing."""
        if self.norm is None:
            return divisors
        quotients = (self.norm.float() / divisors).to(self.norm.dtype).float()
        return torch.where(quotients != 0, self.norm.float() / quotients, 1.0)


def choose_smoothing(
    shards: Shards, group: Group, loudness: Loudness, trial: list[Tensor], source: Source
) -> Smoothing:
    """Tries each strength in int8. `trial` has inputs that `loudness` has not seen: [tokens, in] for each
    expert, or just one entry if all have the same input."""
    stack = group.stack if len(trial) > 1 else [[part for parts in group.stack for part in parts]]
    in_weights = Loudness(len(stack), trial[0].shape[1])
    busiest = sorted(range(len(trial)), key=lambda expert: -len(trial[expert]))
    # From the busier half, and not only its top, which has the best statistics.
    tried = [expert for expert in busiest[:: max(1, len(trial) // (2 * TRIAL_EXPERTS))] if len(trial[expert])]
    cases = []
    for expert, parts in enumerate(stack):
        weight = _sample_of_rows(shards, parts)
        in_weights.add(expert, weight)
        if expert in tried[:TRIAL_EXPERTS]:
            x = trial[expert][:: -(-len(trial[expert]) // TRIAL_TOKENS)]
            cases.append((expert, x, weight, x @ weight.T))
    squares = loudness.mean_squares(PRIOR_TOKENS), in_weights.mean_squares(PRIOR_OUTPUTS)
    ratios = (source.pooled(squares[0]) / source.pooled(squares[1])).sqrt()
    ratios /= ratios.amin(1, keepdim=True)  # no activation grows, so none can overflow float16

    def error(smoothing: Smoothing) -> float:
        total = 0.0
        for expert, x, weight, exact in cases:
            divisors = smoothing.of(expert)
            product = to_int8(weight * divisors, group.name).product(x / divisors)
            total += relative_error(product, exact, exact)
        return total

    tries = (Smoothing(each, source.exact((ratios**each).clamp(max=MAX_DIVISOR))) for each in STRENGTHS)
    return min(tries, key=error)


def relative_error(result: Tensor, exact: Tensor, size: Tensor) -> float:
    """The mean over tokens of the squared error, as a share of the squares of `size`."""
    return float(((result - exact).square().sum(1) / size.square().sum(1).clamp(min=TINY)).mean())


def _sample_of_rows(shards: Shards, parts: list[Projection]) -> Tensor:
    step = -(-sum(part.weight.sliced_shape[0] for part in parts) // TRIAL_OUTPUTS)
    return torch.cat([part.read(shards, slice(None, None, step)) for part in parts])
