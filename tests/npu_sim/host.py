"""CPU tensors over the memory of `npu` tensors."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")

# One buffer over the whole address space saves making one for every tensor.
_FIRST_ADDRESS = 4096
_MEMORY = (ctypes.c_char * 2**56).from_address(_FIRST_ADDRESS)


def view(tensor: Tensor) -> Tensor:
    """Like a device address, the result does not keep the memory allocated."""
    count = tensor.numel()
    if count == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    shape, strides = tensor.shape, tensor.stride()
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = torch.frombuffer(
        _MEMORY, dtype=tensor.dtype, count=count, offset=tensor.data_ptr() - _FIRST_ADDRESS
    )
    return flat.as_strided(shape, strides)


def argument(value: Any) -> Any:
    """An operator's argument as its CPU kernel takes it."""
    if isinstance(value, Tensor):
        return value if value.is_cpu else view(value)
    if isinstance(value, (list, tuple)):
        return [argument(item) for item in value]
    return CPU if isinstance(value, torch.device) else value


def _is_slow(left: Tensor, right: Tensor) -> bool:
    """PyTorch's 16-bit CPU product is up to 200 times slower than float32, except for a decoding `linear`."""
    is_half = left.dtype == right.dtype and left.dtype in (torch.float16, torch.bfloat16)
    return is_half and not (right.dim() == 2 and right.stride(0) == 1 and left.numel() <= 16 * len(right))


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return (left.float() @ right.float()).to(left.dtype) if _is_slow(left, right) else left @ right


def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    if _is_slow(left, right):
        return torch.addmm(bias.float(), left.float(), right.float(), **factors).to(left.dtype)
    return torch.addmm(bias, left, right, **factors)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
