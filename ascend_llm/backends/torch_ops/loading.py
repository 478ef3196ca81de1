"""Puts weights on a torch device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ascend_llm.backends.extension import stack_experts
from ascend_llm.backends.interface import Backend, FormatKernels
from ascend_llm.backends.torch_ops.dense import Linear
from ascend_llm.backends.w8a8 import Int8Weight

STAGING_BYTES = 64 << 20


def upload(parts: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Joins the parts on the device. Copies straight from a file mapping can hang an NPU, so they pass
    through ordinary memory, a little at a time."""
    joined = torch.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype, device=device)
    row = 0
    for part in parts:
        for chunk in part.split(max(1, STAGING_BYTES // (part[0].numel() * dtype.itemsize))):
            joined[row : row + len(chunk)].copy_(chunk.to(dtype, copy=device.type != "cpu"))
            row += len(chunk)
    return joined


def upload_int8(parts: Sequence[Int8Weight], device: torch.device) -> Int8Weight:
    biases = [part.integer_bias for part in parts if part.integer_bias is not None]
    return Int8Weight(
        upload([part.values for part in parts], torch.int8, device),
        upload([part.scale for part in parts], torch.float32, device),
        parts[0].static,
        upload(biases, torch.int32, device) if biases else None,
    )


def _load_float_matrix(backend: Backend, parts: Sequence[Tensor], bias: Tensor | None) -> Linear:
    weight = upload(parts, backend.dtype, backend.device)
    return Linear(weight, None if bias is None else backend.load_vector(bias))


def _load_float_experts(backend: Backend, count: int, experts: Iterable[Sequence[Tensor]]) -> Tensor:
    """Returns [experts, in, out]."""
    if backend.device.type == "cpu":
        return stack_experts(count, experts, backend.dtype)
    for expert, parts in enumerate(experts):  # the host holds one expert at a time
        staged = stack_experts(1, [parts], backend.dtype)[0]
        if expert == 0:
            stack = torch.empty(count, *staged.shape, dtype=backend.dtype, device=backend.device)
        stack[expert].copy_(staged)
    return stack


FLOAT_KERNELS = FormatKernels(_load_float_matrix, _load_float_experts)
