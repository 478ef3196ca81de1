"""How a step moves recurrent states from slot to slot, and the arrays in which a backend is told of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_llm.backends.step import BLANK, SPARE, PackedRun
from ascend_llm.models.config import ModelConfig


class Run(NamedTuple):
    """The state in slot `source` takes a segment's next `tokens`, and is written to slot `target`."""

    source: int
    target: int
    tokens: int


class Commit(NamedTuple):
    """The state in slot `source` takes drafts that the last step logged, and is written to slot `target`."""

    source: int
    target: int
    log_rows: list[int]


def unkept_runs(model: ModelConfig, tokens: int) -> list[Run]:
    """For a segment that no later step continues."""
    return [Run(BLANK, SPARE, tokens)] if model.has_states else []


class RunPacker:
    """Takes a step's segments in order, and gathers the fields of its `StateStep`."""

    def __init__(self) -> None:
        self.runs: list[PackedRun] = []
        self.parents: list[int] = []
        self.log_rows: list[int] = []
        self._last_tokens: dict[int, int] = {}  # for each slot that the step has written so far

    def add(
        self, runs: Sequence[Run], length: int, mask: NDArray[np.bool_] | None, log_rows: Sequence[int]
    ) -> None:
        """The tokens that the runs leave over are drafts. Those without a log row get the spare one."""
        first, kept = len(self.parents), sum(run.tokens for run in runs)
        for run in runs:
            start = len(self.parents)
            parent = self._last_tokens.get(run.source, -1 - len(self.runs))
            self.parents += [parent, *range(start, start + run.tokens - 1)]
            self._last_tokens[run.target] = len(self.parents) - 1
            self.runs.append(PackedRun(run.source, run.target, start, run.tokens, 0))
        self.runs[-1] = self.runs[-1]._replace(drafts=length - kept)
        if mask is None:
            self.parents += range(first + kept - 1, first + length - 1)
        else:  # a node's parent is the last of its ancestors
            self.parents += (first + (np.tril(mask[kept:], kept - 1) * np.arange(length)).max(1)).tolist()
        self.log_rows += [*[SPARE] * kept, *log_rows, *[SPARE] * (length - kept - len(log_rows))]


def pack_commits(commits: Sequence[Commit], count: int = 0, width: int = 1) -> NDArray[np.int32]:
    """As `Backend.commit_drafts` takes them, padded to at least `count` commits of `width` drafts."""
    width = max([width, *(len(commit.log_rows) for commit in commits)])
    packed = np.full((max(count, len(commits)), 3 + width), BLANK, np.int32)
    packed[:, 1:3] = SPARE, 0
    for row, (source, target, log_rows) in zip(packed, commits, strict=False):
        row[: 3 + len(log_rows)] = source, target, len(log_rows), *log_rows
    return packed
