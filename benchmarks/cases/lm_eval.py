"""Has lm-evaluation-harness score data/facts.jsonl through the server and through transformers, in float32.

Exits 1 unless the scores and generated texts are equal and the log-likelihoods close. The harness needs
`pip install 'lm-eval[api]' accelerate`; --harness-python lets it live in an environment of its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ascend_llm.util.table import table
from benchmarks.measuring import DATA, MODEL_HELP, SMOLLM, Report, failed, model_name, read_rows
from benchmarks.serving import serve

FACTS = DATA / "facts.jsonl"
TOLERANCE = 1e-3  # both sides sum float32 log-probabilities, in different orders
TASKS: dict[str, dict[str, Any]] = {
    "facts_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "facts_greedy": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[answer]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "facts_written": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[answer]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "do_sample": False, "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> None:
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(FACTS)}},
        "test_split": "test",
    }
    for name, task in TASKS.items():  # JSON is YAML
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, "doc_to_text": "question", **source, **task})
        )


def evaluate(
    python: str, folder: Path, kind: str, model_arguments: str
) -> tuple[dict[str, float], list[Any]]:
    """Returns the scores, and the model's response to each request."""
    out = folder / kind
    options = ["--include_path", folder, "--tasks", ",".join(TASKS), "--output_path", out, "--log_samples"]
    model = ["--model", kind, "--model_args", model_arguments, "--batch_size", "4", "--device", "cpu"]
    subprocess.run([python, "-m", "lm_eval", *model, *map(str, options)], check=True, stdout=sys.stderr)
    results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
    scores, responses = {}, []
    for name, task in TASKS.items():
        for metric in (entry["metric"] for entry in task["metric_list"]):
            scores[f"{name} {metric}"] = results[name][f"{metric},none"]
        samples = read_rows(next(out.rglob(f"samples_{name}_*.jsonl")))
        for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
            responses += sample["filtered_resps"]
    return scores, responses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=model_name, default=SMOLLM, help=MODEL_HELP)
    parser.add_argument("--harness-python", default=sys.executable, help="an interpreter that has lm_eval")


def run(options: argparse.Namespace) -> Report:
    python, model = options.harness_python, options.model
    if subprocess.run([python, "-c", "import lm_eval"], capture_output=True).returncode:
        raise ValueError(f"{python} has no lm_eval. Install it, or give --harness-python.")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder)
        with serve(model, "--dtype", "float32") as served:
            url = f"http://127.0.0.1:{served.port}/v1/completions"
            remote = f"model={model},base_url={url},tokenizer_backend=huggingface"
            our_scores, ours = evaluate(python, folder, "local-completions", remote)
        their_scores, theirs = evaluate(python, folder, "hf", f"pretrained={model},dtype=float32")

    rows = [[key, f"{score:.4f}", f"{their_scores[key]:.4f}"] for key, score in our_scores.items()]
    print(table([["", "server", "transformers"], *rows]))
    # A response is a generated text, or a log-likelihood and whether its text was the greedy one.
    pairs = list(zip(ours, theirs, strict=True))
    gaps = [abs(float(a[0]) - float(b[0])) for a, b in pairs if not isinstance(a, str)]
    unequal = sum(a != b if isinstance(a, str) else a[1] != b[1] for a, b in pairs)
    print(f"largest difference of {len(gaps)} log-likelihoods: {max(gaps):.2e}")
    print(f"responses of {len(pairs)} that differ in text or in being greedy: {unequal}")
    checks = {
        "scores": all(
            abs(score - their_scores[key]) <= TOLERANCE * score for key, score in our_scores.items()
        ),
        "responses": not unequal,
        "log-likelihoods": max(gaps) <= TOLERANCE,
    }
    return {"server": our_scores, "transformers": their_scores, "failed_checks": failed(checks)}
