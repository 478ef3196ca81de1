"""The buckets, padding and buffers that NPU and CUDA graphs use, with a stand-in for the graph itself."""

import random

import pytest
import torch

from ascend_llm import LLM, DeviceError, LookaheadConfig, SamplingParams
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.runtime.graphs import GraphRunner
from ascend_llm.runtime.step_plan import StepPlan
from tests.engine.checks import assert_idle, assert_same_bits, greedy
from tests.engine.test_lookahead import LOOPING, accepted
from tests.insides import executor_of, loop_of, watch_plans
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

    def wait(self):
        pass


@pytest.fixture
def graphed(tiny_moe, monkeypatch):
    def make(graph_class=Rerun, folder=tiny_moe[0], **options):
        monkeypatch.setattr(Rerun, "replays", 0)
        monkeypatch.setattr(ReferenceBackend, "can_capture", True)
        monkeypatch.setattr(ReferenceBackend, "choose_kernels", lambda *_: None)
        monkeypatch.setattr(ReferenceBackend, "capture", lambda _, forward: (graph_class(forward), forward()))
        llm = LLM(folder, backend="reference", **({"lookahead": None, "max_num_seqs": 8} | options))
        # A device's cache starts as zeros, and the host's as anything.
        executor_of(llm).submit(StepPlan("engine", clears=list(range(loop_of(llm).pages.count))))
        return llm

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


@pytest.mark.parametrize("lookahead", [None, LookaheadConfig(2, 3, 2)])
def test_neither_padding_nor_a_graphs_trial_advances_a_recurrent_state(
    graphed, tiny_hybrid, monkeypatch, lookahead
):
    llm = graphed(folder=tiny_hybrid[0], lookahead=lookahead)
    plans, settings = watch_plans(monkeypatch, llm), LOOPING if lookahead else {"output_logits": False}
    first = llm.generate(PROMPTS, [greedy(10 + 6 * i, **settings) for i in range(5)])
    assert any(plan.commits if lookahead else plan.follows for plan in plans)
    assert any(bucket.commits for bucket in executor_of(llm).runners["engine"]._graphs) == bool(lookahead)
    turns = [{"prompt_token_ids": [*each.prompt_token_ids, *each.outputs[0].token_ids, 7]} for each in first]
    second = llm.generate(turns, greedy(4))
    assert second[-1].num_cached_tokens > 125  # from a state that a graph left
    assert_right(second + (first if lookahead else []), tiny_hybrid[1])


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
        return self.forward().neg_()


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
    monkeypatch.setattr(Rerun, "wait", hang)
    with pytest.raises(DeviceError):
        llm.generate(PROMPTS[0], greedy())
    monkeypatch.setattr(ReferenceBackend, "embed", lambda *_: pytest.fail("the device was called"))
    with pytest.raises(DeviceError, match="enforce_eager"):
        llm.generate(PROMPTS[0], greedy())


def test_enforce_eager_captures_nothing(graphed):
    llm = graphed(enforce_eager=True)
    llm.generate(PROMPTS[0], greedy())
    assert not isinstance(executor_of(llm).runners["engine"], GraphRunner) and not Rerun.replays


def varied_params(generator):
    options = generator.choice(
        [
            {"temperature": 0},
            {"temperature": 0.9},
            {"temperature": 1.1, "top_k": 20, "top_p": 0.9, "logprobs": 3},
            {"temperature": 0.8, "min_p": 0.05, "logprobs": 0},
        ]
    )
    stops = generator.sample(range(256), 12)  # so that many end by a token that the host has not yet seen
    seed, length = generator.randrange(99), generator.randint(1, 40)
    return SamplingParams(seed=seed, max_tokens=length, stop_token_ids=stops, **options)


def assert_same_text(results, expected):
    for (ours,), (theirs,) in zip((r.outputs for r in results), (r.outputs for r in expected), strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
        assert [list(entry) for entry in ours.logprobs or ()] == [list(e) for e in theirs.logprobs or ()]


@pytest.mark.parametrize("seed", range(4))
def test_steps_started_ahead_change_no_result_through_stops_aborts_and_preemption(graphed, monkeypatch, seed):
    generator = random.Random(seed)
    prompts = [random_prompt(generator.randint(1, 50), seed=generator.randrange(4)) for _ in range(14)]
    params = [varied_params(generator) for _ in prompts]
    expected = graphed(enforce_eager=True).generate(prompts, params)
    llm = graphed(max_num_seqs=5, max_model_len=96, kv_cache_memory_bytes=(7 + 3 * seed) * 16 * 2048)
    plans = watch_plans(monkeypatch, llm)
    streams = [llm.stream(*request) for request in zip(prompts, params, strict=True)]
    for dropped in (1, 6):
        next(streams[dropped])
        llm.forward([[1, 2, 3]])  # another user of the device, in the middle of a step
        streams[dropped].close()
    kept = [index for index in range(len(prompts)) if index not in (1, 6)]
    results = [list(streams[index])[-1].result for index in kept]
    assert_same_text(results, [expected[index] for index in kept])
    assert {"stop", "length"} <= {result.outputs[0].finish_reason for result in results}
    assert sum(plan.follows for plan in plans) > len(plans) / 3
    assert_same_text(llm.generate(prompts, params), expected)  # from the pages that those steps cached
    assert_idle(llm)


def test_a_nan_computed_after_a_request_has_stopped_is_cleared(graphed):
    llm = graphed()
    last = llm.generate(PROMPTS[0], greedy(5))[0].outputs[0].token_ids[-1]
    executor_of(llm).decoder.ends.weights["embedding"].weight[last] = torch.nan
    (result,) = llm.generate(PROMPTS[0], SamplingParams(temperature=0, stop_token_ids=[last]))
    assert result.outputs[0].finish_reason == "stop"
    values = executor_of(llm).runners["engine"].cache.tensors[0].values[: loop_of(llm).pages.count]
    assert values.isnan().any()
    llm.generate(random_prompt(1), SamplingParams(max_tokens=1))
    assert values.isfinite().all()


def test_penalties_and_logprobs_in_a_graph_equal_the_eager_ones(graphed):
    options = {"temperature": 0.3, "top_p": 0.9, "seed": 3, "logprobs": 2, "max_tokens": 25, **LOOPING}
    params = [SamplingParams(repetition_penalty=1 + index / 20, **options) for index in range(5)]
    expected = graphed(enforce_eager=True).generate(PROMPTS, params)
    results = graphed(lookahead=LookaheadConfig(2, 3, 2)).generate(PROMPTS, params)
    assert_same_text(results, expected)
    assert accepted(results)


def test_with_no_room_for_another_graph_one_that_does_more_serves(graphed, monkeypatch):
    monkeypatch.setattr("ascend_llm.runtime.graphs.MAX_GRAPHS", 1)
    llm, plain = graphed(), SamplingParams(temperature=0.7, seed=1)
    llm.generate(PROMPTS[0], SamplingParams(top_p=0.5, logprobs=1, repetition_penalty=1.3))
    before = list(executor_of(llm).runners["engine"]._graphs)
    assert_same_text(llm.generate(PROMPTS[1], plain), graphed(enforce_eager=True).generate(PROMPTS[1], plain))
    assert list(executor_of(llm).runners["engine"]._graphs) == before
