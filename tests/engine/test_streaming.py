import gc
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_llm import LLM, SamplingParams
from ascend_llm.api.llm import engine_of
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.engine.detokenizer import OutputText
from tests.engine.checks import assert_idle, assert_same_bits, greedy
from tests.insides import executor_of
from tests.tiny import END, edit_json, random_prompt, write_tiny

letters = st.text("ab 天🙂é", max_size=30)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(text=letters, stops=st.lists(st.text("ab天🙂", min_size=1, max_size=3), max_size=2))
def test_a_stream_shows_whole_characters_and_no_part_of_a_stop(tiny_moe, text, stops):
    output, shown, stop = OutputText(Tokenizer(tiny_moe[0]), [65], stops, True), "", None
    ends = [(text.find(s) + len(s), text.find(s)) for s in stops if s in text]
    expected = text[: min(ends)[1]] if ends else text
    for byte in text.encode():
        if stop := output.add(byte):
            break
        shown += output.release(final=False)
        assert expected.startswith(shown)
    assert shown + output.release(final=True) == output.text == expected
    assert bool(stop) == bool(ends)


def test_a_stream_adds_up_to_the_result(plain):
    params = greedy(40, temperature=1.0, seed=3, n=2)
    deltas = list(plain.stream(random_prompt(9), params))
    (expected,) = plain.generate(random_prompt(9), params)
    assert_same_bits([deltas[-1].result], [expected])
    for output in expected.outputs:
        own = [delta for delta in deltas if delta.index == output.index]
        assert "".join(delta.text for delta in own) == output.text
        assert [token for delta in own for token in delta.token_ids] == output.token_ids
        assert [entry for delta in own for entry in delta.logprobs] == output.logprobs
        assert torch.equal(torch.cat([delta.logits for delta in own]), output.logits)
        assert [delta.finish_reason for delta in own] == [None] * 39 + ["length"]


def test_stop_strings_and_tokens_end_a_request(plain):
    options = {"max_tokens": 60, "seed": 3, "ignore_eos": True}
    whole = plain.generate("hello", SamplingParams(**options))[0].outputs[0]
    stop = next(letter for letter in whole.text[8:] if letter.isascii())
    by_text = plain.generate("hello", SamplingParams(stop=stop, **options))[0].outputs[0]
    assert (by_text.text, by_text.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert (by_text.stop_reason, by_text.token_ids[-1]) == (stop, ord(stop))
    by_token = plain.generate("hello", SamplingParams(stop_token_ids=[ord(stop)], **options))[0].outputs[0]
    assert (by_token.token_ids, by_token.stop_reason) == (by_text.token_ids, ord(stop))
    assert stop not in by_token.text


def test_the_models_end_token_stops_it_unless_ignored(tmp_path, plain):
    tokens = plain.generate(random_prompt(5), greedy())[0].outputs[0].token_ids
    write_tiny(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[END, tokens[4]])
    llm = LLM(tmp_path, backend="cpu", lookahead=None)
    output = llm.generate(random_prompt(5), greedy(ignore_eos=False))[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (tokens[: tokens.index(tokens[4]) + 1], "stop")
    assert llm.generate(random_prompt(5), greedy())[0].outputs[0].token_ids == tokens


def test_an_abandoned_stream_frees_its_pages(cpu_llm):
    llm = cpu_llm()
    stream = llm.stream(random_prompt(40), greedy(500))
    next(stream)
    assert engine_of(llm).stats().cache_usage > 0
    del stream
    gc.collect()
    assert_idle(llm)


@pytest.mark.parametrize("interrupted_call", [1, 2, 9])
@pytest.mark.parametrize("operation", ["attention", "sample"])
def test_ctrl_c_ends_its_own_call_and_no_other(cpu_llm, plain, monkeypatch, operation, interrupted_call):
    llm = cpu_llm()
    other = llm.stream(random_prompt(35, seed=1), greedy(20))
    next(other)
    backend, calls = executor_of(llm).backend, []
    original = getattr(backend, operation)

    def interrupt(*arguments):
        calls.append(None)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(backend, operation, interrupt)
    prompts = [random_prompt(20 + i, seed=i) for i in range(6)]
    params = [greedy(2 + 2 * i) for i in range(6)]
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, params)
    assert_same_bits([list(other)[-1].result], plain.generate(random_prompt(35, seed=1), greedy(20)))
    assert_idle(llm)
    assert_same_bits(llm.generate(prompts, params), plain.generate(prompts, params))


def test_ctrl_c_while_tokens_are_added_spares_another_callers_stream(cpu_llm, plain, monkeypatch):
    llm = cpu_llm()
    other, add = llm.stream(random_prompt(5), greedy(9)), OutputText.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputText, "add", lambda *given: signal.raise_signal(signal.SIGINT) or add(*given))
        llm.generate("hello", greedy())
    assert_same_bits([list(other)[-1].result], plain.generate(random_prompt(5), greedy(9)))
