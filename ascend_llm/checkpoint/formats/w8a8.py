"""Int8 weights with a scale for each output. backends/w8a8.py has the sums."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.w8a8 import DYNAMIC, STATIC, Int8Weight, StaticInput
from ascend_llm.checkpoint.formats.base import Scales, WeightFormat, beside, refusal
from ascend_llm.checkpoint.shards import FLOAT_TYPES, Piece, Shards

DYNAMIC_TENSORS = ("weight_scale", "weight_offset")
STATIC_TENSORS = ("deq_scale", "quant_bias", "input_scale", "input_offset")
TYPICAL_WEIGHT_SCALE, TYPICAL_INPUT_SCALE = 5e-4, 0.05


@dataclass(frozen=True)
class DynamicInt8(WeightFormat):
    """Each token's activations get their own scale."""

    has_offset: bool = False  # which is stored, and must be zero
    name = DYNAMIC
    scheme = "W8A8"

    def tensors(self, piece: Piece) -> list[Piece]:
        outputs = piece.shape[:1]
        scale = Scales(beside(piece, "weight_scale"), outputs, typical=TYPICAL_WEIGHT_SCALE)
        offsets = [Scales(beside(piece, "weight_offset"), outputs)] if self.has_offset else []
        return [_values(piece), scale, *offsets]

    def spare_names(self, piece: Piece) -> list[str]:
        return [beside(piece, name) for name in (*STATIC_TENSORS, "weight_zero_point")]

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + 4)  # with a float32 scale

    def read(self, shards: Shards, piece: Piece) -> Int8Weight:
        values, scale, *offsets = self.tensors(piece)
        if offsets and shards.read(offsets[0]).any():
            raise refusal(shards, offsets[0], "is not zero. Export symmetric weights.")
        return Int8Weight(shards.read(values), _read_scale(shards, scale)[piece.index[:1]])


class StaticInt8(WeightFormat):
    """The activations' scale and offset were fixed by calibration."""

    name = STATIC
    scheme = "W8A8"
    holds_bias = True  # in quant_bias

    def tensors(self, piece: Piece) -> list[Piece]:
        outputs, both_scales = piece.shape[:1], TYPICAL_WEIGHT_SCALE * TYPICAL_INPUT_SCALE
        return [
            _values(piece),
            Scales(beside(piece, "deq_scale"), outputs, stored_as=("F32", "I64"), typical=both_scales),
            Scales(beside(piece, "quant_bias"), outputs, stored_as=("I32",)),
            Scales(beside(piece, "input_scale"), (1,), typical=TYPICAL_INPUT_SCALE),
            Scales(beside(piece, "input_offset"), (1,), stored_as=(*FLOAT_TYPES, "I8", "I32")),
        ]

    def spare_names(self, piece: Piece) -> list[str]:
        return [beside(piece, name) for name in (*DYNAMIC_TENSORS, "bias")]

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + 8)  # with a float32 scale and an int32 bias

    def input_scaling(self, shards: Shards, piece: Piece) -> StaticInput:
        return _static_input(shards, *self.tensors(piece)[3:])

    def read(self, shards: Shards, piece: Piece) -> Int8Weight:
        stored_values, stored_scale, stored_bias = self.tensors(piece)[:3]
        rows = piece.index[:1]
        scale, bias = _read_scale(shards, stored_scale)[rows], _read_each(shards, stored_bias)[rows]
        static, values = self.input_scaling(shards, piece), shards.read(stored_values)
        if values.shape[1] == piece.shape[1]:
            return Int8Weight(values, scale, static, bias)

        # This rank has only some of the columns. The stored bias is the real one less the offset's product
        # with all columns. Each rank takes off its own columns' product, and the first adds the real bias.
        # Were it all left to the first, the ranks' results would be large numbers that cancel, which 16 bits
        # cannot hold.
        offset, columns = round(static.offset), piece.index[1]
        own_bias = -offset * values.sum(1, dtype=torch.int32)
        if isinstance(columns, slice) and not columns.start:
            whole = shards.read(dataclasses.replace(stored_values, index=rows))
            own_bias += bias + offset * whole.sum(1, dtype=torch.int32)
        return Int8Weight(values, scale, static, own_bias)


def _static_input(shards: Shards, scale_piece: Piece, offset_piece: Piece | None = None) -> StaticInput:
    scale = float(shards.read(scale_piece).item())
    offset = float(shards.read(offset_piece).item()) if offset_piece else 0.0
    if not 0 < scale < math.inf:
        raise refusal(shards, scale_piece, f"is {scale}. Export it again.")
    if offset_piece and not abs(offset) < 1024:
        raise refusal(shards, offset_piece, f"is {offset}. Export it again.")
    return StaticInput(scale, offset)


def _values(piece: Piece) -> Piece:
    return Piece(piece.name, piece.shape, piece.index, stored_as=("I8",))


def _read_each(shards: Shards, scales: Piece) -> Tensor:
    """Returns a number for each output, even if one is stored for all."""
    return shards.read(scales).flatten().expand(scales.shape).clone()


def _read_scale(shards: Shards, scales: Piece) -> Tensor:
    scale = _read_each(shards, scales)
    if scale.dtype == torch.int64:  # the vendor's matmul takes float16 models' scales as their bits
        scale = scale.to(torch.int32).view(torch.float32)
    if not scale.isfinite().all():
        raise refusal(shards, scales, "is not finite. Export it again.")
    return scale.float()


@dataclass(frozen=True)
class SeparateScalesInt8(StaticInt8):
    """Static, as compressed-tensors stores it: nothing is multiplied out, and the bias is a float one."""

    has_zero_point: bool = False
    holds_bias = False

    def tensors(self, piece: Piece) -> list[Piece]:
        scale = Scales(beside(piece, "weight_scale"), piece.shape[:1], typical=TYPICAL_WEIGHT_SCALE)
        inputs = [Scales(beside(piece, "input_scale"), (1,), typical=TYPICAL_INPUT_SCALE)]
        if self.has_zero_point:
            inputs.append(Scales(beside(piece, "input_zero_point"), (1,), stored_as=("I8", "I32")))
        return [_values(piece), scale, *inputs]

    def spare_names(self, piece: Piece) -> list[str]:
        return [beside(piece, name) for name in ("weight_zero_point", "input_zero_point")]

    def input_scaling(self, shards: Shards, piece: Piece) -> StaticInput:
        return _static_input(shards, *self.tensors(piece)[2:])

    def read(self, shards: Shards, piece: Piece) -> Int8Weight:
        stored_values, stored_scale = self.tensors(piece)[:2]
        static, values = self.input_scaling(shards, piece), shards.read(stored_values)
        scale = _read_scale(shards, stored_scale)[piece.index[:1]] * static.scale
        return Int8Weight(values, scale, static, -round(static.offset) * values.sum(1, dtype=torch.int32))
