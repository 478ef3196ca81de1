"""Finds and opens an NPU. One that is present but unusable is an error, never a reason to use the CPU."""

import contextlib
import importlib.util
from typing import Any

import torch

from ascend_llm.backends.ascend import environment
from ascend_llm.backends.ascend.environment import USE_THE_CPU, describe_error, likely_cause
from ascend_llm.errors import DeviceError

MORE = f"`ascend-llm doctor` says more. {USE_THE_CPU}"


def npu_module() -> Any:
    import torch_npu

    return torch_npu.npu


def count_npus() -> int:
    """0 only on a host with no sign of an NPU."""
    sign = environment.hardware_sign()
    if importlib.util.find_spec("torch_npu") is None:
        problem = f"torch_npu is not installed. Install the torch-npu release for torch {torch.__version__}."
    else:
        try:
            if count := int(npu_module().device_count()):
                return count
            problem = (
                "torch_npu sees no device. Check ASCEND_RT_VISIBLE_DEVICES, that this user may open "
                "/dev/davinci*, that a container was given them, and that no other container holds them."
            )
        except Exception as error:
            problem = (
                f"torch_npu does not load: {describe_error(error)}. {likely_cause(describe_error(error))}"
            )
    if sign:
        raise DeviceError(f"This host has an NPU ({sign}), but {problem} {MORE}")
    return 0


def open_npu(index: int) -> str:
    """Makes it this thread's device and returns its chip's name."""
    npu = npu_module()
    if not npu.is_initialized():
        environment.apply_fast_defaults()
    try:
        npu.set_device(index)
        npu.set_compile_mode(jit_compile=False)  # a 310P would otherwise compile operators for each shape
        torch.zeros(8, device=f"npu:{index}").add(1).cpu()  # fails here if the kernels package is missing
        return str(npu.get_device_name(index))
    except Exception as error:
        text = describe_error(error)
        raise DeviceError(
            f"npu:{index} is present but cannot be used: {text}. {likely_cause(text)} {MORE}"
        ) from error


def versions() -> dict[str, str | None]:
    """With an open device, CANN's own word counts over its files."""
    found = environment.installed_versions()
    with contextlib.suppress(Exception):  # older releases cannot say
        found["cann"] = npu_module().utils.get_cann_version("CANN") or found["cann"]
    return found
