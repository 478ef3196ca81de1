"""Capture and replay on an NPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch_npu
from torch import Tensor

from ascend_llm.backends.graphs import RESTART, DeviceGraph
from ascend_llm.backends.step import Step
from ascend_llm.errors import DeviceError
from ascend_llm.util.interrupts import DeferredInterrupts


class NpuGraph(DeviceGraph):
    """Attention's lengths are host values, frozen at capture. A replay waits at each for its update."""

    overlaps_updates = False  # whether the first layers may run while the host updates the later ones
    _has_replayed = False

    def replay(self, step: Step) -> Tensor:
        lengths = [{"actual_seq_lengths_kv": list(step.host_kv_lengths)}]
        with DeferredInterrupts():  # half an update would leave the device waiting for ever
            # A first update is made beforehand, because only then can its refusal be survived.
            if not (self.overlaps_updates and self._has_replayed):
                self.graph.update(cpu_update_input=lengths)
                self._has_replayed = True
                return super().replay(step)
            super().replay(step)
            try:
                self.graph.update(cpu_update_input=lengths)
            except RuntimeError as error:
                raise DeviceError(f"A running graph could not be updated: {error} {RESTART}") from error
        return self.result


def capture(
    forward: Callable[[], Tensor], pool: Any, *, stream: Any, overlaps_updates: bool
) -> tuple[NpuGraph, Tensor]:
    eager_result = forward()  # operators set themselves up on first use, which cannot be captured
    npu = torch_npu.npu
    graph = npu.NPUGraph()
    graph.auto_dispatch_capture = True
    npu.synchronize()
    # These are the steps of `torch.npu.graph`. When capture fails, that leaves its stream and its dispatch
    # mode entered, and eager attention would then wait for an update that never comes.
    with npu.stream(stream), graph.graph_dispatch_mode:
        graph.capture_begin(pool)
        try:
            result = forward()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    captured = NpuGraph(graph, result, forward)
    captured.overlaps_updates = overlaps_updates
    return captured, eager_result
