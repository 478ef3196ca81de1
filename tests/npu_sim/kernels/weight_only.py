"""Products with integer weights that have a scale for each group of inputs."""

from __future__ import annotations

import torch
from npu_sim import faults, host
from npu_sim.kernels.base import HALVES, Compute, kernel, require, require_dtype, require_rank, require_shape
from npu_sim.kernels.quantization import LONGEST_LAST_AXIS
from torch import Tensor


def outputs_of(weight: Tensor) -> int:
    return weight.shape[-1] * (8 if weight.dtype == torch.int32 else 1)


def signed_values(weight: Tensor) -> Tensor:
    """An int32 holds eight, the first in its lowest bits."""
    if weight.dtype == torch.int8:
        return weight.float()
    shifts = range(0, 32, 4) if "nibbles_reversed" in faults.active else range(28, -1, -4)
    return torch.stack([weight << shift >> 28 for shift in shifts], -1).flatten(-2).float()


def widened(values: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """(value + offset) * scale, rounded to the scale's type. Both have a row for each group."""
    width = values.shape[1]
    groups = values.reshape(scale.numel() // width, -1, width)
    if offset is not None and "offsets_ignored" not in faults.active:
        groups = groups + offset.reshape(-1, 1, width)
    return (groups * scale.reshape(-1, 1, width)).flatten(0, 1).to(scale.dtype)


@kernel()
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
) -> Compute:
    require_dtype(HALVES, x=x)
    require_dtype((torch.int8, torch.int32), weight=weight)
    require_rank((2,), x=x, weight=weight)
    depth, width, size = len(weight), outputs_of(weight), antiquant_group_size
    require(x.shape[1] == depth, f"x is {x.shape[1]} wide but weight is [{depth}, {width}]")
    require(max(depth, width) <= LONGEST_LAST_AXIS, f"an axis may be {LONGEST_LAST_AXIS} long at most")
    require(size % 32 == 0 and size < depth, f"antiquant_group_size must be a multiple of 32 below {depth}")
    if size and depth % size:
        raise NotImplementedError("The simulated NPU models only groups that divide the inputs.")
    shapes = [(depth // size, width)] if size else [(1, width), (width,)]
    require(antiquant_scale.shape in shapes, f"antiquant_scale must have shape {shapes[0]}")
    require_shape(antiquant_scale.shape, antiquant_offset=antiquant_offset)
    require_dtype((x.dtype,), antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
    require_dtype((torch.float16 if x.dtype == torch.float16 else torch.float32,), bias=bias)
    require_shape((width,), bias=bias)

    def compute() -> Tensor:
        product = host.matmul(x, widened(signed_values(weight), antiquant_scale, antiquant_offset))
        return (product if bias is None else product + bias).to(x.dtype)

    return compute


def check_weight_only_experts(x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None) -> None:
    experts, depth, width = *weight.shape[:2], outputs_of(weight)
    require_dtype(HALVES, x=x)
    require_dtype((x.dtype,), antiquant_scale=scale, antiquant_offset=offset)
    require(offset is not None, "antiquant_scale needs an antiquant_offset")
    groups = scale.shape[1:-1] if weight.dtype == torch.int32 else ()
    require(depth % max(groups, default=1) == 0, "the groups must divide the inputs")
    require_shape((experts, *groups, width), antiquant_scale=scale, antiquant_offset=offset)


def check_int8_by_int4(weight: Tensor, scale: Tensor | None, bias: Tensor | None, by_counts: bool) -> None:
    """The documents give groups of 256. vllm-ascend also passes a single group."""
    experts, depth, width = *weight.shape[:2], outputs_of(weight)
    require(scale is not None and bias is not None, "int8 by int4 needs a scale and a bias")
    assert scale is not None
    require(by_counts and depth <= 18432, "int8 by int4 needs group_list_type=1 and at most 18432 inputs")
    require_dtype((torch.int64,), scale=scale)
    require_dtype((torch.float32,), bias=bias)
    shapes = [(experts, depth / 256, width), (experts, 1, width)]
    require(scale.shape in shapes, "scale must have a row for each 256 inputs")
    require_shape((experts, width), bias=bias)


def int8_by_int4(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, row_scale: Tensor) -> Tensor:
    """The operator takes 8 off each input, and relies on the bias to put that back."""
    floats = widened(signed_values(weight), scale.int().view(torch.float32), None)
    return ((x.float() - 8) @ floats + bias) * row_scale[:, None]
