"""Lays weights of each format out in the panels that csrc/simd/arithmetic.h describes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm import _C
from ascend_llm.backends.cpu.memory import populate
from ascend_llm.backends.extension import buffer
from ascend_llm.backends.grouped import GROUPED_FORMATS, W4A8, W4A16, W8A16, GroupedWeight, of_one_shape
from ascend_llm.backends.interface import FormatKernels
from ascend_llm.backends.w8a8 import DYNAMIC, STATIC, Int8Weight
from ascend_llm.backends.weights import FLOAT, Weight

if TYPE_CHECKING:
    from ascend_llm.backends.cpu.backend import CpuBackend

PANEL = _C.PANEL_WIDTH
SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # as the extension numbers them


@dataclass(frozen=True)
class Packed:
    """A matrix, or a stack of experts, whose arrays have one more axis in front."""

    kernel: str  # the extension's function that multiplies by it
    arrays: tuple[Any, ...]  # that function's arguments: panels [panels, depth, 16], then any scales
    outputs: int
    inputs: int
    bias: NDArray[np.float32] | None = None
    shared: tuple[Any, ...] = ()  # further arguments, which are the same for all experts


def pack_float(
    backend: "CpuBackend", count: int, experts: Iterable[Sequence[Tensor]], dtype: torch.dtype | None = None
) -> Packed:
    dtype = dtype or backend.dtype
    for expert, parts in enumerate(experts):
        if expert == 0:
            outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
            panels = _new_panels(backend, count, outputs, inputs, dtype)
        _fill(backend, panels[expert], (part.to(dtype) for part in parts))
    return Packed("grouped_matmul", (panels,), outputs, inputs)


def pack_int8(backend: "CpuBackend", count: int, experts: Iterable[Sequence[Int8Weight]]) -> Packed:
    integer_bias = static_inputs = None
    for expert, parts in enumerate(experts):
        static = parts[0].static
        if expert == 0:
            outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
            panels = _new_panels(backend, count, outputs, inputs, torch.int8)
            scales = backend.arena.zeros((count, outputs), torch.float32)
            if static:
                integer_bias = backend.arena.zeros((count, outputs), torch.int32)
                static_inputs = backend.arena.zeros((count, 2), torch.float32)
        _fill(backend, panels[expert], (part.values for part in parts))
        scales[expert] = torch.cat([part.scale for part in parts]).numpy()
        if static:
            assert integer_bias is not None and static_inputs is not None
            static_inputs[expert] = static.scale, static.offset
            if biases := [part.integer_bias for part in parts if part.integer_bias is not None]:
                integer_bias[expert] = torch.cat(biases).numpy()
    return Packed("int8_grouped_matmul", (panels, scales, integer_bias, static_inputs), outputs, inputs)


def pack_grouped(backend: "CpuBackend", count: int, experts: Iterable[Sequence[GroupedWeight]]) -> Packed:
    orders = None
    for expert, weight in enumerate(map(_in_four_bits, of_one_shape(experts))):
        if expert == 0:
            (outputs, inputs), depth, groups = weight.shape, weight.values.shape[1], weight.scale.shape[1]
            scale_type, has_zeros = weight.scale.dtype, weight.zero is not None
            rounding = 0 if backend.dtype == torch.float32 else 2 if weight.kind == W4A8 else 1
            form = np.array([depth, groups, SCALE_TYPES.index(scale_type), has_zeros, rounding], np.int32)
            size = (
                math.ceil(groups * PANEL * (scale_type.itemsize + has_zeros) / 64) * 64 + depth * PANEL // 2
            )
            panels = backend.arena.zeros((count, math.ceil(outputs / PANEL), size), torch.int8)
            populate(panels, backend.threads)
            if weight.order is not None:
                orders = backend.arena.zeros((count, depth), torch.int32)
        values, scales = weight.values.contiguous().view(torch.int8), weight.scale.to(scale_type).contiguous()
        zeros = weight.zeros.contiguous().view(torch.int8).numpy() if has_zeros else None
        backend.kernels.pack_int4(values.numpy(), buffer(scales), zeros, form, 0, panels[expert])
        if orders is not None:
            orders[expert] = weight.order
    return Packed("int4_grouped_matmul", (panels, orders), outputs, inputs, shared=(form,))


def _in_four_bits(weight: GroupedWeight) -> GroupedWeight:
    """An 8-bit weight is two 4-bit ones that take the same input, one with 16 times the scale."""
    if weight.kind != W8A16:
        return weight
    values, zeros = (torch.cat([each & 15, each >> 4], 1) for each in (weight.values, weight.zeros))
    order = torch.arange(weight.shape[1]) if weight.order is None else weight.order
    scale = torch.cat([weight.scale, 16 * weight.scale], 1)
    return GroupedWeight(W4A16, values, scale, zeros, order.repeat(2), weight.shape[1])


def _new_panels(
    backend: "CpuBackend", count: int, outputs: int, inputs: int, dtype: torch.dtype
) -> NDArray[Any]:
    depth_step = 4 if dtype == torch.int8 else 2  # dot instructions take this many inputs at once
    depth = math.ceil(inputs / depth_step) * depth_step
    panels = backend.arena.zeros((count, math.ceil(outputs / PANEL), depth, PANEL), dtype)
    populate(panels, backend.threads)
    return panels


def _fill(backend: "CpuBackend", panels: NDArray[Any], parts: Iterable[Tensor]) -> None:
    first_output = 0
    for part in parts:
        backend.kernels.pack_weight(buffer(part), first_output, panels)
        first_output += len(part)


def _format(pack_experts: Callable[..., Packed], linear_kernel: str) -> FormatKernels:
    """A dense matrix is packed as a stack of one expert."""

    def pack_matrix(backend: "CpuBackend", parts: Sequence[Weight], bias: Tensor | None) -> Packed:
        stack = pack_experts(backend, 1, [parts])
        arrays = tuple(None if array is None else array[0] for array in stack.arrays)
        own_bias = None if bias is None else backend.load_vector(bias).numpy()
        return Packed(linear_kernel, arrays, stack.outputs, stack.inputs, own_bias, stack.shared)

    return FormatKernels(pack_matrix, pack_experts)


FORMATS = {
    FLOAT: _format(pack_float, "linear"),
    DYNAMIC: _format(pack_int8, "int8_linear"),
    STATIC: _format(pack_int8, "int8_linear"),
    **dict.fromkeys(GROUPED_FORMATS, _format(pack_grouped, "int4_linear")),
}
