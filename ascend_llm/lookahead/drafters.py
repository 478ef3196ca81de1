"""Each request's sources of drafts, and what they have earned."""

from collections.abc import Sequence

from ascend_llm.lookahead.config import LookaheadConfig
from ascend_llm.lookahead.jacobi import JacobiDrafter
from ascend_llm.lookahead.lookup import Lookup
from ascend_llm.lookahead.tree import DraftTree

AUTO_WINDOW = LookaheadConfig(window=3, ngram=3, guesses=2)
# Tokens a step that the window adds to lookup, before a request has shown its own.
PRIOR_WINDOW_GAIN = 0.1
PRIOR_WINDOW_STEPS = 24


class FixedDrafter:
    """The whole window and every candidate, in every step."""

    def __init__(self, config: LookaheadConfig, text: Sequence[int]) -> None:
        """text: the request's own list, which grows."""
        self.config, self._text, self._fed = config, text, 0
        self._jacobi: JacobiDrafter | None = None

    def add_to(self, tree: DraftTree) -> None:
        if self._jacobi is None:
            self._jacobi = JacobiDrafter(self.config, self._text)
        else:
            self._jacobi.feed(self._text[self._fed :])
        self._fed = len(self._text)
        self._jacobi.add_window(tree)
        self._jacobi.add_candidates(tree)

    @property
    def max_moves(self) -> int:
        return self.config.max_accepted_draft_len

    def learn(self, tree: DraftTree, accepted: Sequence[int], argmax: Sequence[int]) -> None:
        if self._jacobi:
            self._jacobi.advance_window(tree, argmax)


class AutoDrafter:
    """A chain by lookup and a small window, each used as far as the budget says."""

    max_moves = None

    def __init__(self, text: Sequence[int]) -> None:
        self.lookup = Lookup(text)
        self.rest = 0  # steps until the budget asks again
        self._window = FixedDrafter(AUTO_WINDOW, text)
        self._window_steps = self._window_tokens = 0
        self._first_window_node: int | None = None

    @property
    def window_gain(self) -> float:
        earned = self._window_tokens + PRIOR_WINDOW_GAIN * PRIOR_WINDOW_STEPS
        return earned / (self._window_steps + PRIOR_WINDOW_STEPS)

    def add_to(self, tree: DraftTree, chain: Sequence[int], *, window: bool) -> None:
        tree.add_branch(chain)
        self._first_window_node = len(tree) if window else None
        if window:
            self._window.add_to(tree)

    def learn(self, tree: DraftTree, accepted: Sequence[int], argmax: Sequence[int]) -> None:
        if self._first_window_node is not None:
            self._window_steps += 1
            self._window_tokens += sum(node >= self._first_window_node for node in accepted)
            self._window.learn(tree, accepted, argmax)
            self._first_window_node = None
