"""An inference runtime for Huawei Ascend NPUs and CPUs.

The public interface is what `__all__` lists here and in the modules that it names. The names load on first
use, so that diagnostics can run on a host where importing torch fails.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascend_llm import compare, ops, quantize
    from ascend_llm.api.forward import KVCache
    from ascend_llm.api.llm import LLM
    from ascend_llm.engine.constraints.params import StructuredOutputsParams
    from ascend_llm.engine.outputs import (
        CompletionOutput,
        Logprob,
        RequestMetrics,
        RequestOutput,
        StreamDelta,
    )
    from ascend_llm.engine.params import SamplingParams
    from ascend_llm.errors import CheckpointError, DeviceError, GenerationError, InvalidInputError
    from ascend_llm.lookahead.config import LookaheadConfig
    from ascend_llm.lookahead.layer import LookaheadLayer

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "DeviceError",
    "GenerationError",
    "InvalidInputError",
    "KVCache",
    "Logprob",
    "LookaheadConfig",
    "LookaheadLayer",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StreamDelta",
    "StructuredOutputsParams",
    "compare",
    "ops",
    "quantize",
]

_HOMES = {
    "api.forward": ("KVCache",),
    "engine.constraints.params": ("StructuredOutputsParams",),
    "engine.outputs": ("CompletionOutput", "Logprob", "RequestMetrics", "RequestOutput", "StreamDelta"),
    "engine.params": ("SamplingParams",),
    "errors": ("CheckpointError", "DeviceError", "GenerationError", "InvalidInputError"),
    "api.llm": ("LLM",),
    "lookahead.config": ("LookaheadConfig",),
    "lookahead.layer": ("LookaheadLayer",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
