"""Tolerances from the rounding error that a stage really has, on these inputs and in this dtype.

The same stages run in plain PyTorch, in float32 and in the narrow dtype. Their distance is the rounding.
"""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ascend_llm.compare.judge.metrics import TINY, norm, rms, row_errors
from ascend_llm.compare.judge.routing import in_order_of, within_reach
from ascend_llm.compare.run.arithmetic import Quantizer
from ascend_llm.compare.run.runner import PlainRunner
from ascend_llm.compare.run.widening import rounds_activations
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import (
    CHOICES,
    EXPERT_IDS,
    EXPERT_WEIGHTS,
    INTEGER_STAGES,
    ROUTER_LOGITS,
    SELECTED,
    Taps,
)
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.layerwise import Section

# Another correct implementation rounds in other places, so its error is another draw of about the same size.
# A single token's draw varies much more than the root mean square over all tokens.
TOKEN_MARGIN = 8.0
OVERALL_MARGIN = 3.0
# float32 is measured in bfloat16 and scaled: it has 16 more bits, less 7 for the order of long sums.
FLOAT32_SCALE = 2.0**-9
RESIDUAL_OF = {"ffn_input": "input", "output": "ffn_input"}  # each sum of the stream, and its first term
NEAR_THE_CUT = 2  # the experts on each side of the top-k boundary that a near-tie may swap


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def tolerance_used(errors: Tensor, rounding: Tensor, judged: Tensor) -> tuple[float, Tensor]:
    """The share of the tolerance that the errors take, and which rows are at fault if that is above 1.

    errors, rounding: [tokens, rows for each]. judged: bool [tokens].
    """
    ratios = (errors / rounding).nan_to_num(torch.inf, torch.inf).masked_fill(~judged[:, None], 0)
    used = max(float(ratios.max()) / TOKEN_MARGIN, rms(ratios[judged]) / OVERALL_MARGIN)
    return used, ratios > OVERALL_MARGIN


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    ranks: int = 1  # the most on either side

    @property
    def measured_in(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == torch.float32 else self.dtype

    @property
    def scale(self) -> float:
        """From an error that was measured to one in `dtype`."""
        return FLOAT32_SCALE if self.dtype == torch.float32 else 1.0

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return float(torch.finfo(self.measured_in).eps) / 2 * self.scale

    def router_slack(self, logits: Tensor, rounding: Tensor) -> Tensor:
        """[tokens]: how far rounding can move two router logits apart. `rounding` is theirs, [tokens, 1]."""
        logits = logits.double()
        in_the_product = rounding[:, 0] * logits.square().mean(1).sqrt()
        in_the_gating = 2 * self.unit_roundoff * (1 + logits.abs().amax(1))  # of the logits and their softmax
        return TOKEN_MARGIN * in_the_product + in_the_gating


class RoundingEstimator:
    """Takes the sections in order, and gives the relative error to expect in each row of each stage."""

    def __init__(self, precision: Precision, workload: Workload, *, accumulates: bool) -> None:
        self._precision, self._accumulates = precision, accumulates
        self._positions = torch.tensor(workload.positions)[:, None]
        self._floor = torch.zeros(len(workload), 1, dtype=torch.float64)

    def estimate(self, section: Section, rounded: Taps, exact: Taps, flipped: Taps | None = None) -> Taps:
        """From runs on the same inputs. flipped: in float32, with int8 near-ties rounded the other way."""
        precision, least = self._precision, self._precision.unit_roundoff / 2
        rounded = in_order_of(rounded, exact)
        flipped = flipped and in_order_of(flipped, exact)
        estimates: Taps = {}
        for stage in (name for name in exact if name not in INTEGER_STAGES):
            if residual := RESIDUAL_OF.get(stage):
                residual_error = estimates[residual] if self._accumulates else least
                self._allow_for_cancellation(exact[stage], exact[residual], residual_error)
            # An overflow of float16 is no rounding, so it earns no tolerance.
            errors = row_errors(stage, rounded[stage], exact[stage]).nan_to_num(0, 0) * precision.scale
            if flipped:  # a flip is a whole int8 step in any dtype, so it is not scaled
                errors = errors.hypot(row_errors(stage, flipped[stage], exact[stage]).nan_to_num(0, 0))
            # A row may have been lucky, so none is held to less than the usual error, or half a rounding.
            errors = errors.clamp(min=max(rms(errors), least)).maximum(self._floor)
            if stage == EXPERT_WEIGHTS:
                # Fused gating also rounds the softmax and its sum, and top_k values are too few to average.
                errors = errors.clamp(min=precision.unit_roundoff)
            if precision.ranks > 1 and section.is_summed(stage):
                # Each rank rounds its term, and the all-reduce rounds after each addition.
                errors = (errors.square() + precision.ranks * least**2).sqrt()
            if stage.endswith("_rope"):
                # Frequencies differ in their last bit between libraries, and positions multiply that.
                errors = errors + self._positions * 2.0**-25
            estimates[stage] = errors
        return estimates

    def _allow_for_cancellation(self, total: Tensor, residual: Tensor, error: Tensor | float) -> None:
        """Late layers cancel a token's few huge channels, and the rest inherits those channels' rounding.
        One run is too small a sample of so few roundings, so the error is worked out from the sizes."""
        shrinkage = (norm(residual, 1) / (norm(total, 1) + TINY))[:, None].nan_to_num(0, 0)
        floor = (error * shrinkage).masked_fill(shrinkage < 2, 0)
        self._floor = floor.maximum(self._floor) if self._accumulates else floor


class Baseline:
    """The plain runs that show how far a correct backend may be from float32."""

    def __init__(
        self,
        stored: StoredModel,
        workload: Workload,
        precision: Precision,
        tested: Quantizer,
        reference: Quantizer,
    ) -> None:
        self._precision = drift = precision
        self.exact = PlainRunner(stored, workload, torch.float32, reference)
        self._narrow = PlainRunner(stored, workload, precision.measured_in, reference)
        self._drifting = self._narrow  # runs on its own results
        self._flipping = None
        if rounds_activations(stored):
            self._flipping = PlainRunner(stored, workload, torch.float32, tested.flipping(precision.dtype))
            self._drifting = PlainRunner(stored, workload, precision.measured_in, tested.drifting())
            drift = replace(precision, dtype=precision.measured_in)  # int8's noise is no smaller in float32
        self._isolated = RoundingEstimator(precision, workload, accumulates=False)
        self._accumulated = RoundingEstimator(drift, workload, accumulates=True)

    def start_from(self, hidden: Hidden) -> None:
        self.exact.hidden = self._drifting.hidden = hidden

    def load(self, section: Section) -> None:
        for runner in filter(None, {self.exact, self._narrow, self._flipping, self._drifting}):
            runner.load(section)

    def isolated(self, hidden: Hidden | None, feed: Taps, exact: Taps) -> Taps:
        """Each stage's rounding since the last stage that `feed` has."""
        feed = {SELECTED: exact[SELECTED]} | feed if SELECTED in exact else feed
        flipped = self._flipping.run(hidden, feed) if self._flipping else None
        return self._isolated.estimate(self.exact.section, self._narrow.run(hidden, feed), exact, flipped)

    def accumulated(self, feed: Taps, exact: Taps | None = None) -> Taps:
        """The rounding since the start. Call it once for each section, with `exact` if that is known."""
        exact = exact or self.exact.advance(feed)
        feed = {stage: exact[stage] for stage in CHOICES if stage in exact} | feed
        return self._accumulated.estimate(self.exact.section, self._drifting.advance(feed), exact)

    def unluckiest_routing(self, exact: Taps) -> Tensor:
        """The expert ids if every near-tie goes the other way. Call it before `accumulated`."""
        ids, logits = exact[EXPERT_IDS], exact[ROUTER_LOGITS]
        top_k, rounded = ids.shape[1], self._drifting.run(self._drifting.hidden)[ROUTER_LOGITS]
        if top_k == logits.shape[1]:
            return ids
        noise = (rounded.float() - logits).square().mean(1).sqrt() * self._precision.scale
        ranked = within_reach(exact).topk(top_k + 1)
        tied = ranked.values[:, -2] - ranked.values[:, -1] <= OVERALL_MARGIN * noise
        is_dropped = tied[:, None] & (ids == ranked.indices[:, -2:-1])
        return torch.where(is_dropped, ranked.indices[:, -1:].to(ids.dtype), ids)

    def infer_routing(self, hidden: Hidden | None, reference: Taps) -> Tensor:
        """For a reference without expert ids: float32's, or a near-tie's if those fit its output better."""
        exact = self.exact.run(hidden, reference)
        ids, logits = exact[EXPERT_IDS], exact[ROUTER_LOGITS]
        stage = next((name for name in ("moe.out", "output") if name in reference), None)
        if stage is None:
            return ids
        slack = self._precision.router_slack(logits, self.isolated(hidden, reference, exact)[ROUTER_LOGITS])
        ranked = within_reach(exact).sort(dim=1, descending=True, stable=True)
        places, top_k = range(logits.shape[1]), ids.shape[1]
        best_ids, best_errors = ids, row_errors(stage, exact[stage], reference[stage])
        chosen, passed_over = places[:top_k][-NEAR_THE_CUT:], places[top_k:][:NEAR_THE_CUT]
        for inside, outside in itertools.product(chosen, passed_over):
            tied = ranked.values[:, inside] - ranked.values[:, outside] <= slack
            if tied.any():
                swapped = ids.clone()
                swapped[tied, inside] = ranked.indices[tied, outside].to(ids.dtype)
                output = self.exact.run(hidden, reference | {EXPERT_IDS: swapped})[stage]
                errors = row_errors(stage, output, reference[stage])
                better = errors < 0.8 * best_errors  # the true routing leaves only rounding, and wins by far
                best_ids = torch.where(better, swapped, best_ids)
                best_errors = torch.where(better, errors, best_errors)
        return best_ids
