"""The grouped matrix product, in the form that a mixture of experts uses."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from npu_sim import host, runtime
from npu_sim.kernels import weight_only
from npu_sim.kernels.base import (
    FLOATS,
    HALVES,
    Compute,
    Refusal,
    kernel,
    poison,
    require,
    require_dtype,
    require_rank,
    require_shape,
)
from npu_sim.kernels.layouts import is_nz, matrix_shape, read_as_nz
from npu_sim.kernels.quantization import DTYPES, quantize_each_row, scaled_product
from torch import Tensor


def _only(tensors: list[Tensor] | None) -> Tensor | None:
    require(len(tensors or ()) <= 1, "one weight takes lists of one tensor")
    return tensors[0] if tensors else None


def _groups(group_list: Tensor, by_counts: bool, rows: int) -> Iterator[tuple[int, slice]]:
    """Those that have rows."""
    start = 0
    for group, entry in enumerate(group_list.tolist()):
        end = start + entry if by_counts else entry
        require(start <= end <= rows, f"group {group} covers rows [{start}, {end}) of {rows}")
        if end > start:
            yield group, slice(start, end)
        start = end


def _output_type(
    rows: Tensor, biases: Tensor | None, scales: Tensor | None, row_scales: Tensor | None, asked: int | None
) -> torch.dtype:
    dtype = rows.dtype if asked is None else DTYPES[asked]
    if rows.dtype != torch.int8:
        require(scales is None and row_scales is None, "float inputs take no scales")
        require(dtype == rows.dtype, f"{rows.dtype} inputs cannot give {dtype}")
        require_dtype((torch.float16 if dtype == torch.float16 else torch.float32,), bias=biases)
        return dtype
    require(dtype != torch.float32, "int8 inputs cannot give torch.float32")
    if dtype not in HALVES:
        raise NotImplementedError("The simulated NPU models int8 groups only with a 16-bit output_dtype.")
    require(scales is not None, "int8 inputs need a scale")
    require_dtype((torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,), scale=scales)
    require_dtype((torch.float32,), per_token_scale=row_scales)
    require_dtype((torch.int32,), bias=biases)
    return dtype


@kernel(on_310p=True)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    scale: list[Tensor] | None,
    antiquant_scale: list[Tensor] | None,
    antiquant_offset: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
    group_list: Tensor | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: int | None,
) -> Compute:
    require(group_type in (-1, 0, 2), f"group_type must be -1, 0 or 2, not {group_type}")
    if (
        group_type != 0
        or len(x) != 1
        or len(weight) != 1
        or (group_list_type == 2 and x[0].dtype == torch.int8)
    ):
        raise NotImplementedError(
            "The simulated NPU models one x, one stacked weight, group_type=0 and a flat group_list."
        )
    rows, stacked = x[0], weight[0]
    biases, scales, row_scales = map(_only, (bias, scale, per_token_scale))
    require(split_item in (2, 3), f"one x and one weight need split_item 2 or 3, not {split_item}")
    require_dtype((torch.float16,) if runtime.IS_310P else (*FLOATS, torch.int8), x=rows)
    require_rank((2,), x=rows)
    require_rank((3,), weight=stacked)
    groups, depth, width = *stacked.shape[:2], weight_only.outputs_of(stacked)
    widening_scales, offsets = _only(antiquant_scale), _only(antiquant_offset)
    is_int8_by_int4 = (rows.dtype, stacked.dtype) == (torch.int8, torch.int32)
    if is_int8_by_int4:
        weight_only.check_int8_by_int4(stacked, scales, biases, group_list_type == 1)
        require(DTYPES.get(output_dtype) in HALVES, "int8 by int4 needs a 16-bit output_dtype")
        dtype = DTYPES[output_dtype]
    else:
        if widening_scales is None:
            require_dtype((rows.dtype,), weight=stacked)
        else:
            require(not runtime.IS_310P, f"{runtime.SOC} has no weight-only groups")
            require_dtype((torch.int8, torch.int32), weight=stacked)
            weight_only.check_weight_only_experts(rows, stacked, widening_scales, offsets)
        dtype = _output_type(rows, biases, scales, row_scales, output_dtype)
        require_shape((groups, width), bias=biases, scale=scales)
    require(rows.shape[1] == depth, f"x is {rows.shape[1]} wide but weight is [experts, {depth}, {width}]")
    require(groups <= 1024, f"there may be 1024 groups at most, not {groups}")
    require(rows.is_contiguous() or rows.stride(1) == 1, "x must not be transposed")
    transposed = not stacked.is_contiguous() and stacked.mT.is_contiguous()
    require(max(depth, depth if transposed else width) < 65536, "the inner axes must be shorter than 65536")
    require(not runtime.IS_310P or width % 16 == 0, f"the output width must be a multiple of 16, not {width}")
    require_shape((len(rows),), per_token_scale=row_scales)
    if group_list is None:
        raise Refusal("group_type=0 needs a group_list")
    require(group_list_type in (None, 0, 1), "float inputs need group_list_type 0 or 1")
    require_dtype((torch.int64,), group_list=group_list)
    require_shape((groups,), group_list=group_list)
    require(group_list_type != 1 or groups > 1, "a list of counts must not have length 1")

    def product(group: int, own: slice) -> Tensor:
        its_bias = None if biases is None else biases[group]
        if is_int8_by_int4:
            return weight_only.int8_by_int4(
                rows[own], stacked[group], scales[group], its_bias, row_scales[own]
            )
        if scales is not None:
            its_scales = None if row_scales is None else row_scales[own]
            return scaled_product(rows[own], stacked[group], scales[group], its_scales, its_bias)
        matrix = stacked[group]
        if widening_scales is not None:
            matrix = weight_only.widened(
                weight_only.signed_values(matrix), widening_scales[group], offsets[group]
            )
        floats = host.matmul(rows[own], matrix)
        return floats if its_bias is None else floats + its_bias

    def compute() -> list[Tensor]:
        out = poison((len(rows), width), dtype)  # rows that belong to no group stay so
        for group, own in _groups(group_list, group_list_type == 1, len(rows)):
            out[own] = product(group, own)
        return [out]

    return compute


def _product_swiglu_quant(
    x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor, group_list: Tensor, by_counts: bool
) -> Compute:
    """The gate is the first half. Nothing is rounded to 16 bits on the way."""
    require_dtype((torch.int8,), x=x, weight=weight)
    require_rank((2,), x=x)
    groups, depth, width = matrix_shape(weight)
    require(len(x) and x.shape[1] == depth, f"x must be [rows, {depth}], not {tuple(x.shape)}")
    require(groups <= 1024 and depth < 65536, "there may be 1024 groups and 65535 inputs at most")
    require(width <= 10240, f"there may be 10240 outputs at most, not {width}")
    require_dtype(FLOATS, weight_scale=weight_scale)
    require_shape((groups, width), weight_scale=weight_scale)
    require_dtype((torch.float32,), x_scale=x_scale)
    require_shape((len(x),), x_scale=x_scale)
    require_dtype((torch.int64,), group_list=group_list)
    require_shape((groups,), group_list=group_list)

    def compute() -> tuple[Tensor, Tensor]:
        values, scales = poison((len(x), width // 2), torch.int8), poison((len(x),), torch.float32)
        stacked = read_as_nz(weight)
        for group, own in _groups(group_list, by_counts, len(x)):
            gate, up = scaled_product(x[own], stacked[group], weight_scale[group], x_scale[own], None).chunk(
                2, 1
            )
            values[own], scales[own] = quantize_each_row(torch.nn.functional.silu(gate) * up)
        return values, scales

    return compute


@kernel()
def npu_grouped_matmul_swiglu_quant(
    x: Tensor, weight: Tensor, group_list: Tensor, weight_scale: Tensor, x_scale: Tensor
) -> Compute:
    """It takes running sums, and assumes NZ without checking."""
    compute = _product_swiglu_quant(x, weight, weight_scale, x_scale, group_list, by_counts=False)
    return lambda: (*compute(), poison((), torch.float32))


@kernel()
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    group_list_type: int | None,
) -> Compute:
    require(len(weight) == len(weight_scale) == 1, "weight and weight_scale must be lists of one tensor")
    require(is_nz(weight[0]) or weight[0].dim() == 5, "int8 weights must be FRACTAL_NZ")
    require(group_list_type in (None, 0, 1), "group_list_type must be 0 or 1")
    return _product_swiglu_quant(x, weight[0], weight_scale[0], x_scale, group_list, group_list_type == 1)
