"""W8A8 on an NPU: the weights as the vendor's operators take them, and their products."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend.kernels import PLAIN
from ascend_llm.backends.ascend.ops import moe
from ascend_llm.backends.torch_ops.loading import upload, upload_int8
from ascend_llm.backends.torch_ops.moe import expert_loop
from ascend_llm.backends.w8a8 import Int8Weight, quantize_rows, scaled_sums

if TYPE_CHECKING:
    from ascend_llm.backends.ascend.backend import AscendBackend

BLOCK_OUTPUTS = 65280  # a product may have 65535 outputs at most, which is less than a vocabulary


class Int8Rows(NamedTuple):
    values: Tensor  # int8 [rows, in]
    scale: Tensor | None = None  # float32 [rows], unless the scale is static

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def times(self, weight: Int8Weight, rows: slice = slice(None)) -> Tensor:
        """The plain product, in float32."""
        scale = None if self.scale is None else self.scale[rows, None]
        return scaled_sums(self.values[rows].float(), scale, weight)


def quantize_dynamic(x: Tensor, kernel: str) -> Int8Rows:
    if kernel != PLAIN:
        return Int8Rows(*torch_npu.npu_dynamic_quant(x))
    values, scale = quantize_rows(x)
    assert scale is not None
    return Int8Rows(values.to(torch.int8), scale[:, 0])


class Int8Linear:
    def __init__(self, backend: "AscendBackend", parts: Sequence[Int8Weight], bias: Tensor | None) -> None:
        self._backend, device = backend, backend.device
        self.weight = weight = upload_int8(parts, device)
        self.bias = None if bias is None else upload([bias], torch.float32, device)
        scale, inner_bias = weight.scale, self.bias
        if weight.static:
            inner_bias = weight.integer_bias
            ones = torch.ones(weight.shape[1], dtype=torch.float32, device="cpu")
            self._input_factor = (ones * (1 / weight.static.scale)).to(device)
            self._input_offset = (ones * weight.static.offset).to(device)
            if backend.dtype == torch.float16:  # the wheel would otherwise pack the scales at every call
                scale = _packed(scale.cpu()).to(device)
        blocks = [slice(start, start + BLOCK_OUTPUTS) for start in range(0, len(weight), BLOCK_OUTPUTS)]
        # For each call: a view of the weight as [in, outputs], its scales and its bias.
        self._blocks = [
            (weight.values[block].T, scale[block], None if inner_bias is None else inner_bias[block])
            for block in blocks
        ]

    def __call__(self, x: Tensor) -> Tensor:
        kernels, is_static = self._backend.kernels, self.weight.static is not None
        if is_static:
            rows, kernel = self._quantize_static(x, kernels["static_quant"]), kernels["static_matmul"]
        else:
            rows, kernel = quantize_dynamic(x, kernels["dynamic_quant"]), kernels["dynamic_matmul"]
        if kernel == PLAIN:
            sums = rows.times(self.weight)
            return (sums if self.bias is None else sums + self.bias).to(x.dtype)
        columns = [
            torch_npu.npu_quant_matmul(
                rows.values, weight, scale, pertoken_scale=rows.scale, bias=bias, output_dtype=x.dtype
            )
            for weight, scale, bias in self._blocks
        ]
        out: Tensor = columns[0] if len(columns) == 1 else torch.cat(columns, 1)
        if is_static and self.bias is not None:  # the operator takes one bias, and had the integer one
            out.add_(self.bias)
        return out

    def _quantize_static(self, x: Tensor, kernel: str) -> Int8Rows:
        if kernel == PLAIN:
            return Int8Rows(quantize_rows(x, self.weight.static)[0].to(torch.int8))
        # The operator rounds its scales to x's type. In bfloat16 that would bias every input by up to 0.4%.
        return Int8Rows(
            torch_npu.npu_quantize(x.float(), self._input_factor, self._input_offset, torch.qint8, -1, False)
        )


def _packed(scale: Tensor) -> Tensor:
    """As `npu_trans_quant_param` defines it: a float32's leading 19 bits, here rounded, and bit 46."""
    return (scale.view(torch.int32).long() + 0x1000) & 0xFFFFE000 | 1 << 46


class Int8Experts:
    def __init__(self, backend: "AscendBackend", count: int, experts: Iterable[Sequence[Int8Weight]]) -> None:
        self._backend = backend
        static_inputs = []
        for index, parts in enumerate(experts):
            expert = upload_int8(parts, backend.device)
            if index == 0:
                self.weight = expert.values.new_empty(count, *expert.shape[::-1])  # [experts, in, out]
                scale = expert.scale.new_empty(count, len(expert))
                self.integer_bias = scale.new_zeros(scale.shape, dtype=torch.int32) if expert.static else None
            self.weight[index].copy_(expert.values.T)
            scale[index].copy_(expert.scale)
            if self.integer_bias is not None and expert.integer_bias is not None:
                self.integer_bias[index].copy_(expert.integer_bias)
            if expert.static:
                static_inputs.append((expert.static.scale, expert.static.offset))
        # The operator demands bfloat16 scales for a bfloat16 result, and otherwise float32 ones.
        self.scale = scale.to(torch.bfloat16) if backend.dtype == torch.bfloat16 else scale
        self.static_inputs = None
        if static_inputs:  # [experts + 1, 2]: the last entry is for rows that belong to no expert
            self.static_inputs = torch.tensor([*static_inputs, (1, 0)], dtype=torch.float32).to(
                backend.device
            )

    def route(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None
    ) -> tuple[Int8Rows, Tensor, Tensor] | None:
        """`init_routing` with int8 rows, or None where routing and quantisation are two steps."""
        is_fused = self._backend.kernels["quantized_routing"] == "npu_moe_init_routing_v2"
        if not is_fused or self.static_inputs is not None:
            return None
        values, row_index, counts, scale = moe.init_routing_v2(x, expert_ids, experts, own, quantize=True)
        return Int8Rows(values, scale), row_index, counts

    def __call__(self, x: Tensor | Int8Rows, counts: Tensor) -> Tensor:
        kernels, dtype, bias = self._backend.kernels, self._backend.dtype, self.integer_bias
        kernel = kernels["dynamic_grouped_matmul" if self.static_inputs is None else "static_grouped_matmul"]
        rows = x if isinstance(x, Int8Rows) else self._quantize(x, counts)
        if kernel == PLAIN:
            out = rows.values.new_zeros(len(rows.values), self.weight.shape[2], dtype=dtype)
            return expert_loop(out, counts, lambda expert, own: rows.times(self._expert(expert), own))
        return moe.grouped_matmul(
            rows.values,
            self.weight,
            counts,
            kernel,
            scale=[self.scale],
            per_token_scale=None if rows.scale is None else [rows.scale],
            bias=None if bias is None else [bias],
            output_dtype=dtype,
        )

    def _quantize(self, x: Tensor, counts: Tensor) -> Int8Rows:
        if self.static_inputs is None:
            return quantize_dynamic(x, self._backend.kernels["dynamic_quant"])
        # Each row takes the scale and offset of its expert, found without reading `counts` on the host.
        expert_of_row = (torch.arange(len(x), device=x.device)[:, None] >= counts.cumsum(0)).sum(1)
        own = self.static_inputs.index_select(0, expert_of_row)  # [rows, 2]
        return Int8Rows((x.float() / own[:, :1] + own[:, 1:]).round().clamp(-128, 127).to(torch.int8))

    def _expert(self, index: int) -> Int8Weight:
        bias = None if self.integer_bias is None else self.integer_bias[index]
        return Int8Weight(self.weight[index].T, self.scale[index], integer_bias=bias)
