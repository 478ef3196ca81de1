"""A real server on loopback, in this process, so that tests can steer its engine."""

import contextlib
import http.client
import json
import threading
import time

import openai

from ascend_llm.server.lifecycle import Server
from ascend_llm.server.listening import listen
from ascend_llm.server.settings import Settings
from tests.insides import executor_of

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


class Remote:
    def __init__(self, port, key=None):
        self.port, self.headers = port, {"Authorization": f"Bearer {key}"} if key else {}

    def send(self, path, body=None, headers=None):
        """Returns the connection, with the response not yet read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self.headers | (headers or {}))
        return connection

    def call(self, path, body=None, headers=None):
        return finish(self.send(path, body, headers))

    def ok(self, path, body=None):
        response = self.call(path, body)
        assert response.status == 200, response.data
        return response.data

    def metric(self, name):
        lines = self.ok("/metrics").splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"ascend_llm_{name} ")), 0)

    def wait_until_idle(self):
        names = (
            "queue_places_taken",
            "queue_bytes",
            "num_requests_running",
            "num_requests_waiting",
            "kv_cache_usage_perc",
        )
        wait_for(lambda: not any(map(self.metric, names)))


def finish(connection):
    """The response, with `data`: its JSON, a stream's chunks, or its text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.data = text = response.read().decode()
    if "event-stream" in response.headers["content-type"]:
        *events, done, rest = text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        response.data = [json.loads(event.partition("data: ")[2]) for event in events]
    elif "json" in response.headers["content-type"]:
        response.data = json.loads(text)
    return response


def refusal(response):
    assert set(response.data["error"]) == {"message", "type", "param", "code"}
    return response.status, response.data["error"]["param"]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def running(llm, served_model_name="tiny", **options):
    settings = Settings(served_model_name, **options)
    listener, server = listen("127.0.0.1", 0, settings.client_timeout), Server(llm, settings)
    remote = Remote(listener.getsockname()[1], settings.api_key)
    remote.server, remote.listener = server, listener
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield remote
    finally:
        server.should_exit = True
        thread.join(60)
    assert not thread.is_alive()


def client_of(remote):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{remote.port}/v1", api_key="none", max_retries=0)


def before_each_step(monkeypatch, llm, action):
    """`action` gets the step's segments."""
    executor = executor_of(llm)
    submit = executor.submit

    def steered(plan):
        if plan.segments:
            action(plan.segments)
        return submit(plan)

    monkeypatch.setattr(executor, "submit", steered)
