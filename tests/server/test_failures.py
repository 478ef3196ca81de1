"""Failures and the end of a server. Each test has one of its own."""

import signal
import time

import pytest

from ascend_llm import DeviceError, SamplingParams
from ascend_llm.api.llm import engine_of
from ascend_llm.backends.sampling import NOT_FINITE
from ascend_llm.engine.detokenizer import OutputText
from tests.engine.checks import assert_idle
from tests.insides import loop_of
from tests.server.harness import COMPLETIONS, ENDLESS, before_each_step, finish, refusal, running, wait_for

POISON = 200


def held_choices(remote):
    return remote.metric("num_requests_running") + remote.metric("num_requests_waiting")


def fail_the_step(monkeypatch, llm):
    def check(segments):
        if any(list(segment.tokens) == [POISON] * 3 for segment in segments):
            raise MemoryError("too large")

    before_each_step(monkeypatch, llm, check)


def fail_the_text(monkeypatch, llm):
    add = OutputText.add
    monkeypatch.setattr(OutputText, "add", lambda self, token: 1 / 0 if self._stops else add(self, token))


def fail_the_logits(monkeypatch, llm):
    accept = loop_of(llm)._accept

    def poisoned(completion, count, sampled, rows):
        if completion.params.stop:
            sampled.tokens[rows[0]] = NOT_FINITE
        accept(completion, count, sampled, rows)

    monkeypatch.setattr(loop_of(llm), "_accept", poisoned)


@pytest.mark.parametrize("plant", [fail_the_step, fail_the_text, fail_the_logits])
def test_one_requests_failure_leaves_the_others_their_answers(llm, library, gate, monkeypatch, plant):
    sampling = {"max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True}
    expected = [result.outputs[0].text for result in library.generate(["a", "b"], SamplingParams(**sampling))]
    plant(monkeypatch, llm)
    bad = {"prompt": [POISON] * 3, "stop": "never"}
    with running(llm) as remote:
        connections = []
        for body in ({"prompt": "a", **sampling}, bad, {"prompt": "b", **sampling}, bad | {"stream": True}):
            connections.append(remote.send(COMPLETIONS, body))
            wait_for(lambda: held_choices(remote) == len(connections))
        gate.set()
        first, failed, second, failed_stream = map(finish, connections)
        assert [each.data["choices"][0]["text"] for each in (first, second)] == expected
        assert refusal(failed) == (500, None)
        assert failed_stream.data[-1]["error"]["code"] == "generation_failed"
        assert remote.call("/health").status == 200
        batch_sizes = []
        before_each_step(monkeypatch, llm, lambda segments: batch_sizes.append(len(segments)))
        remote.ok(COMPLETIONS, {"prompt": "a", "n": 4, "max_tokens": 1})
        assert batch_sizes == [4]  # the batch has its full size again
    assert_idle(llm)


@pytest.mark.parametrize(
    "error", [DeviceError("The card is gone."), RuntimeError("The card is gone.")], ids=repr
)
def test_a_dead_engine_fails_health_and_the_open_requests(llm, gate, monkeypatch, error):
    def fail(segments):
        gate.wait(60)
        raise error

    before_each_step(monkeypatch, llm, fail)
    with running(llm) as remote:
        whole, stream = (remote.send(COMPLETIONS, ENDLESS | {"stream": own}) for own in (False, True))
        wait_for(lambda: held_choices(remote) == 2)
        gate.set()
        assert refusal(finish(whole)) == (503, None)
        assert "The card is gone." in finish(stream).data[-1]["error"]["message"]
        assert remote.call("/health").status == remote.call(COMPLETIONS, ENDLESS).status == 503
        assert remote.metric("engine_up") == 0 and remote.server.engine.is_dead
    assert_idle(llm)


def test_an_idle_engine_runs_no_steps(llm, monkeypatch):
    with running(llm) as remote:
        remote.ok(COMPLETIONS, {"prompt": "a"})
        calls = []
        monkeypatch.setattr(engine_of(llm), "advance", lambda: calls.append(1))
        time.sleep(0.1)
        assert remote.call("/health").status == 200 and not calls


def test_a_drain_finishes_open_requests_and_takes_no_new_ones(llm, gate):
    with running(llm) as remote:
        connection = remote.send(COMPLETIONS, ENDLESS | {"max_tokens": 5})
        wait_for(lambda: remote.metric("queue_places_taken"))
        remote.server.handle_exit(signal.SIGTERM, None)
        wait_for(lambda: remote.listener.fileno() < 0)
        gate.set()
        assert finish(connection).data["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(("seconds", "signals"), [(0.1, 1), (600, 2)], ids=["time is up", "second signal"])
def test_a_drain_that_is_cut_short_tells_the_open_requests(llm, gate, seconds, signals):
    gate.set()
    with running(llm, drain_timeout=seconds) as remote:
        whole, stream = (remote.send(COMPLETIONS, ENDLESS | {"stream": own}) for own in (False, True))
        stalled = remote.send(COMPLETIONS, b"{", {"Content-Length": "9"})
        wait_for(
            lambda: remote.metric("num_requests_running") == 2 and remote.metric("queue_places_taken") == 3
        )
        for _ in range(signals):
            remote.server.handle_exit(signal.SIGTERM, None)
        assert refusal(finish(whole)) == (503, None)
        assert "shutting down" in finish(stream).data[-1]["error"]["message"]
        with pytest.raises(ConnectionError):
            finish(stalled)
    assert_idle(llm)
