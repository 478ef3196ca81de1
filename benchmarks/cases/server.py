"""Soaks the server with many clients, some of which leave or send bad bodies. Exits 1 on a failed check.

Each good answer must equal LLM.generate's, all pages must come back, and memory must stay flat. Throughput is
LLM.generate's time for the same requests over the server's. The clients run on the same cores as the server.

The part `large` times a small request and /health beside clients that ask for too much, or nearly so.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from ascend_llm import LLM, SamplingParams
from benchmarks import large_requests
from benchmarks.measuring import (
    MIB,
    MODEL_HELP,
    SMOLLM,
    Report,
    add_parts,
    at_least,
    failed,
    machine,
    model_name,
)
from benchmarks.serving import Served, serve

WORDS = "the a river stone café 天气 why blue seven old engine garden runs under quiet map of and is".split()  # noqa: SIM905
BODY_LIMIT = 1 << 16
BAD_BODIES = [
    (400, b'{"prompt": "cut off'),
    (400, b"\xff\xfe\xfd"),
    (400, b"[" * 5000),
    (400, b'{"prompt": "\\ud800"}'),
    (400, b'{"prompt": [1, 99999999]}'),
    (400, b'{"prompt": "a", "temperature": -1}'),
    (400, b'{"prompt": "a", "logit_bias": {"5": 1000}}'),
    (404, b'{"prompt": "a", "model": "another"}'),
    (413, b" " * (BODY_LIMIT + 1)),
]
MEMORY_SLACK_MIB = 16  # for the allocator's arenas
LARGE_CLIENTS = 6
MOST_WAIT_SECONDS, MOST_GROWTH_MIB = 1, 500e6 / MIB  # beside them


@dataclass
class Request:
    kind: str  # "good", "leaves" or "bad"
    path: str = "/v1/completions"
    raw: bytes = b""
    expected_status: int = 200
    text: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)
    streams: bool = False
    patience: int = 0  # chunks that it reads before it leaves, or tens of milliseconds if it does not stream
    status: int = 0
    chunks: list[bytes] = field(default_factory=list)

    @property
    def is_chat(self) -> bool:
        return "chat" in self.path


def make_request(rng: random.Random, max_tokens: int) -> Request:
    (kind,) = rng.choices(["good", "leaves", "bad"], [88, 6, 6])
    if kind == "bad":
        status, raw = rng.choice(BAD_BODIES)
        return Request(kind, raw=raw, expected_status=status)
    text, streams = " ".join(rng.choices(WORDS, k=rng.randint(2, 8))), rng.random() < 0.5
    sampling = {
        "max_tokens": rng.randint(max_tokens // 4 + 1, max_tokens),
        "temperature": rng.choice([0, 0.8]),
        "seed": rng.getrandbits(32),
        "n": rng.choices([1, 2], [19, 1])[0],
        "stop": rng.choices([[], [". "]], [4, 1])[0],
        # Given, so that the model's own defaults do not matter.
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
    }
    if kind == "leaves":  # it would run on for long if it were not cancelled
        sampling |= {"max_tokens": 500, "ignore_eos": True, "stop": [], "n": 1}
    body = sampling | {"stream": streams, "stream_options": {"include_usage": True}}
    if rng.random() < 0.25:
        path, body = "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    else:
        path, body = "/v1/completions", body | {"prompt": text}
    return Request(kind, path, json.dumps(body).encode(), 200, text, sampling, streams, rng.randint(1, 6))


async def exchange(request: Request, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Plain sockets, and no parsing yet: what a client library spends would be taken from the server."""
    head = f"POST {request.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(request.raw)}\r\n\r\n"
    writer.write(head.encode() + request.raw)
    leaves = request.kind == "leaves"
    if leaves and not request.streams:
        await asyncio.sleep(request.patience / 100)
        return
    headers = (await reader.readuntil(b"\r\n\r\n")).lower()
    request.status = int(headers.split()[1])
    if length := headers.partition(b"content-length:")[2]:
        request.chunks.append(await reader.readexactly(int(length.split()[0])))
        return
    while not (leaves and len(request.chunks) == request.patience):
        size = int(await reader.readline(), 16)
        request.chunks.append((await reader.readexactly(size + 2))[:size])
        if not size:
            break


async def run_clients(served: Served, requests: list[Request], clients: int) -> list[float]:
    """Returns the server's resident MiB at each tenth of the requests."""
    process, memory = psutil.Process(served.process.pid), []

    def hand_out() -> Iterator[Request]:
        for number, request in enumerate(requests, 1):
            if number * 10 // len(requests) > len(memory):
                memory.append(round(process.memory_info().rss / MIB, 1))
            yield request

    async def client(work: Iterator[Request]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
        for request in work:
            await exchange(request, reader, writer)
            if request.kind == "leaves":
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
        writer.close()

    work = hand_out()
    await asyncio.gather(*(client(work) for _ in range(clients)))
    return memory


def read_answer(request: Request) -> tuple[list[tuple[str, str]], int]:
    """Each choice's text and finish reason, and the number of tokens."""
    data = b"".join(request.chunks)
    parts = [line[len("data: ") :] for line in data.split(b"\n\n")[:-2]] if request.streams else [data]
    texts, reasons, usage = [""] * request.sampling["n"], [""] * request.sampling["n"], {}
    for part in map(json.loads, parts):
        usage = part.get("usage") or usage
        for choice in part.get("choices", ()):
            message = choice.get("delta") or choice.get("message") or {}
            texts[choice["index"]] += choice.get("text") or message.get("content") or ""
            reasons[choice["index"]] += choice["finish_reason"] or ""
    return list(zip(texts, reasons, strict=True)), usage.get("completion_tokens", 0)


def generate(llm: LLM, requests: list[Request]) -> tuple[int, int, float]:
    """Returns the number of wrong answers, the tokens made and the seconds taken.

    A stream that was left counts as far as it was read. All else spent on those that left counts as lost.
    """
    work = [each for each in requests if each.kind == "good" or (each.kind == "leaves" and each.streams)]
    start = time.perf_counter()
    results = llm.generate(
        [llm.chat_prompt([{"role": "user", "content": r.text}]) if r.is_chat else r.text for r in work],
        [
            SamplingParams(**r.sampling | ({"max_tokens": r.patience} if r.kind == "leaves" else {}))
            for r in work
        ],
    )
    seconds, wrong, tokens = time.perf_counter() - start, 0, 0
    for request, result in zip(work, results, strict=True):
        count = sum(len(output.token_ids) for output in result.outputs)
        tokens += count
        if request.kind == "good":
            wrong += read_answer(request) != ([(o.text, o.finish_reason) for o in result.outputs], count)
    return wrong, tokens, seconds


def held_after_rest(served: Served) -> dict[str, float]:
    """The last clients that left are cancelled at the end of a step."""
    names = (
        "kv_cache_usage_perc",
        "num_requests_running",
        "num_requests_waiting",
        "queue_places_taken",
        "queue_bytes",
    )
    for _ in range(20):
        metrics = served.metrics()
        if not (held := {name: metrics[name] for name in names if metrics[name]}):
            break
        time.sleep(0.1)
    return held


def soak(options: argparse.Namespace) -> Report:
    rng = random.Random(options.seed)
    requests = [make_request(rng, options.max_tokens) for _ in range(options.requests)]
    threads = ["--threads", options.threads] if options.threads else []
    with serve(options.model, "--backend", "cpu", "--max-body-bytes", BODY_LIMIT, *threads) as served:
        start = time.perf_counter()
        memory = asyncio.run(run_clients(served, requests, options.clients))
        server_seconds = time.perf_counter() - start
        held, server_tokens = held_after_rest(served), served.metrics()["generation_tokens_total"]
        served.process.terminate()
        exit_code = served.process.wait(60)
        errors = [line for line in served.log.read_text().splitlines() if line.startswith("error")]
    with LLM(options.model, backend="cpu", threads=options.threads) as llm:
        wrong, tokens, generate_seconds = generate(llm, requests)

    # SmolLM2 takes 1,200 requests to fill the prefix cache, so the last three tenths are what counts.
    growth, ratio = max(memory[6:]) - memory[6], generate_seconds / server_seconds
    checks = {
        "answers": not wrong,
        "statuses": all(each.status == each.expected_status for each in requests if each.kind != "leaves"),
        "pages_came_back": not held,
        "memory_flat": growth <= MEMORY_SLACK_MIB,
        "clean_exit": exit_code == 0 and not errors,
        "throughput": ratio >= options.least_ratio,
    }
    return {
        "clients": options.clients,
        "requests": Counter(request.kind for request in requests),
        "wrong_answers": wrong,
        "still_held": held,
        "logged_errors": errors,
        "resident_mib": memory,
        "tokens": {"server": int(server_tokens), "generate": tokens},
        "seconds": {"server": round(server_seconds, 2), "generate": round(generate_seconds, 2)},
        "throughput_ratio": round(ratio, 3),
        "failed_checks": failed(checks),
    }


def beside_large_requests(options: argparse.Namespace) -> Report:
    threads = ["--threads", options.threads] if options.threads else []
    with serve(options.model, "--backend", "cpu", *threads) as served:
        loads = large_requests.measure_all(served, LARGE_CLIENTS, options.seconds)
    checks = {
        "small_request_wait": all(load["small_seconds"] < MOST_WAIT_SECONDS for load in loads.values()),
        "health_wait": all(load["health_seconds"] < MOST_WAIT_SECONDS for load in loads.values()),
        "growth": all(load["growth_mib"] < MOST_GROWTH_MIB for load in loads.values()),
    }
    return {"large_requests": loads, "failed_checks": failed(checks)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=model_name, default=SMOLLM, help=MODEL_HELP)
    parser.add_argument("--clients", type=at_least(1), default=64)
    parser.add_argument(
        "--requests", type=at_least(10), default=2000, help="with too few, memory is still growing"
    )
    parser.add_argument("--max-tokens", type=at_least(1), default=20, help="of the longest answer")
    parser.add_argument("--least-ratio", type=float, default=0.9)
    parser.add_argument("--threads", type=at_least(1))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=8, help="for each load of the part `large`")
    add_parts(parser, ["soak", "large"])


def run(options: argparse.Namespace) -> Report:
    report: Report = {"machine": machine(options.threads), "model": options.model, "failed_checks": []}
    if "soak" in options.parts:
        report |= soak(options)
    for name, value in report.items():
        print(f"{name}: {json.dumps(value)}")
    if "large" in options.parts:
        large = beside_large_requests(options)
        report |= large | {"failed_checks": report["failed_checks"] + large["failed_checks"]}
    return report
