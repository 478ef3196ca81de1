"""The two seams of quantised checkpoints: how one matrix is stored, and which matrices are stored so."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Hashable, Sequence
from dataclasses import dataclass, field

from ascend_llm.backends.weights import FLOAT, Weight
from ascend_llm.checkpoint.shards import SINGLE_FILE, Piece, Places, Shards
from ascend_llm.errors import CheckpointError


class WeightFormat(ABC):
    """How a projection is stored. Each method takes a piece of the float matrix [out, in] that it stands
    for, and works out which stored tensors and which slices of them that means."""

    name: str  # the `format` of what `read` returns
    scheme: str  # for people, such as "W8A8"
    holds_bias = False  # whether its own tensors include the projection's bias

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """How many inputs may share a scale, if it has groups. 0 is all of them."""
        return ()

    @abstractmethod
    def tensors(self, piece: Piece) -> list[Piece]:
        """All that must be stored for it."""

    @abstractmethod
    def read(self, shards: Shards, piece: Piece) -> Weight: ...

    @abstractmethod
    def nbytes(self, outputs: int, inputs: int) -> int:
        """In the memory of a backend that has kernels for it."""

    def spare_names(self, piece: Piece) -> list[str]:
        """Tensors beside it that may be stored and need not be read."""
        return []

    def input_scaling(self, shards: Shards, piece: Piece) -> Hashable:
        """Projections of one input can be joined into one matrix only if this is equal."""
        return None


@dataclass(frozen=True)
class QuantizedPiece(Piece):
    """Has the name and the shape that the float matrix would have."""

    format: WeightFormat = field(kw_only=True)

    @property
    def tensors(self) -> list[Piece]:
        return self.format.tensors(self)

    @property
    def spare_names(self) -> list[str]:
        return self.format.spare_names(self)


@dataclass(frozen=True)
class Scales(Piece):
    """A number for each output, or one for all. Exports differ in dtypes and in axes of length 1."""

    typical: float = 0.0  # what random weights have

    def fits(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) == max(shape, default=1) in (1, math.prod(self.shape))


@dataclass(frozen=True)
class Table(Scales):
    """Numbers for each group or block, or packed values. Some exporters differ in the shape."""

    other_shapes: tuple[tuple[int, ...], ...] = ()

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape or shape in self.other_shapes


def beside(piece: Piece, name: str) -> str:
    """The name of another tensor of the same module."""
    return piece.name.removesuffix("weight") + name


def refusal(shards: Shards, piece: Piece, problem: str) -> CheckpointError:
    return CheckpointError(f"{piece.name} in {shards.path(piece.name)} {problem}")


def format_name(piece: Piece) -> str:
    return piece.format.name if isinstance(piece, QuantizedPiece) else FLOAT


def read_weight(shards: Shards, piece: Piece) -> Weight:
    return piece.format.read(shards, piece) if isinstance(piece, QuantizedPiece) else shards.read(piece)


def join_key(shards: Shards, piece: Piece) -> Hashable:
    """Equal for projections that one product can compute together."""
    if isinstance(piece, QuantizedPiece):
        return piece.format.name, piece.format.input_scaling(shards, piece)
    return FLOAT


class QuantConfig(ABC):
    """What a checkpoint says about its own quantisation. Only `format_of` has no default."""

    is_rotated = False  # whether the exporter has turned the residual stream, as QuaRot does

    @abstractmethod
    def format_of(self, module: str) -> WeightFormat | None:
        """None for a float module."""

    def stored_format(self, module: str, stored: Container[str]) -> WeightFormat | None:
        """Where the names of the stored tensors say more than the config."""
        return self.format_of(module)

    def piece(
        self, module: str, shape: tuple[int, ...], index: tuple[Places, ...], stored: Container[str]
    ) -> Piece:
        if weight_format := self.stored_format(module, stored):
            return QuantizedPiece(f"{module}.weight", shape, index, format=weight_format)
        return Piece(f"{module}.weight", shape, index)

    def layer_key(self, prefix: str) -> Hashable:
        """Equal for layers that are quantised alike, so that one can be counted for all."""
        return prefix

    def listed_tensors(self) -> Collection[str]:
        """The stored tensors that are known without the weights' files."""
        return ()

    def weights_files(self) -> list[str]:
        """What the one file, or the shards' index less its ending, may be called, the likeliest first."""
        return [SINGLE_FILE]

    def norm(self, module: str, size: int, readers: Sequence[Piece], stored: Container[str]) -> Piece:
        """A norm's weight. `readers` are the projections of its output."""
        return Piece(f"{module}.weight", (size,))

    def adds_bias(self, name: str, stored: Container[str]) -> bool:
        """Whether quantising has added this bias to a module that has none in the float model."""
        return False

    def check(self, shards: Shards, pieces: Sequence[Piece]) -> None:  # noqa: B027
        """Refuses what only the stored values can show."""


class Unquantized(QuantConfig):
    def format_of(self, module: str) -> None:
        return None

    def layer_key(self, prefix: str) -> None:
        return None


UNQUANTIZED = Unquantized()
