import functools
import gc

import pytest
import torch

from ascend_llm import LLM, DeviceError, LookaheadConfig
from tests.backends.ascend.checks import assert_right_output, warnings
from tests.engine.checks import greedy
from tests.insides import NO_SEQUENCES, executor_of, watch_plans
from tests.npu_sim import planted
from tests.tiny import random_prompt


@pytest.mark.npu
@pytest.mark.parametrize("lookahead", [None, LookaheadConfig(3, 4, 3), "auto"])
@pytest.mark.parametrize("head_size", [64, 128])
def test_replays_with_padding_and_changing_lengths_are_right(
    moe_128, steady_moe, caplog, head_size, lookahead
):
    folder, model = moe_128 if head_size == 128 else steady_moe
    llm = LLM(folder, dtype="float16", lookahead=lookahead, self_check="strict", max_num_seqs=8)
    assert_right_output(llm, model)
    buckets = executor_of(llm).runners["engine"]._graphs
    assert any(bucket.sequences == 4 for bucket in buckets) and not warnings(caplog)
    assert any(bucket.queries > 1 for bucket in buckets) == bool(lookahead)


@pytest.mark.simulator
@pytest.mark.parametrize("fault", ["capture_fails", "replay_ignores_update", "replay_wrong"])
def test_a_bad_graph_falls_back_to_eager(npu_llm, moe_128, caplog, fault):
    with planted(fault):
        assert_right_output(npu_llm(self_check="off"), moe_128[1])
    (warning,) = warnings(caplog)
    assert "Graph replay is off" in warning


@pytest.mark.simulator
def test_a_hang_ends_in_an_error_that_names_enforce_eager(npu_llm, monkeypatch):
    monkeypatch.setenv("ASCEND_LLM_REPLAY_TIMEOUT", "0.3")
    llm = npu_llm(self_check="off")
    with planted("replay_hangs"), pytest.raises(DeviceError, match="enforce_eager=True"):
        llm.generate("hello", greedy())


@pytest.mark.npu
def test_a_setting_that_forbids_capture_is_named(npu_llm, moe_128, monkeypatch, caplog):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    assert_right_output(npu_llm(), moe_128[1])
    (warning,) = warnings(caplog)
    assert "ASCEND_LAUNCH_BLOCKING=1" in warning


@pytest.mark.npu
def test_capture_works_after_every_earlier_graph_is_gone(target):
    backend, x = target.backend(), torch.ones(8).npu()
    for factor in (2, 3):
        graph, _ = backend.capture(functools.partial(torch.mul, x, factor))
        assert graph.replay(NO_SEQUENCES).tolist() == [factor] * 8
        del graph
        gc.collect()


@pytest.mark.npu
def test_steps_that_start_ahead_give_the_tokens_of_steps_that_wait(npu_llm, monkeypatch):
    llm, prompts = (
        npu_llm(enable_prefix_caching=False),
        [random_prompt(120 + seed, seed) for seed in range(3)],
    )
    plans, tokens = watch_plans(monkeypatch, llm), []
    for keeps_logits in (True, False):  # a request that keeps its logits waits for each step
        results = llm.generate(prompts, greedy(20, temperature=0.8, seed=1, output_logits=keeps_logits))
        tokens.append([result.outputs[0].token_ids for result in results])
        assert any(plan.follows for plan in plans) != keeps_logits
    assert tokens[0] == tokens[1]
