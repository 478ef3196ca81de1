"""Spends draft tokens where their expected gain beats their cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.lookahead.drafters import AUTO_WINDOW, AutoDrafter

LONGEST_CHAIN = 31
MARGIN = 1.04  # what drafts must promise over none, since costs and chances are both estimates
BATCH_MARGIN = 0.1  # a batch ends with its slowest request, so speeding up a few is worth less than it seems
HOPELESS = 0.85  # if only tokens surer than this could pay, looking for them is not worth the host's time
WINDOW_TOKENS = AUTO_WINDOW.max_draft_len

# (sequences, the longest one's tokens, all tokens) -> tokens computed, padding included
StepSize = Callable[[int, int, int], int]


@dataclass(slots=True)
class Bid:
    """A request that could use drafts. The budget fills in the last two fields."""

    drafter: AutoDrafter
    cached: int
    depth: int  # tokens that it may still emit after the next one
    chain: list[int] = field(default_factory=list)
    window: bool = False


class Budget:
    def __init__(self, costs: StepCosts, step_size: StepSize | None, max_tokens: int) -> None:
        self._costs, self._step_size, self._max_tokens = costs, step_size, max_tokens
        self._seconds = [costs.of_size(size) for size in range(min(2 * max_tokens, 1024) + 1)]
        self._cheapest_tokens: dict[tuple[int, int, int], float] = {}

    def spend(self, bids: Sequence[Bid], lengths: Sequence[int], cached: int) -> None:
        """Maximises the step's expected tokens a second.

        lengths, cached: the new tokens so far of each sequence in the step, and all their cached tokens.
        """
        sequences, longest, tokens = len(lengths), max(lengths), sum(lengths)
        attention = cached * self._costs.first_query
        plain_rate = sequences / (self._cost(sequences, longest, tokens) + attention)
        cheapest = self._cheapest_token(sequences, longest, tokens)
        offers: list[tuple[float, int, int | None]] = []  # gain for each token, bid, token (None: the window)
        for index, bid in enumerate(bids):
            least = max(0.05, (cheapest + bid.cached * self._costs.extra_query) * plain_rate)
            if least < HOPELESS:
                chain, chances = bid.drafter.lookup.draft(min(bid.depth, LONGEST_CHAIN), least)
                offers += zip(chances, [index] * len(chain), chain, strict=True)
                gain = bid.drafter.window_gain / WINDOW_TOKENS
                if bid.depth and gain > (cheapest + bid.cached * self._costs.extra_query) * plain_rate:
                    offers.append((gain, index, None))
        offers.sort(key=lambda offer: -offer[0])  # stable, and chances fall along a chain

        own_lengths, expected = [1] * len(bids), float(sequences)
        best_rate, taken = plain_rate * (MARGIN + BATCH_MARGIN * (1 - 1 / sequences)), 0
        for count, (gain, index, token) in enumerate(offers, 1):
            size = WINDOW_TOKENS if token is None else 1
            own_lengths[index] += size
            tokens, longest = tokens + size, max(longest, own_lengths[index])
            if tokens > self._max_tokens:
                break
            expected += gain * size
            attention += bids[index].cached * size * self._costs.extra_query
            rate = expected / (self._cost(sequences, longest, tokens) + attention)
            if rate > best_rate:
                best_rate, taken = rate, count
        for _, index, token in offers[:taken]:
            if token is None:
                bids[index].window = True
            else:
                bids[index].chain.append(token)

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
