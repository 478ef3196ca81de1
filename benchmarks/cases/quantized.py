"""Runs a W8A8 model beside our bfloat16 and llama.cpp's Q8_0: the same prompts and threads, taking turns.

    ascend-llm quantize ibm-granite/granite-3.1-1b-a400m-instruct --out granite-w8a8
    python scripts/benchmark_quantized.py granite-w8a8 --json reports/quantized.json

Needs the `bench` extra. llama.cpp runs with flash attention on or off, whichever a trial finds faster.
"""

import argparse
import dataclasses
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import llama_cpp_peer
import numpy as np
import torch
from benchmark_peers import CASES, MODELS, TRIAL_STEPS, leading_in_common, note
from llama_cpp_peer import Q8_0, PeerError, Settings

from ascend_llm import LLM
from ascend_llm.bench.internals import decoder_of
from ascend_llm.bench.prompts import PromptSource
from ascend_llm.bench.report import table
from ascend_llm.bench.results import Spread
from ascend_llm.bench.timing import run_batch
from ascend_llm.bench.traffic import step_bytes
from ascend_llm.errors import check_integer
from ascend_llm.util import host
from ascend_llm.util.files import check_writable, write_whole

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
            run_batch(llm, self.source.take(1, CASES[PREFILL].length), 3)
        self.settings: dict[str, Settings] = {}
        if not options.no_peer:
            self.driver = llama_cpp_peer.build()
            self.weight_bytes[PEER] = llama_cpp_peer.convert(model, Q8_0).stat().st_size
            self.settings = {name: self._best_settings(name) for name in (DECODE, PREFILL)}

    def run(self, side: str, name: str) -> dict[str, Any]:
        case = CASES[name]
        if side == PEER:
            return self._run_peer(name, self.settings[name], case.steps)
        run = run_batch(self.llms[side], self.source.take(1, case.length), case.steps + 1)
        if case.steps:
            self.step_bytes[side] = step_bytes(self.llms[side], run)
        metrics = run.results[0].metrics
        return {
            "prefill_seconds": metrics.first_token_seconds,
            "decode_seconds": metrics.decode_seconds,
            "tokens": run.results[0].outputs[0].token_ids,
        }

    def _run_peer(self, name: str, settings: Settings, steps: int) -> dict[str, Any]:
        prompts = self.source.take(1, CASES[name].length)
        return llama_cpp_peer.time_run(self.driver, self.model, settings, self.threads, prompts, steps)

    def _best_settings(self, name: str) -> Settings:
        case, rates = CASES[name], defaultdict(float)
        for flash in (True, False, False, True):  # twice, so that one disturbed run does not decide
            settings = Settings(Q8_0, flash)
            rate = case.rate(self._run_peer(name, settings, min(case.steps, TRIAL_STEPS)))
            rates[settings] = max(rates[settings], rate)
            note(f"trial for {name}: {settings}: {rate:.1f}")
        return max(rates, key=rates.__getitem__)


def measure(model: str, options: argparse.Namespace) -> dict[str, Any]:
    contest = Contest(model, options)
    sides, tokens = list(contest.weight_bytes), {}
    rates: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in (DECODE, PREFILL)}
    for turn in range(options.rounds):
        for name, by_side in rates.items():
            for side in sides[:: -1 if turn % 2 else 1]:
                run = contest.run(side, name)
                by_side[side].append(CASES[name].rate(run))
                tokens[name, side] = run["tokens"]
                note(f"round {turn + 1}, {name}, {side}: {by_side[side][-1]:.1f}")
    spreads = {name: {side: Spread.of(rates[name][side]) for side in sides} for name in rates}
    ratios = {
        name: {side: each[W8A8].median / each[side].median for side in sides[1:]}
        for name, each in spreads.items()
    }
    bytes_ratio = contest.step_bytes[BF16] / contest.step_bytes[W8A8]
    return {
        "version": 1,
        "model": model,
        "backend": decoder_of(contest.llms[W8A8]).backend.describe(),
        "rounds": options.rounds,
        "weight_bytes": contest.weight_bytes,  # llama.cpp's is its file, which it maps
        "step_bytes": contest.step_bytes,
        "tokens_per_second": {
            name: {side: dataclasses.asdict(spread) for side, spread in each.items()}
            for name, each in spreads.items()
        },
        "ratios": ratios,
        "bytes_ratio": bytes_ratio,
        "share_of_bytes_ratio": ratios[DECODE][BF16] / bytes_ratio,
        "llama_cpp_settings": {name: settings._asdict() for name, settings in contest.settings.items()},
        # Evidence that all sides ran the same model. Rounding parts them sooner or later.
        "leading_tokens_in_common": {
            side: leading_in_common(tokens[DECODE, W8A8], tokens[DECODE, side]) for side in sides[1:]
        },
    }


def summary(report: dict[str, Any]) -> str:
    weights, read, backend = report["weight_bytes"], report["step_bytes"], report["backend"]
    sides = list(weights)
    rows: list[list[object]] = [
        [Path(report["model"]).name, *sides],
        ["Weights, MB", *(f"{size / 1e6:.0f} ({size / weights[BF16]:.1%})" for size in weights.values())],
        ["Read for a token, MB", *(round(read[side] / 1e6) if side in read else None for side in sides)],
    ]
    for name, rates in report["tokens_per_second"].items():
        rows.append([CASES[name].title, *(Spread(**rates[side]) for side in sides)])
        rows.append(["  W8A8 over it", None, *(f"{ratio:.2f}x" for ratio in report["ratios"][name].values())])
    return (
        f"{backend['chip']}, {backend['instruction_set']}, {backend['threads']} threads. "
        f"Tokens a second: median (range).\n{table(rows)}\n"
        f"Decode over bf16 is {report['share_of_bytes_ratio']:.0%} of the ratio of bytes read, "
        f"{report['bytes_ratio']:.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("quantized", type=Path, help="a W8A8 folder")
    parser.add_argument(
        "--model", default="granite", help="its source: granite, smollm, a folder or a hub name"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    check_integer("--rounds", options.rounds, 1)
    torch.set_num_threads(check_integer("--threads", options.threads, 1))
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        check_writable(options.json)
    report = measure(MODELS.get(options.model, options.model), options)
    print(summary(report))
    if options.json:
        write_whole(options.json, json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (PeerError, ValueError) as error:
        note(f"error: {error}")
        sys.exit(1 if isinstance(error, PeerError) else 2)
