"""Hands out the slots of recurrent states, and saves states from which later requests can resume.

A state cannot be cut back, so a prefix can be reused only up to a place where a state was saved. Those places
are ends of pages, and a saved state is known by its page's entry in the prefix cache. Saving copies nothing:
the request leaves its slot behind, and its next run writes to another.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_llm.backends.step import BLANK, FIRST_USABLE
from ascend_llm.runtime.states import Commit, Run

GUESSES = (2, 8, 32, 128)  # pages before a prompt's end, where the next prompt may part from it


class StateCounts(NamedTuple):
    running: int
    saved: int
    log_rows: int

    @property
    def slots(self) -> int:
        return self.running + self.saved


@dataclass
class HeldState:
    """A running completion's."""

    slot: int = BLANK  # where its next run reads
    owns_slot: bool = False  # otherwise it is the blank one, or a saved state
    save_points: dict[int, bool] = field(default_factory=dict)  # position: whether it is only a guess
    # Once it decodes, it keeps its state at the last end of a page, which is saved when it leaves.
    decodes_from: int = 0
    checkpoint: int | None = None
    checkpoint_position: int = 0
    # Its part in the step that was planned last.
    runs: list[Run] = field(default_factory=list)
    log_rows: range = range(0)


class StatePool:
    """Checkpoints count as saved states, and may take half of that budget. The lowest free slot goes first,
    so host memory is touched only as far as it was ever needed.

    A `lineage` is that of the completion's pages: entry n stands for its first n pages.
    """

    def __init__(self, counts: StateCounts, page_size: int, end_tokens: Container[int]) -> None:
        self.counts, self._page_size, self._end_tokens = counts, page_size, end_tokens
        self.reset()

    def reset(self) -> None:
        self._free = list(range(FIRST_USABLE, FIRST_USABLE + self.counts.slots))
        self._saved: OrderedDict[Hashable, int] = OrderedDict()  # slots, the next to be evicted first
        self._checkpoints = 0
        self.begin_step()

    def begin_step(self) -> None:
        self._in_step: set[int] = set()  # saved slots that the step reads, and so must not write
        self._used_log_rows = 0

    def resumable_pages(self, lineage: Sequence[Hashable]) -> int:
        return next((pages for pages in range(len(lineage) - 1, 0, -1) if lineage[pages] in self._saved), 0)

    def start(self, tokens: Sequence[int], lineage: Sequence[Hashable], matched: int) -> HeldState:
        """For a completion that resumes at the end of `lineage`, after `matched` tokens had cached pages."""
        size, last = self._page_size, len(tokens) - 1
        # Chats share a system prompt, and the next turn's template may rewrite the last answer's start.
        turn_ends = [
            position + 1 for position, token in enumerate(tokens[:last]) if token in self._end_tokens
        ]
        likely = [*turn_ends[:1], *turn_ends[-1:], matched, last]
        points = {last - pages * size: True for pages in GUESSES} | dict.fromkeys(likely, False)
        held = HeldState(decodes_from=len(tokens))
        for position, is_guess in sorted(points.items(), key=lambda point: not point[1]):
            if position >= size:
                held.save_points[position - position % size] = is_guess
        wanted = [position // size for position, is_guess in held.save_points.items() if not is_guess]
        for pages in (len(lineage) - 1, *wanted):
            if pages < len(lineage) and lineage[pages] in self._saved:
                self._saved.move_to_end(lineage[pages])
        if len(lineage) > 1:
            held.slot = self._saved[lineage[-1]]
            self._in_step.add(held.slot)
        return held

    def plan_runs(self, held: HeldState, lineage: Sequence[Hashable], start: int, end: int) -> None:
        """For the tokens from position `start` up to `end`, whose pages have been published."""
        cuts = sorted(position for position in held.save_points if start < position < end)
        held.runs, held.log_rows = [], range(0)
        for first, stop in itertools.pairwise([start, *cuts, end]):
            source = held.slot
            held.slot, held.owns_slot = self._next_slot(held, lineage, first), True
            if held.runs and held.slot == source:
                held.runs[-1] = held.runs[-1]._replace(tokens=held.runs[-1].tokens + stop - first)
            else:
                held.runs.append(Run(source, held.slot, stop - first))

    def take_log_rows(self, held: HeldState, drafts: int) -> bool:
        if self._used_log_rows + drafts > self.counts.log_rows:
            return False
        first = FIRST_USABLE + self._used_log_rows
        held.log_rows = range(first, first + drafts)
        self._used_log_rows += drafts
        return True

    def accept(self, held: HeldState, position: int, nodes: Sequence[int]) -> list[Commit]:
        """The state is at `position`, after the root of a tree, of which these nodes were accepted.

        The last commit advances the state itself. One before it makes a checkpoint.
        """
        rows = [held.log_rows[node - 1] for node in nodes]
        if not rows:
            return []
        commits = [Commit(held.slot, held.slot, rows)]
        # An end of a page at the last node is left to the next run.
        page_end = (position + len(rows) - 1) // self._page_size * self._page_size
        if page_end >= position and (checkpoint := self._checkpoint_slot(held)):
            held.checkpoint_position = page_end
            commits.insert(0, Commit(held.slot, checkpoint, rows[: page_end - position]))
        return commits

    def release(self, held: HeldState, lineage: Sequence[Hashable]) -> None:
        """Saves its checkpoint, if `lineage` reaches that far."""
        if held.owns_slot:
            heapq.heappush(self._free, held.slot)
        if held.checkpoint:
            self._checkpoints -= 1
            pages = held.checkpoint_position // self._page_size
            if pages < len(lineage) and lineage[pages] not in self._saved:
                self._saved[lineage[pages]] = held.checkpoint
            else:
                heapq.heappush(self._free, held.checkpoint)

    def discard(self, held: HeldState, lineage: Sequence[Hashable]) -> None:
        """Releases a state that is not to be trusted, and forgets all that it passed through."""
        self.release(held, ())
        for entry in lineage:
            if entry in self._saved:
                heapq.heappush(self._free, self._saved.pop(entry))

    def _next_slot(self, held: HeldState, lineage: Sequence[Hashable], position: int) -> int:
        """The target of a run that starts at `position`."""
        if not held.owns_slot:
            return heapq.heappop(self._free)
        if position in held.save_points and self._save(held, lineage, position):
            return heapq.heappop(self._free)
        is_page_end = position >= held.decodes_from and position % self._page_size == 0
        if is_page_end and (slot := self._checkpoint_slot(held)):
            held.checkpoint, held.checkpoint_position = held.slot, position
            return slot
        return held.slot

    def _save(self, held: HeldState, lineage: Sequence[Hashable], position: int) -> bool:
        pages, is_guess = position // self._page_size, held.save_points[position]
        if pages >= len(lineage) or lineage[pages] in self._saved:
            return False
        if not (2 * self._budget_used < self.counts.saved if is_guess else self._make_room()):
            return False
        self._saved[lineage[pages]] = held.slot
        self._saved.move_to_end(lineage[pages], last=not is_guess)
        self._in_step.add(held.slot)
        return True

    def _checkpoint_slot(self, held: HeldState) -> int | None:
        if held.checkpoint is None and self._checkpoints < self.counts.saved // 2 and self._make_room():
            held.checkpoint = heapq.heappop(self._free)
            self._checkpoints += 1
        return held.checkpoint

    @property
    def _budget_used(self) -> int:
        return len(self._saved) + self._checkpoints

    def _make_room(self) -> bool:
        """For one more saved state."""
        if self._budget_used < self.counts.saved:
            return True
        for entry, slot in self._saved.items():
            if slot not in self._in_step:
                heapq.heappush(self._free, self._saved.pop(entry))
                return True
        return False
