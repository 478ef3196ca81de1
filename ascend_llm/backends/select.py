"""Turns the user's `backend`, `device` and `dtype` into a backend."""

import importlib.util
import logging
from collections.abc import Container

import torch

from ascend_llm.backends.ascend import device as ascend
from ascend_llm.backends.ascend.environment import USE_THE_CPU, has_bfloat16
from ascend_llm.backends.ascend.kernels import LINEAR_OPERATORS
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.interface import Backend
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.errors import InvalidInputError, check_choice, quote

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "ascend", "cpu", "reference")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
OWN_DEVICE_TYPES = {"ascend": "npu", "cpu": "cpu"}


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None stands for "auto"."""
    name = str(dtype).removeprefix("torch.")
    name = {"half": "float16", "float": "float32"}.get(name, name)
    check_choice("dtype", name, ["auto", *DTYPES])
    return DTYPES.get(name)


def resolve(backend: str, device: str | torch.device | None) -> tuple[str, torch.device]:
    """Settles "auto" and checks that the device is there."""
    check_choice("backend", backend, BACKENDS)
    if device is None:
        device = "npu" if backend == "ascend" or (backend == "auto" and _host_has_npu()) else "cpu"
    if str(device).partition(":")[0] == "npu" and not ascend.count_npus():
        raise InvalidInputError(f"This host has no usable NPU; `ascend-llm doctor` says more. {USE_THE_CPU}")
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        raise InvalidInputError(
            f'device must be like "npu:0", "cpu" or "cuda:0", got {quote(device)}.'
        ) from None
    if backend == "auto":
        backend = next((name for name, kind in OWN_DEVICE_TYPES.items() if kind == place.type), "reference")
    if OWN_DEVICE_TYPES.get(backend, place.type) != place.type:
        raise InvalidInputError(f'The {backend} backend cannot run on {place}. Use backend="auto".')
    if place.type == "cpu":
        return backend, torch.device("cpu")
    module = getattr(torch, place.type, None)
    count = device_count(place.type)
    if (place.index or 0) >= count:
        raise InvalidInputError(f"torch sees {count} {place.type} devices, so {place} cannot be used.")
    if place.index is None:
        opened = getattr(module, "is_initialized", lambda: False)()
        place = torch.device(place.type, torch.get_device_module(place).current_device() if opened else 0)
    return backend, place


def device_count(kind: str) -> int:
    return int(getattr(getattr(torch, kind, None), "device_count", lambda: 0)())


def planned_formats(on_host: bool) -> Container[str]:
    """The weight formats that the cpu or the Ascend backend has kernels for. It needs no NPU."""
    return CpuBackend.formats if on_host else LINEAR_OPERATORS


def open_device(device: torch.device) -> None:
    if device.type == "npu":
        ascend.open_npu(device.index)


def auto_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """As stored, except that an NPU's fused operators want 16 bits, and some chips lack bfloat16."""
    if device.type != "npu" or stored == torch.float16:
        return stored
    return torch.bfloat16 if has_bfloat16(ascend.open_npu(device.index)) else torch.float16


def parse_state_dtype(name: str) -> torch.dtype:
    check_choice("mamba_ssm_cache_dtype", name, ("auto", "float32", "bfloat16"))
    return DTYPES.get(name, torch.float32)


def create_backend(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    threads: int | None = None,
    *,
    manual_finalize: bool = False,
    state_dtype: torch.dtype = torch.float32,
) -> Backend:
    if name == "cpu":
        if state_dtype != torch.float32:
            raise InvalidInputError("The cpu backend keeps states in float32. Drop mamba_ssm_cache_dtype.")
        return CpuBackend(dtype, threads)
    if threads:
        torch.set_num_threads(threads)
    if device.type == "npu":
        chip = ascend.open_npu(device.index)
        if dtype == torch.bfloat16 and not has_bfloat16(chip):
            raise InvalidInputError(f'The {chip} has no bfloat16. Use dtype="float16".')
    if name == "ascend":
        from ascend_llm.backends.ascend.backend import AscendBackend

        return AscendBackend(dtype, device, state_dtype, manual_finalize=manual_finalize)
    return ReferenceBackend(dtype, device, state_dtype)


def _host_has_npu() -> bool:
    if ascend.count_npus():
        return True
    if importlib.util.find_spec("torch_npu"):
        logger.warning("torch_npu is installed, but this host shows no NPU, so the model runs on the CPU.")
    return False
