"""How a block says which slices of which stored tensors make up its weights."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from ascend_llm.checkpoint.formats.base import QuantConfig, QuantizedPiece, beside, format_name
from ascend_llm.checkpoint.shards import Piece, Places
from ascend_llm.models.names import TensorNames
from ascend_llm.models.rank import Rank

ALL = slice(None)


@dataclass(frozen=True)
class MatrixPieces:
    parts: list[Piece]  # [out, in] each, to be joined along `out`
    biases: list[Piece | None] = field(default_factory=list)  # empty, or an entry for each part
    # If set, the parts stay apart, and each is a float matrix for each of so many heads. The first is applied
    # transposed, which moves it from the keys to the queries.
    heads: int = 0


@dataclass
class Pieces:
    """Weights by role, such as "qkv", in the three forms that a backend loads."""

    vectors: dict[str, Piece] = field(default_factory=dict)
    matrices: dict[str, MatrixPieces] = field(default_factory=dict)
    experts: dict[str, list[list[Piece]]] = field(default_factory=dict)  # each expert's parts

    def __iter__(self) -> Iterator[Piece]:
        yield from self.vectors.values()
        for matrix in self.matrices.values():
            yield from (*matrix.parts, *filter(None, matrix.biases))
        for stack in self.experts.values():
            yield from (piece for parts in stack for piece in parts)

    def __or__(self, other: "Pieces") -> "Pieces":
        return Pieces(
            self.vectors | other.vectors, self.matrices | other.matrices, self.experts | other.experts
        )

    def parts_of(self, role: str) -> list[Piece]:
        """The parts of a matrix, or of all its experts."""
        if role in self.matrices:
            return self.matrices[role].parts
        return [piece for parts in self.experts[role] for piece in parts]


def has_one_format(stack: list[list[Piece]]) -> bool:
    return len({format_name(piece) for parts in stack for piece in parts}) == 1


class Rows(NamedTuple):
    """The outputs of a stored projection that a rank holds."""

    module: str
    outputs: int  # of the whole projection
    own: Places = ALL

    @property
    def places(self) -> Sequence[int]:
        return range(self.outputs)[self.own] if isinstance(self.own, slice) else self.own


def end_to_end(module: str, projections: Sequence[Rows]) -> list[Rows]:
    """The same rows, of projections that are stored one after another in one module."""
    *starts, total = accumulate((rows.outputs for rows in projections), initial=0)
    return [
        Rows(module, total, slice(start + rows.places[0], start + rows.places[-1] + 1))
        for start, rows in zip(starts, projections, strict=True)
    ]


def interleaved(module: str, groups: int, own: range, widths: Sequence[int]) -> list[Rows]:
    """Separates projections that are stored in groups, each with some rows of every one of them."""
    total = sum(widths)
    starts = accumulate(widths, initial=0)
    return [
        Rows(module, groups * total, tuple(g * total + start + row for g in own for row in range(width)))
        for start, width in zip(starts, widths, strict=False)
    ]


@dataclass(frozen=True)
class Slicer:
    """Finds one rank's pieces in a checkpoint, in whatever format they are stored.

    Module names come without ".weight", and follow `prefix`.
    """

    names: TensorNames
    hidden_size: int
    rank: Rank
    stored: Container[str]  # the names of the checkpoint's tensors
    quant_config: QuantConfig
    prefix: str = ""

    def has(self, name: str) -> bool:
        return self.prefix + name in self.stored

    def tensor(self, name: str, shape: tuple[int, ...], *index: int | Places) -> Piece:
        """A float tensor, by its whole name."""
        return Piece(self.prefix + name, shape, index)

    def weight(self, module: str, shape: tuple[int, ...], *index: Places) -> Piece:
        """A projection's matrix, which may be quantised."""
        return self.quant_config.piece(self.prefix + module, shape, index, self.stored)

    def head_rows(self, module: str, heads: int, size: int) -> Rows:
        """Those of this rank's heads."""
        own = self.rank.heads(heads)
        return Rows(module, heads * size, slice(own.start * size, own.stop * size))

    def column_parallel(self, *projections: Rows, bias: bool = False) -> MatrixPieces:
        """Projections from the hidden state, joined. Each rank computes some of their outputs."""
        parts = [self.weight(module, (size, self.hidden_size), own) for module, size, own in projections]
        return MatrixPieces(parts, [self._bias(part, bias) for part in parts])

    def row_parallel(self, module: str, inputs: int, own: Places, *, bias: bool = False) -> MatrixPieces:
        """A projection back to the hidden state. The ranks' results are summed, so only one adds the bias."""
        weight = self.weight(module, (self.hidden_size, inputs), ALL, own)
        return MatrixPieces([weight], [self._bias(weight, bias) if self.rank.index == 0 else None])

    def norm(self, role: str, module: str, size: int, readers: Sequence[Piece] = ()) -> Pieces:
        """`readers` are the projections of the norm's output."""
        weight = self.quant_config.norm(self.prefix + module, size, readers, self.stored)
        weight = replace(weight, offset=self.names.norm_offset)
        bias = self._bias(weight, declared=False)
        return Pieces({role: weight, f"{role}_bias": bias} if bias else {role: weight})

    def _bias(self, weight: Piece, declared: bool) -> Piece | None:
        name = beside(weight, "bias")
        if isinstance(weight, QuantizedPiece) and weight.format.holds_bias:
            return None
        if declared or self.quant_config.adds_bias(name, self.stored):
            return Piece(name, weight.shape[:1], weight.index[:1])
        return None
