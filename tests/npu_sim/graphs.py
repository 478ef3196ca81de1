"""Graph capture and replay.

The wheel's own Python and C++ still run: its memory pools, its dispatch mode and its update logic. This
module stands in for what CANN would keep, the list of captured launches and the events between them.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_npu
from npu_sim import faults, recording, runtime, timelines

Launch = Callable[[], Any]


@dataclass
class _TaskGroup:
    """Launches that an update may reissue with other host arguments."""

    launches: list[Launch] = field(default_factory=list)

    def __call__(self) -> None:
        for launch in self.launches:
            launch()


@dataclass
class _EventWait:
    """The graph goes on once the host has recorded the event, and resets it."""

    event: Any


class _Thread(threading.local):
    shapes_only = False
    graph: list[Launch | _EventWait] | None = None  # being captured
    group: _TaskGroup | None = None  # being captured or reissued
    updated: _TaskGroup | None = None  # which `group` will replace
    replaying = False


_thread = _Thread()
_rest_of_replay: deque[Launch | _EventWait] = deque()  # not empty while the device waits for an event
computes = True  # while False, updates and replays run only the wheel's own code


def is_recording() -> bool:
    return _thread.graph is not None or _thread.group is not None


def has_captured_attention() -> bool:
    return any(isinstance(launch, _TaskGroup) for launch in _thread.graph or ())


def replays_wrongly() -> bool:
    return "replay_wrong" in faults.active and _thread.replaying


def submit(launch: Launch) -> None:
    """Runs the launch, or keeps it for replay."""
    if _thread.shapes_only:
        return
    if _thread.group is not None:
        _thread.group.launches.append(launch)
    elif _thread.graph is not None:
        _thread.graph.append(launch)
    else:
        _refuse_behind_a_wait()
        timelines.launch()
        timelines.run_kernel()
        launch()


def _is_waiting() -> bool:
    return bool(_rest_of_replay and runtime.state.stuck)


def _refuse_behind_a_wait() -> None:
    if _is_waiting():
        _rest_of_replay.clear()
        runtime.state.stuck = 0
        raise RuntimeError(
            "simulated NPU: a real device would hang here, waiting for an event that only the graph's "
            "update records. Call update() once for every replay(), before or right after it."
        )


def _go_on_replaying() -> None:
    """Up to the end of the graph, or to an event that is not yet recorded."""
    _thread.replaying = True
    try:
        with torch.inference_mode():  # lets the launches write tensors captured in either mode
            while _rest_of_replay:
                launch = _rest_of_replay[0]
                if isinstance(launch, _EventWait):
                    if launch.event._recorded_at is None:
                        break
                    timelines.wait_for_host(launch.event._recorded_at)
                    launch.event._recorded_at = None
                else:
                    timelines.run_kernel()
                    if computes:
                        launch()
                _rest_of_replay.popleft()
    except BaseException:
        _rest_of_replay.clear()
        raise
    finally:
        _thread.replaying = False
        runtime.state.stuck = bool(_rest_of_replay)


@contextmanager
def shapes_only() -> Iterator[None]:
    """This thread's calls pass the adapters and the checks of shapes and types, but touch no memory."""
    before, _thread.shapes_only = _thread.shapes_only, True
    try:
        yield
    finally:
        _thread.shapes_only = before


def abandon_update() -> None:
    """The wheel does not close an update whose operator raised."""
    if _thread.updated is not None:
        _thread.group = _thread.updated = None


def check_copy(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Only an asynchronous copy to or from pinned memory can be captured."""
    if name == "copy_":
        on_host = [tensor for tensor in args[:2] if isinstance(tensor, torch.Tensor) and tensor.is_cpu]
        if on_host and not on_host[0].is_pinned():
            raise _error(107030, "a copy between pageable host memory and the device cannot be captured")
    elif name == "_to_copy" and args[0].is_cpu and not args[0].is_pinned():
        raise _error(107030, "a copy from pageable host memory to the device cannot be captured")


def _error(code: int, text: str) -> RuntimeError:
    return RuntimeError(f"simulated NPU: {text}, error code is {code}")


def _group_begin(stream: Any) -> None:
    if _thread.graph is None or _thread.group is not None:
        raise _error(107029, "a task group can only begin during capture, outside any other group")
    _thread.group = _TaskGroup()


def _group_end(stream: Any) -> _TaskGroup:
    group, _thread.group = _thread.group, None
    if group is None:
        raise _error(107029, "no task group has begun")
    submit(group)
    return group


def _update_begin(stream: Any, handle: _TaskGroup) -> None:
    _thread.group, _thread.updated = _TaskGroup(), handle


def _update_end(stream: Any) -> None:
    group, updated = _thread.group, _thread.updated
    abandon_update()
    timelines.update()
    if not computes:
        return
    if group is None or updated is None or len(group.launches) != len(updated.launches):
        raise _error(107029, "an update must reissue as many launches as its task group captured")
    is_too_late = _is_waiting() and "late_update_ignored" in faults.active
    if "replay_ignores_update" not in faults.active and not is_too_late:
        updated.launches = group.launches


def _event_record(event: Any, stream: Any = None) -> None:
    event._recorded_at = timelines.host_time()
    if _is_waiting() and "late_update_hangs" not in faults.active:
        _go_on_replaying()


def _event_reset(event: Any, stream: Any = None) -> None:
    """The wheel resets an event right after its wait, so the wait does both."""


def _event_wait(event: Any, stream: Any = None) -> None:
    assert _thread.graph is not None, "only a captured wait is simulated"
    event._recorded_at = None
    _thread.graph.append(_EventWait(event))


def _patch_graph_class(graph_class: Any) -> None:
    begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        # The wheel's own check cannot fire, because the simulator keeps its queue off.
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("Graph capture is not supported with TASK_QUEUE_ENABLE=2. Set it to 1 or 0.")
        begin(graph, *args, **kwargs)
        _thread.graph = graph._launches = []

    def capture_end(graph: Any) -> None:
        _thread.graph = _thread.group = None
        end(graph)
        if "capture_fails" in faults.active:
            graph.reset()
            raise _error(207008, "capture failed because no stream is left (planted)")

    @timelines.in_simulator()
    def replay_launches(graph: Any) -> None:
        _refuse_behind_a_wait()
        replay(graph)
        recording.note_replay()
        timelines.launch()
        _rest_of_replay.clear()
        if "replay_hangs" in faults.active:
            runtime.state.stuck = 1
        else:
            _rest_of_replay.extend(graph._launches)
            _go_on_replaying()

    graph_class.capture_begin = capture_begin
    graph_class.capture_end = capture_end
    graph_class.replay = replay_launches
    graph_class.update = timelines.in_simulator()(graph_class.update)


def _patch_event_class(event_class: Any) -> None:
    query = event_class.query

    @timelines.in_simulator()
    def query_until_done(event: Any) -> bool:
        timelines.wait_for_device()  # a poll would have been repeated until then
        return query(event)

    event_class.query = query_until_done


def install() -> None:
    module = torch_npu.npu.graphs
    module._graph_task_group_begin, module._graph_task_group_end = _group_begin, _group_end
    module._graph_task_update_begin, module._graph_task_update_end = _update_begin, _update_end
    event = torch_npu.npu.ExternalEvent
    event.record, event.reset, event.wait = _event_record, _event_reset, _event_wait
    _patch_graph_class(module.NPUGraph)
    _patch_event_class(torch_npu.npu.Event)
