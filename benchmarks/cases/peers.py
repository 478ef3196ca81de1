"""Runs ascend-llm beside llama.cpp, ik_llama.cpp and transformers: the same prompts and threads, in turn.

    python -m benchmarks peers --json reports/peers.json --chart reports/peers.svg
    python -m benchmarks peers --models smollm --cases decode --peers llama.cpp
    python -m benchmarks peers --bits 4 --ik-llama ~/ik_llama.cpp

Needs the `bench` extra. The first run builds llama.cpp and tries its settings; both are kept in .peers/.
At 8 and 4 bits each peer takes its fastest format of that width. Ours is made once, with an int8 head.
At 4 bits it spares no other matrix, as Q4_0 spares none.
"""

import argparse
import importlib.metadata
import json
import os
import sys
from pathlib import Path

import torch

from ascend_llm import LLM
from ascend_llm.bench.bandwidth import measure_bandwidth
from ascend_llm.bench.internals import decoder_of
from ascend_llm.bench.prompts import PromptSource
from ascend_llm.bench.timing import run_batch
from ascend_llm.bench.traffic import step_bytes
from ascend_llm.quantize import quantize
from ascend_llm.util import host
from ascend_llm.util.files import check_writable, write_whole
from ascend_llm.util.table import table
from benchmarks.measuring import (
    GRANITE,
    MODEL_HELP,
    SMOLLM,
    Report,
    add_rounds,
    add_threads,
    in_turn,
    instruction_set,
    machine,
    model_name,
    note,
    to_json,
    write_report,
)
from benchmarks.peers import hugging_face, llama_cpp
from benchmarks.peers.contest import LONG, WORKLOADS, Score, Timing, Workload
from benchmarks.peers.llama_cpp import FORMATS_BY_BITS, Settings

OURS, LLAMA_CPP, IK_LLAMA, TRANSFORMERS = "ascend-llm", "llama.cpp", "ik_llama.cpp", "transformers"
PEERS = [LLAMA_CPP, IK_LLAMA, TRANSFORMERS]
SCHEMES = {8: "w8a8", 4: "w4a16"}
BEST_SETTINGS = llama_cpp.PEERS / "settings.json"
TRANSFORMERS_DECODE_SECONDS = 4
AVX2_ONLY = {
    host.INSTRUCTION_SET_VARIABLE: "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def our_checkpoint(model: str, bits: int) -> str | Path:
    if bits not in SCHEMES:
        return model
    folder = llama_cpp.PEERS / f"{Path(model).name}-{SCHEMES[bits]}"
    if not folder.exists():
        budget = {"float_budget": 0} if bits == 4 else {}
        quantize(model, folder, scheme=SCHEMES[bits], quantize_head=True, **budget)
    return folder


class Contest:
    """One model, loaded by each side."""

    def __init__(self, model: str, options: argparse.Namespace) -> None:
        self.model, self.options = model, options
        workloads = [WORKLOADS[name] for name in options.cases]
        self.llm = LLM(
            our_checkpoint(model, options.bits),
            backend="cpu",
            dtype=options.dtype,
            threads=options.threads,
            lookahead=None,
            # When no prefill is timed, later rounds need not repeat it.
            enable_prefix_caching=all(workload.steps for workload in workloads),
        )
        self.source = PromptSource(decoder_of(self.llm).config.vocab_size, self.llm.get_tokenizer())
        self.step_bytes: dict[Workload, int | None] = {}
        self.settings: dict[tuple[str, Workload], Settings] = {}
        for workload in workloads:
            run_batch(self.llm, self.source.take(workload.batch, min(workload.length, 512)), 3)
        forks = {LLAMA_CPP: None, IK_LLAMA: options.ik_llama}
        self.drivers = {
            peer: llama_cpp.build(options.avx2, forks[peer]) for peer in options.peers if peer in forks
        }
        # Backwards, so that the long prefill leaves its KV cache for the long decode.
        for name in reversed(options.cases):
            for peer in self.drivers.keys() & self.sides(name):
                self.settings[peer, WORKLOADS[name]] = self._best_settings(peer, name)
        if any(TRANSFORMERS in self.sides(name) for name in options.cases):
            from transformers import AutoModelForCausalLM

            self.transformers = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
            hugging_face.time_run(self.transformers, self.source.take(1, 16), 2)

    def sides(self, name: str) -> list[str]:
        return [OURS, *(peer for peer in self.options.peers if f"{peer}:{name}" not in self.options.skip)]

    def run(self, side: str, workload: Workload) -> Timing:
        prompts = self.source.take(workload.batch, workload.length)
        if side in self.drivers:
            return self._run_llama_cpp(side, workload, self.settings[side, workload])
        if side == TRANSFORMERS:
            return hugging_face.time_run(
                self.transformers, prompts, workload.steps, TRANSFORMERS_DECODE_SECONDS
            )
        batch = run_batch(self.llm, prompts, workload.steps + 1)
        if workload.steps and workload not in self.step_bytes:
            self.step_bytes[workload] = step_bytes(self.llm, batch)
        return Timing.of(batch)

    def _run_llama_cpp(self, peer: str, workload: Workload, settings: Settings) -> Timing:
        prompts, long = self.source.take(workload.batch, workload.length), workload.length == LONG
        return llama_cpp.time_run(
            self.drivers[peer],
            self.model,
            settings,
            self.options.threads,
            prompts,
            workload.steps,
            keep_cache=long,
            reuse_cache=long and workload.steps > 0,
        )

    def _best_settings(self, peer: str, name: str) -> Settings:
        """Changes one setting at a time, and keeps the change if it is faster."""
        build = f"{llama_cpp.cpu_kind()}, {self.drivers[peer].parent.name}, {self.options.threads} threads"
        key, workload = f"{build}, {self.model}, {self.options.bits} bits, {name}", WORKLOADS[name]
        if key in known_settings():
            return Settings(*known_settings()[key])
        first, *others = FORMATS_BY_BITS[self.options.bits]
        best, changes = Settings(first, True), [{"format": other} for other in others]
        changes += [{"option": True}] if peer == IK_LLAMA or workload.batch > 1 else []
        if workload.length == LONG:  # a short run settles what decides the matmuls' speed
            best, changes = self._best_settings(peer, "decode" if workload.steps else "prefill-512"), []
        trial = workload.shortened()

        def rate(settings: Settings) -> float:
            measured = trial.rate(self._run_llama_cpp(peer, trial, settings))
            note(f"  trial of {peer} for {name}: {settings}: {measured:.1f}")
            return measured

        highest = rate(best)
        for change in (*changes, {"flash_attention": not best.flash_attention}):
            if (measured := rate(best._replace(**change))) > highest:
                best, highest = best._replace(**change), measured
        write_whole(BEST_SETTINGS, json.dumps(known_settings() | {key: best}, indent=1))
        return best


def known_settings() -> dict[str, list]:
    return json.loads(BEST_SETTINGS.read_text()) if BEST_SETTINGS.exists() else {}


def measure(model: str, options: argparse.Namespace) -> Report:
    note(model)
    contest, bandwidth = Contest(model, options), 0.0
    scores = {name: Score(WORKLOADS[name], OURS) for name in options.cases}
    for number in range(options.rounds):
        long_runs = {}
        for name, score in scores.items():
            for side in in_turn(contest.sides(name), number):
                # One run times the long prefill and the decode after it. llama.cpp's decode loads a kept
                # cache instead, so it needs two runs.
                if score.workload.length == LONG and side not in contest.drivers:
                    if side not in long_runs:
                        long_runs[side] = contest.run(side, score.workload)
                    score.add(side, long_runs[side])
                else:
                    score.add(side, contest.run(side, score.workload))
        if contest.step_bytes:
            bandwidth = max(bandwidth, measure_bandwidth(decoder_of(contest.llm).backend).bytes_per_second)
    contest.llm.close()

    results = {}
    for name, score in scores.items():
        workload = score.workload
        read = contest.step_bytes.get(workload)
        settings = {peer: own._asdict() for (peer, each), own in contest.settings.items() if each == workload}
        steps_per_second = score.rates()[OURS].median / workload.batch
        results[name] = {
            **workload._asdict(),
            "tokens_per_second": score.rates(),
            "ratios": score.ratios(),
            "step_bytes": read,
            "read_bandwidth": bandwidth if read else None,
            "bandwidth_share": read * steps_per_second / bandwidth if read else None,
            "llama_cpp_settings": settings.get(LLAMA_CPP),
            "ik_llama_settings": settings.get(IK_LLAMA),
            "leading_tokens_in_common": score.leading_tokens_in_common(),
        }
    return results


def summary(model: str, results: Report, peers: list[str]) -> str:
    rows: list[list[object]] = [[Path(model).name, OURS, "of bandwidth"]]
    rows[0] += [title for peer in peers for title in (peer, "ratio")]
    for result in results.values():
        rates, share = result["tokens_per_second"], None
        if result["bandwidth_share"]:
            share = f"{result['bandwidth_share']:.0%} of {result['read_bandwidth'] / 1e9:.1f} GB/s"
        rows.append([result["title"], rates[OURS], share])
        for peer in peers:
            rows[-1] += [rates[peer], f"{result['ratios'][peer]:.2f}x"] if peer in rates else [None, None]
    return table(rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=model_name, nargs="+", default=[GRANITE, SMOLLM], help=MODEL_HELP)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--cases", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument(
        "--skip",
        nargs="*",
        choices=[f"{peer}:{name}" for peer in PEERS for name in WORKLOADS],
        metavar="PEER:CASE",
        help="by default, transformers' 4,096-token cases on a CPU without bfloat16 instructions",
    )
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"], help="of our weights")
    parser.add_argument("--bits", type=int, default=16, choices=list(FORMATS_BY_BITS), help="of each weight")
    parser.add_argument("--ik-llama", type=Path, help="a checkout of ikawrakow/ik_llama.cpp, to run it too")
    parser.add_argument("--avx2", action="store_true", help="hold all sides to AVX2")
    parser.add_argument("--new-trials", action="store_true", help="forget llama.cpp's best settings")
    parser.add_argument("--chart", type=Path, help="draw the results here, as SVG or PNG")
    add_rounds(parser, 3)
    add_threads(parser)


def run(options: argparse.Namespace) -> Report:
    if options.avx2 and not AVX2_ONLY.items() <= os.environ.items():  # torch reads these as it loads
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2_ONLY)
    torch.set_num_threads(options.threads)
    if options.chart:
        from benchmarks.peers import chart  # before the work, in case matplotlib is missing

        options.chart.parent.mkdir(parents=True, exist_ok=True)
        check_writable(options.chart)
    if options.new_trials:
        BEST_SETTINGS.unlink(missing_ok=True)
    options.cases = [name for name in WORKLOADS if name in options.cases]
    can_run = {LLAMA_CPP: True, IK_LLAMA: options.ik_llama, TRANSFORMERS: options.bits == 16}
    options.peers = [peer for peer in PEERS if peer in options.peers and can_run[peer]]
    if options.skip is None:
        slow = [f"{TRANSFORMERS}:{name}" for name, workload in WORKLOADS.items() if workload.length == LONG]
        options.skip = [] if "bf16" in instruction_set() else slow

    packages = [OURS, "torch", TRANSFORMERS] if TRANSFORMERS in options.peers else [OURS, "torch"]
    versions = {name: importlib.metadata.version(name) for name in packages}
    report = {
        "cpu": host.cpu_name(),
        "instruction_set": instruction_set(),
        "threads": options.threads,
        "rounds": options.rounds,
        "dtype": options.dtype,
        "bits": options.bits,
        "packages": versions | {"llama-cpp-python": llama_cpp.VERSION},
        "models": {},
    }
    print(f"{machine(options.threads)}. Tokens a second: median (range).")
    for model in options.models:
        report["models"][model] = measure(model, options)
        print("\n" + summary(model, report["models"][model], options.peers), flush=True)
        write_report(options.json, report)  # so that a later model's failure loses nothing
    if options.chart:
        chart.draw(json.loads(to_json(report)), options.chart)
    return report
