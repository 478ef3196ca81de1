"""A simulated Ascend NPU for tests: the real torch_npu wheel on placeholder libraries.

Importing this package has no side effects. All but `is_active` need `scripts/npu-sim`.
See docs/develop.md.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_sim.activation import planted
    from npu_sim.dispatch import values_off
    from npu_sim.graphs import shapes_only
    from npu_sim.recording import record
    from npu_sim.releases import newest_schema_problems, oldest_schema_problems
    from npu_sim.timelines import Costs, timeline

__all__ = [
    "Costs",
    "is_active",
    "newest_schema_problems",
    "oldest_schema_problems",
    "planted",
    "record",
    "shapes_only",
    "timeline",
    "values_off",
]

_HOMES = {
    "Costs": "timelines",
    "newest_schema_problems": "releases",
    "oldest_schema_problems": "releases",
    "planted": "activation",
    "record": "recording",
    "shapes_only": "graphs",
    "timeline": "timelines",
    "values_off": "dispatch",
}


def is_active() -> bool:
    """Whether this interpreter runs under `scripts/npu-sim`, whether or not it has imported torch yet."""
    return any(getattr(finder, "__name__", "") == "NpuSimFinder" for finder in sys.meta_path)


def _unavailable(name: str, *args: Any) -> None:
    raise RuntimeError(f"npu_sim.{name} needs the simulated NPU. Run the program with scripts/npu-sim.")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'npu_sim' has no attribute {name!r}")
    if not is_active():
        return partial(_unavailable, name)  # so that a test module can import it, and then skip
    importlib.import_module("torch_npu")
    return getattr(importlib.import_module(f"npu_sim.{_HOMES[name]}"), name)
