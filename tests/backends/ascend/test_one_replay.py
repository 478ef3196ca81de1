"""What the host does for a decode step, as the simulator counts it."""

import signal

import pytest
import torch

from ascend_llm import LLM, DeviceError, LookaheadConfig, SamplingParams
from ascend_llm.lookahead.costs import StepCosts
from tests.backends.ascend.checks import assert_right_output, warnings
from tests.engine.test_lookahead import LOOPING, accepted
from tests.insides import executor_of, watch_plans
from tests.npu_sim import Costs, planted, record, timeline
from tests.steady import write_steady
from tests.tiny import random_prompt

pytestmark = pytest.mark.simulator

ATTENTION = "FusedInferAttentionScore"
SAMPLING = SamplingParams(temperature=0.3, top_p=0.9, seed=1, logprobs=2, max_tokens=30, **LOOPING)
PROMPTS = [random_prompt(20 + index, seed=index) for index in range(3)]


def plain(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def record_each_step(monkeypatch, llm):
    """Returns a list that gets each step's plan, and what the step asked of the device."""
    executor, steps = executor_of(llm), []
    submit = executor.submit

    def recorded(plan):
        with record() as seen:
            result = submit(plan)
            result.wait()
        steps.append((plan, seen))
        return result

    monkeypatch.setattr(executor, "submit", recorded)
    return steps


@pytest.mark.parametrize("layers", [2, 6])
def test_a_step_with_sampling_and_trees_is_one_copy_one_replay_and_one_read_back(
    tmp_path, monkeypatch, layers
):
    write_steady(tmp_path, head_dim=128, num_hidden_layers=layers)
    llm = LLM(tmp_path, dtype="float16", lookahead=LookaheadConfig(3, 4, 3), self_check="off", max_num_seqs=4)
    llm.generate(PROMPTS, SAMPLING)  # captures the graphs
    steps = record_each_step(monkeypatch, llm)
    assert accepted(llm.generate(PROMPTS, SAMPLING))
    assert any(plan.moves for plan, _ in steps[1:])
    for _, seen in steps[1:]:  # after the prefill
        assert [name for name in seen.aclnn if ATTENTION not in name] == []
        assert (seen.replays, seen.read_backs) == (1, 1) and not seen.cpu_fallbacks
        assert seen.syncs == 2  # the copy in, and the read-back


def test_chains_replay_with_packed_causal_attention(npu_llm, moe_128, monkeypatch):
    # Tokens cost enough to rule the window out, so that lookup's chains are the only drafts.
    monkeypatch.setattr("ascend_llm.engine.loop.step_costs", lambda *_: StepCosts([1, 32], [10, 16]))
    llm = npu_llm(self_check="off", lookahead="auto")
    plans = watch_plans(monkeypatch, llm)
    with record() as seen:
        assert accepted(assert_right_output(llm, moe_128[1]))
    assert not any(segment.mask is not None for plan in plans for segment in plan.segments)
    assert any(bucket.queries > 1 for bucket in executor_of(llm).runners["engine"]._graphs)
    assert {call.kwargs["input_layout"] for call in seen.calls if "attention" in call.name} == {"TND"}


@pytest.mark.parametrize("fault", ["sampler_not_captured", "sampler_replays_wrongly"])
def test_if_a_whole_step_fails_its_trial_graphs_keep_the_model(npu_llm, moe_128, caplog, monkeypatch, fault):
    with planted(fault):
        llm = npu_llm(self_check="off", lookahead=LookaheadConfig(3, 4, 3))
        assert accepted(assert_right_output(llm, moe_128[1]))
        steps = record_each_step(monkeypatch, llm)
        assert_right_output(llm, moe_128[1])
    (warning,) = warnings(caplog)
    assert "Graphs now hold only the model" in warning and steps[-1][1].replays == 1


def test_updates_that_come_too_late_are_made_before_the_replay(npu_llm, moe_128, caplog, fresh_verdicts):
    with planted("late_update_ignored"):
        assert_right_output(npu_llm(), moe_128[1])
    (warning,) = warnings(caplog)
    assert warning.startswith("graph_update: during the replay disagrees")


def device_idle_share(llm, costs):
    stream = llm.stream(PROMPTS[0], plain(30))
    for _ in range(5):
        next(stream)
    with timeline(costs) as line:
        for _ in range(20):
            next(stream)
    stream.close()
    return line.idle_share


def test_updates_overlap_the_work_of_the_device(tmp_path):
    write_steady(tmp_path, head_dim=128, num_hidden_layers=12)
    llm = LLM(tmp_path, dtype="float16", lookahead=None, self_check="off", max_num_seqs=1, max_model_len=128)
    costs = Costs(kernel=1, launch=0, update=15, sync=0, python=0)  # an update is nearly as long as a layer
    assert device_idle_share(llm, costs) < 0.1
    for captured in executor_of(llm).runners["engine"]._graphs.values():
        captured.graph.overlaps_updates = False
    assert device_idle_share(llm, costs) > 0.35


def test_the_host_accepts_a_steps_tokens_while_the_device_runs_the_next(npu_llm):
    llm, waited = npu_llm(self_check="off"), []
    llm.generate(PROMPTS[0], plain(4))
    with timeline(Costs(kernel=1, launch=0, update=0, sync=0, python=0)) as line:
        for _ in llm.stream(PROMPTS[0], plain(10)):
            waited.append(line.device > line.host)
    assert waited == [False, *[True] * 8, False]  # but for the prefill, and the last step


def test_ctrl_c_during_an_update_leaves_the_device_working(npu_llm, moe_128, monkeypatch):
    llm = npu_llm(self_check="off")
    llm.generate(PROMPTS[0], plain(4))
    update = torch.npu.NPUGraph.update

    def interrupted(graph, **lengths):
        signal.raise_signal(signal.SIGINT)
        update(graph, **lengths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.npu.NPUGraph, "update", interrupted)
        llm.generate(PROMPTS[0], plain(4))
    assert_right_output(llm, moe_128[1])


def test_an_update_that_fails_during_a_replay_says_what_to_do(npu_llm, monkeypatch):
    llm = npu_llm(self_check="off")
    llm.generate(PROMPTS[0], plain(4))
    stream = llm.stream(PROMPTS[0], plain(9))
    next(stream)
    with planted("raises:npu_fused_infer_attention_score"), pytest.raises(DeviceError, match="enforce_eager"):
        list(stream)
