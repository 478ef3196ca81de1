"""Norms, the SwiGLU activation and rotary embeddings. All compute in float32 and round once."""

from __future__ import annotations

import torch
from npu_sim import runtime
from npu_sim.kernels.base import (
    FLOATS,
    Compute,
    kernel,
    require,
    require_contiguous,
    require_dtype,
    require_rank,
    require_shape,
)
from torch import Tensor


def _check_norm(x: Tensor, gamma: Tensor) -> None:
    require_dtype(FLOATS, x=x)
    require(0 < gamma.dim() <= x.dim(), "gamma must have the trailing dimensions of x")
    require_shape(x.shape[-gamma.dim() :], gamma=gamma)


def _normalise(x: Tensor, gamma: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(dtype), rstd


@kernel(on_310p=True)
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> Compute:
    _check_norm(input, gamma)
    require_rank(range(2, 9), x=input)
    require_dtype((input.dtype,) if runtime.IS_310P else (input.dtype, torch.float32), gamma=gamma)
    require(not runtime.IS_310P or input.shape[-1] * input.itemsize >= 32, "rows must be 32 bytes or longer")
    return lambda: _normalise(input.float(), gamma, epsilon, input.dtype)


@kernel(on_310p=True)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Compute:
    _check_norm(x1, gamma)
    require_dtype((x1.dtype,), x2=x2, gamma=gamma)
    require_shape(x1.shape, x2=x2)
    require(x1.numel(), "the inputs must not be empty")

    def compute() -> tuple[Tensor, Tensor, Tensor]:
        total = x1 + x2
        y, rstd = _normalise(total.float(), gamma, epsilon, x1.dtype)
        return y, rstd.fill_(float("nan")) if runtime.IS_310P else rstd, total

    return compute


@kernel(on_310p=True)  # not documented there, but vllm-ascend calls it for the widths below
def npu_swiglu(input: Tensor, dim: int) -> Compute:
    require_dtype(FLOATS, x=input)
    require_contiguous(x=input)
    require(input.numel(), "x must not be empty")
    require(-input.dim() <= dim < input.dim(), f"x has no axis {dim}")
    require(input.shape[dim] % 2 == 0, f"the split axis must be even, not {input.shape[dim]}")
    require(not runtime.IS_310P or input.shape[-1] % 32 == 0, "the width must be a multiple of 32")

    def compute() -> Tensor:
        gate, up = input.float().chunk(2, dim)
        return (torch.nn.functional.silu(gate) * up).to(input.dtype)

    return compute


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    wide = x.float()
    if mode == "half":
        first, second = wide.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-wide[..., 1::2], wide[..., ::2]), -1).flatten(-2)
    return (wide * cos + turned * sin).to(x.dtype)


def _rotary_table_shapes(x: Tensor, mode: str) -> dict[tuple[int, ...], int]:
    """The documented shapes of cos and sin, each with the size that its layout must keep under 1000."""
    if x.dim() == 3:
        tokens, heads, size = x.shape
        return {(tokens, 1, size): heads} | ({(tokens, heads, size): heads} if mode == "half" else {})
    shapes: dict[tuple[int, ...], int] = {}
    for layout in ("BNS", "BSN", "SBN"):
        sizes = dict(zip(layout, x.shape, strict=False))
        limited = max(sizes["B"], sizes["N"]) if mode == "half" else sizes["B"] * sizes["N"]
        for kept in ("S", "BS", "BNS") if mode == "half" else ("S",):
            shape = (*(sizes[axis] if axis in kept else 1 for axis in layout), x.shape[3])
            shapes[shape] = min(limited, shapes.get(shape, limited))
    return shapes


@kernel(on_310p=True)
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Compute:
    require(
        rotary_mode in ("half", "interleave"), f"rotary_mode must be half or interleave, not {rotary_mode}"
    )
    require_dtype(FLOATS, x=input)
    require_dtype((input.dtype,), r1=r1, r2=r2)
    require_rank((3, 4), x=input)
    size = input.shape[-1]
    require(size % 2 == 0 and size < 896, f"the head size must be even and under 896, not {size}")
    if runtime.IS_310P:
        require((input.dim(), size, rotary_mode) == (4, 128, "half"), "x must be 4-D with head size 128")
    shapes = _rotary_table_shapes(input, rotary_mode)
    require(tuple(r1.shape) in shapes, f"r1 must have a shape among {list(shapes)}, not {tuple(r1.shape)}")
    require(shapes[tuple(r1.shape)] < 1000, "the batch and the number of heads must be under 1000")
    require_shape(r1.shape, r2=r2)
    return lambda: _rotate(input, r1, r2, rotary_mode)


@kernel(on_310p=True)
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> Compute:
    require(layout in ("BSND", "BSH", "TND"), f"layout must be BSND or TND, not {layout}")  # BSH means BSND
    require(rotary_mode == "half", f"rotary_mode must be half, not {rotary_mode}")
    require_dtype(FLOATS, query=query)
    require_dtype((query.dtype,), key=key, cos=cos, sin=sin)
    require_rank((3 if layout == "TND" else 4,), query=query, key=key)
    *leading, _, size = query.shape
    require(size in (64, 128), f"the head size must be 64 or 128, not {size}")
    require(query.numel() and key.numel(), "the inputs must not be empty")
    require_shape((*leading, key.shape[-2], size), key=key)
    require_shape((*leading, 1, size), cos=cos, sin=sin)
    return lambda: tuple(x.copy_(_rotate(x, cos, sin, "half")) for x in (query, key))
