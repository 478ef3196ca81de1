"""What every case shares.

A case gives seeded inputs to one of vllm-ascend's layers. It returns pairs of tensors: what the layer
computed on the simulated NPU, and the same from the textbook formula in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Pairs = list[tuple[Tensor, Tensor]]
BOTH_TYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[torch.dtype], Pairs]
    #: vllm-ascend must call exactly these. Each is also made to give wrong values, which must be noticed.
    operators: tuple[str, ...]
    #: Subtler planted faults that must be noticed too.
    faults: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = BOTH_TYPES
    #: The largest relative error of a row, where that is not a few roundings of the type.
    limit: float | None = None
    #: Part of the message, where real cards are reported to refuse the call as well.
    refusal: str | None = None


def random(*shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def int8_weight(*shape: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values [..., out, in], and unequal scales [..., out, 1] that keep a product near unit size."""
    values = torch.randint(-127, 128, shape, dtype=torch.int8)
    scales = (0.5 + torch.rand(*shape[:-1], 1)) / (73 * shape[-1] ** 0.5)
    return values, scales.to(dtype)


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's relative error. A row that should be zero must be exactly that. NaN stays NaN."""
    if actual.shape != expected.shape:
        raise ValueError(f"The result has shape {tuple(actual.shape)}, not {tuple(expected.shape)}.")
    distance = (actual.cpu().double() - expected).norm(dim=-1)
    return (distance / expected.norm(dim=-1).clamp(min=1e-30)).max().item()
