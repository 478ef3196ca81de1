from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ascend_llm import LLM, InvalidInputError, SamplingParams
from tests.engine.checks import assert_idle, assert_same_bits, greedy, one_by_one
from tests.tiny import random_prompt, reference_logits

PROMPTS = [random_prompt(length, seed=length) for length in (1, 2, 15, 16, 17, 70, 131)]
KV_BYTES = 2 * 2 * 2 * 64 * 4  # for a token of the tiny model in float32


def test_a_batch_agrees_with_transformers_through_chunked_prefill_and_decode(target, steady_moe):
    folder, model = steady_moe
    results = target.llm(folder, max_num_batched_tokens=48).generate(PROMPTS, greedy())
    for result in results:
        target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"threads": 2},
        {"max_num_batched_tokens": 7},
        {"max_num_seqs": 2, "threads": 2},
        {"enforce_eager": True},
    ],
    ids=str,
)
def test_a_request_has_the_same_bits_in_any_company(cpu_llm, dtype, options):
    params = [greedy(5 + 2 * i, prompt_logprobs=i % 2 or None) for i in range(len(PROMPTS))]
    expected = one_by_one(cpu_llm(dtype=dtype, enforce_eager=True), PROMPTS, params)
    assert_same_bits(cpu_llm(dtype=dtype, **options).generate(PROMPTS, params), expected)


@pytest.mark.parametrize("caching", [False, True])
def test_preempted_requests_end_as_they_would_have(cpu_llm, plain, caching):
    prompts = [random_prompt(20, seed) for seed in range(5)]
    params = [
        greedy(60, temperature=0.9, seed=seed, prompt_logprobs=1, presence_penalty=0.5) for seed in range(5)
    ]
    llm = cpu_llm(kv_cache_memory_bytes=160 * KV_BYTES, enable_prefix_caching=caching)
    results = llm.generate(prompts, params)
    assert sum(result.metrics.preemptions for result in results) >= 2
    assert_same_bits(results, one_by_one(plain, prompts, params))
    assert_idle(llm)


def test_decoding_goes_on_while_a_long_prompt_is_read(cpu_llm):
    llm = cpu_llm(max_num_batched_tokens=16)
    short = llm.stream(random_prompt(3), greedy(50))
    next(short)
    next(llm.stream(random_prompt(150), greedy(1)))
    llm.close()  # from here on, the stream can give only what was made before
    made = []
    with pytest.raises(InvalidInputError, match="closed"):
        made.extend(short)
    assert len(made) == 150 // 15  # each step held its token and 15 of the prompt


def test_threads_share_one_engine(target, steady_moe):
    folder, model = steady_moe
    llm = target.llm(folder)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, greedy(6))[0], PROMPTS))
    for result in results:
        target.assert_logits_close(result.outputs[0].logits, reference_logits(model, result))
    assert_idle(llm)


def test_prompt_logprobs_are_those_of_transformers(cpu_llm, tiny_moe):
    tokens = random_prompt(40)["prompt_token_ids"]
    llm = cpu_llm(max_num_batched_tokens=9)
    (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=3))
    expected = tiny_moe[1](torch.tensor([tokens])).logits[0].detach().log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    for token, entry, row in zip(tokens[1:], result.prompt_logprobs[1:], expected, strict=False):
        assert entry.keys() == {token, *row.topk(3).indices.tolist()}
        for other, logprob in entry.items():
            assert logprob.logprob == pytest.approx(row[other].item(), abs=1e-4)
            assert logprob.rank == 1 + (row > row[other]).sum()


def test_the_context_limit_ends_a_request(cpu_llm):
    (result,) = cpu_llm(max_model_len=32).generate(random_prompt(29), greedy(None))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (3, "length")
    assert result.metrics.steps == 2


def test_a_small_cache_shortens_the_default_context_but_not_a_given_one(tiny_moe):
    options = {"backend": "cpu", "kv_cache_memory_bytes": 64 * KV_BYTES}
    assert LLM(tiny_moe[0], **options).max_model_len == 64
    with pytest.raises(ValueError, match=r"holds 64 tokens.*Lower max_model_len"):
        LLM(tiny_moe[0], max_model_len=65, **options)
