import dataclasses
import random
import time

import pytest
import torch

from ascend_llm import LLM, InvalidInputError, LookaheadConfig
from ascend_llm.api.llm import engine_of
from ascend_llm.engine import step_costs as calibration
from ascend_llm.lookahead.costs import StepCosts
from tests.engine.checks import assert_idle, assert_same_bits, greedy, one_by_one
from tests.engine.test_batching import KV_BYTES
from tests.insides import executor_of, loop_of, watch_plans
from tests.quantized import write_quantized
from tests.tiny import random_prompt, reference_logits, write_tiny

MAXIMUM = LookaheadConfig(5, 5, 5)
SETTINGS = [
    MAXIMUM,
    None,
    LookaheadConfig(2, 2, 1),
    LookaheadConfig(1, 1, 0),
    LookaheadConfig(3, 4, 2),
    "auto",
]
# A reward for repeats makes a random model loop, so that guesses come true.
LOOPING = {"presence_penalty": -2.0, "frequency_penalty": -0.01}
FLAT_COSTS = StepCosts([1, 256], [1.0, 1.2])


def accepted(results):
    return sum(len(result.outputs[0].token_ids) - 1 - result.metrics.steps for result in results)


@pytest.fixture
def free_drafts(monkeypatch):
    monkeypatch.setattr("ascend_llm.engine.loop.step_costs", lambda *_: FLAT_COSTS)


@pytest.mark.parametrize("engine_setting", [MAXIMUM, "auto"])
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_mixed_settings_give_the_bits_of_plain_decoding(
    cpu_llm, plain, free_drafts, engine_setting, temperature
):
    prompts = [random_prompt(1 + 5 * i, seed=i) for i in range(12)]
    options = {"temperature": temperature, "repetition_penalty": 0.9, "repetition_window": 5, **LOOPING}
    params = [greedy(30 + 3 * i, seed=i, lookahead=SETTINGS[i % 6], **options) for i in range(12)]
    llm = cpu_llm(lookahead=engine_setting, max_num_seqs=5, max_num_batched_tokens=100)
    results = llm.generate(prompts, params)
    assert_same_bits(results, one_by_one(plain, prompts, params))
    for kind, setting in enumerate(SETTINGS):
        assert (accepted(results[kind::6]) > 0) == (setting not in (None, LookaheadConfig(1, 1, 0)))
    assert_idle(llm)


def test_verified_trees_agree_with_transformers(target, steady_moe, monkeypatch):
    folder, model = steady_moe
    llm = target.llm(folder, lookahead=LookaheadConfig(3, 4, 3))
    backend, plans = executor_of(llm).backend, watch_plans(monkeypatch, llm)
    prompts = [random_prompt(length, seed=length) for length in (105, 115, 100)]  # all pass position 128
    params = [greedy(40, lookahead=setting, **LOOPING) for setting in ("auto", "auto", None)]
    results = llm.generate(prompts, params)
    assert accepted(results) > 10
    moves = [move for plan in plans for move in plan.moves]
    assert any(source // backend.page_size != place // backend.page_size for source, place in moves)
    for result in results:
        target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))
    without = llm.generate(prompts, greedy(40, lookahead=None, **LOOPING))
    assert [r.outputs[0].token_ids for r in results] == [r.outputs[0].token_ids for r in without]


@pytest.fixture
def oracle_llm(cpu_llm, plain, monkeypatch):
    """Guesses the true text, behind a wrong branch, so that every ending falls inside an accepted run."""
    prompt, params = random_prompt(10), greedy(60, temperature=1.0, seed=3)
    output = plain.generate(prompt, params)[0].outputs[0]

    def guess(proposer, tree, taken):
        done = len(proposer._text) - 10
        tree.add_branch([(output.token_ids[done] + 1) % 256])
        tree.add_branch(output.token_ids[done : done + 6])

    monkeypatch.setattr("ascend_llm.lookahead.proposers.JacobiProposer.propose", guess)
    return lambda **options: cpu_llm(lookahead=LookaheadConfig(1, 7, 1), **options), prompt, params, output


def test_every_way_to_end_works_inside_an_accepted_run(oracle_llm, plain):
    make, prompt, params, output = oracle_llm
    changes = [{"max_tokens": count} for count in range(1, 18)]
    changes += [{"stop_token_ids": [token]} for token in output.token_ids[:18]]
    changes += [{"stop": output.text[at : at + 2]} for at in range(18)]
    each = [dataclasses.replace(params, **change) for change in changes]
    results = make().generate([prompt] * len(each), each)
    assert_same_bits(results, one_by_one(plain, [prompt] * len(each), each))
    assert results[14].metrics.steps == 2 and results[14].metrics.acceptance_histogram == [0] * 6 + [2]
    assert results[14].metrics.tokens_per_step == 7
    places_in_a_run = {len(result.outputs[0].token_ids) % 7 for result in results[35:]}
    assert len(places_in_a_run) >= 5 and all(result.outputs[0].stop_reason for result in results[35:])


@pytest.mark.parametrize("context", [12, 16, 21, 32])
def test_drafts_stay_inside_the_context_and_a_cache_that_only_just_holds_it(oracle_llm, context):
    make, prompt, params, output = oracle_llm
    llm = make(max_model_len=context, kv_cache_memory_bytes=(context + -context % 16) * KV_BYTES)
    (result,) = llm.generate(prompt, params)
    assert torch.equal(result.outputs[0].logits, output.logits[: context - 10])


def test_a_stream_gets_a_steps_tokens_together(oracle_llm):
    make, prompt, params, output = oracle_llm
    deltas = list(make().stream(prompt, params))
    assert [len(delta.token_ids) for delta in deltas] == [1, *[7] * 8, 3]
    assert "".join(delta.text for delta in deltas) == output.text
    assert [entry for delta in deltas for entry in delta.logprobs] == output.logprobs


@pytest.mark.parametrize("seed", range(6))
def test_random_workloads_under_page_pressure_are_lossless(cpu_llm, plain, free_drafts, seed):
    rng = random.Random(seed)
    shared = random_prompt(40)["prompt_token_ids"]
    prompts = [{"prompt_token_ids": [*shared[: rng.randint(1, 40)], rng.randrange(3)]} for _ in range(10)]
    params = [
        greedy(
            rng.randint(20, 70),
            temperature=rng.choice([0, 0.3]),
            seed=1,
            lookahead=rng.choice(SETTINGS),
            **LOOPING,
        )
        for _ in prompts
    ]
    llm = cpu_llm(
        lookahead="auto", kv_cache_memory_bytes=240 * KV_BYTES, max_num_batched_tokens=rng.choice([41, 90])
    )
    results = llm.generate(prompts, params)
    assert_same_bits(results, one_by_one(plain, prompts, params))
    assert accepted(results) and any(result.metrics.preemptions for result in results)
    assert_idle(llm)


def test_a_request_may_not_exceed_the_engine(cpu_llm):
    for setting in (None, LookaheadConfig(5, 4, 5)):
        with pytest.raises(InvalidInputError, match="ngram=5 is above"):
            cpu_llm(lookahead=setting).generate("hello", greedy(lookahead=MAXIMUM))


def test_auto_drafts_nothing_where_a_token_costs_a_step(cpu_llm, monkeypatch):
    monkeypatch.setattr("ascend_llm.engine.loop.step_costs", lambda *_: StepCosts([1, 2], [1.0, 2.0]))
    (result,) = cpu_llm(lookahead="auto").generate(random_prompt(5), greedy(50, **LOOPING))
    assert (result.metrics.draft_tokens, result.metrics.steps) == (0, 49)


def test_off_the_cpu_backend_costs_are_measured_once_and_kept(tiny_moe, tmp_path, monkeypatch):
    def run():
        llm = LLM(tiny_moe[0], backend="reference", dtype="bfloat16")
        return loop_of(llm).budget._costs, llm.generate(random_prompt(5), greedy(40, **LOOPING))

    monkeypatch.setenv("ASCEND_LLM_CACHE", str(tmp_path))
    costs, first = run()
    assert costs.seconds == sorted(costs.seconds) and costs.seconds[0] > 0
    monkeypatch.setattr(calibration, "_Stopwatch", lambda _: pytest.fail("measured again"))
    kept, second = run()
    assert kept == costs
    assert_same_bits(second, first)


def test_kept_step_costs_serve_the_same_model_but_not_its_quantised_twin(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_LLM_CACHE", str(tmp_path / "cache"))
    write_tiny(tmp_path / "float", "llama")
    write_quantized(tmp_path / "int8", family="llama")
    for folder, seconds, expected in (("float", 0.5, 0.5), ("float", 0.25, 0.5), ("int8", 0.25, 0.25)):
        monkeypatch.setattr(calibration._Stopwatch, "_time", lambda *_, seconds=seconds: seconds)
        engine = engine_of(LLM(tmp_path / folder))
        assert calibration.step_costs(engine.executor, engine.max_model_len, 512).seconds[0] == expected


def test_step_costs_from_a_busy_host_serve_for_an_hour(tiny_moe, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_LLM_CACHE", str(tmp_path))
    engine, start = engine_of(LLM(tiny_moe[0], lookahead=None)), time.time()
    for minutes, best, expected in ((0, 0.02, 0.02), (59, 0.01, 0.02), (61, 0.01, 0.01)):
        times = {(size, 1): [best, 2 * best] for size in (1, 2)}
        monkeypatch.setattr(calibration._Stopwatch, "measure", lambda *_, times=times: times)
        monkeypatch.setattr(time, "time", lambda minutes=minutes: start + 60 * minutes)
        assert calibration.step_costs(engine.executor, 64, 64).seconds == [expected] * 2
