"""What all formats with groups share: cutting a rank's slice out of packed values and whole groups."""

import math
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.grouped import (
    FINE_GROUP,
    FINEST_GROUP,
    W4A16,
    W8A16,
    WORD,
    GroupedWeight,
    in_equal_groups,
)
from ascend_llm.checkpoint.formats.base import Table, WeightFormat, beside, refusal
from ascend_llm.checkpoint.shards import Piece, Places, Shards

TYPICAL_SCALE = 4e-3


@dataclass(frozen=True)
class GroupedFormat(WeightFormat):
    """`tensors` lists the values, then the scales, and then any others."""

    group_size: int = 0
    has_zeros: bool = False
    is_shuffled: bool = False  # a stored index says which group each input is in
    name: str = W4A16
    index_name = "g_idx"
    scale_bytes = 2

    @property
    def scheme(self) -> str:  # type: ignore[override]
        return self.name.upper()

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return (self.group_size,)

    @abstractmethod
    def _values(self, shards: Shards, piece: Piece, rows: slice, columns: slice) -> Tensor:
        """Unsigned, uint8 [rows, columns]. Both ranges are in multiples of 8, so they may reach too far."""

    @abstractmethod
    def _scales(self, shards: Shards, piece: Piece) -> tuple[Tensor, Tensor | None]:
        """The scales and any unsigned zeros of the whole matrix, [outputs, groups] each."""

    def groups(self, piece: Piece) -> int:
        return math.ceil(piece.shape[1] / (self.group_size or piece.shape[1]))

    def nbytes(self, outputs: int, inputs: int) -> int:
        groups = inputs // max(math.gcd(self.group_size, inputs), FINEST_GROUP)
        values = inputs if self.name == W8A16 else inputs // 2
        return outputs * (values + groups * (self.scale_bytes + self.has_zeros))

    def input_scaling(self, shards: Shards, piece: Piece) -> Hashable:
        order = self._group_of(shards, piece).numpy().tobytes() if self.is_shuffled else None
        scales = shards.read(self.tensors(piece)[1])
        return self, order, scales.numel() // piece.shape[0], scales.dtype

    def read(self, shards: Shards, piece: Piece) -> GroupedWeight:
        rows, columns = (*piece.index, slice(None), slice(None))[:2]
        assert not isinstance(rows, int) and isinstance(columns, slice)
        outer_rows, inner_rows = _around(rows, piece.shape[0])
        outer_columns, inner_columns = _around(columns, piece.shape[1])
        values = self._values(shards, piece, outer_rows, outer_columns)[inner_rows, inner_columns]
        scale, zero = self._scales(shards, piece)
        if not scale.isfinite().all():
            raise refusal(shards, self.tensors(piece)[1], "is not finite. Export it again.")
        weight = GroupedWeight(self.name, values, scale[rows, :], None if zero is None else zero[rows, :])
        group_of = self._group_of(shards, piece).clamp(max=scale.shape[1] - 1)[columns]
        step = FINEST_GROUP if self.group_size % FINE_GROUP else FINE_GROUP
        is_slice = len(group_of) < piece.shape[1]
        return in_equal_groups(weight, group_of, step, is_shuffled=self.is_shuffled, is_slice=is_slice)

    def _index(self, piece: Piece) -> list[Piece]:
        index = Table(beside(piece, self.index_name), piece.shape[1:], stored_as=("I32", "I64"))
        return [index] if self.is_shuffled else []

    def _group_of(self, shards: Shards, piece: Piece) -> Tensor:
        for index in self._index(piece):
            group_of = shards.read(index).long()
            if not 0 <= group_of.min() <= group_of.max() < self.groups(piece):
                raise refusal(
                    shards, index, f"names a group outside the {self.groups(piece)}. Export it again."
                )
            return group_of
        return torch.arange(piece.shape[1]) // (self.group_size or piece.shape[1])


def in_words(places: slice, per_word: int = WORD) -> slice:
    return slice(places.start // per_word, places.stop // per_word)


def _around(places: Places, size: int) -> tuple[slice, Places]:
    """A range of whole words that holds the places, and where they are in it."""
    listed = range(size)[places] if isinstance(places, slice) else places
    start, end = min(listed) // WORD * WORD, math.ceil((max(listed) + 1) / WORD) * WORD
    if isinstance(listed, range):
        return slice(start, end), slice(listed.start - start, listed.stop - start)
    return slice(start, end), tuple(place - start for place in listed)
