"""The buckets, padding and buffers that NPU and CUDA graphs use, with a stand-in for the graph itself."""

import pytest
import torch

from ascend_llm import LLM, DeviceError, LookaheadConfig
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.runtime.graphs import GraphRunner
from tests.engine.checks import assert_same_bits, greedy
from tests.engine.test_lookahead import LOOPING, accepted
from tests.insides import executor_of
from tests.tiny import random_prompt, reference_logits

PROMPTS = [random_prompt(length, seed=length) for length in (3, 14, 30, 61, 125)]


class Rerun:
    """Like a graph, it sees only the tensors and host values that it was captured with."""

    replays = 0

    def __init__(self, forward):
        self.forward = forward

    def replay(self, step):
        type(self).replays += 1
        return self.forward()


@pytest.fixture
def graphed(tiny_moe, monkeypatch):
    def make(graph_class=Rerun, **options):
        monkeypatch.setattr(Rerun, "replays", 0)
        monkeypatch.setattr(ReferenceBackend, "can_capture", True)
        monkeypatch.setattr(ReferenceBackend, "choose_kernels", lambda *_: None)
        monkeypatch.setattr(ReferenceBackend, "capture", lambda _, forward: (graph_class(forward), forward()))
        return LLM(tiny_moe[0], backend="reference", **({"lookahead": None} | options))

    return make


def assert_right(results, model):
    for result in results:
        assert (result.outputs[0].logits - reference_logits(model, result)).abs().max() < 1e-4


@pytest.mark.parametrize("lookahead", [None, LookaheadConfig(2, 3, 2)])
def test_padded_replays_agree_with_transformers(graphed, tiny_moe, lookahead):
    llm = graphed(lookahead=lookahead)
    results = llm.generate(PROMPTS, [greedy(10 + 6 * i, **LOOPING) for i in range(5)])
    assert_right(results, tiny_moe[1])
    buckets = executor_of(llm).runners["engine"]._graphs
    assert {bucket.sequences for bucket in buckets} == {1, 2, 4, 8}
    assert Rerun.replays > max(result.metrics.steps for result in results)  # every decode step, and warm-up
    assert bool(accepted(results)) == bool(lookahead) == any(bucket.queries > 1 for bucket in buckets)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="an older torch always takes the loop")
def test_torchs_grouped_product_which_cuda_graphs_use_equals_the_loop(tiny_moe, monkeypatch):
    def run():
        llm = LLM(tiny_moe[0], backend="reference", dtype="bfloat16", lookahead=None)
        return llm.generate(PROMPTS[:2], greedy(3))

    expected, calls, grouped = run(), [], torch._grouped_mm
    monkeypatch.setattr("ascend_llm.backends.reference.backend.has_grouped_kernel", lambda _: True)
    monkeypatch.setattr(
        torch, "_grouped_mm", lambda *given, offs: calls.append(None) or grouped(*given, offs=offs)
    )
    assert_same_bits(run(), expected)
    assert calls


def test_past_the_limit_on_graphs_the_oldest_makes_room(graphed, tiny_moe, monkeypatch):
    monkeypatch.setattr("ascend_llm.runtime.graphs.MAX_GRAPHS", 2)
    llm = graphed()
    assert_right(llm.generate(PROMPTS, [greedy(2 + i) for i in range(5)]), tiny_moe[1])
    assert [bucket.sequences for bucket in executor_of(llm).runners["engine"]._graphs] == [2, 1]


class Wrong(Rerun):
    def replay(self, step):
        return self.forward().roll(1, 1)


class Failing(Rerun):
    def replay(self, step):
        raise RuntimeError("out of streams")


@pytest.mark.parametrize(
    ("graph_class", "cause"), [(Wrong, "differs from the eager"), (Failing, "out of streams")]
)
def test_a_bad_graph_falls_back_to_eager_with_one_warning(graphed, tiny_moe, caplog, graph_class, cause):
    assert_right(graphed(graph_class).generate(PROMPTS, greedy(5)), tiny_moe[1])
    (warning,) = caplog.messages
    assert "Graph replay is off" in warning and cause in warning


def test_a_stuck_device_is_not_called_again(graphed, monkeypatch):
    def hang(*_):
        raise DeviceError("enforce_eager")

    llm = graphed()
    monkeypatch.setattr(Rerun, "replay", hang)
    with pytest.raises(DeviceError):
        llm.generate(PROMPTS[0], greedy())
    monkeypatch.setattr(ReferenceBackend, "embed", lambda *_: pytest.fail("the device was called"))
    with pytest.raises(DeviceError, match="enforce_eager"):
        llm.generate(PROMPTS[0], greedy())


def test_enforce_eager_captures_nothing(graphed):
    llm = graphed(enforce_eager=True)
    llm.generate(PROMPTS[0], greedy())
    assert not isinstance(executor_of(llm).runners["engine"], GraphRunner) and not Rerun.replays
