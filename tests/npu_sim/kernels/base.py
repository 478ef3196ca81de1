"""What every kernel shares.

A kernel is called with CPU views of the arguments, by their schema names. It checks shapes, types and host
values, as CANN does when a call is issued, and returns a function that reads the tensors and computes.
A graph keeps that function and calls it at every replay.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from npu_sim import runtime
from torch import Tensor

Compute = Callable[[], Any]
_Function = TypeVar("_Function", bound=Callable[..., Compute])

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class Refusal(Exception):
    """A call that the vendor's documents forbid."""


@dataclass
class Kernel:
    function: Callable[..., Compute]
    parameters: frozenset[str]
    on_310p: bool
    defaults: dict[str, Any] | None = None


KERNELS: dict[str, Kernel] = {}


def kernel(*, on_310p: bool = False) -> Callable[[_Function], _Function]:
    """Registers the function for the operator of the same name. It lists only the arguments it models."""

    def register(function: _Function) -> _Function:
        KERNELS[function.__name__] = Kernel(
            function, frozenset(inspect.signature(function).parameters), on_310p
        )
        return function

    return register


def prepare(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Compute:
    name = schema.name.removeprefix("npu::")
    if name not in KERNELS or schema.overload_name not in ("", "out"):
        raise NotImplementedError(f"The simulated NPU has no kernel for {name}. Add one in npu_sim/kernels.")
    entry = KERNELS[name]
    if entry.defaults is None:
        entry.defaults = {
            a.name: a.default_value for a in schema.arguments if a.name not in ("out", "workspace")
        }
    given = dict(zip(entry.defaults, args, strict=False)) | kwargs
    for key in given.keys() - entry.parameters:
        if isinstance(given[key], Tensor) or given[key] not in (entry.defaults[key], []):
            raise NotImplementedError(f"The simulated NPU does not model the argument {key} of {name}.")
    if runtime.IS_310P:
        if not entry.on_310p:
            raise _error(name, 161002, f"it is not documented for {runtime.SOC}")
        refuse_bfloat16(name, (v[0] if isinstance(v, list) and v else v for v in given.values()))
    try:
        compute = entry.function(**{key: given.get(key, entry.defaults[key]) for key in entry.parameters})
    except Refusal as refusal:
        raise _error(name, 161002, str(refusal)) from None

    def compute_or_fault() -> Any:
        try:
            return compute()
        except Refusal as refusal:  # hardware would fault, or silently use memory that is not the tensor's
            raise _error(name, 507015, str(refusal)) from None

    return compute_or_fault


def _error(name: str, code: int, reason: str) -> RuntimeError:
    return RuntimeError(f"{name} refused by the simulated NPU, error code is {code}: {reason}")


def refuse_bfloat16(name: str, values: Iterable[Any]) -> None:
    if any(isinstance(value, Tensor) and value.dtype == torch.bfloat16 for value in values):
        raise _error(name, 161002, f"{runtime.SOC} has no bfloat16")


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def require_dtype(dtypes: Sequence[torch.dtype], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in dtypes:
            raise Refusal(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def require_shape(shape: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != tuple(shape):
            raise Refusal(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def require_rank(ranks: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dim() not in ranks:
            raise Refusal(f"{name} must have {' or '.join(map(str, ranks))} dimensions, not {tensor.dim()}")


def require_contiguous(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.is_contiguous():
            raise Refusal(f"{name} must be contiguous")


def require_range(low: int, end: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.numel():
            least, most = map(int, tensor.aminmax())
            if least < low or most >= end:
                raise Refusal(f"{name} must lie in [{low}, {end}), but spans [{least}, {most}]")


def junk(dtype: torch.dtype) -> float | int | bool:
    """What stands where the documents promise nothing."""
    if dtype.is_floating_point:
        return float("nan")
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def poison(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.full(tuple(shape), junk(dtype), dtype=dtype, device="cpu")
