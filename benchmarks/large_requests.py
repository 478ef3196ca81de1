"""A part of the server's benchmark: how long a small request waits beside clients that ask for too much."""

import contextlib
import http.client
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.measuring import MIB, Report, random_prompt
from benchmarks.serving import Served

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]
SMALL = json.dumps({"prompt": "The capital of France is", "max_tokens": 4, "ignore_eos": True}).encode()
PATIENCE_SECONDS = 5  # after which a client hangs up, and sends its request again


def echo(length: int, n: int) -> dict[str, Any]:
    prompt = random_prompt(length, seed=0)["prompt_token_ids"]
    return {"prompt": prompt, "max_tokens": 1, "n": n, "echo": True, "logprobs": 20}


def loads() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each load's name, route and body. First those over a limit, and then those just inside one."""
    tool = {"type": "function", "function": {"name": "f", "parameters": {"enum": [1] * 4_000_000}}}
    empty = {"role": "user", "content": ""}
    yield "echo of 400 ids, n 128", COMPLETIONS, echo(400, 128)
    yield "echo of 8,000 ids, n 128", COMPLETIONS, echo(8000, 128)
    yield "a tool of 4,000,000 values", CHAT, {"messages": HELLO, "tools": [tool]}
    yield "280,000 messages", CHAT, {"messages": [empty] * 280_000}
    yield "700,000 unknown keys", CHAT, {"messages": HELLO} | dict.fromkeys(map(str, range(700_000)), 1)
    yield "8 MB of text", COMPLETIONS, {"prompt": "a b " * 2_000_000}
    yield "24,000 messages", CHAT, {"messages": [empty] * 24_000}
    yield "130,000 unknown keys", CHAT, {"messages": HELLO} | dict.fromkeys(map(str, range(130_000)), 1)
    yield "1,000,000 ids", COMPLETIONS, {"prompt": [1000] * 1_000_000}
    yield "echo of 260 ids, n 128", COMPLETIONS, echo(260, 128)


def request(port: int, path: str, body: bytes | None, patience: float) -> int:
    """Returns the status, or 0 if the client ran out of patience and hung up."""
    deadline = time.perf_counter() + patience
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=patience)) as connection:
        try:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            while response.read1(MIB):
                if time.perf_counter() > deadline:
                    return 0
        except TimeoutError:
            return 0
        return response.status


def measure(served: Served, path: str, body: bytes, clients: int, seconds: float) -> Report:
    process, stop = psutil.Process(served.process.pid), threading.Event()

    def repeat(action: Callable[[], float], pause: float) -> list[float]:
        results = [action()]
        while not stop.wait(pause):
            results.append(action())
        return results

    def wait_for(path: str, body: bytes | None) -> float:
        start = time.perf_counter()
        status = request(served.port, path, body, patience=600)
        return time.perf_counter() - start if status == 200 else float("inf")

    with ThreadPoolExecutor(clients + 3) as pool:
        try:
            large = [
                pool.submit(repeat, lambda: request(served.port, path, body, PATIENCE_SECONDS), 0.5)
                for _ in range(clients)
            ]
            small = pool.submit(repeat, lambda: wait_for(COMPLETIONS, SMALL), 0.1)
            health = pool.submit(repeat, lambda: wait_for("/health", None), 0.05)
            resident = pool.submit(repeat, lambda: process.memory_info().rss, 0.01)
            time.sleep(seconds)
        finally:
            stop.set()
    return {
        "statuses": Counter(status or "left" for client in large for status in client.result()),
        "small_seconds": round(max(small.result()), 2),
        "health_seconds": round(max(health.result()), 2),
        "resident_mib": round(max(resident.result()) / MIB),
    }


def measure_all(served: Served, clients: int, seconds: float) -> Report:
    """The worst waits under each load, and how far the process has grown since before the first."""
    request(served.port, COMPLETIONS, SMALL, patience=600)
    start_mib, results = round(psutil.Process(served.process.pid).memory_info().rss / MIB), {}
    for name, path, body in loads():
        result = measure(served, path, json.dumps(body, separators=(",", ":")).encode(), clients, seconds)
        result["growth_mib"] = result.pop("resident_mib") - start_mib
        print(f"{name}: {json.dumps(result)}", flush=True)
        results[name] = result
    return results
