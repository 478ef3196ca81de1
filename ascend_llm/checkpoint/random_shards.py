"""Random weights in place of a checkpoint's, for measuring speed and memory from config.json alone."""

import math
import zlib
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from ascend_llm.checkpoint.formats.modelslim import Int8Piece
from ascend_llm.checkpoint.shards import Piece, Shards

POOL = 1 << 22  # drawing every number afresh would take longer than reading a real checkpoint
WEIGHT_SCALE, INPUT_SCALE = 5e-4, 0.05
INT8_COMPANIONS = {
    "weight_scale": WEIGHT_SCALE,
    "weight_offset": 0.0,
    "deq_scale": WEIGHT_SCALE * INPUT_SCALE,
    "quant_bias": 0,
    "input_scale": INPUT_SCALE,
    "input_offset": 0.0,
}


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
        if (number := INT8_COMPANIONS.get(piece.name.rpartition(".")[2])) is not None:
            return torch.full(shape, number, dtype=torch.int32 if piece.stored_as == ("I32",) else None)
        start = zlib.crc32(f"{piece.name} {piece.index}".encode()) % POOL
        values = self._noise[start : start + min(count, POOL - 1)]  # an odd period keeps rows distinct
        if len(values) < count:
            values = values.repeat(math.ceil(count / len(values)))[:count]
        if isinstance(piece, Int8Piece):
            return (values / WEIGHT_SCALE).clamp(-127, 127).to(torch.int8).view(shape)
        return values + 1 if len(shape) == 1 and piece.name.endswith("weight") else values.view(shape)
