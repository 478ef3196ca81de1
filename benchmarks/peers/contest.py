"""The workloads that we and the peers run, and the score of who was how fast."""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from ascend_llm.bench.results import Spread
from ascend_llm.bench.timing import TimedBatch
from benchmarks.measuring import note

LONG = 4096
TRIAL_STEPS = 16


class Timing(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    tokens: list[int]  # of the first request

    @classmethod
    def of(cls, run: TimedBatch) -> "Timing":
        """The last request is the one that is timed. Earlier ones may have run on for longer."""
        first, last = run.results[0], run.results[-1]
        tokens = first.outputs[0].token_ids[: len(last.outputs[0].token_ids)]
        return cls(last.metrics.first_token_seconds, last.metrics.decode_seconds, tokens)


class Workload(NamedTuple):
    title: str
    batch: int
    length: int
    steps: int  # 0 times the prefill

    def rate(self, timing: Timing) -> float:
        """In tokens a second. The first token comes from the prefill, so it does not count as decoded."""
        if self.steps:
            return self.batch * (len(timing.tokens) - 1) / timing.decode_seconds
        return self.batch * self.length / timing.prefill_seconds

    def shortened(self) -> "Workload":
        """For trying out a peer's settings."""
        return self._replace(steps=min(self.steps, TRIAL_STEPS))


WORKLOADS = {
    "decode": Workload("Decode, one request", 1, 16, 64),
    "decode-4096": Workload("Decode after 4,096 tokens", 1, LONG, 32),
    "decode-16": Workload("Decode, 16 requests", 16, 16, 32),
    "prefill-512": Workload("Prefill of 512", 1, 512, 0),
    "prefill-4096": Workload("Prefill of 4,096", 1, LONG, 0),
}


@dataclasses.dataclass
class Score:
    """Of one workload. The other sides are set against `ours`."""

    workload: Workload
    ours: str
    timings: defaultdict[str, list[Timing]] = dataclasses.field(default_factory=lambda: defaultdict(list))

    def add(self, side: str, timing: Timing) -> None:
        self.timings[side].append(timing)
        number, rate = len(self.timings[side]), self.workload.rate(timing)
        note(f"  round {number}, {self.workload.title}, {side}: {rate:.1f}")

    def rates(self) -> dict[str, Spread]:
        return {side: Spread.of(map(self.workload.rate, timings)) for side, timings in self.timings.items()}

    def ratios(self) -> dict[str, float]:
        """Our median rate over each other side's."""
        rates = self.rates()
        return {side: rates[self.ours].median / rates[side].median for side in self._others()}

    def leading_tokens_in_common(self) -> dict[str, int]:
        """Evidence that all sides ran the same model. Rounding parts them sooner or later."""
        ours = self.timings[self.ours][-1].tokens
        return {side: _common_start(ours, self.timings[side][-1].tokens) for side in self._others()}

    def _others(self) -> list[str]:
        return [side for side in self.timings if side != self.ours]


def _common_start(ours: list[int], theirs: list[int]) -> int:
    for index, (our_token, their_token) in enumerate(zip(ours, theirs, strict=False)):
        if our_token != their_token:
            return index
    return min(len(ours), len(theirs))
