"""How much memory a rank's weights take, without reading any."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass

from ascend_llm.checkpoint.formats.base import QuantizedPiece, format_name
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.models.layout import Layout
from ascend_llm.models.pieces import has_one_format


@dataclass(frozen=True)
class WeightBytes:
    dense: int = 0  # every token reads these
    experts: int = 0
    embedding: int = 0  # unless it is also the head

    @property
    def total(self) -> int:
        return self.dense + self.experts + self.embedding

    def read_in_a_step(self, share_of_experts: float) -> int:
        return self.dense + round(self.experts * share_of_experts)


def weight_bytes(
    layout: Layout,
    itemsize: int,
    layers: Iterable[int] | None = None,
    *,
    ends: bool = True,
    formats: Container[str] | None = None,
) -> WeightBytes:
    """`itemsize` is that of the float weights, or 1 to count them. `formats` are those that the backend
    keeps as they are, by default all. It widens the others."""

    def size_of(pieces: Iterable[Piece], widened: bool = False) -> int:
        size = 0
        for piece in pieces:
            shape = piece.sliced_shape
            has_kernels = formats is None or format_name(piece) in formats
            if isinstance(piece, QuantizedPiece) and has_kernels and not widened:
                size += piece.format.nbytes(*shape)
            else:
                size += math.prod(shape) * (4 if piece.is_wide and itemsize > 1 else itemsize)
        return size

    dense = experts = embedding = 0
    if ends:
        pieces = layout.ends()
        is_untied = {"embedding", "head"} <= pieces.matrices.keys()
        embedding = size_of(pieces.parts_of("embedding")) if is_untied else 0
        dense = size_of(pieces) - embedding
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index in range(layout.config.num_layers) if layers is None else layers:
        alike[layout.kind_of_layer(index)].append(index)
    for indices in alike.values():
        pieces = layout.layer(indices[0])
        dense += len(indices) * size_of(pieces.vectors.values())
        for matrix in pieces.matrices.values():
            own = (*matrix.parts, *filter(None, matrix.biases))
            dense += len(indices) * size_of(own, widened=matrix.heads > 0)
        for role, stack in pieces.experts.items():
            experts += len(indices) * size_of(pieces.parts_of(role), widened=not has_one_format(stack))
    return WeightBytes(dense, experts, embedding)
