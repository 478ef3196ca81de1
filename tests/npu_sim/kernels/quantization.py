"""Floats to int8, and the product of two int8 matrices."""

from __future__ import annotations

import torch
from npu_sim import faults, runtime
from npu_sim.kernels.base import (
    FLOATS,
    HALVES,
    Compute,
    junk,
    kernel,
    poison,
    require,
    require_dtype,
    require_rank,
    require_shape,
)
from torch import Tensor

# The schemas take a dtype as its number in c10::ScalarType.
DTYPES = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    12: torch.qint8,
    15: torch.bfloat16,
}
LONGEST_LAST_AXIS = 65535

# On A2 and A3, by output type and whether rows have scales: the types of the scale and of the bias.
_MATMUL_TYPES = {
    (torch.float16, False): ((torch.int64, torch.float32), (torch.int32,)),
    (torch.float16, True): ((torch.float32,), (torch.int32, torch.float16, torch.float32)),
    **dict.fromkeys(
        ((torch.bfloat16, False), (torch.bfloat16, True)),
        ((torch.float32, torch.bfloat16), (torch.int32, torch.bfloat16, torch.float32)),
    ),
}


def _to_int8(values: Tensor) -> Tensor:
    whole = values.trunc() if "quantizers_truncate" in faults.active else values.round()
    return whole.clamp(-128, 127).nan_to_num(junk(torch.int8)).to(torch.int8)


def quantize_each_row(x: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel multiplies by 127 / max, so a row of zeros gets junk values and the scale 0."""
    factor = 127 / x.float().abs().amax(-1)
    return _to_int8(x.float() * factor[..., None]), 1 / factor


def scaled_product(
    left: Tensor, right: Tensor, scale: Tensor, row_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """An integer bias joins the sums before they are scaled, and a float bias comes last."""
    sums = (left.double() @ right.double()).int()  # exact
    if bias is not None and bias.dtype == torch.int32:
        sums, bias = sums if "no_integer_bias" in faults.active else sums + bias, None
    out = sums.float() * scale.float()
    if row_scale is not None:
        out = out * row_scale[:, None]
    return out if bias is None else out + bias.float()


def _leading_19_bits(scale: Tensor) -> Tensor:
    """All that the cube's output stage reads of a float32, or of the one in an int64's low half."""
    bits = scale.int() if scale.dtype == torch.int64 else scale.view(torch.int32)
    return (bits >> 13 << 13).view(torch.float32)


@kernel()
def npu_dynamic_quant(input: Tensor, dst_type: int | None) -> Compute:
    if dst_type is not None and DTYPES.get(dst_type) != torch.int8:
        raise NotImplementedError("The simulated NPU models npu_dynamic_quant only to int8.")
    require_dtype(HALVES, input=input)
    require(input.dim() > 1, "input must have at least 2 dimensions")
    return lambda: quantize_each_row(input)


@kernel(on_310p=True)
def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Compute:
    if div_mode or axis < -1 or scales.dim() != 1:
        raise NotImplementedError(
            "The simulated NPU models npu_quantize with div_mode=False and flat scales for the last axis."
        )
    if dtype == 16:
        raise NotImplementedError("The simulated NPU does not model npu_quantize to torch.quint4x2.")
    require(DTYPES.get(dtype) == torch.qint8, "dtype must be torch.qint8")
    require_dtype(FLOATS, input=input)
    require_dtype((input.dtype,), scales=scales, zero_points=zero_points)
    require(len(scales) in (1, input.shape[-1]), f"there must be 1 or {input.shape[-1]} scales")
    require_shape(scales.shape, zero_points=zero_points)
    return lambda: _to_int8(input.float() * scales.float() + (0 if zero_points is None else zero_points))


def _add_and_norm(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Compute:
    """Its result is the norm in float32, and the sum."""
    require_dtype(HALVES, x1=x1)
    require_dtype((x1.dtype,), x2=x2, gamma=gamma, beta=beta)
    require(x1.numel(), "the inputs must not be empty")
    require_shape(x1.shape, x2=x2)
    if gamma.dim() != 1:
        raise NotImplementedError("The simulated NPU models fused norms only over the last axis.")
    require_shape(x1.shape[-1:], gamma=gamma, beta=beta)

    def compute() -> tuple[Tensor, Tensor]:
        total = x1.float() + x2.float()
        normed = total * (total.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma
        has_beta = beta is not None and "norms_drop_beta" not in faults.active
        return normed + beta if has_beta else normed, total.to(x1.dtype)

    return compute


@kernel()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, output_mask: list[bool] | None
) -> Compute:
    if output_mask not in (None, [], [True, False]):
        raise NotImplementedError("The simulated NPU models only the first output of the dynamic norm.")
    require_rank(range(2, 9), x1=x1)
    norm = _add_and_norm(x1, x2, gamma, beta, epsilon)

    def compute() -> tuple[Tensor, ...]:
        normed, total = norm()
        values, scale = quantize_each_row(normed)
        return values, poison((), torch.int8), total, scale, poison((), torch.float32)

    return compute


@kernel(on_310p=True)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
) -> Compute:
    """Unlike `npu_quantize` as we call it, this one divides by its scales."""
    norm = _add_and_norm(x1, x2, gamma, beta, epsilon)
    is_bfloat16 = x1.dtype == torch.bfloat16
    require_dtype((torch.bfloat16 if is_bfloat16 else torch.float32,), scales1=scales1)
    require_dtype((torch.bfloat16 if is_bfloat16 else torch.int32,), zero_points1=zero_points1)
    require_shape(gamma.shape, scales1=scales1, zero_points1=zero_points1)
    require(not runtime.IS_310P or len(gamma) >= 32, "rows must have 32 elements or more")

    def compute() -> tuple[Tensor, ...]:
        normed, total = norm()
        values = _to_int8(normed / scales1 + (0 if zero_points1 is None else zero_points1))
        return values, poison(x1.shape, torch.int8), total

    return compute


@kernel(on_310p=True)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
) -> Compute:
    dtype = torch.int8 if output_dtype is None else DTYPES.get(output_dtype)
    require(dtype in (*HALVES, torch.int8, torch.int32), f"the output cannot be {dtype}")
    if dtype not in HALVES or x1.dim() > 2 or x2.dim() > 2:
        raise NotImplementedError("The simulated NPU models npu_quant_matmul from matrices to 16-bit floats.")
    require_dtype((torch.int8,), x1=x1, x2=x2)
    require_rank((2,), x1=x1, x2=x2)
    require(x1.numel() and x2.numel(), "x1 and x2 must not be empty")
    depth, width = x2.shape
    require(x1.shape[1] == depth, f"x1 is {x1.shape[1]} wide but x2 is [{depth}, {width}]")
    require(max(depth, width) <= LONGEST_LAST_AXIS, f"a last axis may be {LONGEST_LAST_AXIS} long at most")
    if runtime.IS_310P:
        require(pertoken_scale is None, f"{runtime.SOC} takes no pertoken_scale")
        require(dtype == torch.float16, f"{runtime.SOC} has no bfloat16")
    scale_types, bias_types = _MATMUL_TYPES[dtype, pertoken_scale is not None]
    require_dtype(scale_types, scale=scale)
    require_dtype(bias_types, bias=bias)
    require_dtype((torch.float32,), pertoken_scale=pertoken_scale)
    require(scale.shape in ((1,), (width,)), f"scale must have shape (1,) or ({width},)")
    require_shape((len(x1),), pertoken_scale=pertoken_scale)
    require_shape((width,), bias=bias)
    in_the_cube = dtype == torch.float16 and pertoken_scale is None

    def compute() -> Tensor:
        factor = _leading_19_bits(scale) if in_the_cube else scale
        return scaled_product(x1, x2, factor, pertoken_scale, bias).to(dtype)

    return compute
