"""What quantising costs against our bfloat16, beside what llama.cpp's formats cost against its own.

    python -m benchmarks quality granite --text wikitext-2/test.txt --quantized granite-w8a8

Both get the same windows of the text, at even distances. Each is one prefill, and all its tokens after the
first are scored. Without --quantized, the model is quantised first with the default recipe.
"""

import argparse
import hashlib
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from ascend_llm import LLM
from ascend_llm.checkpoint.fields import read_text
from ascend_llm.quantize import quantize
from ascend_llm.quantize.quality import Quality, Tally
from ascend_llm.util import host
from ascend_llm.util.table import table
from benchmarks.measuring import MODEL_HELP, Report, add_threads, at_least, model_name, note
from benchmarks.peers import llama_cpp


def windows(tokens: list[int], count: int, length: int) -> list[list[int]]:
    distance = len(tokens) // count
    if distance < length:
        raise ValueError(
            f"The text has {len(tokens)} tokens. Give one of {count * length}, or fewer --windows."
        )
    return [tokens[index * distance :][:length] for index in range(count)]


def megabytes(*files: Path) -> str:
    return f"{sum(file.stat().st_size for file in files) / 1e6:.1f} MB"


def measure(model: str, text: str, folders: list[Path], options: argparse.Namespace) -> dict[str, Quality]:
    settings = {"backend": "cpu", "threads": options.threads, "max_model_len": options.length + 1}
    exact = LLM(model, dtype="bfloat16", **settings)
    rows = windows(
        exact.get_tokenizer().encode(text, add_special_tokens=False), options.windows, options.length
    )
    ours = {
        f"{folder}, {megabytes(*folder.glob('*.safetensors'))}": LLM(folder, **settings) for folder in folders
    }
    driver = None if options.no_peer else llama_cpp.build()
    tallies = defaultdict(Tally)
    for index, tokens in enumerate(rows):
        note(f"window {index + 1} of {len(rows)}")
        expected = exact.forward([tokens])[0]
        for name, llm in ours.items():
            tallies[name].add(tokens, expected, llm.forward([tokens])[0])
        if driver:
            theirs, *rounded = (
                torch.from_numpy(
                    llama_cpp.logits(driver, model, llama_cpp.Settings(kind, True), options.threads, tokens)
                )
                for kind in ("bf16", *options.formats)
            )
            for kind, logits in zip(options.formats, rounded, strict=True):
                name = f"llama.cpp {kind.upper()}, {megabytes(llama_cpp.convert(model, kind))}"
                tallies[name].add(tokens, theirs, logits)
    return {name: tally.quality() for name, tally in tallies.items()}


def summary(results: dict[str, Quality]) -> str:
    rows = [["", "bf16 perplexity", "perplexity", "change (standard error)", "KL", "top-1 agreement"]]
    for name, each in results.items():
        change = f"{each.perplexity_change:+.2%} ({each.perplexity_change_error:.2%})"
        perplexities = (f"{each.float_perplexity:.3f}", f"{each.perplexity:.3f}")
        rows.append([name, *perplexities, change, f"{each.kl_divergence:.5f}", f"{each.top1_agreement:.1%}"])
    return table(rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=model_name, help=MODEL_HELP)
    parser.add_argument("--text", type=Path, required=True, help="not the calibration text")
    parser.add_argument("--quantized", type=Path, nargs="+", help="quantised folders of that model")
    parser.add_argument(
        "--formats", nargs="+", default=[llama_cpp.Q8_0], help="llama.cpp's: q8_0, q4_0, q4_k_m"
    )
    parser.add_argument("--windows", type=at_least(1), default=16)
    parser.add_argument("--length", type=at_least(3), default=512, help="tokens in a window")
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    add_threads(parser)


def run(options: argparse.Namespace) -> Report:
    model, text = options.model, read_text(options.text)
    with tempfile.TemporaryDirectory() as folder:
        if not options.quantized:
            quantize(model, folder, threads=options.threads)
        results = measure(model, text, options.quantized or [Path(folder)], options)
    sample = f"{options.windows} windows of {options.length} tokens of {options.text.name}"
    print(f"{model}; {sample}; {host.cpu_name()}")
    print(summary(results))
    return {
        "model": model,
        "cpu": host.cpu_name(),
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "windows": options.windows,
        "length": options.length,
        "results": results,
    }
