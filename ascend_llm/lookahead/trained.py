"""What a trained drafter's guesses are worth, and how they join those of lookup in one tree."""

import logging
from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import starmap
from typing import NamedTuple

logger = logging.getLogger(__name__)

# How often a good drafter's first, second and third guess for a place is right.
PRIOR_RATES = (0.7, 0.13, 0.05)
PRIOR_TRIES, REQUEST_PRIOR_TRIES = 10.0, 8.0
CONFIDENCE_BORDERS, PRIOR_CONFIDENCE_TRIES = (0.1, 0.3, 0.6, 0.85), 12.0
# The share of old evidence that survives a new piece, and a step without one. Forgetting is what makes the
# budget try a drafter again.
MEMORY, IDLE_MEMORY, REQUEST_MEMORY = 0.995, 0.999, 0.95
SUREST = 0.98
WARN_AFTER, WARN_BELOW = 20, 0.1  # first guesses, and the share of them that is right

Path = tuple[int, ...]  # tokens below the root


class Node(NamedTuple):
    chance: float  # that it is accepted, and so all above it
    path: Path
    source: str


class Chain(NamedTuple):
    """Guesses that need no model."""

    tokens: list[int]
    chances: list[float]
    source: str

    def nodes(self, first: int = 0, scale: float = 1.0) -> list[Node]:
        return [
            Node(min(scale * self.chances[end], 1), tuple(self.tokens[: end + 1]), self.source)
            for end in range(first, len(self.tokens))
        ]


class _Rates:
    """How often the guess of each rank was right."""

    def __init__(self) -> None:
        self._hits, self._tries = [0.0] * len(PRIOR_RATES), 0.0

    def fade(self, memory: float) -> None:
        self._hits, self._tries = [hits * memory for hits in self._hits], self._tries * memory

    def add(self, rank: int | None) -> None:
        self._tries += 1
        if rank is not None and rank < len(self._hits):
            self._hits[rank] += 1

    def towards(self, prior: Sequence[float], tries: float) -> list[float]:
        return [
            (hits + tries * rate) / (self._tries + tries)
            for hits, rate in zip(self._hits, prior, strict=True)
        ]


def _kind(rank: int, confidence: float) -> Hashable:
    return rank == 0, bisect(CONFIDENCE_BORDERS, confidence)


class TrackRecord:
    """A drafter's, over all requests."""

    def __init__(self, method: str) -> None:
        self.method, self.rates = method, _Rates()
        self._hits, self._expected = defaultdict[Hashable, float](float), defaultdict[Hashable, float](float)
        self._first_tries = self._first_hits = 0
        self._has_warned = False

    def chance(self, rank: int, confidence: float) -> float:
        """Corrected by how often guesses like it were right."""
        kind, prior = _kind(rank, confidence), PRIOR_CONFIDENCE_TRIES * confidence + 1e-9
        return min(SUREST, confidence * (self._hits[kind] + prior) / (self._expected[kind] + prior))

    def add(self, confidences: Sequence[float], rank: int | None) -> None:
        """One place's guesses, and which of them was right."""
        self.rates.fade(MEMORY)
        self.rates.add(rank)
        for own_rank, confidence in enumerate(confidences):
            kind = _kind(own_rank, confidence)
            self._hits[kind] = self._hits[kind] * MEMORY + (own_rank == rank)
            self._expected[kind] = self._expected[kind] * MEMORY + confidence

    def add_first(self, *, is_right: bool) -> None:
        self._first_tries, self._first_hits = self._first_tries + 1, self._first_hits + is_right
        is_poor = self._first_tries >= WARN_AFTER and self._first_hits < WARN_BELOW * self._first_tries
        if is_poor and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Only %d of the %s drafter's %d first guesses were right, where a good one gets over half. "
                "Check that it was trained for this very model. The output is not affected.",
                self._first_hits,
                self.method,
                self._first_tries,
            )


class _Place(NamedTuple):
    """What one pass guessed, best first."""

    tokens: list[int]
    confidences: list[float]


class TrainedGuesses:
    """One request's in one step: a few for each place along `path`, which the drafter's passes followed."""

    def __init__(self, record: TrackRecord, text: Sequence[int], *, is_predictable: bool) -> None:
        """is_predictable: whether a miss is the drafter's fault, which it is not at a high temperature."""
        self._record, self._text, self._is_predictable = record, text, is_predictable
        self._rates, self._start = _Rates(), len(text)
        self._places: list[_Place] = []
        self.path: list[int] = []  # the last pass's token is chosen, but not yet followed

    def begin_step(self) -> None:
        """The text shows which of the last step's guesses were right, whether they were verified or not."""
        if not self._places:
            self._record.rates.fade(IDLE_MEMORY)
            self._rates.fade(REQUEST_MEMORY)
        outcomes = zip(self._places, self.path, self._text[self._start :], strict=False)
        for depth, (place, followed, token) in enumerate(outcomes):
            rank = place.tokens.index(token) if token in place.tokens else None
            self._rates.fade(REQUEST_MEMORY)
            self._rates.add(rank)
            if self._is_predictable:
                self._record.add(place.confidences, rank)
                if not depth:
                    self._record.add_first(is_right=rank == 0)
            if token != followed:
                break
        self._places, self.path, self._start = [], [], len(self._text)

    def add_pass(self, tokens: list[int], confidences: list[float], followed: int) -> None:
        self._places.append(_Place(tokens, confidences))
        self.path.append(followed)

    def likeliest(self, tokens: list[int], confidences: list[float], chain: Chain) -> int:
        """The token for the next pass to follow, from these guesses and the chain's."""
        chances = self._chances(_Place(tokens, confidences), chain, len(self.path), self.path)
        return max(chances, key=chances.__getitem__, default=0)

    def nodes(self, chain: Chain, passes: int, branches: bool) -> list[Node]:
        """Each after its parent, with the likeliest path first. `passes` more are imagined to be typical."""
        rates = self._rates.towards(self._record.rates.towards(PRIOR_RATES, PRIOR_TRIES), REQUEST_PRIOR_TRIES)
        trunk, others, path, above = list[Node](), list[Node](), list[int](), 1.0
        is_on_chain = True
        for depth in range(len(self._places) + passes):
            expected = chain.tokens[depth] if is_on_chain and depth < len(chain.tokens) else None
            known = 0 if expected is None else _step_chance(chain, depth)
            if depth < len(self._places):
                chances, followed = self._chances(self._places[depth], chain, depth, path), self.path[depth]
            else:
                chances = _imagined(rates, expected, known)
                followed = max(chances, key=chances.__getitem__)
            for token, chance in chances.items():
                is_chains = token == expected and known >= 0.5
                node = Node(
                    above * chance, (*path, token), chain.source if is_chains else self._record.method
                )
                (trunk if token == followed else others).append(node)
            if expected is not None and expected != followed:  # the rest of the chain hangs beside the path
                others += chain.nodes(depth + 1, above * chances[expected] / chain.chances[depth])
            is_on_chain = followed == expected
            path.append(followed)
            above *= chances.get(followed, 0)
        if is_on_chain and len(path) < len(chain.tokens):
            trunk += chain.nodes(len(path), above / chain.chances[len(path) - 1] if path else 1)
        return trunk + others if branches else trunk

    def _chances(self, place: _Place, chain: Chain, depth: int, path: list[int]) -> dict[int, float]:
        """For each token, given the path before it."""
        chances = dict(
            zip(place.tokens, starmap(self._record.chance, enumerate(place.confidences)), strict=True)
        )
        if depth < len(chain.tokens) and chain.tokens[:depth] == path:
            # A drafter sees the text too, so a short match tells little that it does not know.
            trust = _step_chance(chain, depth) ** 2
            chances = {token: (1 - trust) * chance for token, chance in chances.items()}
            chances[chain.tokens[depth]] = chances.get(chain.tokens[depth], 0) + trust
        return chances


def _imagined(rates: list[float], expected: int | None, known: float) -> dict[int, float]:
    """Negative tokens stand for those that the drafter would name. known: the `expected` one's chance."""
    if expected is None or known < rates[0]:  # a good drafter would name that one too
        chances = {-1 - rank: rate for rank, rate in enumerate(rates)}
        return chances if expected is None else chances | {expected: known**2 * (1 - rates[0])}
    return {expected: known, -1: (1 - known) * rates[0]}


def _step_chance(chain: Chain, depth: int) -> float:
    return chain.chances[depth] / (chain.chances[depth - 1] if depth else 1)
