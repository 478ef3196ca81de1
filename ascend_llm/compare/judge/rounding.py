"""Measures rounding: the same stages run in float32 and in the narrow dtype, on the same inputs."""

import itertools
from dataclasses import replace

import torch

from ascend_llm.compare.judge.metrics import row_errors
from ascend_llm.compare.judge.tolerance import Gauge, Precision
from ascend_llm.compare.run.runner import Runner, Stream
from ascend_llm.compare.run.w8a8 import Quantizer, doubt_of
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EXPERT_IDS, ROUTER_LOGITS, Part, Taps
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel

TIED_RANKS = 2  # on each side of the top-k boundary
# One flip causes more in the next product, until two runs differ by int8's own noise. This doubt gives that.
SATURATED = 2.0**-9


class Yardstick:
    def __init__(
        self,
        stored: StoredModel,
        workload: Workload,
        precision: Precision,
        tested: Quantizer,
        reference: Quantizer,
    ) -> None:
        def runner(dtype: torch.dtype, quantizer: Quantizer) -> Runner:
            return Runner.widening(stored, workload, dtype, quantizer)

        self._precision = precision
        self._exact = Stream(runner(torch.float32, reference))
        self._narrow = runner(precision.probe_dtype, reference)
        self._flipped, drifting, drift = None, self._narrow, precision
        if stored.description:
            self._flipped = runner(torch.float32, replace(tested, doubt=doubt_of(precision.dtype)))
            drifting = runner(precision.probe_dtype, replace(tested, doubt=SATURATED))
            drift = replace(precision, dtype=precision.probe_dtype)
        self._rounded = Stream(drifting)
        self._isolated = Gauge(precision, workload, accumulates=False)
        self._accumulated = Gauge(drift, workload, accumulates=True)

    def start_from(self, hidden: Hidden) -> None:
        self._exact.hidden = self._rounded.hidden = hidden

    def load(self, part: Part) -> None:
        for runner in filter(None, {self._exact.runner, self._narrow, self._flipped, self._rounded.runner}):
            runner.load(part)

    def exact(self, entering: Hidden | None, feed: Taps) -> Taps:
        return self._exact.runner.run(entering, feed)

    def isolated(self, entering: Hidden | None, feed: Taps, exact: Taps) -> Taps:
        """The rounding since the last stage that `feed` has."""
        flipped = self._flipped.run(entering, feed) if self._flipped else None
        return self._isolated.measure(self._narrow.run(entering, feed), exact, flipped)

    def accumulated(self, feed: Taps, exact: Taps | None = None) -> Taps:
        """The rounding since the start. Call it once for each part, with `exact` if that is at hand."""
        exact = exact or self._exact.advance(feed)
        if EXPERT_IDS in exact:
            feed = {EXPERT_IDS: exact[EXPERT_IDS]} | feed
        return self._accumulated.measure(self._rounded.advance(feed), exact)

    def infer_routing(self, entering: Hidden | None, reference: Taps) -> torch.Tensor:
        """For a reference without expert ids: float32's, or a near-tie's if those fit its output better."""
        exact = self.exact(entering, reference)
        ids, logits = exact[EXPERT_IDS], exact[ROUTER_LOGITS]
        stage = next((name for name in ("moe.out", "output") if name in reference), None)
        if stage is None:
            return ids
        slack = self._precision.scores(logits, self.isolated(entering, reference, exact)[ROUTER_LOGITS]).slack
        ranked = logits.sort(dim=1, descending=True, stable=True)
        top_k, best, least = ids.shape[1], ids, row_errors(stage, exact[stage], reference[stage])
        inside, outside = range(top_k)[-TIED_RANKS:], range(top_k, logits.shape[1])[:TIED_RANKS]
        for last, other in itertools.product(inside, outside):
            tied = ranked.values[:, last] - ranked.values[:, other] <= slack
            if tied.any():
                swapped = ids.clone()
                swapped[tied, last] = ranked.indices[tied, other].to(ids.dtype)
                output = self.exact(entering, reference | {EXPERT_IDS: swapped})[stage]
                errors = row_errors(stage, output, reference[stage])
                # The true routing leaves only rounding, so it is better by far.
                better = errors < 0.8 * least
                best, least = torch.where(better, swapped, best), torch.where(better, errors, least)
        return best
