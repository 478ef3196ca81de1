"""What CUDA graphs and Ascend graphs have in common."""

import os
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.step import Step
from ascend_llm.errors import DeviceError, seconds_from_environment

TIMEOUT_VARIABLE = "ASCEND_LLM_REPLAY_TIMEOUT"
RESTART = "Restart the process with enforce_eager=True (--enforce-eager)."

T = TypeVar("T")


class BadGraphError(Exception):
    """All ranks raise it together."""


def on_all_ranks(group: ProcessGroup, trial: Callable[[], T], *, in_step: bool = False) -> T:
    """Raises BadGraphError on every rank if the trial raises on any."""
    try:
        result = trial()
    except DeviceError:
        raise
    except Exception as error:  # vendor code raises anything
        if in_step and group.size > 1 and not isinstance(error, BadGraphError):
            raise  # the other ranks are waiting in a collective, and would not follow
        group.all_agree(False)
        raise BadGraphError(str(error)) from None
    if not group.all_agree(True):
        raise BadGraphError("it failed on another rank")
    return result


class DeviceGraph:
    def __init__(self, graph: Any, result: Tensor, forward: Callable[[], Tensor]) -> None:
        self.graph, self.result = graph, result
        self._forward = forward  # keeps alive the tensors whose addresses the graph holds
        self._timeout = seconds_from_environment(TIMEOUT_VARIABLE, 60)
        self._finished = torch.get_device_module(result.device).Event()

    def replay(self, step: Step) -> Tensor:
        self.graph.replay()
        self._finished.record()
        return self.result

    def wait(self) -> None:
        # A blocking wait on a stuck device cannot be interrupted, so the step's one long wait is a poll.
        start = time.monotonic()
        while not self._finished.query():
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise DeviceError(
                    f"A replayed step did not finish on {self.result.device} within {self._timeout:g} s "
                    f"({TIMEOUT_VARIABLE}). {RESTART}"
                )
            if waited > 0.2:
                time.sleep(0.001)
            else:
                os.sched_yield()


class GraphPool:
    """The memory that one backend's graphs share."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._graphs: weakref.WeakSet[DeviceGraph] = weakref.WeakSet()

    def capture(
        self, device: torch.device, record: Callable[[Any], tuple[DeviceGraph, Tensor]]
    ) -> tuple[DeviceGraph, Tensor]:
        # The allocator refuses a pool whose graphs are all gone. Holding one keeps it from the collector.
        survivor = next(iter(self._graphs), None)
        if survivor is None:
            self._handle = torch.get_device_module(device).graph_pool_handle()
        graph, eager_result = record(self._handle)
        self._graphs.add(graph)
        return graph, eager_result


def capture_cuda(forward: Callable[[], Tensor], pool: Any) -> tuple[DeviceGraph, Tensor]:
    # Libraries set themselves up on first use, which must not happen during capture.
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        eager_result = forward()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = forward()
    return DeviceGraph(graph, result, forward), eager_result
