import json
import socket
import threading

import pytest

from tests.server.harness import CHAT, COMPLETIONS, ENDLESS, HELLO, Remote, finish, refusal, running, wait_for

SHORT = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture(scope="module")
def remote(llm):
    with running(llm, api_key="sesame", max_body_bytes=2000, max_queue=2, client_timeout=1) as remote:
        yield remote


@pytest.mark.parametrize("header", ["", "Bearer sesam", "Bearer sésame", "Basic sesame"])
def test_all_but_health_needs_the_key(remote, header):
    stranger, headers = Remote(remote.port), {"Authorization": header} if header else {}
    for path, body in ((COMPLETIONS, SHORT), ("/v1/models", None), ("/metrics", None)):
        assert refusal(stranger.call(path, body, headers)) == (401, None)
    assert stranger.call("/health", None, headers).status == 200


def test_a_body_past_the_limit_gets_413_however_it_comes(remote):
    fits = json.dumps(SHORT).encode().ljust(2000)
    assert remote.call(COMPLETIONS, fits).status == remote.call(COMPLETIONS, iter([fits])).status == 200
    for body in (fits + b" ", fits * 2000, iter([fits, b" "]), iter([fits] * 2000)):
        assert refusal(remote.call(COMPLETIONS, body)) == (413, None)
    assert remote.call(COMPLETIONS, b"", {"Content-Length": "2001"}).status == 413  # before any of it is sent


def test_a_body_that_stalls_gives_its_place_back(remote):
    assert refusal(remote.call(COMPLETIONS, b"{", {"Content-Length": "100"})) == (408, None)
    remote.send(COMPLETIONS, b"{", {"Content-Length": "100"}).close()
    remote.wait_until_idle()


def test_a_full_queue_gets_429_while_a_step_blocks(remote, gate):
    five = remote.send(COMPLETIONS, SHORT | {"n": 5})
    wait_for(lambda: remote.metric("queue_places_taken") == 5)
    assert remote.call(COMPLETIONS, SHORT | {"n": 2}).status == 429
    sixth = remote.send(COMPLETIONS, SHORT)
    wait_for(lambda: remote.metric("queue_places_taken") == 6)
    full = remote.call(COMPLETIONS, SHORT)
    assert (refusal(full), full.headers["retry-after"]) == ((429, None), "1")
    assert remote.call("/health").status == 200
    gate.set()
    assert finish(five).status == finish(sixth).status == remote.call(COMPLETIONS, SHORT).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_joins_the_batch_and_one_that_leaves_is_cancelled(remote, gate, stream):
    gate.set()
    tokens, left = (
        remote.metric(name) for name in ("generation_tokens_total", 'requests_total{status="499"}')
    )
    connection = remote.send(COMPLETIONS, ENDLESS | {"stream": stream})
    wait_for(lambda: remote.metric("kv_cache_usage_perc"))
    assert remote.ok(COMPLETIONS, SHORT)["usage"]["completion_tokens"] == 2
    assert remote.metric("num_requests_running") == 1
    connection.close()
    remote.wait_until_idle()
    assert 2 < remote.metric("generation_tokens_total") - tokens < ENDLESS["max_tokens"]
    assert remote.metric('requests_total{status="499"}') == left + 1


def test_one_that_leaves_the_middle_of_the_queue_is_forgotten(remote, gate):
    gate.set()
    first = remote.send(COMPLETIONS, ENDLESS | {"n": 5})
    wait_for(lambda: remote.metric("num_requests_waiting") == 1)
    second = remote.send(COMPLETIONS, ENDLESS)
    wait_for(lambda: remote.metric("num_requests_waiting") == 2)
    second.close()
    wait_for(lambda: remote.metric("num_requests_waiting") == 1, seconds=5)
    assert remote.metric("num_requests_running") == 4
    first.close()
    remote.wait_until_idle()


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(remote, gate):
    gate.set()
    before = remote.metric("generation_tokens_total")
    remote.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = json.dumps(
        {"messages": HELLO, "ignore_eos": True, "stream": True, "logprobs": True, "top_logprobs": 20}
    )
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", remote.port))
        head = (
            f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer sesame\r\nContent-Length: {len(body)}"
        )
        stalled.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: remote.metric("num_requests_running"))
        assert remote.call(COMPLETIONS, SHORT).status == 200
        remote.wait_until_idle()
    assert remote.metric("generation_tokens_total") - before < 900


def test_a_slow_template_delays_nobody(remote, llm, monkeypatch):
    entered, go_on, chat_prompt = threading.Event(), threading.Event(), llm.chat_prompt

    def slow(*arguments, **options):
        entered.set()
        assert go_on.wait(30)
        return chat_prompt(*arguments, **options)

    monkeypatch.setattr(llm, "chat_prompt", slow)
    connection = remote.send(CHAT, {"messages": HELLO, "max_tokens": 1})
    assert entered.wait(30) and remote.call(COMPLETIONS, SHORT).status == 200
    go_on.set()
    assert finish(connection).status == 200


def test_metrics_count_an_answer(remote):
    names = ("prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count")
    remote.wait_until_idle()
    before = list(map(remote.metric, names))
    remote.ok(COMPLETIONS, {"prompt": "abc", "max_tokens": 4, "n": 2, "ignore_eos": True})
    remote.wait_until_idle()
    assert [remote.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 8, 2]
