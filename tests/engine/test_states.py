"""Hybrid models, whose recurrent states cannot be cut back as a KV cache can."""

import random
from collections import Counter

import pytest
import torch

from ascend_llm import LLM, InvalidInputError, KVCache, LookaheadConfig
from ascend_llm.api.llm import engine_of
from ascend_llm.engine.cache.states import StatePool
from ascend_llm.runtime.states import Commit
from tests.engine.checks import assert_idle, assert_same_bits, greedy, one_by_one
from tests.engine.test_lookahead import FLAT_COSTS, LOOPING, accepted
from tests.engine.test_prefix_cache import SYSTEM, ids
from tests.insides import executor_of, loop_of, set_costs, watch_plans
from tests.tiny import END, random_prompt, reference_logits

TREES = LookaheadConfig(3, 4, 3)
SEEDS = range(8)


@pytest.fixture(scope="module")
def hybrid_llm(tiny_hybrid):
    defaults = {"backend": "cpu", "threads": 1, "lookahead": None}
    return lambda **options: LLM(tiny_hybrid[0], **(defaults | options))


@pytest.fixture(scope="module")
def alone(hybrid_llm):
    """With nothing clever on."""
    return hybrid_llm(enable_prefix_caching=False, enforce_eager=True)


def text(length, seed):
    return random_prompt(length, seed)["prompt_token_ids"]


def assert_no_slot_is_lost(llm):
    pool = loop_of(llm).states
    assert (
        len({*pool._free, *pool._saved.values()}) == len(pool._free) + len(pool._saved) == pool.counts.slots
    )
    assert len(pool._saved) <= pool.counts.saved and pool._checkpoints == 0


def run_random_workload(make_llm, seed, check):
    """Streams start, continue each other's text and are dropped at random, in a cache that is too small.

    `check` gets each finished result with its parameters. Returns how often each feature was used.
    """
    rng, used = random.Random(seed), Counter()
    llm = make_llm(
        lookahead=TREES,
        max_num_seqs=rng.choice([3, 5]),
        max_num_batched_tokens=rng.choice([19, 23, 47, 200]),
        max_saved_states=rng.choice([1, 4, 8, 30, 30]),
        max_model_len=144,
    )
    pages = loop_of(llm).pages
    pages.count = min(pages.count, rng.choice([10, 11, 14]))
    pages.reset()
    texts, answered, streams = [[*text(35, seed), END]], [[]], []
    for still_to_come in reversed(range(14)):
        known = rng.choice(texts)
        prompt = rng.choice([known[:], known[: rng.randint(0, len(known))], answered[-1][:], answered[-1][:]])
        prompt = prompt if len(prompt) <= 100 else []
        prompt += text(rng.choice([0, 1, 5, 30]) if prompt else 20, rng.randrange(1000))
        lookahead = rng.choice([TREES, TREES, LookaheadConfig(1, 4, 1), None])
        drawing = rng.choice([{}, {"temperature": 0.3, "seed": 1}])
        params = greedy(
            min(rng.randint(10, 50), 144 - len(prompt)), lookahead=lookahead, **drawing, **LOOPING
        )
        streams.append((llm.stream(ids(prompt), params), params))
        texts.append(prompt)
        if still_to_come and rng.random() < 0.5:
            next(streams[-1][0])
            continue
        while streams and (not still_to_come or rng.random() < 0.98):
            stream, params = entry = rng.choice(streams)
            if rng.random() < 0.005:
                stream.close()
                used["aborted"] += 1
            elif result := next(stream).result:
                check(result, params)
                answered.append(result.prompt_token_ids + result.outputs[0].token_ids)
                used.update(finished=1, resumed=result.num_cached_tokens > 0, accepted=accepted([result]))
                used.update(preempted=result.metrics.preemptions)
            else:
                continue
            streams.remove(entry)
    assert_idle(llm)
    assert_no_slot_is_lost(llm)
    return used


def same_bits_as(alone):
    def check(result, params):
        assert_same_bits([result], one_by_one(alone, [ids(result.prompt_token_ids)], params))

    return check


def test_any_mix_of_features_gives_the_same_bits(hybrid_llm, alone):
    used = sum((run_random_workload(hybrid_llm, seed, same_bits_as(alone)) for seed in SEEDS), Counter())
    assert all(
        used[feature] >= 5 for feature in ("finished", "resumed", "accepted", "preempted", "aborted")
    ), used


def keeps_a_rejected_draft(commits, held):
    return [commit._replace(log_rows=[*commit.log_rows, held.log_rows[-1]]) for commit in commits]


def saves_a_checkpoint_too_late(commits, held):
    """Only a later request that resumes from it can notice, as in the reports against other engines."""
    return [Commit(commit.source, commit.target, commits[-1].log_rows) for commit in commits]


@pytest.mark.parametrize("fault", [lambda *_: [], keeps_a_rejected_draft, saves_a_checkpoint_too_late])
def test_that_test_fails_if_the_rollback_is_broken(hybrid_llm, alone, monkeypatch, fault):
    accept = StatePool.accept
    monkeypatch.setattr(StatePool, "accept", lambda pool, held, *rest: fault(accept(pool, held, *rest), held))
    with pytest.raises(AssertionError) as failure:
        for seed in SEEDS:
            run_random_workload(hybrid_llm, seed, same_bits_as(alone))
    assert failure.traceback[-1].name == "assert_same_bits"


def test_any_mix_of_features_agrees_with_transformers_in_plain_pytorch(hybrid_llm, tiny_hybrid):
    def make_llm(**options):
        return hybrid_llm(backend="reference", **options)

    def check(result, _):
        assert (result.outputs[0].logits - reference_logits(tiny_hybrid[1], result)).abs().max() < 1e-4

    used = run_random_workload(make_llm, 1, check)
    assert used["resumed"] and used["accepted"]


@pytest.mark.parametrize("lookahead", [None, TREES])
def test_a_chats_next_turn_resumes_at_the_last_full_page(hybrid_llm, alone, lookahead):
    llm, chat, params = hybrid_llm(lookahead=lookahead, max_saved_states=4), [], greedy(30, **LOOPING)
    for turn in range(4):
        known = max(len(chat) - 1, 0)  # the last token was never fed to the model
        chat += text(21, turn)
        (result,) = llm.generate(ids(chat), params)
        assert result.num_cached_tokens == known - known % 16
        assert_same_bits([result], alone.generate(ids(chat), params))
        chat += result.outputs[0].token_ids


def test_a_turn_whose_template_drops_the_last_answers_reasoning_resumes_before_that_answer(hybrid_llm):
    llm, turns = hybrid_llm(max_saved_states=4), [*text(40, 0), END, *text(50, 1), END]
    llm.generate(ids(turns, text(9, 2)), greedy(30))
    assert llm.generate(ids(turns, text(60, 3)), greedy(2))[0].num_cached_tokens == 80


def test_a_system_prompt_is_shared_within_one_step_and_with_drafts(target, tiny_hybrid):
    llm = target.llm(tiny_hybrid[0], lookahead=TREES)
    results = llm.generate([ids(SYSTEM[:260], [END], text(40, i)) for i in range(3)], greedy(16, **LOOPING))
    assert [result.num_cached_tokens for result in results] == [0, 256, 256] and accepted(results)
    for result in results:
        target.assert_logits_close(result.outputs[0].logits, reference_logits(tiny_hybrid[1], result))


def test_a_shared_start_without_any_mark_is_saved_once_it_has_been_seen_twice(hybrid_llm):
    llm = hybrid_llm(max_saved_states=3)
    results = [llm.generate(ids(SYSTEM[:100], text(300, i)), greedy(1))[0] for i in range(4)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 96, 96]


def test_without_a_budget_nothing_is_saved(hybrid_llm):
    llm = hybrid_llm(max_saved_states=0, max_num_seqs=2)
    assert [llm.generate(ids(SYSTEM), greedy(20))[0].num_cached_tokens for _ in range(2)] == [0, 0]
    assert loop_of(llm).states.counts.slots == 2


def test_drafts_take_log_rows_and_no_states(hybrid_llm, monkeypatch):
    llm = hybrid_llm(lookahead=TREES, enable_prefix_caching=False)
    plans = watch_plans(monkeypatch, llm)
    assert accepted(llm.generate(ids(SYSTEM[:20]), greedy(40, **LOOPING)))
    assert len({run.target for plan in plans for segment in plan.segments for run in segment.runs}) == 1
    assert any(
        segment.mask is not None for plan in plans for segment in plan.segments
    )  # trees, not only chains


def test_automatic_lookahead_measures_its_costs_and_changes_nothing(hybrid_llm, alone):
    llm, params = hybrid_llm(lookahead="auto"), [greedy(40, **LOOPING), greedy(9, n=3, temperature=1, seed=2)]
    set_costs(llm, FLAT_COSTS)
    prompts = [ids(SYSTEM[:20]), ids(SYSTEM[:50])]
    results = llm.generate(prompts, params)
    assert accepted(results)
    assert_same_bits(results, one_by_one(alone, prompts, params))


def test_a_step_that_fails_after_it_advanced_the_states_is_computed_again(hybrid_llm, alone, monkeypatch):
    llm, params = hybrid_llm(lookahead=TREES), greedy(30, **LOOPING)
    stream, executor = llm.stream(ids(SYSTEM[:40]), params), executor_of(llm)
    for _ in range(9):
        next(stream)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(executor, "submit", lambda plan, submit=executor.submit: submit(plan).wait() and 1 / 0)
        engine_of(llm).advance()
    assert_same_bits([list(stream)[-1].result], alone.generate(ids(SYSTEM[:40]), params))
    assert_no_slot_is_lost(llm)


def test_requests_beyond_the_states_wait_their_turn(hybrid_llm, alone):
    traits, prompts = executor_of(alone).traits, [ids(text(9, i)) for i in range(6)]
    llm = hybrid_llm(
        max_model_len=32, kv_cache_memory_bytes=4 * traits.state_bytes + 64 * traits.kv_bytes_per_token + 9000
    )
    assert loop_of(llm).states.counts.running == 2
    assert_same_bits(llm.generate(prompts, greedy()), one_by_one(alone, prompts, greedy()))


def test_forward_continues_and_crops_a_state(target, tiny_hybrid):
    llm, tokens = target.llm(tiny_hybrid[0], max_num_batched_tokens=16), text(50, 0)
    with torch.no_grad():
        expected = tiny_hybrid[1](torch.tensor([tokens])).logits[0]
    caches = [KVCache() for _ in range(3)]  # on a device, more than the first allocation has states for
    llm.forward([tokens[:20]], caches=caches[:1])
    rows = llm.forward([tokens[20:40], tokens[:1], tokens[:7]], caches=caches)
    caches[0].crop(25)
    rows += llm.forward([tokens[25:], tokens[1:2], tokens[7:30]], caches=caches)
    for logits, start in zip(rows, (20, 0, 0, 25, 1, 7), strict=True):
        target.assert_logits_close(logits.cpu(), expected[start : start + len(logits)])


def test_bfloat16_states_take_half_the_memory_and_stay_close(hybrid_llm, alone, tiny_hybrid):
    llm = hybrid_llm(backend="reference", mamba_ssm_cache_dtype=torch.bfloat16, lookahead=TREES)
    (result,) = llm.generate(ids(SYSTEM[:30]), greedy(30, **LOOPING))
    assert 1e-4 < (result.outputs[0].logits - reference_logits(tiny_hybrid[1], result)).abs().max() < 0.1
    assert (
        executor_of(alone).traits.state_bytes - executor_of(llm).traits.state_bytes == 2 * (4 * 40 * 16) * 2
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mamba_ssm_cache_dtype": "bfloat16"}, "keeps states in float32"),
        ({"mamba_ssm_cache_dtype": "float16"}, "mamba_ssm_cache_dtype"),
        ({"max_saved_states": -1}, "max_saved_states"),
        (
            {"max_saved_states": 500, "kv_cache_memory_bytes": 1 << 22},
            "Lower max_model_len or max_saved_states",
        ),
        ({"tensor_parallel_size": 4}, "2 linear key heads"),
    ],
)
def test_bad_settings_are_refused(hybrid_llm, options, words):
    with pytest.raises(InvalidInputError, match=words):
        hybrid_llm(**options)


def test_an_image_is_refused(alone):
    with pytest.raises(InvalidInputError, match="only a model's text part"):
        alone.generate({"prompt": "What is this?", "multi_modal_data": {"image": object()}})
    with pytest.raises(InvalidInputError, match="Images, audio and files are not supported"):
        alone.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}])
