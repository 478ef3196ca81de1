"""One request's source of lookahead drafts: its Jacobi window and its n-gram pool."""

from collections.abc import Iterable, Sequence
from random import Random

from ascend_llm.lookahead.config import LookaheadConfig
from ascend_llm.lookahead.pool import NgramPool, Tail
from ascend_llm.lookahead.tree import ROOT, DraftTree
from ascend_llm.lookahead.window import JacobiWindow


class JacobiDrafter:
    """Guesses what follows a request's text. A step may use the window, the candidates, both or neither:

        tree = DraftTree(drafter.root_token)
        drafter.add_window(tree)
        drafter.add_candidates(tree)
        ...                                   # run the model on the tree, and verify it
        drafter.advance_window(tree, argmax)
        drafter.feed(emitted)                 # last, so that real text outlives the window's guesses

    Only construction takes time that depends on the length of the text.
    """

    __slots__ = ("_last_nodes", "_recent", "_window_tree", "config", "pool", "window")

    def __init__(self, config: LookaheadConfig, text: Sequence[int], seed: int = 0) -> None:
        """text: the prompt and whatever has been emitted so far; at least one token."""
        self.config = config
        self.pool = NgramPool(config.guesses)
        self.window = JacobiWindow(config.window, config.ngram, text, Random(seed))
        self._recent: tuple[int, ...] = ()  # the text's last n-gram, or all of a shorter text
        self._window_tree: DraftTree | None = None
        self._last_nodes: list[int | None] = []
        self.feed(text)

    @property
    def root_token(self) -> int:
        """The last token of the text."""
        return self._recent[-1]

    def add_window(self, tree: DraftTree) -> None:
        self._window_tree = tree
        self._last_nodes = self.window.add_to(tree)

    def candidates(self) -> tuple[Tail, ...]:
        """Up to `guesses` continuations of the root, each of `ngram - 1` tokens, oldest first."""
        return self.pool.lookup(self._recent[-1])

    def add_candidates(self, tree: DraftTree) -> None:
        for candidate in self.candidates():
            tree.add_branch(candidate)

    def advance_window(self, tree: DraftTree, argmax: Sequence[int]) -> None:
        """Move the window one column, given the model's likeliest token after each node of `tree`.

        Does nothing unless the window was last added to this very tree, so a step may leave the window out,
        and a draft may be thrown away unverified.
        """
        if tree is self._window_tree:
            self._window_tree = None
            self.window.advance(tree.tokens[ROOT], self._last_nodes, argmax, self.pool)

    def feed(self, tokens: Iterable[int]) -> None:
        """Append tokens to the text, and pool the n-gram that ends at each."""
        recent, ngram, insert = self._recent, self.config.ngram, self.pool.insert
        for token in tokens:
            recent = (*recent, token)[-ngram:]
            if len(recent) == ngram:
                insert(recent[0], recent[1:])
        self._recent = recent
