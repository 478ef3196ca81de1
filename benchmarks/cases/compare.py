"""Measures `ascend-llm compare`: its time and peak memory, and whether it raises false alarms.

    python -m benchmarks compare                   # one 235B layer, then all of granite
    python -m benchmarks compare --false-alarms    # 20 prompts on both real models, in bfloat16

The layer's random weights take 4.7 GiB in the temporary folder. Exits 1 if a comparison fails.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import (
    DATA,
    DECODE_PROMPTS,
    GRANITE,
    SMOLLM,
    BenchmarkError,
    Report,
    at_least,
    model_name,
    read_rows,
)

# Beside the eight decode prompts: texts with unusual activations, such as repeats and lone tokens.
PROMPTS = [
    "The",
    "The capital of France is",
    "the the the the the the the the the the the the the the the the",
    "\n\n\n    \t\n",
    "3.14159265358979323846264338327950288",
    "昇腾处理器上的大语言模型推理，需要逐层比较精度。",
    "Größere Städte haben häufig überfüllte Züge.",
    "🙂🙃🎉 → ∑ x² ≤ ∞",
    "def gcd(a, b):\n    return a if b == 0 else gcd(b, a % b)",
    '{"name": "Ada", "born": 1815, "languages": ["en", "fr"]}',
    "<|end_of_text|><|im_start|>user\nHello!<|im_end|>\n",
    "xq7 zzkv 0O0O ||| qwrtp ###",
]


def write_layer(folder: Path, experts: int | None) -> None:
    """Layer 0 of Qwen3-235B-A22B with random weights, in shards of 32 tensors, and nothing else of it."""
    import torch
    from safetensors.torch import save_file

    from ascend_llm.checkpoint.source import ModelSource
    from ascend_llm.models.layout import Layout
    from ascend_llm.models.stored import StoredModel

    config = json.loads((DATA / "configs/Qwen3-235B-A22B.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"num_experts": experts} if experts else {})))
    stored = StoredModel(ModelSource.find(folder))
    pieces = list(Layout(stored.config, stored.family.names, (), stored.rank).layer(0))
    torch.manual_seed(0)
    files = {}
    for start in range(0, len(pieces), 32):
        tensors = {}
        for piece in pieces[start : start + 32]:
            noise = torch.randn(piece.shape)
            weight = 1 + 0.2 * noise if noise.ndim == 1 else noise.mul_(piece.shape[1] ** -0.5)
            tensors[piece.name], files[piece.name] = weight.bfloat16(), f"{start}.safetensors"
        save_file(tensors, folder / f"{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(name: str, *arguments: str) -> dict:
    """A whole command in a new process, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "report.json"), time.perf_counter()
        command = [sys.executable, "-m", "ascend_llm", "compare", *arguments, "--json", str(path)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - start
        if not path.exists():
            code = os.waitstatus_to_exitcode(status)
            raise BenchmarkError(f"{name}: compare ended with status {code} and no report.")
        report = json.loads(path.read_text())
    peak = usage.ru_maxrss / 2**20
    print(f"{name}: {seconds:.1f} s, peak {peak:.2f} GiB, {describe(report)}", flush=True)
    return {"name": name, "seconds": seconds, "peak_gib": peak, **summary(report)}


def summary(report: dict) -> dict:
    worst = max(report["taps"], key=share_of_limit)
    kept = {key: report[key] for key in ("passed", "first_divergence", "tested", "reference")}
    return kept | {
        "tokens": len(report["token_ids"]),
        "worst_tap": worst["name"],
        "share": share_of_limit(worst),
    }


def share_of_limit(tap: dict) -> float:
    own = sys.float_info.max if tap["tolerance_used"] is None else tap["tolerance_used"]
    return max(own, tap["accumulated_tolerance_used"] or 0)


def describe(report: dict) -> str:
    facts = summary(report)
    verdict = "passed" if facts["passed"] else f"FAILED at {facts['first_divergence']}"
    return f"{facts['tokens']} tokens, {verdict}; {facts['worst_tap']} uses {facts['share']:.0%} of its limit"


def time_and_memory(options: argparse.Namespace) -> list[dict]:
    backend = ("--backend", options.backend)
    with tempfile.TemporaryDirectory() as folder:
        # In another process: a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_layer, args=(Path(folder), options.experts))
        writer.start()
        writer.join()
        name = f"Qwen3-235B-A22B layer 0{f', cut to {options.experts} experts' if options.experts else ''}"
        results = [measure(name, folder, "--layer", "0", "--token-ids", "1,2,3,4,5", *backend)]
    for model in [GRANITE] if options.models is None else options.models:
        for reference in ("transformers", "reference"):
            results.append(measure(f"{model} against {reference}", model, "--reference", reference, *backend))
    return results


def false_alarms(options: argparse.Namespace) -> list[dict]:
    from ascend_llm.compare import compare

    questions = [row["messages"][-1]["content"] for row in read_rows(DECODE_PROMPTS)]
    prompts = [*PROMPTS, *questions][: options.prompts]
    results = []
    for model in options.models or [SMOLLM, GRANITE]:
        for index, prompt in enumerate(prompts):
            report = compare(model, prompt, backend=options.backend, dtype="bfloat16").to_dict()
            print(f"{model}, prompt {index}: {describe(report)}", flush=True)
            results.append({"name": model, "prompt": prompt, **summary(report)})
    print(f"{sum(not result['passed'] for result in results)} alarms in {len(results)} comparisons")
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--false-alarms", action="store_true", help="check for these, and time nothing")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--models", type=model_name, nargs="*", help="in place of the real models")
    parser.add_argument("--experts", type=at_least(1), help="fewer than the layer's 128, for a quick run")
    parser.add_argument("--prompts", type=at_least(1), help="fewer than 20, for a quick run")


def run(options: argparse.Namespace) -> Report:
    results = false_alarms(options) if options.false_alarms else time_and_memory(options)
    return {"results": results, "failed_checks": [each["name"] for each in results if not each["passed"]]}
