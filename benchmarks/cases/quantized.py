"""Runs a W8A8 model beside our bfloat16 and llama.cpp's Q8_0: the same prompts and threads, taking turns.

    ascend-llm quantize ibm-granite/granite-3.1-1b-a400m-instruct --out granite-w8a8
    python -m benchmarks quantized granite-w8a8 --json reports/quantized.json

Needs the `bench` extra. llama.cpp runs with flash attention on or off, whichever a trial finds faster.
"""

import argparse
import dataclasses
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from ascend_llm import LLM
from ascend_llm.bench.internals import decoder_of
from ascend_llm.bench.prompts import PromptSource
from ascend_llm.bench.timing import run_batch
from ascend_llm.bench.traffic import step_bytes
from ascend_llm.util.table import table
from benchmarks.measuring import (
    GRANITE,
    MODEL_HELP,
    Report,
    add_rounds,
    add_threads,
    in_turn,
    machine,
    model_name,
    note,
)
from benchmarks.peers import llama_cpp
from benchmarks.peers.contest import WORKLOADS, Score, Timing, Workload
from benchmarks.peers.llama_cpp import Q8_0, Settings

W8A8, BF16, PEER = "W8A8", "bf16", "llama.cpp Q8_0"
DECODE, PREFILL = "decode", "prefill-512"


def held_bytes(value: object) -> int:
    """Of the arrays that a backend really holds, with their padding."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.nbytes
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(held_bytes, value)) if isinstance(value, list | tuple) else 0


class Contest:
    def __init__(self, model: str, options: argparse.Namespace) -> None:
        self.model, self.threads = model, options.threads
        settings = {"backend": "cpu", "dtype": "bfloat16", "lookahead": None, "enable_prefix_caching": False}
        self.llms = {
            side: LLM(source, threads=self.threads, **settings)
            for side, source in ((W8A8, options.quantized), (BF16, model))
        }
        decoders = {side: decoder_of(llm) for side, llm in self.llms.items()}
        self.source = PromptSource(decoders[BF16].config.vocab_size, self.llms[BF16].get_tokenizer())
        self.weight_bytes = {
            side: held_bytes([part.weights for part in (decoder.ends, *decoder.layers)])
            for side, decoder in decoders.items()
        }
        self.step_bytes: dict[str, int | None] = {}
        for llm in self.llms.values():
            run_batch(llm, self.source.take(1, WORKLOADS[PREFILL].length), 3)
        self.settings: dict[str, Settings] = {}
        if not options.no_peer:
            self.driver = llama_cpp.build()
            self.weight_bytes[PEER] = llama_cpp.convert(model, Q8_0).stat().st_size
            self.settings = {name: self._best_settings(name) for name in (DECODE, PREFILL)}

    def run(self, side: str, name: str) -> Timing:
        workload = WORKLOADS[name]
        if side == PEER:
            return self._run_peer(workload, self.settings[name])
        batch = run_batch(self.llms[side], self.source.take(1, workload.length), workload.steps + 1)
        if workload.steps:
            self.step_bytes[side] = step_bytes(self.llms[side], batch)
        return Timing.of(batch)

    def _run_peer(self, workload: Workload, settings: Settings) -> Timing:
        prompts = self.source.take(1, workload.length)
        return llama_cpp.time_run(self.driver, self.model, settings, self.threads, prompts, workload.steps)

    def _best_settings(self, name: str) -> Settings:
        trial, rates = WORKLOADS[name].shortened(), defaultdict(float)
        for flash in (True, False, False, True):  # twice, so that one disturbed run does not decide
            settings = Settings(Q8_0, flash)
            rate = trial.rate(self._run_peer(trial, settings))
            rates[settings] = max(rates[settings], rate)
            note(f"trial for {name}: {settings}: {rate:.1f}")
        return max(rates, key=rates.__getitem__)


def measure(model: str, options: argparse.Namespace) -> Report:
    contest = Contest(model, options)
    scores = {name: Score(WORKLOADS[name], W8A8) for name in (DECODE, PREFILL)}
    for number in range(options.rounds):
        for name, score in scores.items():
            for side in in_turn(list(contest.weight_bytes), number):
                score.add(side, contest.run(side, name))
    bytes_ratio = contest.step_bytes[BF16] / contest.step_bytes[W8A8]
    return {
        "model": model,
        "backend": decoder_of(contest.llms[W8A8]).backend.describe(),
        "rounds": options.rounds,
        "weight_bytes": contest.weight_bytes,  # llama.cpp's is its file, which it maps
        "step_bytes": contest.step_bytes,
        "tokens_per_second": {name: score.rates() for name, score in scores.items()},
        "ratios": {name: score.ratios() for name, score in scores.items()},
        "bytes_ratio": bytes_ratio,
        "share_of_bytes_ratio": scores[DECODE].ratios()[BF16] / bytes_ratio,
        "llama_cpp_settings": {name: settings._asdict() for name, settings in contest.settings.items()},
        "leading_tokens_in_common": scores[DECODE].leading_tokens_in_common(),
    }


def summary(report: Report) -> str:
    weights, read = report["weight_bytes"], report["step_bytes"]
    sides = list(weights)
    rows: list[list[object]] = [
        [Path(report["model"]).name, *sides],
        ["Weights, MB", *(f"{size / 1e6:.0f} ({size / weights[BF16]:.1%})" for size in weights.values())],
        ["Read for a token, MB", *(round(read[side] / 1e6) if side in read else None for side in sides)],
    ]
    for name, rates in report["tokens_per_second"].items():
        rows.append([WORKLOADS[name].title, *(rates[side] for side in sides)])
        rows.append(["  W8A8 over it", None, *(f"{ratio:.2f}x" for ratio in report["ratios"][name].values())])
    return (
        f"{table(rows)}\n"
        f"Decode over bf16 is {report['share_of_bytes_ratio']:.0%} of the ratio of bytes read, "
        f"{report['bytes_ratio']:.2f}."
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("quantized", type=Path, help="a W8A8 folder")
    parser.add_argument("--model", type=model_name, default=GRANITE, help=f"its source: {MODEL_HELP}")
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    add_rounds(parser, 5)
    add_threads(parser)


def run(options: argparse.Namespace) -> Report:
    torch.set_num_threads(options.threads)
    report = measure(options.model, options)
    print(f"{machine(options.threads)}. Tokens a second: median (range).")
    print(summary(report))
    return report
