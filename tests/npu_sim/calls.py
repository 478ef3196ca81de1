"""A call of an `npu::` operator, kept without its tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    """As the program wrote it: keywords stay keywords, and arguments equal to their defaults are kept."""

    name: str  # "npu_swiglu", or "npu_fused_infer_attention_score.out" if an overload was named
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return cls(name, tuple(map(_describe, args)), {key: _describe(v) for key, v in kwargs.items()})


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorInfo(tuple(value.shape), value.dtype)
    return [_describe(item) for item in value] if isinstance(value, (list, tuple)) else value
