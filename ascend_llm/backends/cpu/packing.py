"""Lays weights out in the panels that csrc/simd/arithmetic.h describes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ascend_llm import _C
from ascend_llm.backends.cpu.memory import WeightArena, populate
from ascend_llm.backends.extension import buffer
from ascend_llm.backends.quantized import Int8Part, Part

PANEL = _C.PANEL_WIDTH


@dataclass(frozen=True)
class Packed:
    """A matrix, or with one more axis in front a stack of them."""

    panels: NDArray[Any]  # [panels, depth, 16]
    outputs: int
    inputs: int
    # If int8: scales [outputs] and, if static, an integer bias [outputs] and the input's [scale, offset].
    scaling: tuple[Any, ...] = ()
    bias: NDArray[np.float32] | None = None

    def only_matrix(self, bias: NDArray[np.float32] | None) -> "Packed":
        scaling = tuple(None if stack is None else stack[0] for stack in self.scaling)
        return Packed(self.panels[0], self.outputs, self.inputs, scaling, bias)


class Packer:
    def __init__(self, kernels: _C.Kernels, dtype: torch.dtype, threads: int) -> None:
        self._kernels, self._dtype, self._threads = kernels, dtype, threads
        self._arena = WeightArena()

    def pack(self, count: int, matrices: Iterable[Sequence[Part]]) -> Packed:
        packed = None
        for index, parts in enumerate(matrices):
            packed = packed or self._allocate(count, parts)
            first_output = 0
            for part in parts:
                self._pack_part(packed, index, first_output, part)
                first_output += len(part)
        assert packed is not None
        return packed

    def _allocate(self, count: int, parts: Sequence[Part]) -> Packed:
        first, zeros = parts[0], self._arena.zeros
        outputs, inputs = sum(map(len, parts)), first.shape[1]
        dtype, depth_step = (torch.int8, 4) if isinstance(first, Int8Part) else (self._dtype, 2)
        panels = zeros((count, math.ceil(outputs / PANEL), inputs + -inputs % depth_step, PANEL), dtype)
        populate(panels, self._threads)
        if not isinstance(first, Int8Part):
            return Packed(panels, outputs, inputs)
        scales = zeros((count, outputs), torch.float32)
        if not first.static:
            return Packed(panels, outputs, inputs, (scales, None, None))
        static = zeros((count, outputs), torch.int32), zeros((count, 2), torch.float32)
        return Packed(panels, outputs, inputs, (scales, *static))

    def _pack_part(self, packed: Packed, index: int, first_output: int, part: Part) -> None:
        values = part.values if isinstance(part, Int8Part) else part.to(self._dtype)
        self._kernels.pack_weight(buffer(values), first_output, packed.panels[index])
        if isinstance(part, Int8Part):
            scales, integer_bias, inputs = packed.scaling
            own = index, slice(first_output, first_output + len(part))
            scales[own] = part.scale.numpy()
            if part.static:
                integer_bias[own] = 0 if part.integer_bias is None else part.integer_bias.numpy()
                inputs[index] = part.static.scale, part.static.offset
