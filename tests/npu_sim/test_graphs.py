"""Capture, update and replay."""

import threading

import pytest
import torch
import torch_npu
from npu_sim import Costs, planted, record, timeline


class Step:
    """Attention with equal scores over values 0, 1, 2, ..., so a length n gives (n - 1) / 2, times a gain."""

    def __init__(self, updatable=True):
        self.gain = torch.ones(1).half().npu()
        self.query, self.table = torch.zeros(1, 1, 1, 64).half().npu(), torch.zeros(1, 1).int().npu()
        self.cache = torch.arange(128).half()[None, :, None].repeat(1, 1, 64).npu()
        self.graph = torch.npu.NPUGraph()
        with torch.npu.graph(self.graph, pool=torch.npu.graph_pool_handle(), auto_dispatch_capture=updatable):
            out, _ = torch_npu.npu_fused_infer_attention_score(
                self.query,
                self.cache,
                self.cache,
                input_layout="BSND",
                block_table=self.table,
                block_size=128,
                actual_seq_lengths_kv=[3],
            )
            self.out = (out * self.gain).mean()

    def run(self, length=None):
        if length:
            self.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [length]}])
        self.graph.replay()
        return self.out.item()


@pytest.mark.parametrize("inference", [False, True])
def test_a_replay_sees_updated_lengths_and_refilled_tensors(inference):
    with torch.inference_mode(inference):
        step = Step()
        assert step.run(9) == 4
        step.gain.fill_(3)
        with record() as seen:
            assert step.run(5) == 6
    assert (seen.replays, seen.read_backs, seen.calls) == (1, 1, [])
    assert len(seen.aclnn) == 1  # the update reissues the attention


def test_lengths_are_frozen_without_auto_dispatch():
    step = Step(updatable=False)
    assert step.run() == step.run() == 1
    with pytest.raises(RuntimeError, match="does not support update"):
        step.run(9)


def test_every_replay_needs_its_own_update():
    step = Step()
    step.run(9)
    step.graph.replay()
    with pytest.raises(RuntimeError, match="would hang"):
        step.graph.replay()


def test_an_update_may_follow_its_replay_which_waits_for_it():
    step, finished = Step(), torch.npu.Event()
    step.graph.replay()
    finished.record()
    assert not finished.query()
    step.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [9]}])
    assert finished.query() and step.out.item() == 4


@pytest.mark.parametrize("order", [("update", "replay"), ("replay", "update")])
def test_the_timeline_runs_no_kernel_before_the_host_has_released_it(order):
    step = Step()
    calls = {
        "replay": step.graph.replay,
        "update": lambda: step.graph.update([{"actual_seq_lengths_kv": [9]}]),
    }
    with timeline(Costs(kernel=1, launch=2, update=100, sync=7, python=0)) as line:
        for name in order:
            calls[name]()
        torch.npu.Event().query()
    # Three kernels follow the update. In either order the host has also launched the graph by then.
    assert (line.busy, line.seconds) == (3, 2 + 100 + 3 + 7)


def test_a_refused_update_leaves_eager_operators_working():
    step = Step()
    with pytest.raises(RuntimeError, match="KV lengths must lie"):
        step.run(129)
    assert (step.gain + 1).item() == 2


def test_capture_computes_nothing_and_addresses_are_fixed():
    counter, host, graph = torch.zeros(2).npu(), torch.ones(2).pin_memory(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        counter.add_(host.to("npu", non_blocking=True))
    assert counter.tolist() == [0, 0]
    captured, counter = counter, torch.zeros(2).npu()
    graph.replay()
    host.fill_(5)
    graph.replay()
    assert (captured.tolist(), counter.tolist()) == ([6, 6], [0, 0])


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[[0, 1]],
        lambda x: torch.npu.synchronize(),
        lambda x: torch.tensor([1], device="npu"),
        lambda x: x.copy_(torch.ones(2), non_blocking=True),
    ],
)
def test_waits_and_pageable_copies_break_capture(action):
    x = torch.ones(2).npu()
    with pytest.raises(RuntimeError, match="capture"), torch.npu.graph(torch.npu.NPUGraph()):
        action(x)
    assert (x + 1).tolist() == [2, 2]


def test_capture_can_be_refused_or_fail(monkeypatch):
    with torch.npu.stream(torch.npu.Stream()):
        graph = torch.npu.NPUGraph()
        graph.capture_begin()
        with planted("capture_fails"), pytest.raises(RuntimeError, match="207008"):
            graph.capture_end()
        monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
        with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE=2"):
            torch.npu.NPUGraph().capture_begin()


def test_planted_faults_spoil_a_replay():
    with planted("replay_ignores_update"):
        assert Step().run(9) == 1
    with planted("replay_wrong"):
        assert Step(updatable=False).run() != 1


@pytest.mark.parametrize("wait", [lambda step: torch.npu.synchronize(), lambda step: step.out.item()])
def test_a_hung_replay_blocks_the_next_wait_but_not_other_threads(wait):
    step = Step(updatable=False)
    waiter = threading.Thread(target=wait, args=(step,), daemon=True)
    with planted("replay_hangs"):
        step.graph.replay()
        assert not torch.npu.current_stream().record_event().query()
        waiter.start()
        waiter.join(0.2)
        assert waiter.is_alive()
    waiter.join()
