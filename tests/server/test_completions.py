import json
import shutil

import numpy as np
import pytest
import torch

from ascend_llm import LLM, SamplingParams
from tests.insides import executor_of
from tests.server.harness import COMPLETIONS, running
from tests.tiny import edit_json, random_prompt

SAMPLING = {"max_tokens": 9, "temperature": 0.9, "seed": 5}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", ["Hi", "天气"], [72, 105], [[72, 105], [1, 2, 3]]], ids=str)
def test_each_form_of_prompt_gets_the_librarys_answers(client, library, prompt, stream):
    several = isinstance(prompt, list) and not isinstance(prompt[0], int)
    prompts = [
        p if isinstance(p, str) else {"prompt_token_ids": p} for p in (prompt if several else [prompt])
    ]
    results = library.generate(prompts, SamplingParams(n=2, **SAMPLING))
    outputs = [output for result in results for output in result.outputs]

    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client.completions.create(model="tiny", prompt=prompt, n=2, **SAMPLING, **options)
    chunks = list(reply) if stream else [reply]
    for index, output in enumerate(outputs):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert "".join(choice.text for choice in own) == output.text
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [output.finish_reason]
    usage = chunks[-1].usage
    assert usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert usage.completion_tokens == sum(len(output.token_ids) for output in outputs)
    assert not any(chunk.usage for chunk in chunks[:-1]) and len({chunk.id for chunk in chunks}) == 1


def test_vllms_sampling_fields_reach_the_sampler(remote, library):
    fields = SAMPLING | {"top_k": 30, "top_p": 0.9, "min_p": 0.02, "ignore_eos": True, "max_tokens": 40}
    fields |= {
        "repetition_penalty": 1.5,
        "repetition_window": 8,
        "presence_penalty": 1,
        "frequency_penalty": -1,
    }
    (result,) = library.generate("Hi", SamplingParams(**fields, prompt_logprobs=2))
    (choice,) = remote.ok(COMPLETIONS, {"prompt": "Hi", "prompt_logprobs": 2, **fields})["choices"]
    assert choice["text"] == result.outputs[0].text
    first, second = choice["prompt_logprobs"]
    assert first is None
    assert {int(t): e["logprob"] for t, e in second.items()} == {
        token: entry.logprob for token, entry in result.prompt_logprobs[1].items()
    }


def test_stops_end_the_text_before_them(remote, library):
    body = {"prompt": "Hi", **SAMPLING, "max_tokens": 40}
    output = library.generate("Hi", SamplingParams(**SAMPLING | {"max_tokens": 40}))[0].outputs[0]
    stop = output.text[6:9]
    chunks = remote.ok(COMPLETIONS, body | {"stop": stop, "stream": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == output.text.partition(stop)[0]
    assert chunks[-1]["choices"][0]["stop_reason"] == stop
    reply = remote.ok(COMPLETIONS, body | {"stop_token_ids": output.token_ids[:1]})
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


def test_the_request_of_lm_eval_gets_the_log_likelihoods_of_transformers(remote, tiny_moe):
    prompts = [random_prompt(length, length)["prompt_token_ids"] for length in (40, 7)]
    body = {"model": "tiny", "prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1}
    for _ in range(2):  # the second time, the prefix cache has the prompts
        reply = remote.ok(COMPLETIONS, body | {"seed": 1234, "echo": True})
        for tokens, choice in zip(prompts, reply["choices"], strict=True):
            with torch.no_grad():
                expected = tiny_moe[1](torch.tensor([tokens])).logits[0].log_softmax(-1)
            first, *given, last = choice["logprobs"]["token_logprobs"]
            no_top, *tops = choice["logprobs"]["top_logprobs"]
            assert first is no_top is None
            # float32 sums in another order
            assert given == pytest.approx(expected[range(len(tokens) - 1), tokens[1:]].tolist(), abs=1e-4)
            assert [max(top.values()) for top in tops] == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)
            assert last == max(tops[-1].values())


@pytest.mark.parametrize("logprobs", [None, 0])
def test_max_tokens_0_only_echoes(remote, logprobs):
    reply = remote.ok(
        COMPLETIONS, {"prompt": "é<|start|>!", "max_tokens": 0, "echo": True, "logprobs": logprobs}
    )
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("é<|start|>!", "length")
    assert reply["usage"]["completion_tokens"] == 0
    if logprobs is None:
        assert choice["logprobs"] is None
    else:
        assert choice["logprobs"]["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", "<|start|>", "!"]
        assert choice["logprobs"]["text_offset"] == [0, 0, 1, 10]


def test_a_streamed_echo_adds_up_to_the_whole_reply_for_each_choice(remote):
    body = {"prompt": ["x" * 600, "Hi"], "echo": True, "logprobs": 2, "n": 2, **SAMPLING}  # 600: two steps
    pieces = [chunk["choices"][0] for chunk in remote.ok(COMPLETIONS, body | {"stream": True})]
    for choice in remote.ok(COMPLETIONS, body)["choices"]:
        own, scores = [piece for piece in pieces if piece["index"] == choice["index"]], choice["logprobs"]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert {key: [item for piece in own for item in piece["logprobs"][key]] for key in scores} == scores
        for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
            assert len(token) != 1 or choice["text"][offset:].startswith(token)


@pytest.mark.parametrize("echo", [False, True])
def test_tokens_of_a_stop_string_point_at_the_end_of_the_text(remote, echo):
    body = {"prompt": "Hi", "max_tokens": 30, "seed": 3, "temperature": 1, "logprobs": 0, "ignore_eos": True}
    (free,) = remote.ok(COMPLETIONS, body)["choices"]
    stop = free["text"][8:14]
    end = free["text"].index(stop)
    body |= {"stop": stop, "echo": echo}
    (whole,) = remote.ok(COMPLETIONS, body)["choices"]
    offsets, start = whole["logprobs"]["text_offset"], 2 if echo else 0
    expected = [start + min(offset, end) for offset in free["logprobs"]["text_offset"]]
    assert offsets[start:] == expected[: len(offsets) - start]
    assert offsets[-3:] == 3 * [len(whole["text"])]
    text, streamed = "", []
    for chunk in remote.ok(COMPLETIONS, body | {"stream": True}):
        text += chunk["choices"][0]["text"]
        streamed += chunk["choices"][0]["logprobs"]["text_offset"]
        assert max(streamed) <= len(text)
    assert streamed == offsets


def test_an_impossible_token_has_a_logprob_that_json_can_hold(remote, llm, monkeypatch):
    sample = executor_of(llm).backend.sample

    def impossible(*arguments):
        sampled = sample(*arguments)
        sampled.scores.logprobs[:] = -np.inf
        return sampled

    monkeypatch.setattr(executor_of(llm).backend, "sample", impossible)
    reply = remote.ok(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1, "echo": True, "logprobs": 1})
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, -9999, -9999]


def test_usage_can_come_with_every_chunk_and_counts_cached_tokens(remote):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "z" * 40, "ignore_eos": True, "stream": True, "stream_options": options}
    first, second = ([chunk["usage"] for chunk in remote.ok(COMPLETIONS, body)] for _ in range(2))
    counts = [usage["completion_tokens"] for usage in first]
    assert counts == sorted(counts) and counts[-2:] == [16, 16]
    assert [run[-1]["prompt_tokens_details"]["cached_tokens"] for run in (first, second)] == [0, 32]


def test_sampling_defaults_are_the_models(tiny_moe, tmp_path):
    folder = shutil.copytree(tiny_moe[0], tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, top_k=5)
    with LLM(folder, threads=1, lookahead=None) as llm:
        sampled, greedy = (
            llm.generate("Hi", SamplingParams(temperature=own, top_k=5, seed=1))[0].outputs[0].text
            for own in (0.7, 0)
        )
        with running(llm) as remote:
            body = b"\xef\xbb\xbf" + json.dumps({"prompt": "Hi", "seed": 1, "temperature": None}).encode()
            assert remote.ok(COMPLETIONS, body)["choices"][0]["text"] == sampled != greedy
