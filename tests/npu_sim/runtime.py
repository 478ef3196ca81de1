"""Loads the placeholder libraries, and shares their settings and counters with Python."""

from __future__ import annotations

import ctypes
import os

from npu_sim import build


class State(ctypes.Structure):
    """`sim` in runtime.c."""

    _fields_ = (
        ("devices", ctypes.c_int64),
        ("memory", ctypes.c_int64),
        ("unusable", ctypes.c_int64),
        ("stuck", ctypes.c_int64),
        ("tracing", ctypes.c_int64),
        ("read_backs", ctypes.c_int64),
        ("syncs", ctypes.c_int64),
        ("soc", ctypes.c_char * 64),
        ("cann", ctypes.c_char * 64),
    )


def _load() -> ctypes.PyDLL:
    try:
        ctypes.CDLL("libascendcl.so")
    except OSError:
        pass
    else:
        raise RuntimeError("CANN is installed here, and the simulator would shadow it. Run without npu-sim.")
    # A library loaded under its soname satisfies later look-ups, so LD_LIBRARY_PATH is not needed.
    folder = build.libraries()
    loaded = [ctypes.PyDLL(str(folder / f"lib{name}.so"), ctypes.RTLD_GLOBAL) for name in build.LIBRARIES]
    return loaded[0]


def _number(name: str, default: float) -> float:
    text = os.environ.get(name) or default
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{name} must be a number, not {text!r}.") from None


SOC = os.environ.get("NPU_SIM_SOC") or "Ascend910B3"
if not SOC.startswith(("Ascend910B", "Ascend910_93", "Ascend310P")):
    raise ValueError(f"NPU_SIM_SOC={SOC} is not simulated. Use Ascend910B3, Ascend910_9391 or Ascend310P3.")
IS_310P = SOC.startswith("Ascend310P")

_library = _load()
mute = _library.sim_mute
state = State.in_dll(_library, "sim")
state.soc = SOC.encode()
state.cann = (os.environ.get("NPU_SIM_CANN") or "9.1.0").encode()
state.devices = int(_number("NPU_SIM_DEVICES", 1))
state.memory = int(_number("NPU_SIM_MEMORY_GIB", 8) * 2**30)
state.unusable = int(_number("NPU_SIM_UNUSABLE", 0))
if state.unusable == 1:
    state.unusable = 507033  # CANN's code for a device that failed to start

trace_length = ctypes.c_size_t.in_dll(_library, "sim_trace_length")


def trace_since(start: int) -> list[str]:
    names = ctypes.POINTER(ctypes.c_char_p).in_dll(_library, "sim_trace")
    return [names[index].decode() for index in range(start, trace_length.value)]
