"""The vendor's profiler, whose traces MindStudio Insight opens."""

from contextlib import AbstractContextManager
from pathlib import Path

from torch_npu import profiler


def vendor_profiler(folder: Path) -> AbstractContextManager[object]:
    """Without a schedule it records from entry to exit, and then writes and analyses the trace."""
    # Level 1 adds each kernel's shapes and how busy it kept the cube, vector and memory pipelines.
    detail = profiler._ExperimentalConfig(
        profiler_level=profiler.ProfilerLevel.Level1, aic_metrics=profiler.AiCMetrics.PipeUtilization
    )
    recording: AbstractContextManager[object] = profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        on_trace_ready=profiler.tensorboard_trace_handler(str(folder)),
        record_shapes=True,
        experimental_config=detail,
    )
    return recording
