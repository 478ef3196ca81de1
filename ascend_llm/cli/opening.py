"""Opens a command's model, without wasting the seconds in which torch is imported."""

import contextlib
import gc
import importlib
import math
import sys
from pathlib import Path

from safetensors import SafetensorError, safe_open

import ascend_llm
from ascend_llm.backends import early_memory
from ascend_llm.backends.ascend.environment import hardware_sign
from ascend_llm.cli.options import Options
from ascend_llm.util.host import host_memory, ulimits
from ascend_llm.util.interrupts import DeferredInterrupts

MOST_EARLY_BYTES = 4 << 30  # about what the imports leave time for
HEAD = "lm_head.weight"


def open_llm(model: str, engine: Options) -> "ascend_llm.LLM":
    try:
        if "torch" not in sys.modules:
            # Under a ulimit, the early memory could leave torch no room to be imported.
            if sys.platform == "linux" and not ulimits() and _loads_as_stored_on_the_cpu(engine):
                # LLM reports a bad name or file.
                with contextlib.suppress(OSError, ValueError, RuntimeError, SafetensorError):
                    _prepare_memory(_weight_files(model))
            _import_engine()
        return ascend_llm.LLM(model, **engine)
    finally:
        early_memory.waiting.clear()


def _import_engine() -> None:
    """What imports make lives until the end, and walking it for garbage would take a tenth of their time."""
    gc.disable()
    try:
        with DeferredInterrupts():  # extension modules would report one as a broken installation
            importlib.import_module("ascend_llm.api.llm")
        gc.freeze()
    finally:
        gc.enable()


def _prepare_memory(files: list[Path]) -> None:
    size = sum(path.stat().st_size for path in files)
    if 0 < size < host_memory()[0] / 2:
        ready = min(size - sum(map(_head_bytes, files)), MOST_EARLY_BYTES)  # a tied head is never loaded
        early_memory.waiting.append(early_memory.EarlyMemory(size, ready))


def _loads_as_stored_on_the_cpu(engine: Options) -> bool:
    if engine.keys() & {"device", "device_map", "dtype", "revision", "tensor_parallel_size"}:
        return False
    backend = engine.get("backend", "auto")
    return backend == "cpu" or (backend == "auto" and hardware_sign() is None)


def _weight_files(model: str) -> list[Path]:
    """Those that are here, if there is one set of them. Choosing among several is the loader's job."""
    from huggingface_hub import constants

    from ascend_llm.checkpoint.source import ModelSource

    place = Path(model).expanduser()
    if not place.is_dir():
        place = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    files = list(ModelSource.find(place).folder.glob("*model*.safetensors"))
    return files if len({path.name.partition("-")[0] for path in files}) == 1 else []


def _head_bytes(path: Path) -> int:
    with safe_open(path, "numpy") as tensors:
        if HEAD not in tensors.keys():  # noqa: SIM118
            return 0
        head = tensors.get_slice(HEAD)
        return int(math.prod(head.get_shape())) * {"I8": 1, "F32": 4}.get(head.get_dtype(), 2)
