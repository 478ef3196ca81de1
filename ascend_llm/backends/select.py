"""Turns the user's `backend`, `device` and `dtype` into a backend."""

import torch

from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.interface import Backend
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.errors import InvalidInputError, check_choice

BACKENDS = ("auto", "cpu", "reference")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None stands for "auto"."""
    name = str(dtype).removeprefix("torch.")
    name = {"half": "float16", "float": "float32"}.get(name, name)
    check_choice("dtype", name, ["auto", *DTYPES])
    return DTYPES.get(name)


def resolve(backend: str, device: str | torch.device | None) -> tuple[str, torch.device]:
    """Settles "auto" and checks that the device is there."""
    check_choice("backend", backend, BACKENDS)
    try:
        place = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError):
        raise InvalidInputError(f'device must be like "cpu" or "cuda:0", got {device!r}.') from None
    if backend == "auto":
        backend = "cpu" if place.type == "cpu" else "reference"
    if place.type != "cpu":
        if backend == "cpu":
            raise InvalidInputError(f'The cpu backend cannot run on {place}. Use backend="reference".')
        count = getattr(getattr(torch, place.type, None), "device_count", lambda: 0)()
        if (place.index or 0) >= count:
            raise InvalidInputError(f"torch sees {count} {place.type} devices, so {place} cannot be used.")
    return backend, place


def create_backend(
    name: str, device: torch.device, dtype: torch.dtype, threads: int | None = None
) -> Backend:
    if name == "cpu":
        return CpuBackend(dtype, threads)
    if threads:
        torch.set_num_threads(threads)
    return ReferenceBackend(dtype, device)
