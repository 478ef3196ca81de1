"""W8A8 on an NPU: the weights as the vendor's operators take them, and their products."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend.kernels import BY_COUNTS, PLAIN, SWIGLU_BY_COUNTS
from ascend_llm.backends.ascend.ops import moe
from ascend_llm.backends.torch_ops.loading import upload, upload_int8
from ascend_llm.backends.torch_ops.moe import expert_loop
from ascend_llm.backends.w8a8 import Int8Weight, quantize_rows, scaled_sums

if TYPE_CHECKING:
    from ascend_llm.backends.ascend.backend import AscendBackend

BLOCK_OUTPUTS = 65280  # a product may have 65535 outputs at most, which is less than a vocabulary
FRACTAL_NZ = 29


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
        scale, after_norm, inner_bias = weight.scale, weight.scale, self.bias
        self._norm_scaling, self._norm_gain = None, 1.0
        if weight.static:
            inner_bias = weight.integer_bias
            ones = torch.ones(weight.shape[1], dtype=torch.float32, device="cpu")
            self._input_factor = (ones * (1 / weight.static.scale)).to(device)
            self._input_offset = (ones * weight.static.offset).to(device)
            # The fused norm takes these as float32 and int32 for float16 rows, or else both as bfloat16.
            is_half = backend.dtype == torch.float16
            divisor = (ones * weight.static.scale).to(torch.float32 if is_half else backend.dtype)
            offset = (ones * weight.static.offset).to(torch.int32 if is_half else backend.dtype)
            if float(offset[0]) == weight.static.offset:
                self._norm_scaling = divisor.to(device), offset.to(device)
            if is_half:  # the wheel would otherwise pack the scales at every call
                scale = after_norm = _packed(scale.cpu()).to(device)
            else:  # the product makes up for the rounded divisor, which would bias it by up to 0.4%
                self._norm_gain = float(divisor[0]) / weight.static.scale
                after_norm = scale * self._norm_gain
        blocks = [slice(start, start + BLOCK_OUTPUTS) for start in range(0, len(weight), BLOCK_OUTPUTS)]
        # For each call: a view of the weight as [in, outputs], its bias, its scales and those after a norm.
        self._blocks = [
            (weight.values[at].T, None if inner_bias is None else inner_bias[at], scale[at], after_norm[at])
            for at in blocks
        ]

    def add_rms_norm(
        self,
        residual: Tensor,
        branch: Tensor,
        scale: float,
        weight: Tensor,
        epsilon: float,
        bias: Tensor | None = None,
    ) -> tuple[Int8Rows, Tensor] | None:
        """With the norm in int8, or None where the norm and quantisation are two steps."""
        if not self._backend.kernels.is_fused("static_norm" if self.weight.static else "dynamic_norm"):
            return None
        if self.weight.static and not self._norm_scaling:  # the operator cannot hold the offset
            return None
        inputs = residual, branch if scale == 1 else branch * scale, weight
        if self._norm_scaling:
            values, _, total = torch_npu.npu_add_rms_norm_quant(
                *inputs, *self._norm_scaling, bias, epsilon=epsilon
            )
            return Int8Rows(values), total
        values, _, total, row_scale, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            *inputs, beta=bias, epsilon=epsilon, output_mask=[True, False]
        )
        return Int8Rows(values, row_scale), total

    def __call__(self, x: Tensor | Int8Rows) -> Tensor:
        kernels, dtype, is_static = self._backend.kernels, self._backend.dtype, self.weight.static is not None
        if isinstance(x, Int8Rows):
            rows = x
        elif is_static:
            rows = self._quantize_static(x, kernels["static_quant"])
        else:
            rows = quantize_dynamic(x, kernels["dynamic_quant"])
        if kernels["static_matmul" if is_static else "dynamic_matmul"] == PLAIN:
            sums = rows.times(self.weight) * self._norm_gain if rows is x else rows.times(self.weight)
            return (sums if self.bias is None else sums + self.bias).to(dtype)
        columns = [
            torch_npu.npu_quant_matmul(
                rows.values,
                weight,
                after_norm if rows is x else scale,
                pertoken_scale=rows.scale,
                bias=bias,
                output_dtype=dtype,
            )
            for weight, bias, scale, after_norm in self._blocks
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


def _as_nz(weight: Tensor) -> Tensor:
    """Tiled layouts are allowed only meanwhile, so that no operator chooses one for its own result."""
    was_allowed = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"
    torch_npu.npu.config.allow_internal_format = True
    try:
        tiled: Tensor = torch_npu.npu_format_cast(weight, FRACTAL_NZ)
        return tiled
    finally:
        torch_npu.npu.config.allow_internal_format = was_allowed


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
        # The fused SwiGLU needs NZ, and its probe also covers the other products on that layout.
        self._is_nz = not static_inputs and backend.kernels.is_fused("quantized_swiglu")
        if self._is_nz:
            self.weight = _as_nz(self.weight)
        self._gate_up_scale = scale if self._is_nz and len(parts) == 2 else None  # float32

    def route(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None
    ) -> tuple[Int8Rows, Tensor, Tensor] | None:
        """`init_routing` with int8 rows, or None where routing and quantisation are two steps."""
        if not self._backend.kernels.is_fused("quantized_routing") or self.static_inputs is not None:
            return None
        values, row_index, counts, scale = moe.init_routing_v2(x, expert_ids, experts, own, quantize=True)
        return Int8Rows(values, scale), row_index, counts

    def swiglu(self, x: Tensor | Int8Rows, counts: Tensor, reader: object) -> Int8Rows | None:
        """`grouped_swiglu` with int8 rows, or None where it takes separate steps."""
        kernels, scale = self._backend.kernels, self._gate_up_scale
        is_read_in_int8 = isinstance(reader, Int8Experts) and reader.static_inputs is None
        if scale is None or not is_read_in_int8 or not kernels.is_fused("quantized_swiglu"):
            return None
        rows = x if isinstance(x, Int8Rows) else self._quantize(x, counts)
        if kernels["quantized_swiglu"] == SWIGLU_BY_COUNTS:
            out = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
                rows.values, [self.weight], [scale], rows.scale, counts, group_list_type=1
            )
        else:
            out = torch_npu.npu_grouped_matmul_swiglu_quant(
                rows.values, self.weight, counts.cumsum(0), scale, rows.scale
            )
        return Int8Rows(*out[:2])

    def __call__(self, x: Tensor | Int8Rows, counts: Tensor) -> Tensor:
        kernels, dtype, bias = self._backend.kernels, self._backend.dtype, self.integer_bias
        kernel = kernels["dynamic_grouped_matmul" if self.static_inputs is None else "static_grouped_matmul"]
        rows = x if isinstance(x, Int8Rows) else self._quantize(x, counts)
        if self._is_nz:
            kernel = BY_COUNTS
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
        own = self.static_inputs.index_select(0, moe.expert_of_each_row(len(x), counts))  # [rows, 2]
        return Int8Rows((x.float() / own[:, :1] + own[:, 1:]).round().clamp(-128, 127).to(torch.int8))

    def _expert(self, index: int) -> Int8Weight:
        bias = None if self.integer_bias is None else self.integer_bias[index]
        return Int8Weight(self.weight[index].T, self.scale[index], integer_bias=bias)
