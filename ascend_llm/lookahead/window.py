"""The Jacobi window: rows of guesses about the future that the model refines into n-grams."""

from collections.abc import Sequence
from random import Random

from ascend_llm.lookahead.pool import NgramPool
from ascend_llm.lookahead.tree import ROOT, DraftTree


class JacobiWindow:
    """`width` rows that grow by one predicted token a step to `ngram - 1` tokens, and then slide.

    The rows' first cells form one chain under the root, and each row branches from its own first cell.
    While rows are short, fillers lengthen that chain, so that row i always ends at offset `ngram - 2 + i`.
    Once they are full, row 0 starts at offset 0, and the root stands in for its first cell.
    """

    __slots__ = ("_full_length", "fillers", "rows")

    def __init__(self, width: int, ngram: int, prompt: Sequence[int], random: Random) -> None:
        self._full_length = ngram - 1
        # Row 0's first cell and the root fill two of the `ngram - 1` offsets up to that row's end.
        self.fillers = random.choices(prompt, k=max(ngram - 3, 0))
        self.rows: list[tuple[int, ...]] = []
        if ngram > 1:
            self.rows = [(token,) for token in random.choices(prompt, k=width)]

    @property
    def is_full(self) -> bool:
        return not self.rows or len(self.rows[0]) == self._full_length

    def add_to(self, tree: DraftTree) -> list[int | None]:
        """Returns the node of each row's last cell, or None where the tree's depth limit dropped it."""
        add_branch, rows = tree.add_branch, self.rows
        last_nodes: list[int | None] = []
        if rows and self.is_full:
            last_nodes.append(add_branch(rows[0][1:], ROOT))
            rows = rows[1:]
        chain_end = add_branch(self.fillers, ROOT)
        for row in rows:
            if chain_end is not None:
                chain_end = add_branch(row[:1], chain_end)
            last_nodes.append(None if chain_end is None else add_branch(row[1:], chain_end))
        return last_nodes

    def advance(
        self, root_token: int, last_nodes: Sequence[int | None], argmax: Sequence[int], pool: NgramPool
    ) -> None:
        """Give each row the token predicted at its last cell. Full rows yield one n-gram each to `pool`.

        A row whose last cell was dropped has no prediction. It repeats that cell, to stay as long as the
        others, and yields nothing.
        """
        rows, is_full = self.rows, self.is_full
        for index, node in enumerate(last_nodes):
            row = rows[index]
            grown = (*row, row[-1] if node is None else argmax[node])
            rows[index] = tail = grown[1:] if is_full else grown
            if is_full and node is not None:
                pool.insert(row[0] if index else root_token, tail)  # the model saw row 0 follow the root
        del self.fillers[:1]
