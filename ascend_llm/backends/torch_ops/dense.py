"""Norms, activations and products, rounding where transformers does."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class WideLinear(Linear):
    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.float())


def head_linear(x: Tensor, heads: Tensor) -> Tensor:
    """heads: [heads, in, out]."""
    return (x.transpose(0, 1) @ heads).transpose(0, 1).contiguous()


def layer_norm(x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Tensor:
    wide = x.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    normed = (weight * unit.to(weight.dtype)).to(x.dtype)
    return normed if bias is None else normed.add_(bias)


def l2_norm(x: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + epsilon)).to(x.dtype)


def apply_gate(x: Tensor, gate: Tensor, *, silu: bool) -> Tensor:
    return (x * (functional.silu(gate.float()) if silu else gate.sigmoid())).to(x.dtype)


def add_gated(x: Tensor, addend: Tensor, gate: Tensor | None) -> Tensor:
    return x + (addend if gate is None else gate.sigmoid() * addend)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up
