"""What W8A8 costs against our bfloat16, beside what llama.cpp's Q8_0 costs against its own.

    python scripts/benchmark_quality.py granite --text wikitext-2/test.txt --quantized granite-w8a8

Both get the same windows of the text, at even distances. Each is one prefill, and all its tokens after the
first are scored. Without --quantized, the model is quantised first with the default recipe.
"""

import argparse
import dataclasses
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import llama_cpp_peer
import torch
from llama_cpp_peer import Q8_0, PeerError, Settings
from measuring import GRANITE, SMOLLM

from ascend_llm import LLM
from ascend_llm.bench.report import table
from ascend_llm.checkpoint.fields import read_text
from ascend_llm.errors import check_integer
from ascend_llm.quantize import quantize
from ascend_llm.quantize.quality import Quality, Tally
from ascend_llm.util import host
from ascend_llm.util.files import check_writable, write_whole

MODELS = {"granite": GRANITE, "smollm": SMOLLM}


def windows(tokens: list[int], count: int, length: int) -> list[list[int]]:
    distance = len(tokens) // count
    if distance < length:
        raise ValueError(
            f"The text has {len(tokens)} tokens. Give one of {count * length}, or fewer --windows."
        )
    return [tokens[index * distance :][:length] for index in range(count)]


def measure(model: str, text: str, folders: list[Path], options: argparse.Namespace) -> dict[str, Quality]:
    settings = {"backend": "cpu", "threads": options.threads, "max_model_len": options.length + 1}
    exact = LLM(model, dtype="bfloat16", **settings)
    rows = windows(
        exact.get_tokenizer().encode(text, add_special_tokens=False), options.windows, options.length
    )
    ours = {f"W8A8, {folder}": LLM(folder, **settings) for folder in folders}
    driver = None if options.no_peer else llama_cpp_peer.build()
    tallies = {name: Tally() for name in [*ours, *["llama.cpp Q8_0"] * bool(driver)]}
    for index, tokens in enumerate(rows):
        print(f"window {index + 1} of {len(rows)}", file=sys.stderr, flush=True)
        expected = exact.forward([tokens])[0]
        for name, llm in ours.items():
            tallies[name].add(tokens, expected, llm.forward([tokens])[0])
        if driver:
            pair = (
                llama_cpp_peer.logits(driver, model, Settings(kind, True), options.threads, tokens)
                for kind in ("bf16", Q8_0)
            )
            tallies["llama.cpp Q8_0"].add(tokens, *map(torch.from_numpy, pair))
    return {name: tally.quality() for name, tally in tallies.items()}


def summary(results: dict[str, Quality]) -> str:
    rows = [["", "bf16 perplexity", "perplexity", "change (standard error)", "KL", "top-1 agreement"]]
    for name, each in results.items():
        change = f"{each.perplexity_change:+.2%} ({each.perplexity_change_error:.2%})"
        perplexities = (f"{each.float_perplexity:.3f}", f"{each.perplexity:.3f}")
        rows.append([name, *perplexities, change, f"{each.kl_divergence:.5f}", f"{each.top1_agreement:.1%}"])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="granite, smollm, a folder or a hub name")
    parser.add_argument("--text", type=Path, required=True, help="not the calibration text")
    parser.add_argument("--quantized", type=Path, nargs="+", help="W8A8 folders of that model")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    check_integer("--windows", options.windows, 1)
    check_integer("--length", options.length, 3)
    if options.json:
        check_writable(options.json)
    model, text = MODELS.get(options.model, options.model), read_text(options.text)
    with tempfile.TemporaryDirectory() as folder:
        if not options.quantized:
            quantize(model, folder, threads=options.threads)
        results = measure(model, text, options.quantized or [Path(folder)], options)
    sample = f"{options.windows} windows of {options.length} tokens of {options.text.name}"
    print(f"{model}; {sample}; {host.cpu_name()}")
    print(summary(results))
    if options.json:
        report = {
            "version": 1,
            "model": model,
            "cpu": host.cpu_name(),
            "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
            "windows": options.windows,
            "length": options.length,
            "results": {name: dataclasses.asdict(quality) for name, quality in results.items()},
        }
        write_whole(options.json, json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (PeerError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, PeerError) else 2)
