"""Random weights in place of a checkpoint's, for measuring speed and memory from config.json alone."""

import math
import zlib
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from ascend_llm.checkpoint.formats.base import Scales, Table
from ascend_llm.checkpoint.shards import Piece, Shards

POOL = 1 << 22  # drawing every number afresh would take longer than reading a real checkpoint
INTEGER_TYPES = {"I8": torch.int8, "U8": torch.uint8, "I32": torch.int32}
INTEGER_STEP = 5e-4  # spreads the noise over the range of an int8


class RandomShards(Shards):
    def __init__(self, names: Iterable[str], dtype: torch.dtype) -> None:
        self.files, self._dtype = dict.fromkeys(names, "random"), dtype

    @cached_property
    def _noise(self) -> Tensor:
        return (0.02 * torch.randn(2 * POOL, generator=torch.Generator().manual_seed(0))).to(self._dtype)

    def check(self, pieces: list[Piece]) -> None:
        self.check_listed(pieces)

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def read(self, piece: Piece) -> Tensor:
        """The same for the same piece, so that ranks agree on what they all hold."""
        shape, count = piece.sliced_shape, math.prod(piece.sliced_shape)
        integer_type = INTEGER_TYPES.get(piece.stored_as[0])
        if isinstance(piece, Scales):
            return torch.full(
                shape,
                piece.typical,
                dtype=integer_type or (self._dtype if isinstance(piece, Table) else None),
            )
        start = zlib.crc32(f"{piece.name} {piece.index}".encode()) % POOL
        values = self._noise[start : start + min(count, POOL - 1)]  # an odd period keeps rows distinct
        if len(values) < count:
            values = values.repeat(math.ceil(count / len(values)))[:count]
        if integer_type == torch.int32:  # packed values, so every bit must vary
            return (values.half().view(torch.int16).int() * 0x5BD1E995).view(shape)
        if integer_type:
            return (values / INTEGER_STEP).clamp(-127, 127).to(torch.int8).to(integer_type).view(shape)
        is_norm = len(shape) == 1 and piece.name.endswith("weight")
        return values + (1 - piece.offset) if is_norm else values.view(shape)
