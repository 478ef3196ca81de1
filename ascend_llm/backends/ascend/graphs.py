"""Capture and replay on an NPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch_npu
from torch import Tensor

from ascend_llm.backends.graphs import DeviceGraph
from ascend_llm.backends.step import Step


class NpuGraph(DeviceGraph):
    def replay(self, step: Step) -> Tensor:
        # Attention lengths are host values, frozen at capture. The graph waits for this update each time.
        self.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": list(step.host_kv_lengths)}])
        return self.rerun()


def capture(forward: Callable[[], Tensor], pool: Any, stream: Any) -> tuple[NpuGraph, Tensor]:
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
    return NpuGraph(graph, result, forward), eager_result
