"""How a block says which slices of which stored tensors make up its weights."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_llm.checkpoint.formats.base import QuantConfig, QuantizedPiece, format_name
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.models.names import TensorNames
from ascend_llm.models.rank import Rank

ALL = slice(None)


@dataclass(frozen=True)
class MatrixPieces:
    parts: list[Piece]  # [out, in] each, to be joined along `out`
    biases: list[Piece | None] = field(default_factory=list)  # empty, or an entry for each part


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
    own: slice = ALL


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

    def tensor(self, name: str, shape: tuple[int, ...], *index: int | slice) -> Piece:
        """A float tensor, by its whole name."""
        return Piece(self.prefix + name, shape, index)

    def weight(self, module: str, shape: tuple[int, ...], *index: slice) -> Piece:
        """A projection's matrix, which may be quantised."""
        return self.quant_config.piece(self.prefix + module, shape, index)

    def column_parallel(self, *projections: Rows, bias: bool = False) -> MatrixPieces:
        """Projections from the hidden state, joined. Each rank computes some of their outputs."""
        parts = [self.weight(module, (size, self.hidden_size), own) for module, size, own in projections]
        return MatrixPieces(parts, [self._bias(part, bias) for part in parts])

    def row_parallel(self, module: str, inputs: int, own: slice, *, bias: bool = False) -> MatrixPieces:
        """A projection back to the hidden state. The ranks' results are summed, so only one adds the bias."""
        weight = self.weight(module, (self.hidden_size, inputs), ALL, own)
        return MatrixPieces([weight], [self._bias(weight, bias) if self.rank.index == 0 else None])

    def norm(self, role: str, module: str, size: int, readers: Sequence[Piece] = ()) -> Pieces:
        """`readers` are the projections of the norm's output."""
        weight = self.quant_config.norm(self.prefix + module, size, readers, self.stored)
        bias = self._bias(weight, declared=False)
        return Pieces({role: weight, f"{role}_bias": bias} if bias else {role: weight})

    def _bias(self, weight: Piece, declared: bool) -> Piece | None:
        name = weight.name.removesuffix("weight") + "bias"
        if isinstance(weight, QuantizedPiece) and weight.format.holds_bias:
            return None
        if declared or self.quant_config.adds_bias(name, self.stored):
            return Piece(name, weight.shape[:1], weight.index[:1])
        return None
