"""FP8 weights with a scale for each block. No backend multiplies in FP8, so they are widened as they load."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.weights import QuantizedWeight
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats.base import QuantConfig, Table, WeightFormat, beside, refusal
from ascend_llm.checkpoint.formats.declared import OneFormat, choice
from ascend_llm.checkpoint.shards import Piece, Shards

FP8 = "fp8"


@dataclass(frozen=True)
class Fp8Weight(QuantizedWeight):
    values: Tensor  # float8 [out, in]
    scale: Tensor  # float32 [out, blocks]
    block_of: Tensor  # [in]

    @property
    def format(self) -> str:
        return FP8

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantized(self) -> Tensor:
        return self.scale[:, self.block_of].mul_(self.values.float())


@dataclass(frozen=True)
class BlockFp8(WeightFormat):
    block: tuple[int, ...]  # outputs and inputs. Blocks at the edges may be smaller
    name, scheme = FP8, "FP8"

    def tensors(self, piece: Piece) -> list[Piece]:
        blocks = tuple(math.ceil(size / block) for size, block in zip(piece.shape, self.block, strict=True))
        values = Piece(piece.name, piece.shape, piece.index, stored_as=("F8_E4M3",))
        return [values, Table(beside(piece, "weight_scale_inv"), blocks, typical=1.0)]  # it multiplies

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs

    def read(self, shards: Shards, piece: Piece) -> Fp8Weight:
        values, stored = self.tensors(piece)
        scale = shards.read(stored).float()
        if not scale.isfinite().all():
            raise refusal(shards, stored, "is not finite. Export it again.")
        rows, columns = (
            (torch.arange(size) // block)[(*piece.index[axis : axis + 1], ...)]
            for axis, (size, block) in enumerate(zip(piece.shape, self.block, strict=True))
        )
        return Fp8Weight(shards.read(values), scale[rows], columns)


def read_config(section: Fields) -> QuantConfig:
    choice(section, "fmt", ["e4m3"], "FP8")
    choice(section, "activation_scheme", ["dynamic"], "FP8")
    block = tuple(section.integers("weight_block_size"))
    if len(block) != 2 or not all(block):
        raise section.error("FP8 without a weight_block_size is not supported. Use a checkpoint with blocks.")
    return OneFormat(section, BlockFp8(block), "weight_scale_inv")
