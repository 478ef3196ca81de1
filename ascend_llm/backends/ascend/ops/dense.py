"""Norms and activations."""

import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend.kernels import PLAIN
from ascend_llm.backends.torch_ops import dense as plain


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, kernel: str) -> Tensor:
    if kernel == PLAIN:
        return plain.rms_norm(x, weight, epsilon)
    normed: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon)[0]
    return normed


def add_rms_norm(
    residual: Tensor, branch: Tensor, scale: float, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    scaled = branch if scale == 1 else branch * scale
    normed, _, total = torch_npu.npu_add_rms_norm(residual, scaled, weight, epsilon)
    return normed, total


def swiglu(gate_up: Tensor, kernel: str) -> Tensor:
    if kernel == PLAIN:
        return plain.swiglu(gate_up)
    activated: Tensor = torch_npu.npu_swiglu(gate_up.contiguous())
    return activated
