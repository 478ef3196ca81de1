"""What a stretch of a program asked of the device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from npu_sim import faults, kernels, releases, runtime
from npu_sim.calls import Call

# The wheel rewrites attention calls during capture; those are its own business, and differ by release.
_WHEEL_GRAPH_CODE = ("torch_npu.npu.graphs", "torch_npu.npu._npugraph_handlers")


@dataclass(eq=False)
class Record:
    """Covers all threads. The first three fields are filled in when the `with` block ends."""

    aclnn: list[str] = field(default_factory=list)  # issued by the host, so a replay adds none
    read_backs: int = 0  # copies from the device to the host
    syncs: int = 0  # waits for the device, including those of blocking copies in either direction
    replays: int = 0
    cpu_fallbacks: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


_open: list[Record] = []


@contextmanager
def record() -> Iterator[Record]:
    state, seen = runtime.state, Record()
    start, read_backs, syncs = runtime.trace_length.value, state.read_backs, state.syncs
    _open.append(seen)
    state.tracing = 1
    try:
        yield seen
    finally:
        seen.aclnn = runtime.trace_since(start)
        seen.read_backs, seen.syncs = state.read_backs - read_backs, state.syncs - syncs
        _open.remove(seen)
        if not _open:
            state.tracing = runtime.trace_length.value = 0


def note_replay() -> None:
    for seen in _open:
        seen.replays += 1


def note_cpu_fallback(name: str) -> None:
    for seen in _open:
        seen.cpu_fallbacks.append(name)


def _observed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def observe(*args: Any, **kwargs: Any) -> Any:
        as_oldest = "oldest_schemas" in faults.active
        if (_open or as_oldest) and not sys._getframe(2).f_globals["__name__"].startswith(_WHEEL_GRAPH_CODE):
            call = Call.of(name, args, kwargs)
            for seen in _open:
                seen.calls.append(call)
            if as_oldest:
                kwargs = releases.translate(call, kwargs)
        return function(*args, **kwargs)

    return observe


def install() -> None:
    """Calls are observed above the dispatcher, which drops the arguments that equal their defaults."""
    for name in kernels.KERNELS:
        packet = getattr(torch.ops.npu, name)
        for overload_name in packet.overloads():
            overload = getattr(packet, overload_name)
            overload._op = _observed(f"{name}.{overload_name}".removesuffix(".default"), overload._op)
        packet._op = _observed(name, packet._op)
