"""W8A8 as every backend must compute it: int8 weights and activations, summed as integers.

    dynamic: s = max|row| / 127, q = round(row / s), y = (q @ W.T) * scale * s + bias
    static:  q = clamp(round(row / input_scale + offset), -128, 127), y = (q @ W.T + integer_bias) * scale

Rounding is to the nearest even integer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class StaticInput:
    scale: float
    offset: float


@dataclass(frozen=True)
class Int8Part:
    """One stored projection, or a rank's slice of it."""

    values: Tensor  # int8 [out, in]
    scale: Tensor  # float32 [out]; if static, it includes the input's scale
    static: StaticInput | None = None
    integer_bias: Tensor | None = None  # int32 [out], if static

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def dequantized(self) -> Tensor:
        """The float32 weights that it stands for."""
        return self.values * (self.scale / self.static.scale if self.static else self.scale)[:, None]


Part = Tensor | Int8Part


def as_float(part: Part) -> Tensor:
    return part.dequantized() if isinstance(part, Int8Part) else part


def floats(parts: Sequence[Part]) -> list[Tensor]:
    """Parts that are known to be float."""
    assert not any(isinstance(part, Int8Part) for part in parts)
    return [part for part in parts if isinstance(part, Tensor)]


def int8s(parts: Sequence[Part]) -> list[Int8Part]:
    """All of a run of like parts, or none."""
    return [part for part in parts if isinstance(part, Int8Part)]


def like_runs(parts: Sequence[Part]) -> list[slice]:
    """Runs of neighbouring parts that treat their input alike, and so can be one matrix."""
    kinds = [(part.static,) if isinstance(part, Int8Part) else None for part in parts]
    starts = [index for index, kind in enumerate(kinds) if index == 0 or kind != kinds[index - 1]]
    return [slice(*ends) for ends in pairwise([*starts, len(parts)])]


def quantize_rows(x: Tensor, static: StaticInput | None = None) -> tuple[Tensor, Tensor | None]:
    """Returns int8 values held in float32 and, unless static, each row's scale [rows, 1]."""
    wide = x.float()
    if static:
        return (wide / static.scale + static.offset).round().clamp(-128, 127), None
    scale = wide.abs().amax(-1, keepdim=True) / 127
    return (wide / scale.clamp(min=torch.finfo(torch.float32).tiny)).round(), scale


def int8_product(x: Tensor, part: Int8Part) -> Tensor:
    """[rows, in] to float32 [rows, out]. float32 holds the integer sums exactly up to 2**24."""
    return scaled_sums(*quantize_rows(x, part.static), part)


def scaled_sums(values: Tensor, row_scale: Tensor | None, part: Int8Part) -> Tensor:
    """The same for what `quantize_rows` returned."""
    chunks = part.values.split(max(1, (1 << 22) // values.shape[1]))  # widened a little at a time
    sums = torch.cat([values @ chunk.float().T for chunk in chunks], 1)
    if part.integer_bias is not None:
        sums = sums + part.integer_bias
    return sums * part.scale if row_scale is None else sums * part.scale * row_scale
