"""Makes operators disappear from `torch_npu` and `torch.ops.npu`, as in a release that lacks them."""

from __future__ import annotations

from typing import Any

import torch
import torch_npu
from npu_sim import faults

_hidden: dict[str, tuple[Any, Any]] = {}


class _Namespace(torch._ops._OpNamespace):
    def __getattr__(self, op_name: str) -> Any:
        if op_name in _hidden:
            raise AttributeError(f"'_OpNamespace' 'npu' object has no attribute '{op_name}'")
        return super().__getattr__(op_name)


def hide(names: set[str]) -> None:
    """Afterwards exactly these operators are missing."""
    torch.ops.npu.__class__ = _Namespace
    while _hidden:
        name, (packet, public) = _hidden.popitem()
        setattr(torch.ops.npu, name, packet)
        if public is not None:
            setattr(torch_npu, name, public)
    # A misspelt name would plant nothing, and the test that relies on it would pass.
    for name in faults.named_operators():
        if not hasattr(torch.ops.npu, name) and (name in names or not hasattr(torch.ops.aten, name)):
            raise ValueError(f"{faults.VARIABLE} names {name}, which is not a torch_npu operator.")
    for name in names:
        _hidden[name] = getattr(torch.ops.npu, name), vars(torch_npu).pop(name, None)
        delattr(torch.ops.npu, name)
