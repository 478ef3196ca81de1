"""Brings the simulator up around the import of torch_npu."""

from __future__ import annotations

import atexit
import builtins
import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npu_sim import build, faults, runtime


@contextmanager
def _without_task_queue() -> Iterator[None]:
    """Values are computed on the calling thread, so the wheel's launch queue must stay off.

    The wheel reads the variable once. It is made to do so here, and `os.environ` is left to the program.
    """
    os.putenv("TASK_QUEUE_ENABLE", "0")
    try:
        yield
        ctypes.CDLL(str(build.wheel() / "torch_npu/lib/libtorch_npu.so"))._Z23OpApiGetTaskQueueEnablev()
    finally:
        if "TASK_QUEUE_ENABLE" in os.environ:
            os.putenv("TASK_QUEUE_ENABLE", os.environ["TASK_QUEUE_ENABLE"])
        else:
            os.unsetenv("TASK_QUEUE_ENABLE")


@contextmanager
def _without_cann_folder() -> Iterator[None]:
    """The wheel would say on stdout that it lacks one, and search the working directory for its version."""
    original_print, original_walk = builtins.print, os.walk

    def filtered(*values: Any, **options: Any) -> None:
        if not (values and "ASCEND_HOME_PATH environment variable is not set" in str(values[0])):
            original_print(*values, **options)

    def walk(top: Any, *args: Any, **options: Any) -> Any:
        return () if top == os.path.realpath("") else original_walk(top, *args, **options)

    builtins.print, os.walk = filtered, walk
    try:
        yield
    finally:
        builtins.print, os.walk = original_print, original_walk


@contextmanager
def simulated() -> Iterator[None]:
    """The body executes `torch_npu/__init__.py`."""
    faults.load()
    with _without_task_queue(), _without_cann_folder():
        yield
    from npu_sim import collectives, dispatch, graphs, recording

    collectives.install()
    dispatch.install()
    graphs.install()
    recording.install()
    _apply_faults()
    atexit.register(_unstick)  # runs before the wheel's own exit hook, which waits for the device


def _unstick() -> None:
    runtime.state.stuck = 0


def _apply_faults() -> None:
    from npu_sim import visibility

    faults.load()
    visibility.hide(faults.missing_operators())


@contextmanager
def planted(*names: str) -> Iterator[None]:
    """Plants more faults, in this process and in the children that it starts meanwhile."""
    before = os.environ.get(faults.VARIABLE)
    os.environ[faults.VARIABLE] = ",".join(filter(None, [before, *names]))
    try:
        _apply_faults()
        yield
    finally:
        if before is None:
            del os.environ[faults.VARIABLE]
        else:
            os.environ[faults.VARIABLE] = before
        _apply_faults()
        _unstick()
