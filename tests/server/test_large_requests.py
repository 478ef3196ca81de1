"""Requests that are within the body's limit, and would still cost too much."""

import json
import socket
import threading

import pytest

from ascend_llm import SamplingParams
from ascend_llm.server import logprobs
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    before_each_step,
    client_of,
    finish,
    refusal,
    running,
    wait_for,
)
from tests.tiny import random_prompt

SHORT = {"prompt": "Hi", "max_tokens": 2}
IDS = random_prompt(400)["prompt_token_ids"]
ECHO = {"prompt": IDS, "max_tokens": 1, "echo": True, "logprobs": 20}


def compact(body):
    return json.dumps(body, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, ECHO | {"n": 128}, "n"),
        (COMPLETIONS, ECHO | {"n": 128, "stream": True}, "n"),
        (COMPLETIONS, ECHO | {"prompt": [IDS] * 128}, "logprobs"),
        (COMPLETIONS, {"prompt": IDS, "prompt_logprobs": 20, "n": 128}, "n"),
        (CHAT, {"messages": HELLO, "n": 128, "max_tokens": 900, "logprobs": True, "top_logprobs": 20}, "n"),
    ],
    ids=["echo", "streamed", "many prompts", "prompt_logprobs", "chat"],
)
def test_a_reply_that_would_be_too_large_is_refused_before_any_step(
    remote, llm, monkeypatch, path, body, param
):
    steps = []
    before_each_step(monkeypatch, llm, steps.append)
    response = remote.call(path, body)
    assert refusal(response) == (400, param) and not steps
    assert "--max-queue-bytes" in response.data["error"]["message"]
    remote.wait_until_idle()


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        (lambda: {"tools": [{"enum": [1] * 4_000_000}]}, "request_too_large"),
        (lambda: {"messages": [{"role": "user", "content": ""}] * 280_000}, "request_too_large"),
        (lambda: dict.fromkeys(map(str, range(300_000)), 1), "request_too_large"),
        (lambda: {"metadata": ["\\", [[]] * 300_000]}, "request_too_large"),
        (lambda: {"chat_template_kwargs": {"a": [1] * 100_000}}, "context_length_exceeded"),
        (lambda: dict.fromkeys(map(str, range(20_000)), 1), "unsupported_parameter"),
    ],
    ids=["tool", "messages", "keys", "arrays after an escape", "variables", "fewer keys"],
)
def test_a_body_with_too_many_values_is_refused(remote, fields, code):
    response = remote.call(CHAT, compact({"messages": HELLO} | fields()))
    assert (response.status, response.data["error"]["code"]) == (400, code)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_punctuation_inside_a_string_is_not_counted_as_values(remote, encoding):
    body = json.dumps(SHORT | {"user": '"[{,' * 300_000})
    assert remote.call(COMPLETIONS, body.encode(encoding)).status == 200


@pytest.mark.parametrize("n", [0, 129])
def test_the_range_of_n_is_the_servers(remote, n):
    assert "at least 1 and at most 128" in remote.call(COMPLETIONS, SHORT | {"n": n}).data["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_of_many_slices_has_the_librarys_numbers(client, library, stream):
    (expected,) = library.generate({"prompt_token_ids": IDS}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    scores = [
        entry and entry[token].logprob for token, entry in zip(IDS, expected.prompt_logprobs, strict=True)
    ]
    reply = client.completions.create(model="tiny", n=2, stream=stream, **ECHO)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert [choice.logprobs.token_logprobs[:-1] for choice in choices] == [scores] * 2
    assert stream or reply.usage.completion_tokens == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_made_only_as_far_as_its_client_reads(llm, monkeypatch, stream):
    numbers, number = [], logprobs._number
    monkeypatch.setattr(logprobs, "_number", lambda entry: numbers.append(None) or number(entry))
    with running(llm) as remote:
        remote.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection = remote.send(COMPLETIONS, ECHO | {"n": 64, "stream": stream})
        response = connection.getresponse()
        assert response.status == remote.call(COMPLETIONS, SHORT).status == 200
        response.close()
        connection.close()
        remote.wait_until_idle()
        assert remote.metric('requests_total{status="499"}') == 1
    assert 0 < len(numbers) < 64 * 400 * 20 / 4


def test_a_large_body_that_is_slow_to_prepare_delays_only_its_like(remote, llm, monkeypatch):
    entered, go_on, chat_prompt = [], threading.Event(), llm.chat_prompt

    def slow(*arguments, **options):
        entered.append(None)
        assert go_on.wait(30)
        return chat_prompt(*arguments, **options)

    monkeypatch.setattr(llm, "chat_prompt", slow)
    body = compact({"messages": HELLO, "max_tokens": 1}).ljust(1 << 20)
    first = remote.send(CHAT, body)
    wait_for(lambda: entered)
    others = [remote.send(CHAT, body) for _ in range(8)]
    wait_for(lambda: remote.metric("queue_bytes") == 9 << 20)
    assert remote.call(COMPLETIONS, SHORT).status == 200
    for connection in others:
        connection.close()
    wait_for(lambda: remote.metric("queue_places_taken") == 1)
    go_on.set()
    assert finish(first).status == remote.call(CHAT, body).status == 200
    assert len(entered) == 2  # nothing was done for those that left


def test_large_requests_share_one_limit_and_leave_room_for_small_ones(llm, gate):
    with running(llm, max_queue_bytes=5 << 20, max_body_bytes=2 << 20) as remote:
        held = [remote.send(COMPLETIONS, ECHO) for _ in range(2)]  # 2.2 MiB each
        wait_for(lambda: remote.metric("queue_bytes") > 4 << 20)
        assert remote.call(COMPLETIONS, ECHO).status == 429
        assert remote.call(COMPLETIONS, compact(SHORT).ljust(2 << 20)).status == 429
        held.append(remote.send(COMPLETIONS, compact(SHORT).ljust(1 << 20)))
        wait_for(lambda: remote.metric("queue_places_taken") == 3)
        gate.set()
        assert [finish(connection).status for connection in held] == [200] * 3
        remote.wait_until_idle()
        assert remote.call(COMPLETIONS, ECHO).status == 200


def test_output_that_outgrows_the_shared_limit_ends_a_large_request_and_no_small_one(llm, gate):
    large = ENDLESS | {"max_tokens": 250, "logprobs": 20}  # 1.4 MiB in the end
    with running(llm, max_queue_bytes=3 << 19, max_body_bytes=2000) as remote:
        connections = [
            remote.send(COMPLETIONS, body) for body in (large, large, ENDLESS | {"max_tokens": 250})
        ]
        wait_for(lambda: remote.metric("queue_places_taken") == 3 and remote.metric("queue_bytes") > 6000)
        gate.set()
        *larger, small = (finish(connection).status for connection in connections)
        assert 429 in larger and small == 200
        remote.wait_until_idle()


def test_a_chat_without_max_tokens_runs_as_far_as_the_limit_allows(llm):
    with running(llm, max_queue_bytes=1 << 20) as remote, client_of(remote) as client:
        options = {"logprobs": True, "top_logprobs": 20, "extra_body": {"ignore_eos": True}}
        (choice,) = client.chat.completions.create(model="tiny", messages=HELLO, **options).choices
    assert choice.finish_reason == "length" and 150 < len(choice.logprobs.content) < 200


def test_a_small_request_does_not_wait_for_all_choices_of_a_large_one(remote, llm, gate, monkeypatch):
    small_came_after, prompts = [], []

    def watch(segments):
        prompts.extend(list(segment.tokens) for segment in segments)
        if [7, 7] in prompts and not small_came_after:
            small_came_after.append(prompts.index([7, 7]))

    before_each_step(monkeypatch, llm, watch)
    large = remote.send(COMPLETIONS, {"prompt": [1, 2], "max_tokens": 1, "n": 100})
    wait_for(lambda: remote.metric("num_requests_running") == 4)
    small = remote.send(COMPLETIONS, {"prompt": [7, 7], "max_tokens": 1})
    wait_for(lambda: remote.metric("num_requests_waiting") == 97)
    gate.set()
    assert finish(large).status == finish(small).status == 200
    assert small_came_after == [5]  # the four that were running, and the large one's next
