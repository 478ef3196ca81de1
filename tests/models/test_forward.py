"""LLM.forward with caches that the caller holds, against transformers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ascend_llm import LLM, InvalidInputError, KVCache, SamplingParams
from ascend_llm.api import forward
from tests.insides import executor_of
from tests.tiny import VOCAB_SIZE, random_prompt, write_tiny

ROWS = [random_prompt(length, length)["prompt_token_ids"] for length in (5, 41, 18)]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    return folder, write_tiny(folder, "qwen3").requires_grad_(False)


@pytest.fixture
def llm(target, dense):
    return target.llm(dense[0], self_check="off", max_num_batched_tokens=24)  # rows span several steps


@pytest.fixture
def check(target, dense):
    def check(logits, tokens, **options):
        """Against the last rows of one pass over `tokens`."""
        expected = dense[1](torch.tensor([tokens]), **options).logits[0, -len(logits) :]
        torch.testing.assert_close(logits.cpu(), expected, atol=target.tolerance, rtol=0)

    return check


def test_a_left_padded_loop_as_written_for_transformers(llm, check):
    ids = torch.tensor([[-100] * (41 - len(row)) + row for row in ROWS])
    mask, texts, caches = (ids >= 0).long(), copy.deepcopy(ROWS), [KVCache() for _ in ROWS]
    for _ in range(4):
        positions = (mask.cumsum(1) - 1)[:, -ids.shape[1] :]
        logits = llm.forward(ids, mask, positions, caches=caches).cpu()
        assert logits.shape == (*ids.shape, VOCAB_SIZE)
        assert not logits[ids < 0].any()
        for row, real, text in zip(logits, ids >= 0, texts, strict=True):
            check(row[real], text)
            text.append(int(row[-1].argmax()))
        ids, mask = logits[:, -1:].argmax(-1), torch.nn.functional.pad(mask, (0, 1), value=1)
    assert [len(cache) for cache in caches] == [len(row) + 3 for row in ROWS]


def test_prefill_and_decode_share_a_ragged_call(llm, check):
    decoding, idle, fresh = KVCache(), KVCache(), KVCache()
    llm.forward(ROWS[:2], caches=[decoding, idle])
    packed = torch.tensor([9, *ROWS[2]])
    logits = llm.forward(packed.split([1, 0, 18]), caches=[decoding, idle, fresh])
    assert [len(part) for part in logits] == [1, 0, 18]
    check(logits[0], [*ROWS[0], 9])
    check(logits[2], ROWS[2])
    check(llm.forward([[3, 4]], caches=idle)[0], [*ROWS[1], 3, 4])


def test_last_only_finds_each_rows_last_real_token(llm, check):
    ids = np.array([row + [0] * (41 - len(row)) for row in [*ROWS, []]])
    mask = np.arange(41) < np.array([5, 41, 18, 0])[:, None]
    logits = llm.forward(ids, mask, last_only=True)
    for row, text in zip(logits, ROWS, strict=False):
        check(row[None], text)
    assert not logits[3].cpu().any()


def test_positions_can_have_gaps_and_later_calls_count_on(llm, check):
    cache, positions = KVCache(), [3, 4, 50, 51, 700]
    first = llm.forward(ROWS[:1], position_ids=[positions], caches=cache)[0]
    second = llm.forward([[8]], caches=cache)[0]
    options = {"position_ids": torch.tensor([[*positions, 701]]), "attention_mask": torch.ones(1, 6)}
    check(torch.cat([first, second]), [*ROWS[0], 8], **options)


def test_a_cache_can_be_cropped_and_copied(llm, check):
    cache = KVCache()
    llm.forward([ROWS[1]], caches=cache)
    twin = copy.deepcopy(cache)
    cache.crop(20)
    cropped, copied = llm.forward([[1, 2], [3]], caches=[cache, twin])
    check(cropped, [*ROWS[1][:20], 1, 2])
    check(copied, [*ROWS[1], 3])


def test_caches_outlive_the_growth_of_their_memory_and_dropped_ones_free_it(llm, check, monkeypatch):
    monkeypatch.setattr(forward, "FIRST_HOST_TOKENS", 1)
    monkeypatch.setattr(forward, "FIRST_DEVICE_TOKENS", 1)
    early = KVCache()
    llm.forward(ROWS[:1], caches=early)
    first_size = llm._forward._allocation.pool.count
    llm.forward(ROWS, last_only=True)
    size = llm._forward._allocation.pool.count
    assert size > first_size
    check(llm.forward([[7]], caches=early)[0], [*ROWS[0], 7])
    for _ in range(4):
        llm.forward(ROWS, last_only=True)
    assert llm._forward._allocation.pool.count == size


def test_a_failed_call_leaves_the_cache_as_it_was(llm, check, monkeypatch):
    cache = KVCache()
    llm.forward(ROWS[:1], caches=cache)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor_of(llm).decoder.ends, "final_norm", interrupt)  # after the keys are written
        llm.forward([[1, 2, 3]], caches=cache)
    check(llm.forward([[4]], caches=cache)[0], [*ROWS[0], 4])


def test_forward_and_generate_give_the_same_bits_from_two_threads(dense):
    llm = LLM(dense[0], backend="cpu")
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, output_logits=True)
    with ThreadPoolExecutor() as pool:
        generated = pool.submit(llm.generate, {"prompt_token_ids": ROWS[2]}, params)
        cache, ids, rows = KVCache(), [ROWS[2]], []
        for _ in range(40):
            rows.append(llm.forward(ids, caches=cache, last_only=True))
            ids = rows[-1].argmax(-1, keepdim=True)
    assert torch.equal(torch.cat(rows), generated.result()[0].outputs[0].logits)


def test_open_streams_run_together_from_the_call(dense):
    llm = LLM(dense[0], backend="cpu", lookahead=None)
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    first, second, dropped = (llm.stream({"prompt_token_ids": row}, params) for row in ROWS)
    del dropped
    assert len(list(first)) == 5
    llm.close()  # no more steps: the second stream must have shared the first one's
    assert len(list(second)) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [1, 2]}, r"\[batch, tokens\] tensor or a list of rows"),
        ({"input_ids": "text"}, "list of rows"),
        ({"input_ids": torch.ones(1, 2)}, "must hold integers"),
        ({"input_ids": torch.ones(1, 2, 2).long()}, "must hold integers"),
        ({"input_ids": [[VOCAB_SIZE]]}, f"token id {VOCAB_SIZE}"),
        ({"input_ids": [[1] * 64]}, "max_model_len is 64"),
        ({"attention_mask": [[0, 0]]}, "no tokens to run"),
        ({"attention_mask": [[1]]}, "for each of the row's 2 ids"),
        ({"attention_mask": [[0.0, -1e4]]}, r"a 1 \(a token\) or a 0"),
        ({"attention_mask": [[1, 1], [1, 1]]}, "has 2 rows and input_ids 1"),
        ({"attention_mask": [[1, 1, 1, 1, 1]]}, "3 earlier tokens, but the cache holds 1"),
        ({"position_ids": [[0]]}, "2 ids and 1 position_ids"),
        ({"position_ids": [[-1, 0]]}, "position -1"),
        ({"position_ids": [[0, 1024]]}, "position 1024"),
        ({"input_ids": [[1], [2]]}, "a separate KVCache for each of the 2 rows"),
        ({"input_ids": [[1], [2]], "caches": [KVCache()] * 2}, "a separate KVCache"),
        ({"caches": [[]]}, "a separate KVCache"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(dense, arguments, message):
    llm, cache = LLM(dense[0], backend="cpu", max_model_len=64), KVCache()
    llm.forward([[5]], caches=cache)
    with pytest.raises(InvalidInputError, match=message):
        llm.forward(**({"input_ids": [[1, 2]], "caches": cache} | arguments))
    assert len(cache) == 1


def test_a_cache_serves_only_the_open_model_that_filled_it(dense):
    cache = KVCache()
    with LLM(dense[0], backend="cpu") as llm:
        llm.forward([[5]], caches=cache)
    with pytest.raises(InvalidInputError, match="closed"):
        llm.forward([[5]], caches=cache)
    with pytest.raises(InvalidInputError, match="another LLM"):
        LLM(dense[0], backend="cpu").forward([[5]], caches=cache)


def test_rows_that_cannot_fit_in_memory_are_refused(dense, monkeypatch):
    llm = LLM(dense[0], backend="cpu")
    monkeypatch.setattr(executor_of(llm).backend, "memory", lambda: (100_000, 1 << 30))
    with pytest.raises(InvalidInputError, match="Pass fewer rows"):
        llm.forward(ROWS)
