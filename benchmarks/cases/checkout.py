"""Sets this checkout against another: is it as fast, and does it give the same bits?

    python -m benchmarks checkout ../released --models smollm

The other checkout needs its extension built. Each round starts a fresh process for each side, because a
process can be lucky in where its memory lies. The two then take turns of a fraction of a second, because a
machine's speed drifts. A round gives one ratio for each workload, and the interval comes from their scatter.
Exits 1 if the bits differ, or if a whole interval lies beyond the margin.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ascend_llm.util.table import table
from benchmarks.measuring import (
    DECODE_PROMPTS,
    GRANITE,
    MODEL_HELP,
    ROOT,
    SMOLLM,
    BenchmarkError,
    Report,
    add_parts,
    add_threads,
    at_least,
    in_turn,
    let_threads_rest,
    machine,
    model_name,
    note,
    read_rows,
)

WORKLOADS = {
    "decode": "Decode, one request",
    "prefill": "Prefill of 128",
    "batch": "Decode, 16 requests",
    "lookahead": "Lookahead on an edit",
}
LEAST_TURNS = 2
# Student's t for a 95% interval, by the number of rounds. A number between two of these takes the larger t.
STUDENT_T = {
    2: 12.71,
    3: 4.30,
    4: 3.18,
    5: 2.78,
    6: 2.57,
    7: 2.45,
    8: 2.36,
    10: 2.26,
    12: 2.20,
    16: 2.13,
    30: 2.05,
}


class Turn(NamedTuple):
    tokens: int
    seconds: float


class Worker:
    def __init__(self, checkout: Path, process: subprocess.Popen[str]) -> None:
        self._checkout, self._process = checkout, process

    def ask(self, *command: object) -> Any:
        with contextlib.suppress(BrokenPipeError):  # then there is no answer either
            print(json.dumps(command), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise BenchmarkError(f"The process of {self._checkout} ended with status {self._process.wait()}.")
        return json.loads(answer)


@contextlib.contextmanager
def started(checkout: Path, cache: str) -> Iterator[Worker]:
    command = [sys.executable, ROOT / "benchmarks/checkout_worker.py"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "ASCEND_LLM_CACHE": cache}
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    try:
        yield Worker(checkout, process)
    finally:
        process.communicate()  # the end of its input ends it


def take_turns(workers: list[Worker], workload: str, seconds: float, number: int) -> list[list[Turn]]:
    """Returns pairs of turns: ours, and the same work on the other side."""
    for worker in in_turn(workers, number):
        worker.ask("begin", workload)
        worker.ask("turn")  # a warm-up
    pairs, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(pairs) < LEAST_TURNS:
        turns = {}
        for worker in in_turn(workers, number + len(pairs)):
            let_threads_rest()
            turns[worker] = Turn(*worker.ask("turn"))
        pairs.append([turns[worker] for worker in workers])
    for worker in workers:
        worker.ask("end")
    return pairs


def rates(pairs: list[list[Turn]]) -> list[float]:
    """Each side's tokens a second.

    A stall of the machine hits one turn of a pair. So the tenth of the pairs in which we lost most is
    left out, and to be fair so is the tenth in which we won most.
    """
    ordered = sorted(pairs, key=lambda pair: pair[0].seconds - pair[1].seconds)
    dropped = len(pairs) // 10
    sides = zip(*ordered[dropped : len(pairs) - dropped], strict=True)
    return [sum(turn.tokens for turn in side) / sum(turn.seconds for turn in side) for side in sides]


def judge(rounds: list[list[float]], margin: float) -> Report:
    """rounds: our rate and theirs, in each. The ratio is a geometric mean, with its 95% interval."""
    logs = [math.log(ours / theirs) for ours, theirs in rounds]
    t = STUDENT_T[max(count for count in STUDENT_T if count <= len(logs))]
    middle, reach = statistics.mean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
    low, high = math.exp(middle - reach), math.exp(middle + reach)
    if low >= 1 - margin:
        verdict = "as fast"
    elif high < 1 - margin:
        verdict = "slower"
    else:
        verdict = "undecided"
    return {"ratio": math.exp(middle), "low": low, "high": high, "verdict": verdict, "rates": rounds}


def measure(model: str, options: argparse.Namespace) -> Report:
    settings = {"backend": options.backend, "threads": options.threads}
    rounds, same_bits = {name: [] for name in options.parts}, {}
    for number in range(options.rounds):
        # Lookahead sizes its drafts by step costs that it measures on loading. Through the cache folder
        # both sides use one measurement, whose noise would otherwise pass for a difference between them.
        with (
            tempfile.TemporaryDirectory() as cache,
            started(ROOT, cache) as ours,
            started(options.other.resolve(), cache) as theirs,
        ):
            workers = [ours, theirs]
            for worker in workers:
                worker.ask("ready")  # neither may still be importing while the other measures its step costs
            for worker in in_turn(workers, number):
                backend = worker.ask("load", model, settings, read_rows(DECODE_PROMPTS))
            for name, so_far in rounds.items():
                so_far.append(rates(take_turns(workers, name, options.seconds, number)))
            if number == 0 and backend == "cpu":  # other backends promise no bits
                our_digests, their_digests = (worker.ask("digests") for worker in workers)
                same_bits = {name: our_digests[name] == their_digests[name] for name in rounds}
        ratios = (f"{name} {so_far[-1][0] / so_far[-1][1]:.3f}" for name, so_far in rounds.items())
        note(f"  round {number + 1} of {options.rounds}: {', '.join(ratios)}")
    return {name: judge(rounds[name], options.margin) | {"same_bits": same_bits.get(name)} for name in rounds}


def summary(model: str, results: Report) -> str:
    rows: list[list[object]] = [[Path(model).name, "this", "other", "ratio", "95% interval", "", "same bits"]]
    for name, result in results.items():
        medians = (f"{statistics.median(side):.1f}" for side in zip(*result["rates"], strict=True))
        ratio, interval = f"{result['ratio']:.3f}", f"{result['low']:.3f} to {result['high']:.3f}"
        rows.append([WORKLOADS[name], *medians, ratio, interval, result["verdict"], result["same_bits"]])
    return table(rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("other", type=Path, help="a checkout with its extension built")
    parser.add_argument("--models", type=model_name, nargs="+", default=[SMOLLM, GRANITE], help=MODEL_HELP)
    parser.add_argument("--rounds", type=at_least(2), default=10, help="more of them narrow the interval")
    parser.add_argument("--seconds", type=float, default=2.5, help="for each workload in a round")
    parser.add_argument("--margin", type=float, default=0.03, help="the largest loss that passes")
    parser.add_argument("--backend", default="cpu")
    add_parts(parser, WORKLOADS)
    add_threads(parser)


def run(options: argparse.Namespace) -> Report:
    # An editable install would fill in whatever a checkout lacks, and so be measured in its place.
    for checkout in (options.other, ROOT):
        if not (checkout / f"ascend_llm/_C{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
            raise ValueError(
                f"{checkout} is not a checkout built for this Python. Run its scripts/run --version."
            )
    print(f"{machine(options.threads)}. Tokens a second, and this checkout's over that of {options.other}.")
    models, failures = {}, []
    for model in options.models:
        models[model] = measure(model, options)
        print("\n" + summary(model, models[model]), flush=True)
        for name, result in models[model].items():
            if result["verdict"] == "slower":
                failures.append(f"speed of {name} on {model}")
            if result["same_bits"] is False:
                failures.append(f"bits of {name} on {model}")
    return {
        "machine": machine(options.threads),
        "margin": options.margin,
        "models": models,
        "failed_checks": failures,
    }
