"""W8A8 as every backend must compute it: int8 weights and activations, summed as integers.

    dynamic: s = max|row| / 127, q = round(row / s), y = (q @ W.T) * scale * s + bias
    static:  q = clamp(round(row / input_scale + offset), -128, 127), y = (q @ W.T + integer_bias) * scale

Rounding is to the nearest even integer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.weights import QuantizedWeight

DYNAMIC, STATIC = "w8a8_dynamic", "w8a8_static"


@dataclass(frozen=True)
class StaticInput:
    scale: float
    offset: float


@dataclass(frozen=True)
class Int8Weight(QuantizedWeight):
    """One stored projection, or a rank's slice of it."""

    values: Tensor  # int8 [out, in]
    scale: Tensor  # float32 [out]; if static, it includes the input's scale
    static: StaticInput | None = None
    integer_bias: Tensor | None = None  # int32 [out], if static

    @property
    def format(self) -> str:
        return STATIC if self.static else DYNAMIC

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantized(self) -> Tensor:
        scale = self.scale / self.static.scale if self.static else self.scale
        return self.values * scale[:, None]

    def product(self, x: Tensor) -> Tensor:
        return scaled_sums(*quantize_rows(x, self.static), self)


def quantize_rows(x: Tensor, static: StaticInput | None = None) -> tuple[Tensor, Tensor | None]:
    """Returns int8 values held in float32 and, unless static, each row's scale [rows, 1]."""
    wide = x.float()
    if static:
        return (wide / static.scale + static.offset).round().clamp(-128, 127), None
    scale = wide.abs().amax(-1, keepdim=True) / 127
    return (wide / scale.clamp(min=torch.finfo(torch.float32).tiny)).round(), scale


def scaled_sums(values: Tensor, row_scale: Tensor | None, weight: Int8Weight) -> Tensor:
    """The product of what `quantize_rows` returned. float32 holds the integer sums exactly up to 2**24."""
    chunks = weight.values.split(max(1, (1 << 22) // values.shape[1]))  # widened a little at a time
    sums = torch.cat([values @ chunk.float().T for chunk in chunks], 1)
    if weight.integer_bias is not None:
        sums = sums + weight.integer_bias
    return sums * weight.scale if row_scale is None else sums * weight.scale * row_scale
