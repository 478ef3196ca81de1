import random

import pytest

from ascend_llm import LookaheadConfig
from ascend_llm.engine.cache.pages import PageList, PagePool
from tests.engine.checks import assert_idle, assert_same_bits, greedy, one_by_one
from tests.insides import watch_plans
from tests.tiny import random_prompt, reference_logits


def ids(*parts):
    return {"prompt_token_ids": [token for part in parts for token in part]}


SYSTEM = random_prompt(270)["prompt_token_ids"]


def test_a_new_turn_computes_only_what_is_new(cpu_llm, plain):
    llm, text = cpu_llm(), []
    for turn in range(4):
        known = max(len(text) - 1, 0)  # the last token was never fed to the model
        text += random_prompt(21, seed=turn)["prompt_token_ids"]
        (result,) = llm.generate(ids(text), greedy(20))
        assert result.num_cached_tokens == known - known % 16
        assert_same_bits([result], plain.generate(ids(text), greedy(20)))
        text += result.outputs[0].token_ids


def test_a_system_prompt_is_shared_within_one_step(target, steady_moe):
    folder, model = steady_moe
    results = target.llm(folder).generate([ids(SYSTEM, [i] * 5) for i in range(3)], greedy(4))
    assert [result.num_cached_tokens for result in results] == [0, 256, 256]
    for result in results:
        target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))


def test_cached_text_still_gets_its_logits_and_prompt_logprobs(cpu_llm, plain):
    llm, prompts = cpu_llm(), [ids(SYSTEM[:32])] * 3
    params = [greedy(), greedy(), greedy(prompt_logprobs=2)]
    results = [llm.generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]
    assert [result.num_cached_tokens for result in results] == [0, 16, 0]
    assert_same_bits(results, one_by_one(plain, prompts, params))
    assert_idle(llm)


def test_it_can_be_turned_off(plain):
    assert [result.num_cached_tokens for result in plain.generate([ids(SYSTEM)] * 2, greedy(1))] == [0, 0]


def cache_text(pool, tokens, origin="rope"):
    pages = PageList(origin)
    reused = pool.reuse(pages, tokens, len(tokens))
    assert pool.grow(pages, len(tokens))
    pool.publish(pages, tokens, len(tokens))
    return pages, reused


def test_a_page_matches_only_after_the_same_text_and_rope():
    pool = PagePool(20, 2)
    cache_text(pool, [1, 2, 3, 4])
    assert cache_text(pool, [1, 2, 3, 5])[1] == 2
    assert cache_text(pool, [0, 2, 3, 4])[1] == 0
    assert cache_text(pool, [1, 2, 3, 4], "another rope")[1] == 0


def test_the_oldest_texts_tail_is_evicted_first():
    pool = PagePool(4, 2)
    for text in ([1, 2, 3, 4], [5, 6, 7, 8], [9, 9]):
        pool.release(cache_text(pool, text)[0])
    assert cache_text(pool, [5, 6, 7, 8])[1] == 4
    assert cache_text(pool, [1, 2, 3, 4])[1] == 2


def test_idle_pages_do_not_make_the_process_grow_without_limit():
    pool, highest = PagePool(10_000, 2, most_idle=8), 0
    for start in range(500):
        pages, _ = cache_text(pool, [start] * 6)
        highest = max(highest, *pages)
        pool.release(pages)
    assert highest <= 8 + 3


def test_a_reused_page_always_holds_its_text():
    generator, pool, contents, held, hits = random.Random(0), PagePool(12, 2), {}, [], 0
    for _ in range(3000):
        text = generator.choices((0, 1), k=generator.randint(1, 8))
        if pool.has_room([], len(text)):
            pages, reused = cache_text(pool, text)
            hits += reused
            for index, page in enumerate(pages[reused // 2 :], reused // 2):
                contents[page] = text[: 2 * index + 2]
            held.append((pages, text))
        else:
            pages, _ = held.pop(generator.randrange(len(held)))
            generator.choice([pool.release, pool.release, pool.discard])(pages)
        for pages, text in held:
            assert [contents[page] for page in pages] == [text[: 2 * i + 2] for i in range(len(pages))]
        assert pool.free == 12 - len({page for pages, _ in held for page in pages})
    assert hits > 1000


@pytest.mark.parametrize("lookahead", [None, LookaheadConfig(2, 2, 1)])
def test_48_requests_that_share_a_prefix_run_at_once(target, steady_moe, monkeypatch, lookahead):
    """The cache has one page for each request besides the prefix, and holds under 8 whole contexts."""
    folder, model = steady_moe
    page = target.backend().page_size
    system = random_prompt(7 * page if page > 16 else 40 * page)["prompt_token_ids"]
    pages, requests = len(system) // page + 50, 48
    bytes_per_token = 2 * 2 * 2 * 64 * target.backend().dtype.itemsize
    options = {"kv_cache_memory_bytes": pages * page * bytes_per_token, "lookahead": lookahead}
    llm = target.llm(folder, max_num_seqs=64, self_check="off", **options)
    plans = watch_plans(monkeypatch, llm)
    prompts = [{"prompt_token_ids": [*system, own, own, own]} for own in range(requests)]
    results = llm.generate(prompts, greedy(6))
    assert max(len(plan.segments) for plan in plans) == requests
    assert not any(result.metrics.preemptions for result in results)
    for result in results[::12] + results[-1:]:
        target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))
    assert_idle(llm)
