"""How much memory a rank's weights take, without reading any."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ascend_llm.checkpoint.formats.modelslim import Int8Piece
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.models.layout import Layout
from ascend_llm.models.pieces import Pieces, is_uniform


@dataclass(frozen=True)
class WeightBytes:
    dense: int = 0  # every token reads these
    experts: int = 0
    embedding: int = 0  # unless it is also the head

    def __add__(self, other: "WeightBytes") -> "WeightBytes":
        return WeightBytes(
            self.dense + other.dense, self.experts + other.experts, self.embedding + other.embedding
        )

    @property
    def total(self) -> int:
        return self.dense + self.experts + self.embedding

    def read_in_a_step(self, share_of_experts: float) -> int:
        return self.dense + round(self.experts * share_of_experts)


def weight_bytes(
    layout: Layout, itemsize: int, layers: Iterable[int] | None = None, *, ends: bool = True
) -> WeightBytes:
    """`itemsize` is that of the float weights."""
    total = _of_ends(layout.ends(), itemsize) if ends else WeightBytes()
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index in range(layout.config.num_layers) if layers is None else layers:
        alike[layout.kind_of_layer(index)].append(index)
    for indices in alike.values():
        size = _of_layer(layout.layer(indices[0]), itemsize)
        total += WeightBytes(len(indices) * size.dense, len(indices) * size.experts)
    return total


def _of_ends(pieces: Pieces, itemsize: int) -> WeightBytes:
    table = _bytes(pieces.matrices["embedding"].parts, itemsize) if "head" in pieces.matrices else 0
    return WeightBytes(_bytes(pieces, itemsize) - table, embedding=table)


def _of_layer(pieces: Pieces, itemsize: int) -> WeightBytes:
    experts = sum(
        _bytes((piece for parts in stack for piece in parts), itemsize, widened=not is_uniform(stack))
        for stack in pieces.experts.values()
    )
    return WeightBytes(_bytes(Pieces(pieces.vectors, pieces.matrices), itemsize), experts)


def _bytes(pieces: Iterable[Piece], itemsize: int, *, widened: bool = False) -> int:
    total = 0
    for piece in pieces:
        shape = piece.sliced_shape
        if isinstance(piece, Int8Piece) and not widened:
            total += math.prod(shape) + shape[0] * (8 if piece.static else 4)  # a scale, and perhaps a bias
        else:
            total += math.prod(shape) * itemsize
    return total
