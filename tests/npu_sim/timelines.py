"""A model of when the device works and when it waits for the host. It measures no device.

The host's clock is this machine's time outside the simulator, plus a stated cost for each call into CANN.
The device runs its kernels in order, each for a stated time, and none before the host has launched it.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from npu_sim import runtime


@dataclass(frozen=True)
class Costs:
    """In seconds. The defaults of the host's costs are explained in docs/benchmarks.md."""

    kernel: float  # on the device
    launch: float = 40e-6  # of one operator, or of a whole graph
    update: float = 184e-6  # of one attention call in a graph
    sync: float = 20e-6  # from the device's last kernel until the waiting host goes on
    python: float = 1.0  # a factor on the time that the program itself takes; 0 gives exact figures


class Timeline:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.host = self.device = self.busy = 0.0
        self._depth, self._left_at = 0, time.perf_counter()

    @property
    def seconds(self) -> float:
        return max(self.host, self.device)

    @property
    def idle_share(self) -> float:
        return 1 - self.busy / self.seconds


_current: Timeline | None = None


@contextmanager
def timeline(costs: Costs) -> Iterator[Timeline]:
    """For a program with one thread and one device."""
    global _current
    _current = Timeline(costs)
    try:
        yield _current
    finally:
        _current = None


@contextmanager
def in_simulator() -> Iterator[None]:
    """Stops the host's clock while the wheel and the simulated kernels run. A wait in there is noted."""
    line = _current
    if line is None:
        yield
        return
    if not line._depth:
        line.host += line.costs.python * (time.perf_counter() - line._left_at)
    line._depth, syncs = line._depth + 1, runtime.state.syncs
    try:
        yield
    finally:
        line._depth, line._left_at = line._depth - 1, time.perf_counter()
        if not line._depth and runtime.state.syncs > syncs:
            wait_for_device()


def launch() -> None:
    if _current:
        _current.host += _current.costs.launch
        wait_for_host(_current.host)


def update() -> None:
    if _current:
        _current.host += _current.costs.update


def run_kernel() -> None:
    if _current:
        _current.device += _current.costs.kernel
        _current.busy += _current.costs.kernel


def host_time() -> float:
    return _current.host if _current else 0.0


def wait_for_host(until: float) -> None:
    if _current:
        _current.device = max(_current.device, until)


def wait_for_device() -> None:
    if _current and _current.device > _current.host:
        _current.host = _current.device + _current.costs.sync
