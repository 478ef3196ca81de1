"""One step's guesses as a trie, and the walk that verifies them."""

import sys
from collections.abc import Container, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

ROOT = 0


class DraftTree:
    """The last emitted token (the root, node 0) and the continuations guessed for it.

    A node is an index into `tokens`, `parents` and `offsets`. Nodes keep the order they were added in, so a
    parent comes before its children. A node's position is the root's plus its offset, which is its depth.
    Nodes deeper than `max_offset` are dropped, which keeps a draft inside the context and the token budget.
    """

    __slots__ = ("_children", "_max_offset", "offsets", "parents", "sources", "tokens")

    def __init__(self, root_token: int, max_offset: int | None = None) -> None:
        self.tokens = [root_token]
        self.parents = [-1]
        self.offsets = [0]
        self.sources = [""]  # the proposer that each node came from
        self._max_offset = sys.maxsize if max_offset is None else max_offset
        self._children: dict[tuple[int, int], int] = {}  # (parent, token) -> node

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_chain(self) -> bool:
        """Whether no node has two children, so that a causal mask will do. True of the root alone."""
        return self.offsets[-1] == len(self.offsets) - 1

    def add_branch(self, branch: Iterable[int], parent: int = ROOT, source: str = "jacobi") -> int | None:
        """Hang a run of tokens under `parent`, reusing the nodes that already spell its beginning.

        Returns the node of its last token (`parent` for an empty run), or None if that token was too deep.
        """
        children, tokens, max_offset = self._children, self.tokens, self._max_offset
        offset = self.offsets[parent]
        for token in branch:
            offset += 1
            if offset > max_offset:
                return None
            unused = len(tokens)
            node = children.setdefault((parent, token), unused)
            if node == unused:
                tokens.append(token)
                self.parents.append(parent)
                self.offsets.append(offset)
                self.sources.append(source)
            parent = node
        return parent

    def ancestors(self, node: int) -> list[int]:
        """The nodes above `node`, from the root down to its parent."""
        above = []
        while (node := self.parents[node]) >= ROOT:
            above.append(node)
        return above[::-1]

    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the tokens from below the root down to it."""
        paths: list[tuple[int, ...]] = [()]
        for parent, token in zip(self.parents[1:], self.tokens[1:], strict=True):
            paths.append((*paths[parent], token))
        return paths

    def depth_first_order(self) -> list[int]:
        """All nodes, each followed by its descendants; siblings stay in the order they were added in."""
        children: list[list[int]] = [[] for _ in self.tokens]
        for node in range(len(children) - 1, ROOT, -1):
            children[self.parents[node]].append(node)  # youngest first, as the stack reverses them
        order, stack = [], [ROOT]
        while stack:
            order.append(node := stack.pop())
            stack += children[node]
        return order

    def mask(self) -> NDArray[np.bool_]:
        """[nodes, nodes]: a row is true at its own node and at that node's ancestors."""
        size = len(self.tokens)
        cells = bytearray(size * size)  # copies a short row faster than numpy can index one
        cells[0] = True
        for node in range(1, size):
            row, parent_row = node * size, self.parents[node] * size
            cells[row : row + node] = cells[parent_row : parent_row + node]
            cells[row + node] = True
        return np.frombuffer(cells, dtype=np.bool_).reshape(size, size)

    def verify(
        self, predicted: Sequence[int], end_tokens: Container[int] = (), max_moves: int | None = None
    ) -> list[int]:
        """The accepted nodes, from the root's child downward.

        predicted: for each node, the token that the model chose or the sampler drew to follow it.
        The step emits `predicted[node]` for the root and then for each accepted node. An end token never
        matches a guess, so it can only be the last token emitted.
        """
        accepted: list[int] = []
        node = ROOT
        while max_moves is None or len(accepted) < max_moves:
            token = predicted[node]
            child = self._children.get((node, token))
            if child is None or token in end_tokens:
                break
            accepted.append(node := child)
        return accepted
