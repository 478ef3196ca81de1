"""Faults of the kinds that other engines have shipped, planted in a running `LLM`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

from ascend_llm import LLM
from ascend_llm.api.llm import engine_of
from ascend_llm.engine.request import Completion
from ascend_llm.models.rope import Rope
from ascend_llm.runtime.step_plan import StepPlan
from ascend_llm.runtime.steps import Segment


class Moved(Rope):
    """Turns each token as if it stood somewhere else."""

    def __init__(self, rope: Rope, move: Callable[[int], int]) -> None:
        super().__init__(rope.frequencies, rope.magnitude)
        self._move = move

    def cos_sin(self, positions: list[int]) -> np.ndarray:
        return super().cos_sin(list(map(self._move, positions)))


def moved(segment: Segment, move: Callable[[int], int]) -> Segment:
    return replace(segment, rope=Moved(segment.rope, move))


def is_decode(segment: Segment, completion: Completion) -> bool:
    return segment.cached >= completion.prompt_length


def doubled_positions(segment: Segment, *_: object) -> Segment:
    return moved(segment, lambda at: 2 * at)


def positions_wrap(segment: Segment, *_: object) -> Segment:
    return moved(segment, lambda at: at % 128)


def second_chunk_starts_at_zero(segment: Segment, *_: object) -> Segment:
    return moved(segment, lambda at: at % 512)


def stale_position(segment: Segment, completion: Completion, _: StepPlan) -> Segment:
    return moved(segment, lambda at: 0) if is_decode(segment, completion) else segment


def short_page_table(segment: Segment, completion: Completion, _: StepPlan) -> Segment:
    """Past 64 tokens, decoding reads its last full page in place of all earlier ones."""
    if not is_decode(segment, completion) or segment.cached < 64:
        return segment
    full = segment.cached // 16
    return replace(segment, pages=[segment.pages[full - 1]] * full + segment.pages[full:])


def first_rows_positions(segment: Segment, _: Completion, plan: StepPlan) -> Segment:
    time.sleep(0.001)  # so that a tiny model's requests overlap
    return segment if segment is plan.segments[0] else moved(segment, lambda at: plan.segments[0].cached)


def restarts_after_the_prefix(segment: Segment, completion: Completion, _: StepPlan) -> Segment:
    return moved(segment, lambda at: at - completion.reused_tokens)


def race(segment: Segment, completion: Completion, _: StepPlan) -> Segment:
    generator = np.random.default_rng([completion.request.id, segment.cached])
    return moved(segment, lambda at: int(generator.integers(50)))


def setting(column: int, value: float) -> Callable[[Segment, Completion, StepPlan], Segment]:
    def ignore(segment: Segment, _: Completion, plan: StepPlan) -> Segment:
        if plan.sampling:
            settings = plan.sampling.settings
            settings[settings[:, 0] > 0, column] = value
        return segment

    return ignore


class Fault(NamedTuple):
    change: Callable[[Segment, Completion, StepPlan], Segment]
    condition: str
    from_position: int | None = None

    @property
    def length(self) -> int:
        """Of a prompt that is long enough to show it."""
        return (self.from_position or 0) + 64


FAULTS = {
    "positions are doubled": Fault(doubled_positions, "prefill"),
    "positions wrap at 128": Fault(positions_wrap, "prefill", 128),
    "the second chunk starts at 0": Fault(second_chunk_starts_at_zero, "prefill", 512),
    "decode has a stale position": Fault(stale_position, "decode"),
    "decode's page table ends at 64": Fault(short_page_table, "decode", 64),
    "a batch shares its first row's position": Fault(first_rows_positions, "batch"),
    "positions restart after a cached prefix": Fault(restarts_after_the_prefix, "repeated prefix"),
    "positions are read before they are written": Fault(race, "run to run"),
    "temperature is ignored": Fault(setting(0, 1), "sampler"),
    "top_p is ignored": Fault(setting(2, 1), "sampler"),
}


@contextlib.contextmanager
def planted(llm: LLM, fault: Fault) -> Iterator[None]:
    engine = engine_of(llm)
    submit = engine.executor.submit

    def faulty(plan: StepPlan) -> object:
        owners = {each.pages[-1]: each for each in engine._loop.scheduler.running if each.pages}
        segments = [fault.change(segment, owners[segment.pages[-1]], plan) for segment in plan.segments]
        return submit(replace(plan, segments=segments))

    llm.reset_prefix_cache()
    with mock.patch.object(engine.executor, "submit", faulty):
        yield
