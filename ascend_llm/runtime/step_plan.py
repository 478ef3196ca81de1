"""What the engine asks of a step, and what it gets back. These are the same in one process and over ranks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.runtime.states import Commit
from ascend_llm.runtime.steps import Segment

# `LLM.forward` has pages apart from the engine's, because its caller's cache cannot be preempted.
CacheName = Literal["engine", "forward"]


@dataclass
class StepPlan:
    """An executor moves slots, clears pages, commits drafts, runs the segments and samples, in that order."""

    cache: CacheName
    segments: list[Segment] = field(default_factory=list)
    sampling: SamplingBatch | None = None  # None if nothing is to be drawn or scored
    moves: list[tuple[int, int]] = field(default_factory=list)  # slots, from and to
    clears: list[int] = field(default_factory=list)  # pages
    returns_logits: bool = False
    # Only for a device's graphs: each segment's one token is what the step before draws for the same row.
    # So this plan can be made and submitted while that step runs.
    follows: bool = False
    commits: list[Commit] = field(default_factory=list)


@dataclass
class StepOutput:
    sampled: Sampled = field(default_factory=lambda: Sampled([], [], None, None))
    logits: Tensor | None = None  # [rows, vocab_size], valid until the next step


class StepResult:
    """A step that has been started. The host is free until it calls `wait`, which it must do before it
    submits the next step, unless that one `follows`."""

    def __init__(self, finish: Callable[[], StepOutput]) -> None:
        self.wait = functools.cache(finish)
