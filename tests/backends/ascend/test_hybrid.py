"""Gated delta layers on the Ascend backend, whose two vendor operators take only bfloat16."""

import dataclasses

import pytest
import torch

from ascend_llm import LLM, LookaheadConfig
from ascend_llm.backends.ascend.kernels import CHUNKED_DELTA, PLAIN, QWEN3_30B, RECURRENT_DELTA
from ascend_llm.compare import compare
from tests.backends.ascend.checks import problem_of, warnings
from tests.backends.ascend.test_one_replay import ATTENTION, PROMPTS, SAMPLING, record_each_step
from tests.engine.checks import greedy
from tests.engine.test_lookahead import LOOPING, accepted
from tests.insides import executor_of
from tests.npu_sim import newest_schema_problems, planted, record
from tests.steady import write_steady
from tests.tiny import random_prompt, reference_logits

pytestmark = pytest.mark.simulator
TREES = LookaheadConfig(2, 3, 2)
BFLOAT16_TOLERANCE = 0.25  # eight times that of float16
SHAPES = dataclasses.replace(QWEN3_30B, delta=(1, 4, 128, 128, 4))


@pytest.fixture(scope="module")
def real_sizes(tmp_path_factory):
    """With the published sizes of heads."""
    folder = tmp_path_factory.mktemp("real_sizes")
    sizes = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return folder, write_steady(folder, "qwen3_5_moe_text", **sizes)


def open_llm(real_sizes, **options):
    defaults = {"dtype": "bfloat16", "lookahead": TREES, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    return LLM(real_sizes[0], **(defaults | options))


def assert_right(llm, model, tolerance=BFLOAT16_TOLERANCE):
    for _ in range(2):
        results = llm.generate([random_prompt(140), random_prompt(7)], greedy(10, **LOOPING))
        for result in results:
            assert (result.outputs[0].logits - reference_logits(model, result)).abs().max() < tolerance
    assert accepted(results) and results[0].num_cached_tokens == 128


@pytest.mark.parametrize(
    ("state", "called"), [("auto", {CHUNKED_DELTA}), ("bfloat16", {CHUNKED_DELTA, RECURRENT_DELTA})]
)
def test_decoding_takes_the_vendors_operator_only_with_bfloat16_states(real_sizes, caplog, state, called):
    llm = open_llm(real_sizes, mamba_ssm_cache_dtype=state, self_check="strict")
    with record() as seen:
        assert_right(llm, real_sizes[1])
    assert {call.name for call in seen.calls if "delta" in call.name} == called
    assert not seen.cpu_fallbacks and not warnings(caplog) and not newest_schema_problems(seen.calls)


def test_a_torch_npu_without_those_operators_runs_plain_pytorch(real_sizes, fresh_verdicts, caplog):
    with planted("oldest_schemas"):
        llm = open_llm(real_sizes, mamba_ssm_cache_dtype="bfloat16", enforce_eager=True)
    kernels = executor_of(llm).backend.kernels
    assert (kernels["delta_step"], kernels["delta_chunks"]) == (PLAIN, PLAIN)
    assert_right(llm, real_sizes[1])


@pytest.mark.parametrize(
    ("operator", "kernel"), [("delta_step", RECURRENT_DELTA), ("delta_chunks", CHUNKED_DELTA)]
)
def test_the_self_check_finds_a_wrong_result_and_a_limit_on_the_decay(target, operator, kernel):
    backend = target.backend(torch.bfloat16)
    backend.state_dtype = torch.bfloat16
    assert problem_of(backend, SHAPES, operator, kernel) is None
    for fault in (f"wrong:{kernel}", "decay_clamped"):
        with planted(fault):
            assert "disagrees" in problem_of(backend, SHAPES, operator, kernel)


@pytest.mark.parametrize("state", ["float32", "bfloat16"])
def test_a_step_that_commits_drafts_is_still_one_replay(real_sizes, monkeypatch, state):
    llm = open_llm(real_sizes, mamba_ssm_cache_dtype=state)
    params = dataclasses.replace(SAMPLING, max_tokens=16)
    llm.generate(PROMPTS[:2], params)  # captures the graphs
    steps = record_each_step(monkeypatch, llm)
    llm.generate(PROMPTS[:2], params)
    assert any(plan.commits for plan, _ in steps[1:])
    for _, seen in steps[1:]:  # after the prefill
        assert [name for name in seen.aclnn if ATTENTION not in name] == []
        assert (seen.replays, seen.read_backs) == (1, 1)


def test_timing_the_steps_for_automatic_lookahead_leaves_the_graphs_on(real_sizes, fresh_verdicts, caplog):
    llm = open_llm(real_sizes, lookahead="auto", self_check="off", max_num_batched_tokens=8)
    assert any(bucket.queries > 1 for bucket in executor_of(llm).runners["engine"]._graphs)
    assert not warnings(caplog)


def test_states_may_lie_on_two_devices(real_sizes):
    assert_right(
        open_llm(real_sizes, device_map={"npu:0": 2, "cpu": 1}, dtype="float16"), real_sizes[1], 3e-2
    )


def test_compare_names_the_stage_and_the_mistake_of_a_faulty_vendor_operator(real_sizes):
    options = {"token_ids": list(range(20)), "dtype": "bfloat16", "reference": "reference", "layer": 0}
    compare(real_sizes[0], self_check="replace", **options).assert_passed()
    with planted("decay_clamped"):  # the verdict from before it was planted still stands
        report = compare(real_sizes[0], self_check="replace", **options)
    assert report.first_divergence == "layers.0.delta.context" and "clamped at -1" in report.cause
