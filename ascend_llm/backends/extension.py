"""Hands torch tensors to the C++ extension, which sees only buffers."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm import _C
from ascend_llm.util.host import default_threads


def buffer(tensor: Tensor) -> NDArray[Any]:
    """The same memory. numpy has no bfloat16, so the extension reads int16 as that."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@functools.cache
def shared_kernels() -> _C.Kernels:
    """For host work outside a cpu backend. It keeps no state between calls."""
    return _C.Kernels(_C.instruction_sets()[0], default_threads())


def stack_experts(count: int, experts: Iterable[Sequence[Tensor]], dtype: torch.dtype) -> Tensor:
    """Each expert is a list of [out, in] parts. Returns [count, in, all the parts' out], on the host."""
    stack = None
    for expert, parts in enumerate(experts):
        if stack is None:
            stack = torch.empty(count, parts[0].shape[1], sum(len(part) for part in parts), dtype=dtype)
        column = 0
        for part in parts:
            source = part.to(dtype).contiguous()
            shared_kernels().stack_expert(buffer(source), expert, column, buffer(stack))
            column += len(part)
    assert stack is not None
    return stack
