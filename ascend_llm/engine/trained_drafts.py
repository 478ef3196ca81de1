"""Keeps a trained drafter up with the requests' texts, and runs its passes when the budget asks."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_llm.backends.step import BLANK, FIRST_USABLE
from ascend_llm.engine.cache.pages import PagePool
from ascend_llm.engine.request import Completion
from ascend_llm.engine.sampling import drafter_draw, is_greedy
from ascend_llm.lookahead.budget import Bid
from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.lookahead.proposers import AutoProposer
from ascend_llm.lookahead.trained import TrackRecord, TrainedGuesses
from ascend_llm.runtime.executor import Executor
from ascend_llm.runtime.states import Run
from ascend_llm.runtime.step_plan import DRAFT_STATES, MAX_DRAFTING, Passes
from ascend_llm.runtime.steps import Segment

USUAL_LAG = 8  # tokens that a pass has to read first, if the drafter also ran in the step before
PAYBACK_STEPS = 48  # over which reading more than that must pay, at most
PASSES_WEIGHED = 2  # at a time, on the CPU

RunPasses = Callable[[list[Segment], Passes], NDArray[np.float32]]


class TrainedDrafter:
    """What the engine knows of it between steps."""

    def __init__(
        self, executor: Executor, pages: PagePool, costs: StepCosts, most_passes: int, most_tokens: int
    ) -> None:
        traits = executor.traits
        self.pages, self.costs, self.most_passes, self.most_tokens = pages, costs, most_passes, most_tokens
        self.vocab_size, self.record = executor.model.vocab_size, TrackRecord(traits.draft_method)
        self.shift = int(traits.draft_method != "draft_model")  # a head's row t holds token t + 1
        self.stops_freely = traits.on_host and not traits.uses_graphs  # a device would wait for the host
        # The request that holds each pair of its recurrent states.
        self.owners: list[Hashable] = [None] * DRAFT_STATES if traits.draft_has_states else []
        # Weighing every number of passes takes host time for each request, so a batch on a device keeps its
        # choice for some steps.
        self.last_passes = self.steady_steps = 0


class StepDrafting:
    """The drafter reads a text only when its guesses are wanted, so it is free while they do not pay."""

    def __init__(self, drafter: TrainedDrafter, run_passes: RunPasses, bids: dict[Completion, Bid]) -> None:
        self._drafter, self._run_passes = drafter, run_passes
        self._pages, self._costs = drafter.pages, drafter.costs
        self._shift, self._owners = drafter.shift, drafter.owners
        self._passes = 0  # so far
        drafter.steady_steps = max(0, drafter.steady_steps - 1)
        self._drafted = [
            (completion, bid.proposer)
            for completion, bid in bids.items()
            if isinstance(bid.proposer, AutoProposer) and bid.depth
        ]
        for completion, proposer in self._drafted:
            is_predictable = is_greedy(completion.params) or completion.params.temperature <= 1
            proposer.trained = proposer.trained or TrainedGuesses(
                drafter.record, completion.tokens, is_predictable=is_predictable
            )
            proposer.trained.begin_step()
        if len(self._drafted) > (len(self._owners) or MAX_DRAFTING):
            self._drafted = []
        for completion, _ in self._drafted:
            bids[completion].is_drafted = True

    def choices(self) -> dict[int, float]:
        drafter, completions = self._drafter, [completion for completion, _ in self._drafted]
        if not completions:
            return {}
        most = min(drafter.most_passes, *(each.draft_depth for each in completions)) - self._passes
        if drafter.stops_freely:
            most = min(most, PASSES_WEIGHED)
        elif self._passes:
            return {}
        attention = sum(each.cached for each in completions) * self._costs.first_query
        first = later = self._costs.of_size(len(completions)) + attention
        if not self._passes:
            lags = [len(each.tokens) - self._shift - self._read_so_far(each) for each in completions]
            usual = self._costs.of_size(sum(min(lag, USUAL_LAG) for lag in lags))
            steps = min(PAYBACK_STEPS, 1 + min(each.draft_depth for each in completions) / 3)
            first = usual + (self._costs.of_size(sum(lags)) - usual) / steps + attention
        counts = range(1, most + 1)
        if drafter.steady_steps and drafter.last_passes in counts:
            counts = range(drafter.last_passes, drafter.last_passes + 1)
        return {passes: first + (passes - 1) * later for passes in counts}

    def run(self, passes: int) -> float:
        passes = 1 if self._drafter.stops_freely else passes
        seconds, completions = self.choices()[passes], [completion for completion, _ in self._drafted]
        ends = self._passes + passes
        if not all(
            self._pages.grow(each.pages, each.cached + ends, len(completions) - 1) for each in completions
        ):
            self._drafted = []
            return 0
        segments = (
            [self._guessed_segment(*pair) for pair in self._drafted]
            if self._passes
            else self._unread(completions)
        )
        if sum(len(segment.tokens) for segment in segments) > self._drafter.most_tokens:
            self._catch_up(completions, segments)
            return 0
        draws = [[drafter_draw(each, depth) for each in completions] for depth in range(self._passes, ends)]
        guesses = self._run_passes(segments, Passes(np.array(draws, np.float32)))
        if not self._passes:
            self._note_read(completions, segments)
        self._hand_out(guesses)
        self._passes = ends
        if not self._drafter.stops_freely and not self._drafter.steady_steps:
            self._drafter.last_passes, self._drafter.steady_steps = passes, len(completions)
        return seconds

    def _hand_out(self, guesses: NDArray[np.float32]) -> None:
        """A token past the target's vocabulary, or a NaN, is no guess."""
        tokens, chances = np.moveaxis(guesses, 2, 0)
        last = self._drafter.vocab_size - 1
        chances = np.where((tokens <= last) & (chances > 0), chances, 0)
        for pass_tokens, pass_chances in zip(tokens.clip(0, last).astype(int), chances, strict=True):
            for row, (_, proposer) in enumerate(self._drafted):
                own = pass_tokens[row].tolist(), pass_chances[row].tolist()
                proposer.add_pass(*own, follows_best=not self._drafter.stops_freely)

    def _read_so_far(self, completion: Completion) -> int:
        """The drafter's rows that are cached. It may have read a shared prefix for another request."""
        pages, last = completion.pages, len(completion.tokens) - self._shift - 1
        if self._owners:
            return pages.drafted if _key(completion) in self._owners and pages.drafted <= last else 0
        # A head's last row in a page holds the first token of the next page, which may have been another.
        return min(last, pages.drafted or max(0, self._pages.drafted_tokens(pages) - self._shift))

    def _unread(self, completions: Sequence[Completion]) -> list[Segment]:
        segments = []
        for completion in completions:
            start = self._read_so_far(completion)
            segment = Segment(
                completion.tokens[start + self._shift :], start, completion.pages, completion.request.rope, 1
            )
            if self._owners:
                if not start:
                    completion.pages.drafted = 0
                state = self._state_of(completion)
                segment.runs = [Run(state if start else BLANK, state, len(segment.tokens))]
            segments.append(segment)
        return segments

    def _guessed_segment(self, completion: Completion, proposer: AutoProposer) -> Segment:
        assert proposer.trained is not None
        cached = completion.pages.drafted + self._passes - 1
        segment = Segment(proposer.trained.path[-1:], cached, completion.pages, completion.request.rope, 1)
        if self._owners:
            state = self._state_of(completion)
            segment.runs = [Run(state + (self._passes > 1), state + 1, 1)]
        return segment

    def _catch_up(self, completions: Sequence[Completion], segments: list[Segment]) -> None:
        """Reads as much as a step may hold of the longest text, and leaves guessing to a later step."""
        completion, segment = max(
            zip(completions, segments, strict=True), key=lambda pair: len(pair[1].tokens)
        )
        segment.tokens, segment.logit_count = segment.tokens[:-1][: self._drafter.most_tokens], 0
        segment.runs = [run._replace(tokens=len(segment.tokens)) for run in segment.runs]
        if segment.tokens:
            self._run_passes([segment], Passes(np.empty((0, 1, 3), np.float32)))
            self._note_read([completion], [segment])
        self._drafted = []

    def _note_read(self, completions: Sequence[Completion], segments: list[Segment]) -> None:
        for completion, segment in zip(completions, segments, strict=True):
            self._pages.note_drafted(completion.pages, segment.cached + len(segment.tokens))

    def _state_of(self, completion: Completion) -> int:
        """The first slot of its pair."""
        if _key(completion) not in self._owners:
            needed = {_key(each) for each, _ in self._drafted}
            free = next(index for index, owner in enumerate(self._owners) if owner not in needed)
            self._owners[free] = _key(completion)
        return FIRST_USABLE + 2 * self._owners.index(_key(completion))


def _key(completion: Completion) -> Hashable:
    return completion.request.id, completion.index
