"""W8A8 on an NPU: the weights as the vendor's operators take them, and each product in each of its forms."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend.kernels import PLAIN
from ascend_llm.backends.ascend.ops.experts import vendor_grouped_matmul
from ascend_llm.backends.quantized import Int8Part, quantize_rows, scaled_sums

BLOCK_OUTPUTS = 65280  # a product may have 65535 outputs at most, which is less than a vocabulary


class Block(NamedTuple):
    weight: Tensor  # int8 [in, outputs], a view of the matrix
    scale: Tensor
    bias: Tensor | None


class Int8Matrix:
    def __init__(self, weight: Int8Part, bias: Tensor | None, dtype: torch.dtype) -> None:
        """`weight` and the float32 `bias` are on the device already."""
        self.weight, self.bias, self.dtype = weight, bias, dtype
        self.late_bias: Tensor | None = None  # the operator takes only one bias
        scale, inner_bias = weight.scale, bias
        if static := weight.static:
            inner_bias, self.late_bias = weight.integer_bias, bias
            self.input_factor, self.input_offset = (
                torch.full(weight.shape[1:], value, dtype=torch.float32, device=scale.device)
                for value in (1 / static.scale, static.offset)
            )
            if dtype == torch.float16:  # the wheel would otherwise pack the scales at every call
                scale = _packed(scale.cpu()).to(scale.device)
        runs = [slice(start, start + BLOCK_OUTPUTS) for start in range(0, len(weight), BLOCK_OUTPUTS)]
        self.blocks = [
            Block(weight.values[run].T, scale[run], None if inner_bias is None else inner_bias[run])
            for run in runs
        ]


def _packed(scale: Tensor) -> Tensor:
    """As `npu_trans_quant_param` defines it: a float32's leading 19 bits, here rounded, and bit 46."""
    return (scale.view(torch.int32).long() + 0x1000) & 0xFFFFE000 | 1 << 46


@dataclass(frozen=True)
class Int8Experts:
    weight: Tensor  # int8 [experts, in, out]
    scale: Tensor  # [experts, out]: bfloat16 for a bfloat16 result, else float32, as the operator demands
    integer_bias: Tensor | None  # int32 [experts, out], if static
    inputs: Tensor | None  # float32 [experts + 1, 2], if static: scale and offset, and a spare for no expert
    dtype: torch.dtype


def stack(count: int, experts: Iterable[Int8Part], dtype: torch.dtype) -> Int8Experts:
    """Takes experts that are on the device, one at a time."""
    inputs = []
    for index, expert in enumerate(experts):
        if index == 0:
            weight = expert.values.new_empty(count, *expert.shape[::-1])
            scale = expert.scale.new_empty(count, len(expert))
            bias = scale.new_zeros(scale.shape, dtype=torch.int32) if expert.static else None
        weight[index].copy_(expert.values.T)
        scale[index].copy_(expert.scale)
        if bias is not None and expert.integer_bias is not None:
            bias[index].copy_(expert.integer_bias)
        if expert.static:
            inputs.append((expert.static.scale, expert.static.offset))
    table = torch.tensor([*inputs, (1, 0)], dtype=torch.float32).to(weight.device) if inputs else None
    return Int8Experts(weight, scale.to(dtype) if dtype == torch.bfloat16 else scale, bias, table, dtype)


def quantize_dynamic(x: Tensor, form: str) -> tuple[Tensor, Tensor]:
    """Returns int8 rows, and float32 scales [rows]."""
    if form == PLAIN:
        values, scale = quantize_rows(x)
        assert scale is not None
        return values.to(torch.int8), scale[:, 0]
    values, row_scale = torch_npu.npu_dynamic_quant(x)
    return values, row_scale


def quantize_static(x: Tensor, matrix: Int8Matrix, form: str) -> Tensor:
    if form == PLAIN:
        return quantize_rows(x, matrix.weight.static)[0].to(torch.int8)
    # The operator rounds its scales to x's type. In bfloat16 that would bias every input by up to 0.4%.
    values: Tensor = torch_npu.npu_quantize(
        x.float(), matrix.input_factor, matrix.input_offset, torch.qint8, -1, False
    )
    return values


def quantize_by_expert(x: Tensor, inputs: Tensor, counts: Tensor) -> Tensor:
    """Each row by the static scale and offset of its expert, without reading `counts` on the host."""
    expert_of_row = (torch.arange(len(x), device=x.device)[:, None] >= counts.cumsum(0)).sum(1)
    own = inputs.index_select(0, expert_of_row)  # [rows, 2]
    return (x.float() / own[:, :1] + own[:, 1:]).round().clamp(-128, 127).to(torch.int8)


def matmul(values: Tensor, row_scale: Tensor | None, matrix: Int8Matrix, form: str) -> Tensor:
    if form == PLAIN:
        sums = scaled_sums(values.float(), None if row_scale is None else row_scale[:, None], matrix.weight)
        return (sums if matrix.bias is None else sums + matrix.bias).to(matrix.dtype)
    columns = [
        torch_npu.npu_quant_matmul(
            values, weight, scale, pertoken_scale=row_scale, bias=bias, output_dtype=matrix.dtype
        )
        for weight, scale, bias in matrix.blocks
    ]
    joined: Tensor = columns[0] if len(columns) == 1 else torch.cat(columns, 1)
    return joined if matrix.late_bias is None else joined.add_(matrix.late_bias)


def grouped_matmul(
    values: Tensor, row_scale: Tensor | None, experts: Int8Experts, counts: Tensor, form: str
) -> Tensor:
    bias = experts.integer_bias
    if form != PLAIN:
        return vendor_grouped_matmul(
            values,
            experts.weight,
            counts,
            form,
            scale=[experts.scale],
            per_token_scale=None if row_scale is None else [row_scale],
            bias=None if bias is None else [bias],
            output_dtype=experts.dtype,
        )
    out = values.new_zeros(len(values), experts.weight.shape[2], dtype=experts.dtype)
    rows = slice(0, 0)
    for index, count in enumerate(counts.tolist()):
        rows = slice(rows.stop, rows.stop + count)
        if count:
            its_bias = None if bias is None else bias[index]
            expert = Int8Part(experts.weight[index].T, experts.scale[index], integer_bias=its_bias)
            its_scale = None if row_scale is None else row_scale[rows, None]
            out[rows] = scaled_sums(values[rows].float(), its_scale, expert)
    return out
