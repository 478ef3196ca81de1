"""The one command for a host with a GPU or an NPU: the test suite, then Qwen3-30B-A3B with random weights.

    python -m benchmarks device --device cuda --json reports/cuda.json

It times graph replay, eager steps and transformers, and what a step costs as its draft grows. The whole
model takes 57 GiB; on a smaller card, pass --layers. A part that fails is reported, and the others go on.
"""

import argparse
import dataclasses
import gc
import subprocess
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ascend_llm import LLM, LookaheadConfig
from ascend_llm.backends import select
from ascend_llm.bench.bandwidth import measure_bandwidth
from ascend_llm.bench.internals import decoder_of
from ascend_llm.bench.prompts import PromptSource
from ascend_llm.bench.random_weights import config_folder
from ascend_llm.bench.results import Case, Spread
from ascend_llm.bench.suite import measure_case
from ascend_llm.bench.timing import run_batch
from ascend_llm.util.table import table
from benchmarks.fallbacks import one_thing_at_a_time
from benchmarks.measuring import DATA, ROOT, Report, add_rounds, at_least, failed, note, write_report
from benchmarks.peers import hugging_face

# Window and guesses are equal. With random weights few guesses are found, so the sizes run are reported.
DRAFTS = [LookaheadConfig(*sizes) for sizes in ((2, 3, 2), (4, 3, 4), (5, 4, 5), (8, 5, 8), (15, 5, 15))]
REPLAY, EAGER, TRANSFORMERS = "replay", "eager", "transformers"


def load(folder: Path, options: argparse.Namespace, **more: Any) -> tuple[LLM, PromptSource]:
    llm = LLM(
        folder,
        device=options.device,
        dtype=options.dtype,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_num_seqs=1,
        max_model_len=max(options.prompt_length, options.long_length) + options.output_length,
        gpu_memory_utilization=0.98,
        **more,
    )
    return llm, PromptSource(decoder_of(llm).config.vocab_size, None)


def measure_ours(folder: Path, options: argparse.Namespace, *, eager: bool) -> Report:
    llm, source = load(folder, options, enforce_eager=eager, lookahead=None if eager else DRAFTS[-1])
    with llm:
        backend = decoder_of(llm).backend
        case = Case(1, options.prompt_length, options.output_length)
        result = measure_case(llm, source, case, options.rounds, lookahead=None)
        bandwidth = measure_bandwidth(backend)
        result.set_against(bandwidth)
        found = vars(result) | {
            "hardware": backend.describe(),
            "replays": not eager and backend.can_capture,
            "bandwidth": bandwidth,
        }
        if found["replays"] and backend.device.type != "cpu":
            with one_thing_at_a_time(llm):
                slow = measure_case(llm, source, case, options.rounds, lookahead=None)
            found["decode_tokens_per_second_with_fallbacks"] = slow.decode_tokens_per_second
        if not eager:
            found["drafts"] = attempt(lambda: {"steps": draft_costs(llm, source, options)})
        return found


def draft_costs(llm: LLM, source: PromptSource, options: argparse.Namespace) -> list[Report]:
    """Each tree against a single query, after a short text and after a long one."""
    rows = []
    for length in (options.prompt_length, options.long_length):
        prompts, settings = source.take(1, length), [None, *DRAFTS]
        # The first round captures the graphs, and is dropped.
        _, *rounds = (
            [run_batch(llm, prompts, options.output_length, setting) for setting in settings]
            for _ in range(1 + options.rounds)
        )
        single = Spread.of(runs[0].step_seconds for runs in rounds).median
        for setting, runs in zip(settings, zip(*rounds, strict=True), strict=True):
            metrics, seconds = runs[0].results[0].metrics, Spread.of(each.step_seconds for each in runs)
            rows.append(
                {
                    "cached_tokens": length,
                    "lookahead": setting and dataclasses.astuple(setting),
                    "tokens_in_step": 1 + metrics.draft_tokens / metrics.steps,
                    "step_seconds": seconds,
                    "over_single_query": seconds.median / single,
                }
            )
    return rows


def measure_transformers(folder: Path, options: argparse.Namespace) -> Report:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=select.DTYPES[options.dtype]
        ).eval()
    source, steps = PromptSource(config.vocab_size, None), options.output_length - 1
    # The first run warms up, on a prompt of its own, and is dropped.
    _, *timings = (
        hugging_face.time_run(model, source.take(1, options.prompt_length, seed), steps)
        for seed in (options.rounds, *range(options.rounds))
    )
    rate = Spread.of(steps / timing.decode_seconds for timing in timings)
    return {"version": transformers.__version__, "decode_tokens_per_second": rate}


def attempt(part: Callable[[], Report]) -> Report:
    """Time on a device is scarce, so one failure must not cost the other figures."""
    try:
        return part()
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def summary(parts: Report) -> str:
    rates = {name: part["decode_tokens_per_second"] for name, part in parts.items() if "error" not in part}
    rows: list[list[object]] = [["decode", "tokens/s", "over transformers", "of bandwidth"]]
    for name, rate in rates.items():
        part, share = parts[name], None
        if "bandwidth" in part:
            share = f"{part['bandwidth_share']:.0%} of {part['bandwidth'].bytes_per_second / 1e9:,.0f} GB/s"
        ratio = f"{rate.median / rates[TRANSFORMERS].median:.2f}x" if TRANSFORMERS in rates else None
        title = "replay (unavailable, so eager)" if name == REPLAY and not part["replays"] else name
        rows.append([title, rate, ratio, share])
        if slow := part.get("decode_tokens_per_second_with_fallbacks"):
            rows.append(["replay, with nothing overlapped", slow, None, None])
    drafts: list[list[object]] = [
        ["cached tokens", "lookahead", "tokens in a step", "ms", "over a single query"]
    ]
    for row in parts[REPLAY].get("drafts", {}).get("steps", ()):
        milliseconds = Spread.of(1000 * seconds for seconds in row["step_seconds"].samples)
        size, ratio = f"{row['tokens_in_step']:.1f}", f"{row['over_single_query']:.2f}x"
        drafts.append([row["cached_tokens"], row["lookahead"], size, milliseconds, ratio])
    return f"{table(rows)}\n\n{table(drafts)}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", required=True, choices=["cuda", "npu", "cpu"])
    parser.add_argument("--config", default=str(DATA / "configs/Qwen3-30B-A3B.json"))
    parser.add_argument("--layers", type=int, help="keep this many layers")
    parser.add_argument("--dtype", default="bfloat16", choices=list(select.DTYPES))
    parser.add_argument("--prompt-length", type=at_least(1), default=32)
    parser.add_argument(
        "--long-length", type=at_least(1), default=1024, help="cached tokens for the second set of drafts"
    )
    parser.add_argument("--output-length", type=at_least(2), default=64)
    parser.add_argument("--skip-tests", action="store_true")
    add_rounds(parser, 3)


def run(options: argparse.Namespace) -> Report:
    _, device = select.resolve("auto", options.device)
    parts: Report = {}
    report = {
        "config": Path(options.config).name,
        "layers": options.layers,
        "tests_passed": None,
        "parts": parts,
    }
    with config_folder(options.config, options.layers) as folder:
        if not options.skip_tests:
            status = subprocess.call([ROOT / "scripts/test", "--device", options.device, "-q"])
            report["tests_passed"] = status == 0
        for name, part in (
            (REPLAY, lambda: measure_ours(folder, options, eager=False)),
            (EAGER, lambda: measure_ours(folder, options, eager=True)),
            (TRANSFORMERS, lambda: measure_transformers(folder, options)),
        ):
            note(f"Measuring {name}")
            parts[name] = attempt(part)
            gc.collect()  # the card holds one copy of the model at a time
            if device.type != "cpu":
                torch.get_device_module(device).empty_cache()
            write_report(options.json, report)  # the next part might crash the process
    print(parts[REPLAY].get("hardware", device), summary(parts), sep="\n\n")
    checks = {name: "error" not in part for name, part in parts.items()}
    checks["drafts"] = "error" not in parts[REPLAY].get("drafts", {})
    checks["tests"] = report["tests_passed"] is not False
    return report | {"failed_checks": failed(checks)}
