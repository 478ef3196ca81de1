"""ModelSlim's W4A8, W4A16 and W8A16. Values are signed, and 4 bits may be packed along either axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.grouped import FINE_GROUP, W4A8, W8A16, unpack_nibbles
from ascend_llm.checkpoint.formats.base import Table, beside, refusal
from ascend_llm.checkpoint.formats.grouped import TYPICAL_SCALE, GroupedFormat, in_words
from ascend_llm.checkpoint.shards import FLOAT_TYPES, Piece, Shards

OFFSET_TYPES = (*FLOAT_TYPES, "I64", "I32", "I8")


@dataclass(frozen=True)
class Values(Piece):
    def fits(self, shape: tuple[int, ...]) -> bool:
        rows, columns = self.shape
        return shape in (self.shape, (rows / 2, columns), (rows, columns / 2))


@dataclass(frozen=True)
class ModelSlimGrouped(GroupedFormat):
    has_second_scale: bool = False  # W4A8 multiplies a scale for each output by one for each group
    states_size: bool = True  # older exports do not, and only the shape of the scales shows it
    scale_bytes = 4

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return (self.group_size,) if self.states_size else (0, FINE_GROUP)

    def tensors(self, piece: Piece) -> list[Piece]:
        outputs, inputs = piece.shape
        by_output, by_group = (outputs, 1), (outputs, self.groups(piece))
        others: list[tuple[int, ...]] = [by_output, (outputs,)]
        if not self.states_size:
            others += [(outputs, inputs // size) for size in (32, 64, 128, 256) if inputs % size == 0]

        def table(name: str, shape: tuple[int, ...], typical: float = 0) -> Table:
            types = tuple(FLOAT_TYPES) if typical else OFFSET_TYPES
            return Table(beside(piece, name), shape, (), types, typical, tuple(others))

        values = (Piece if self.name == W8A16 else Values)(piece.name, piece.shape, stored_as=("I8",))
        if not self.has_second_scale:
            return [values, table("weight_scale", by_group, TYPICAL_SCALE), table("weight_offset", by_group)]
        second = [table("weight_scale_second", by_group, 1), table("weight_offset_second", by_group)]
        return [
            values,
            second[0],
            table("weight_offset", by_output),
            second[1],
            table("weight_scale", by_output, TYPICAL_SCALE),
        ]

    def spare_names(self, piece: Piece) -> list[str]:
        """scale_bias is no bias of the model. It corrects one operator, and each rank works out its own."""
        return [beside(piece, "scale_bias")]

    def _group_of(self, shards: Shards, piece: Piece) -> Tensor:
        if self.states_size:
            return super()._group_of(shards, piece)
        groups = shards.read(self.tensors(piece)[1]).numel() // piece.shape[0]
        return torch.arange(piece.shape[1]) * groups // piece.shape[1]

    def _values(self, shards: Shards, piece: Piece, rows: slice, columns: slice) -> Tensor:
        stored = shards.read(self.tensors(piece)[0]).view(torch.uint8)
        if len(stored) < piece.shape[0]:
            pairs = stored[in_words(rows, 2), columns]
            return torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1) ^ 8
        if stored.shape[1] < piece.shape[1]:
            return unpack_nibbles(stored[rows, in_words(columns, 2)]) ^ 8
        return stored[rows, columns] ^ 128 if self.name == W8A16 else (stored[rows, columns] & 15) ^ 8

    def _scales(self, shards: Shards, piece: Piece) -> tuple[Tensor, Tensor | None]:
        _, *tables = self.tensors(piece)
        scale, offset, *second = (shards.read(table).reshape(piece.shape[0], -1) for table in tables)
        if self.name == W4A8:
            for table, values in zip(tables[1:3], (offset, *second), strict=False):
                if values.any():
                    raise refusal(shards, table, "is not zero. Export symmetric weights.")
            return scale.float() * second[1] if second else scale, None
        middle = 128 if self.name == W8A16 else 8
        zero = offset.double() + middle
        if not (zero == zero.round().clamp(0, 2 * middle - 1)).all():
            raise refusal(
                shards, tables[1], "is not a whole number within the values' range. Export it again."
            )
        return scale, zero.to(torch.uint8).expand(scale.shape)
