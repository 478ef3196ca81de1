"""Python imports this at start-up from PYTHONPATH. It does nothing more until torch is imported."""

from __future__ import annotations

import gc
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_BOOT = os.path.dirname(os.path.abspath(__file__))


class _QuickLoader(SourceFileLoader):
    """What torch's import makes lives to the end, so collecting it, then or later, only costs time."""

    def exec_module(self, module: ModuleType) -> None:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            gc.freeze()
            if was_enabled:
                gc.enable()


class _SimulatingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from npu_sim.activation import simulated

        with simulated():
            super().exec_module(module)


class NpuSimFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "npu_sim":  # found here, so that its neighbours stay off the import path
            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(_BOOT))])
        if name in ("torch", "torch_npu") and (spec := PathFinder.find_spec(name)) and spec.origin:
            spec.loader = (_QuickLoader if name == "torch" else _SimulatingLoader)(name, spec.origin)
            return spec
        return None


def _run_shadowed_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize", [p for p in sys.path if os.path.abspath(p) != _BOOT])
    if spec and spec.loader and not (spec.origin or "").endswith("npu_sim/boot/sitecustomize.py"):
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


sys.meta_path.insert(0, NpuSimFinder)
_run_shadowed_sitecustomize()
