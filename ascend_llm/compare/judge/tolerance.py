"""Tolerances from the rounding error that a stage really has, on these inputs and in this dtype."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.compare.judge.metrics import TINY, norm, row_errors, typical
from ascend_llm.compare.judge.routing import Scores, matching_slots
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_WEIGHTS, INTEGER_STAGES, SUMMED, Taps

# Another honest implementation rounds in other places, so its error is another draw of about the same size.
# A single token's draw varies much more than the root mean square over all tokens.
TOKEN_MARGIN = 8.0
OVERALL_MARGIN = 3.0
# float32 is measured in bfloat16 and scaled: it has 16 more bits, less 7 for the order of long sums.
FLOAT32_SCALE = 2.0**-9
RESIDUAL_OF = {"ffn_input": "input", "output": "ffn_input"}


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    ranks: int = 1  # the most on either side

    @property
    def probe_dtype(self) -> torch.dtype:
        """What the rounding is measured in."""
        return torch.bfloat16 if self.dtype == torch.float32 else self.dtype

    @property
    def scale(self) -> float:
        return FLOAT32_SCALE if self.dtype == torch.float32 else 1.0

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding."""
        return float(torch.finfo(self.probe_dtype).eps) / 2 * self.scale

    def scores(self, logits: Tensor, rounding: Tensor) -> Scores:
        """rounding: the logits' own, [tokens, 1]. A gating operator may round them, and their softmax."""
        logits = logits.double()
        noise = rounding[:, 0] * logits.square().mean(1).sqrt()
        return Scores(logits, TOKEN_MARGIN * noise + 2 * self.unit * (1 + logits.abs().amax(1)))


class Gauge:
    """Measures the parts in order: the relative error to expect in each row of each stage."""

    def __init__(self, precision: Precision, workload: Workload, *, accumulates: bool) -> None:
        self._precision, self._accumulates = precision, accumulates
        self._positions = torch.tensor(workload.positions)[:, None]
        self._floor = torch.zeros(len(workload), 1, dtype=torch.float64)

    def measure(self, rounded: Taps, exact: Taps, flipped: Taps | None = None) -> Taps:
        """From runs on the same inputs. flipped: in float32, with other honest choices of int8 values."""
        flipped = flipped and in_order_of(flipped, exact)
        rounded, least = in_order_of(rounded, exact), self._precision.unit / 2
        measured: Taps = {}
        for stage in (name for name in exact if name not in INTEGER_STAGES):
            if residual := RESIDUAL_OF.get(stage):
                self._note_sum(
                    exact[stage], exact[residual], measured[residual] if self._accumulates else least
                )
            # Where float16 overflows there is no honest error to allow for.
            errors = row_errors(stage, rounded[stage], exact[stage]).nan_to_num(0, 0) * self._precision.scale
            if flipped:  # a flip is a whole step in any dtype, so it is not scaled
                errors = errors.hypot(row_errors(stage, flipped[stage], exact[stage]).nan_to_num(0, 0))
            # A row may have been lucky, so none is held to less than the usual error, or half a rounding.
            errors = errors.clamp(min=max(typical(errors), least)).maximum(self._floor)
            if stage == EXPERT_WEIGHTS:
                # Fused gating also rounds the softmax and its sum, and so few values average nothing out.
                errors = errors.clamp(min=self._precision.unit)
            if stage in SUMMED and self._precision.ranks > 1:
                # Each rank rounds its term, and the all-reduce rounds after each addition.
                errors = (errors.square() + self._precision.ranks * least**2).sqrt()
            if stage.endswith("_rope"):
                # Frequencies differ in their last bit between libraries, and positions multiply that.
                errors = errors + self._positions * 2.0**-25
            measured[stage] = errors
        return measured

    def _note_sum(self, total: Tensor, residual: Tensor, residual_error: Tensor | float) -> None:
        """Late layers cancel a token's few huge channels. What is left has the error of those few roundings,
        and one run is too small a sample of that, so it is worked out from the sizes."""
        shrinkage = (norm(residual, 1) / (norm(total, 1) + TINY))[:, None].nan_to_num(0, 0)
        floor = (residual_error * shrinkage).masked_fill(shrinkage < 2, 0)
        self._floor = floor.maximum(self._floor) if self._accumulates else floor


def in_order_of(taps: Taps, other: Taps, stages: tuple[str, ...] = (EXPERT_WEIGHTS,)) -> Taps:
    """With those stages' slots in the order of the other side's experts."""
    if EXPERT_IDS not in taps or EXPERT_IDS not in other:
        return taps
    slots = matching_slots(taps[EXPERT_IDS], other[EXPERT_IDS])
    tokens = torch.arange(len(slots))[:, None]
    return taps | {stage: taps[stage][tokens, slots] for stage in stages if stage in taps}


def tolerance_used(errors: Tensor, rounding: Tensor, judged: Tensor) -> tuple[float, Tensor]:
    """The share of the tolerance that the errors take, and which rows are at fault if that is above 1.

    errors, rounding: [tokens, rows for each]. judged: bool [tokens].
    """
    ratios = (errors / rounding).nan_to_num(torch.inf, torch.inf).masked_fill(~judged[:, None], 0)
    overall = ratios[judged].square().mean().sqrt() / OVERALL_MARGIN
    return max(float(ratios.max()) / TOKEN_MARGIN, float(overall)), ratios > OVERALL_MARGIN
