"""Runs ascend-llm beside llama.cpp and transformers: the same prompts and threads, taking turns.

    python scripts/benchmark_peers.py --json reports/peers.json --chart reports/peers.svg
    python scripts/benchmark_peers.py --models smollm --cases decode --peers llama.cpp

Needs the `bench` extra. The first run builds llama.cpp and tries its settings; both are kept in .peers/.
"""

import argparse
import dataclasses
import importlib.metadata
import itertools
import json
import operator
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp_peer
import torch
import transformers_peer
from llama_cpp_peer import FORMATS, PEERS, PeerError, Settings
from measuring import GRANITE, SMOLLM

from ascend_llm import _C, LLM
from ascend_llm.bench.bandwidth import measure_bandwidth
from ascend_llm.bench.internals import decoder_of
from ascend_llm.bench.prompts import PromptSource
from ascend_llm.bench.report import table
from ascend_llm.bench.results import Spread
from ascend_llm.bench.timing import run_batch
from ascend_llm.bench.traffic import step_bytes
from ascend_llm.errors import check_integer
from ascend_llm.util import host
from ascend_llm.util.files import check_writable, write_whole

OURS, LLAMA_CPP, TRANSFORMERS = "ascend-llm", "llama.cpp", "transformers"
MODELS = {"granite": GRANITE, "smollm": SMOLLM}
LONG = 4096
TRIAL_STEPS = 16
TRANSFORMERS_DECODE_SECONDS = 4
AVX2_ONLY = {
    host.INSTRUCTION_SET_VARIABLE: "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


class Case(NamedTuple):
    title: str
    batch: int
    length: int
    steps: int  # 0 times the prefill

    def rate(self, run: dict[str, Any]) -> float:
        if self.steps:
            return float(self.batch * (len(run["tokens"]) - 1) / run["decode_seconds"])
        return float(self.batch * self.length / run["prefill_seconds"])


CASES = {
    "decode": Case("Decode, one request", 1, 16, 64),
    "decode-4096": Case("Decode after 4,096 tokens", 1, LONG, 32),
    "decode-16": Case("Decode, 16 requests", 16, 16, 32),
    "prefill-512": Case("Prefill of 512", 1, 512, 0),
    "prefill-4096": Case("Prefill of 4,096", 1, LONG, 0),
}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def leading_in_common(ours: list[int], theirs: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, ours, theirs)))


class Contest:
    """One model, loaded by each side."""

    def __init__(self, model: str, options: argparse.Namespace) -> None:
        self.model, self.options = model, options
        cases = [CASES[name] for name in options.cases]
        self.llm = LLM(
            model,
            backend="cpu",
            dtype=options.dtype,
            threads=options.threads,
            lookahead=None,
            # When no prefill is timed, later rounds need not repeat it.
            enable_prefix_caching=all(case.steps for case in cases),
        )
        self.source = PromptSource(decoder_of(self.llm).config.vocab_size, self.llm.get_tokenizer())
        self.step_bytes: dict[Case, int | None] = {}
        self.settings: dict[Case, Settings] = {}
        for case in cases:
            run_batch(self.llm, self.source.take(case.batch, min(case.length, 512)), 3)
        if LLAMA_CPP in options.peers:
            self.driver = llama_cpp_peer.build(options.avx2)
            # Backwards, so that the long prefill leaves its KV cache for the long decode.
            self.settings = {
                CASES[name]: self._best_settings(name)
                for name in reversed(options.cases)
                if LLAMA_CPP in self.sides(name)
            }
        if any(TRANSFORMERS in self.sides(name) for name in options.cases):
            from transformers import AutoModelForCausalLM

            self.transformers = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
            transformers_peer.time_run(self.transformers, self.source.take(1, 16), 2)

    def sides(self, name: str) -> list[str]:
        return [OURS, *(peer for peer in self.options.peers if f"{peer}:{name}" not in self.options.skip)]

    def run(self, side: str, case: Case) -> dict[str, Any]:
        prompts = self.source.take(case.batch, case.length)
        if side == LLAMA_CPP:
            return self._run_llama_cpp(case, self.settings[case])
        if side == TRANSFORMERS:
            return transformers_peer.time_run(
                self.transformers, prompts, case.steps, TRANSFORMERS_DECODE_SECONDS
            )
        run = run_batch(self.llm, prompts, case.steps + 1)
        if case.steps and case not in self.step_bytes:
            self.step_bytes[case] = step_bytes(self.llm, run)
        last = run.results[-1].metrics
        tokens = run.results[0].outputs[0].token_ids[: case.steps + 1]
        return {
            "prefill_seconds": last.first_token_seconds,
            "decode_seconds": last.decode_seconds,
            "tokens": tokens,
        }

    def _run_llama_cpp(self, case: Case, settings: Settings) -> dict[str, Any]:
        prompts, long = self.source.take(case.batch, case.length), case.length == LONG
        return llama_cpp_peer.time_run(
            self.driver,
            self.model,
            settings,
            self.options.threads,
            prompts,
            case.steps,
            keep_cache=long,
            reuse_cache=long and case.steps > 0,
        )

    def _best_settings(self, name: str) -> Settings:
        file, case = PEERS / "settings.json", CASES[name]
        machine = f"{llama_cpp_peer.cpu_kind()}, {self.driver.parent.name}, {self.options.threads} threads"
        key = f"{machine}, {self.model}, {name}"
        if known := (json.loads(file.read_text()) if file.exists() else {}).get(key):
            return Settings(*known)
        # The format decides the matmuls' speed, whatever the length, so a short prefill settles it.
        formats = [self._best_settings("prefill-512").format] if name == "prefill-4096" else FORMATS
        unified = (False, True) if case.batch > 1 else (False,)
        trial, rates = case._replace(steps=min(case.steps, TRIAL_STEPS)), {}
        for settings in itertools.starmap(Settings, itertools.product(formats, (True, False), unified)):
            rates[settings] = trial.rate(self._run_llama_cpp(trial, settings))
            note(f"  trial for {name}: {settings}: {rates[settings]:.1f}")
        finalists = sorted(rates, key=rates.__getitem__)[-2:]
        if name != "prefill-4096":  # one disturbed run must not rule out the best
            for settings in finalists:
                rates[settings] = max(rates[settings], trial.rate(self._run_llama_cpp(trial, settings)))
        best = max(finalists, key=rates.__getitem__)
        known = json.loads(file.read_text()) if file.exists() else {}
        write_whole(file, json.dumps(known | {key: best}, indent=1))
        return best


def measure(model: str, options: argparse.Namespace) -> dict[str, Any]:
    note(model)
    contest = Contest(model, options)
    rates: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    tokens, bandwidth = {}, 0.0
    for turn in range(options.rounds):
        long_runs = {}
        for name in options.cases:
            case, sides = CASES[name], contest.sides(name)
            for side in sides[:: -1 if turn % 2 else 1]:
                # The long decode's own prefill serves, except that llama.cpp loaded a kept cache for it.
                shared = case.length == LONG and side != LLAMA_CPP
                run = long_runs[side] if shared and side in long_runs else contest.run(side, case)
                if shared:
                    long_runs[side] = run
                rates[name][side].append(case.rate(run))
                tokens[name, side] = run["tokens"]
                note(f"  round {turn + 1}, {name}, {side}: {case.rate(run):.1f}")
        if contest.step_bytes:
            bandwidth = max(bandwidth, measure_bandwidth(decoder_of(contest.llm).backend).bytes_per_second)
    contest.llm.close()

    results = {}
    for name in options.cases:
        case, sides = CASES[name], contest.sides(name)
        spreads = {side: Spread.of(rates[name][side]) for side in sides}
        ours, read = spreads[OURS].median, contest.step_bytes.get(case)
        results[name] = {
            **case._asdict(),
            "tokens_per_second": {side: dataclasses.asdict(spread) for side, spread in spreads.items()},
            "ratios": {side: ours / spreads[side].median for side in sides[1:]},
            "step_bytes": read,
            "read_bandwidth": bandwidth if read else None,
            "bandwidth_share": read * ours / case.batch / bandwidth if read else None,
            "llama_cpp_settings": contest.settings[case]._asdict() if case in contest.settings else None,
            # Evidence that all sides ran the same model. Rounding parts them sooner or later.
            "leading_tokens_in_common": {
                side: leading_in_common(tokens[name, OURS], tokens[name, side]) for side in sides[1:]
            },
        }
    return results


def summary(model: str, results: dict[str, Any], peers: list[str]) -> str:
    rows: list[list[object]] = [[Path(model).name, OURS, "of bandwidth"]]
    rows[0] += [title for peer in peers for title in (peer, "ratio")]
    for case in results.values():
        rates = {side: Spread(**rate) for side, rate in case["tokens_per_second"].items()}
        share = (
            case["bandwidth_share"]
            and f"{case['bandwidth_share']:.0%} of {case['read_bandwidth'] / 1e9:.1f} GB/s"
        )
        rows.append([case["title"], rates[OURS], share])
        for peer in peers:
            rows[-1] += [rates[peer], f"{case['ratios'][peer]:.2f}x"] if peer in rates else [None, None]
    return table(rows)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    peers = [LLAMA_CPP, TRANSFORMERS]
    parser.add_argument(
        "--models", nargs="+", default=list(MODELS), help="granite, smollm, folders or hub names"
    )
    parser.add_argument("--peers", nargs="*", default=peers, choices=peers)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument(
        "--skip",
        nargs="*",
        choices=[f"{peer}:{name}" for peer in peers for name in CASES],
        metavar="PEER:CASE",
        help="by default, transformers' 4,096-token cases on a CPU without bfloat16 instructions",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"], help="of our weights")
    parser.add_argument("--avx2", action="store_true", help="hold all sides to AVX2")
    parser.add_argument("--new-trials", action="store_true", help="forget llama.cpp's best settings")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--chart", type=Path, help="draw them here, as SVG or PNG")
    options = parser.parse_args()
    options.cases = [name for name in CASES if name in options.cases]
    options.peers = [peer for peer in peers if peer in options.peers]
    return options


def main() -> None:
    options = parse_options()
    if options.avx2 and not AVX2_ONLY.items() <= os.environ.items():  # torch reads these as it loads
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2_ONLY)
    check_integer("--rounds", options.rounds, 1)
    torch.set_num_threads(check_integer("--threads", options.threads, 1))
    for path in filter(None, (options.json, options.chart)):
        path.parent.mkdir(parents=True, exist_ok=True)
        check_writable(path)
    if options.chart:
        import peers_chart  # before the work, in case matplotlib is missing
    if options.new_trials:
        (PEERS / "settings.json").unlink(missing_ok=True)
    instruction_set = os.environ.get(host.INSTRUCTION_SET_VARIABLE) or _C.instruction_sets()[0]
    if options.skip is None:
        slow = [f"{TRANSFORMERS}:{name}" for name, case in CASES.items() if case.length == LONG]
        options.skip = [] if "bf16" in instruction_set else slow

    packages = [OURS, "torch", *([TRANSFORMERS] if TRANSFORMERS in options.peers else [])]
    report: dict[str, Any] = {
        "version": 1,
        "cpu": host.cpu_name(),
        "instruction_set": instruction_set,
        "threads": options.threads,
        "rounds": options.rounds,
        "dtype": options.dtype,
        "packages": {name: importlib.metadata.version(name) for name in packages}
        | {"llama-cpp-python": llama_cpp_peer.VERSION},
        "models": {},
    }
    print(f"{report['cpu']}, {instruction_set}, {options.threads} threads. Tokens a second: median (range).")
    for model in (MODELS.get(name, name) for name in options.models):
        report["models"][model] = measure(model, options)
        print("\n" + summary(model, report["models"][model], options.peers), flush=True)
        if options.json:
            write_whole(options.json, json.dumps(report, indent=1) + "\n")
    if options.chart:
        peers_chart.draw(report, options.chart)


if __name__ == "__main__":
    try:
        main()
    except (PeerError, ValueError) as error:
        note(f"error: {error}")
        sys.exit(1 if isinstance(error, PeerError) else 2)
