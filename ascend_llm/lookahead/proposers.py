"""Whatever makes a request's drafts, and the two proposers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, Protocol

from ascend_llm.lookahead.config import LookaheadConfig, LookaheadSetting
from ascend_llm.lookahead.jacobi import JacobiDrafter
from ascend_llm.lookahead.lookup import Lookup
from ascend_llm.lookahead.trained import Chain, Node, TrainedGuesses
from ascend_llm.lookahead.tree import DraftTree

LONGEST_CHAIN = 31
LEAST_CHANCE = 0.05  # a guess that is less likely is never offered
AUTO_WINDOW = LookaheadConfig(window=3, ngram=3, guesses=2)
WINDOW_TOKENS = AUTO_WINDOW.max_draft_len
# Tokens a step that the window adds to lookup, before a request has shown its own.
PRIOR_WINDOW_GAIN = 0.1
PRIOR_WINDOW_STEPS = 24


class Offer(NamedTuple):
    """Draft tokens that the budget takes all together or not at all."""

    gain: float  # accepted tokens to expect for each of them
    tokens: int


class Guide(Protocol):
    """What a request's grammar knows of its next tokens."""

    def forced_tokens(self, limit: int) -> tuple[list[int], list[float]]:
        """With the chance that each is accepted."""

    def count_possible(self, chain: list[int]) -> int: ...


class Proposer(ABC):
    """One request's source of drafts. A wrong guess costs time, and never changes the output."""

    # Tokens that the scheduler sets aside for it in every step, the root included. If this is None, it
    # makes offers, and drafts only what the budget takes.
    reserved_tokens: int | None = None
    max_accepted: int | None = None  # guesses in one step
    resting_steps = 0  # until the budget asks it for offers again

    def offers(self, depth: int, least_gain: float, passes: int = 0, branches: bool = True) -> list[Offer]:
        """Best first, each after any that it depends on. The request may emit `depth` guessed tokens.

        With `passes`, it is what to expect after so many more passes of a trained drafter. Without
        `branches`, the offers must make one chain.
        """
        return []

    @abstractmethod
    def propose(self, tree: DraftTree, taken: int) -> None:
        """Adds its reserved tokens, or the first `taken` of its last offers."""

    @abstractmethod
    def learn(self, tree: DraftTree, accepted: Sequence[int], argmax: Sequence[int]) -> None:
        """After the step: the accepted nodes, and the model's likeliest token after each node."""


def new_proposer(
    setting: LookaheadSetting, text: Sequence[int], guide: Guide | None = None
) -> Proposer | None:
    """text: the request's own list of tokens, which grows."""
    if isinstance(setting, LookaheadConfig):
        return JacobiProposer(setting, text, guide)
    return AutoProposer(text, guide) if setting else None


class JacobiProposer(Proposer):
    """The whole lookahead window and every candidate n-gram, in every step in which no token is forced."""

    def __init__(self, config: LookaheadConfig, text: Sequence[int], guide: Guide | None = None) -> None:
        self._guide, self._forced = guide, list[int]()
        self.reserved_tokens = config.max_tokens_per_step
        self.max_accepted = config.max_accepted_draft_len
        self._config, self._text, self._fed = config, text, 0
        self._jacobi: JacobiDrafter | None = None

    def propose(self, tree: DraftTree, taken: int = 0) -> None:
        if self._guide:
            self._forced, _ = self._guide.forced_tokens(self._config.max_accepted_draft_len)
        if self._forced:
            tree.add_branch(self._forced, source="grammar")
            return
        if self._jacobi is None:
            self._jacobi = JacobiDrafter(self._config, self._text)
        else:
            self._jacobi.feed(self._text[self._fed :])
        self._fed = len(self._text)
        self._jacobi.add_window(tree)
        self._jacobi.add_candidates(tree)

    def learn(self, tree: DraftTree, accepted: Sequence[int], argmax: Sequence[int]) -> None:
        if self._jacobi and not self._forced:
            self._jacobi.advance_window(tree, argmax)


class AutoProposer(Proposer):
    """Offers a small lookahead window, and token by token a tree: a chain that is forced or found by n-gram
    lookup, joined with any trained drafter's guesses."""

    def __init__(self, text: Sequence[int], guide: Guide | None = None) -> None:
        self.lookup, self._text, self._guide = Lookup(text), text, guide
        self.trained: TrainedGuesses | None = None
        self._window = JacobiProposer(AUTO_WINDOW, text)
        self._window_steps = self._window_accepted = 0
        self._first_window_node: int | None = None
        self._chain, self._chain_asked = Chain([], [], ""), (0, 0, 0.0)
        self._nodes: list[Node] = []
        self._offered: list[int | None] = []  # an index of a node, or None for the window

    def offers(self, depth: int, least_gain: float, passes: int = 0, branches: bool = True) -> list[Offer]:
        least_chance = max(LEAST_CHANCE, least_gain)
        chain = self._find_chain(min(depth, LONGEST_CHAIN), least_chance)
        self._nodes = nodes = self.trained.nodes(chain, passes, branches) if self.trained else chain.nodes()
        worthy = (
            i for i, node in enumerate(nodes) if node.chance >= least_chance and len(node.path) <= depth
        )
        order = sorted(worthy, key=lambda index: -nodes[index].chance)[:LONGEST_CHAIN]
        offers = [Offer(nodes[index].chance, 1) for index in order]
        self._offered = [*order]
        earned = self._window_accepted + PRIOR_WINDOW_GAIN * PRIOR_WINDOW_STEPS
        window_gain = earned / (self._window_steps + PRIOR_WINDOW_STEPS) / WINDOW_TOKENS
        is_drafted = self.trained and (passes or self.trained.path)
        if depth and branches and window_gain > least_gain and not is_drafted:
            place = sum(offer.gain >= window_gain for offer in offers)
            offers.insert(place, Offer(window_gain, WINDOW_TOKENS))
            self._offered.insert(place, None)
        return offers

    def add_pass(self, tokens: list[int], confidences: list[float], *, follows_best: bool) -> None:
        """A trained drafter's guesses. follows_best: whether its next pass has already taken the first."""
        assert self.trained is not None
        path, best = self.trained.path, tokens[0]
        if guide := self._guide:
            possible = [guide.count_possible([*path, token]) > len(path) for token in tokens]
            left = 1 - sum(share for share, is_ok in zip(confidences, possible, strict=True) if not is_ok)
            tokens = list(compress(tokens, possible))
            confidences = [min(1, share / max(left, 1e-3)) for share in compress(confidences, possible)]
        if not follows_best:
            best = self.trained.likeliest(tokens, confidences, self._chain)
        self.trained.add_pass(tokens, confidences, best)

    def _find_chain(self, limit: int, least_chance: float) -> Chain:
        if self._chain_asked != (asked := (len(self._text), limit, least_chance)):
            self._chain_asked = asked
            if self._guide and (forced := self._guide.forced_tokens(limit))[0]:
                self._chain = Chain(*forced, "grammar")
            else:
                tokens, chances = self.lookup.draft(limit, least_chance)
                count = self._guide.count_possible(tokens) if self._guide else len(tokens)
                self._chain = Chain(tokens[:count], chances[:count], "lookup")
        return self._chain

    def propose(self, tree: DraftTree, taken: int) -> None:
        chosen = self._offered[:taken]
        # In the nodes' own order, the likeliest path lies where it stays if it is accepted.
        for index in sorted(index for index in chosen if index is not None):
            tree.add_branch(self._nodes[index].path, source=self._nodes[index].source)
        self._first_window_node = None
        if None in chosen:
            self._first_window_node = len(tree)
            self._window.propose(tree)

    def learn(self, tree: DraftTree, accepted: Sequence[int], argmax: Sequence[int]) -> None:
        if self._first_window_node is not None:
            self._window_steps += 1
            self._window_accepted += sum(node >= self._first_window_node for node in accepted)
            self._window.learn(tree, accepted, argmax)
            self._first_window_node = None
