"""Spends draft tokens where their expected gain beats their cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.lookahead.proposers import LONGEST_CHAIN, Proposer

MARGIN = 1.04  # what drafts must promise over none, since costs and chances are both estimates
BATCH_SURCHARGE = 0.5  # on what drafts cost a batch: it ends with its slowest request, which gains nothing
HOPELESS = 0.85  # if only tokens surer than this could pay, looking for them is not worth the host's time
# Looking for drafts costs host time for each request, so a batch that took none waits before it looks again.
SEQUENCES_PER_REST, LONGEST_REST = 4, 8

# (sequences, the longest one's tokens, all tokens) -> tokens computed, padding included
StepSize = Callable[[int, int, int], int]


@dataclass(slots=True)
class Bid:
    """A request that could use drafts."""

    proposer: Proposer
    cached: int
    depth: int  # tokens that it may still emit after the next one
    is_drafted: bool = False  # whether the trained drafter's passes are for it too
    taken: int = 0  # how many of its proposer's offers the budget took


class Drafting(Protocol):
    """A trained drafter's part in one step."""

    def choices(self) -> dict[int, float]:
        """The seconds that so many more passes would take."""

    def run(self, passes: int) -> float:
        """Runs those, or only the first if it can stop there at no cost. Returns the seconds to count."""


class _Saving(NamedTuple):
    steps: float  # by which each token of an offer lowers the request's expected steps for a token
    tokens: int
    bid: int


def _savings(index: int, bid: Bid, break_even: float, passes: int, branches: bool) -> list[_Saving]:
    """Best first. A draft token must promise `break_even` accepted tokens."""
    savings, expected = [], 1.0
    for gain, tokens in bid.proposer.offers(bid.depth, break_even, passes, branches):
        before, expected = expected, expected + gain * tokens
        savings.append(_Saving(gain / (before * expected), tokens, index))
    return savings


class Budget:
    def __init__(
        self, costs: StepCosts, step_size: StepSize | None, max_tokens: int, *, branches: bool = True
    ) -> None:
        """The costs are those of chains. Without `branches`, they do not hold for trees."""
        self._branches = branches
        self._costs, self._step_size, self._max_tokens = costs, step_size, max_tokens
        self._seconds = [costs.of_size(size) for size in range(min(2 * max_tokens, 1024) + 1)]
        self._cheapest_tokens: dict[tuple[int, int, int], float] = {}

    def spend(
        self, bids: Sequence[Bid], lengths: Sequence[int], cached: int, drafting: Drafting | None = None
    ) -> None:
        """Minimises the requests' mean time for a token.

        Aiming at the step's tokens a second would speed up a few requests at the cost of all the others.

        lengths, cached: the new tokens so far of each sequence in the step, and all their cached tokens.
        """
        if all(bid.proposer.resting_steps for bid in bids):
            for bid in bids:
                bid.proposer.resting_steps -= 1
            return
        spent = 0.0  # seconds, on the drafter
        waiting, taken = self._best(bids, lengths, cached, 0, spent)
        while drafting and (choices := drafting.choices()):
            hoped, passes = min(
                (self._best(bids, lengths, cached, passes, spent + seconds)[0], passes)
                for passes, seconds in choices.items()
            )
            if pays := hoped < waiting:
                spent += drafting.run(passes)
            waiting, taken = self._best(bids, lengths, cached, 0, spent)  # the last offers must be real ones
            if not pays:
                break
        for bid in bids:
            bid.proposer.resting_steps = 0 if taken else min(len(lengths) // SEQUENCES_PER_REST, LONGEST_REST)
        for saving in taken:
            bids[saving.bid].taken += 1

    def _best(
        self, bids: Sequence[Bid], lengths: Sequence[int], cached: int, passes: int, drafter_seconds: float
    ) -> tuple[float, list[_Saving]]:
        """The least time until each sequence has one more token, and the offers that give it."""
        sequences, longest, tokens = len(lengths), max(lengths), sum(lengths)
        attention = cached * self._costs.first_query
        plain_cost = self._cost(sequences, longest, tokens) + attention
        cheapest = self._cheapest_token(sequences, longest, tokens)
        savings: list[_Saving] = []
        for index, bid in enumerate(bids):
            break_even = (cheapest + bid.cached * self._costs.extra_query) * sequences / plain_cost
            if break_even < HOPELESS:
                savings += _savings(index, bid, break_even, passes if bid.is_drafted else 0, self._branches)
        savings.sort(key=lambda saving: -saving.steps)  # stable, and each request's savings fall

        own_lengths, steps = [1] * len(bids), float(sequences)
        surcharge = 1 + BATCH_SURCHARGE * (1 - 1 / sequences)
        best, taken = (plain_cost + surcharge * drafter_seconds) * steps / MARGIN, 0
        for count, (saved_steps, size, index) in enumerate(savings, 1):
            own_lengths[index] += size
            tokens, longest = tokens + size, max(longest, own_lengths[index])
            if tokens > self._max_tokens:
                break
            steps -= saved_steps * size
            attention += bids[index].cached * size * self._costs.extra_query
            extra_cost = self._cost(sequences, longest, tokens) + attention - plain_cost + drafter_seconds
            waiting = (plain_cost + surcharge * extra_cost) * steps
            if waiting < best:
                best, taken = waiting, count
        return best, savings[:taken]

    def _cost(self, sequences: int, longest: int, tokens: int) -> float:
        size = self._step_size(sequences, longest, tokens) if self._step_size else tokens
        return self._seconds[size] if size < len(self._seconds) else self._costs.of_size(size)

    def _cheapest_token(self, sequences: int, longest: int, tokens: int) -> float:
        """The least that a draft token can add to this step, on average over a draft of some length."""
        key = (sequences, longest, tokens)
        if key not in self._cheapest_tokens:
            if len(self._cheapest_tokens) > 4096:
                self._cheapest_tokens.clear()
            before = self._cost(*key)
            self._cheapest_tokens[key] = min(
                (self._cost(sequences, max(longest, 1 + each), tokens + each * bids) - before) / (each * bids)
                for each in (1, 2, 3, 7, 15, LONGEST_CHAIN)
                for bids in (1, sequences)
            )
        return self._cheapest_tokens[key]
