"""What the engine asks of a step, and what it gets back. These are the same in one process and over ranks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.runtime.states import Commit
from ascend_llm.runtime.steps import Segment

# `LLM.forward` has pages apart from the engine's, because its caller's cache cannot be preempted.
CacheName = Literal["engine", "forward"]

GUESSES = 4  # that a trained drafter makes for each sequence in a pass
MAX_DRAFTING = 64  # sequences in a pass
DRAFT_STATES = 8  # sequences for which a recurrent drafter has two states: after the text, and after guesses


@dataclass(frozen=True)
class Passes:
    """Of a trained drafter. The first reads the segments, and each other the best guess before it.

    With no passes, the drafter reads the segments and guesses nothing.
    """

    draws: NDArray[np.float32]  # [passes, segments, 3], as `best_guesses` takes them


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
    passes: Passes | None = None  # if given, the segments are for the drafter


@dataclass
class StepOutput:
    sampled: Sampled = field(default_factory=lambda: Sampled([], [], None, None))
    logits: Tensor | None = None  # [rows, vocab_size], valid until the next step
    # [passes, segments, 2, GUESSES]: tokens and chances, best first
    guesses: NDArray[np.float32] | None = None


class StepResult:
    """A step that has been started. The host is free until it calls `wait`, which it must do before it
    submits the next step, unless that one `follows`."""

    def __init__(self, finish: Callable[[], StepOutput]) -> None:
        self.wait = functools.cache(finish)
