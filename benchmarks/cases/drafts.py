"""Decode speed of SmolLM2-1.7B with SmolLM2-135M as its draft model, on prompts that nothing was tuned on.

As in the case `lookahead`, two engines take turns, and their tokens must be the same.

single:  Each kind of prompt against plain decoding, and edits against lookup alone.
batch:   16 requests at once.
useless: A draft model with random weights.
peer:    llama.cpp's llama-speculative-simple, with the best of some settings on another prompt.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from ascend_llm import LLM, SamplingParams
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.util.host import default_threads
from benchmarks.cases.lookahead import STEP_TOKENS, Setting, race
from benchmarks.measuring import DATA, DECODE_PROMPTS, SMOLLM, Report, add_parts, machine, read_rows
from benchmarks.peers import llama_cpp
from benchmarks.random_checkpoint import write_random

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PLAIN, AUTO = Setting(None), Setting("auto")
LENGTHS = ((2, 0.0), (3, 0.0), (5, 0.0), (4, 0.4), (8, 0.5), (8, 0.75))  # at most, and the least chance
TRIAL_TOKENS = 40


def load(draft: str | Path | None) -> LLM:
    config = {"method": "draft_model", "model": draft} if draft else None
    return LLM(TARGET, max_model_len=2048, max_num_batched_tokens=STEP_TOKENS, speculative_config=config)


def of_kind(rows: list[dict], *kinds: str) -> list[tuple[str, list[dict]]]:
    return [(row["kind"], [row]) for row in rows if row["kind"] in kinds]


def single(plain: LLM, drafted: LLM, rows: list[dict]) -> Report:
    warm = [
        ("open, at 0.7", [row | {"sampling": {"temperature": 0.7, "seed": seed}}])
        for seed, (_, (row,)) in enumerate(of_kind(rows, "open"))
    ]
    report = race([plain, drafted], of_kind(rows, "open", "code") + warm, PLAIN, AUTO, alike=False)
    return report | race([plain, drafted], of_kind(rows, "edit"), AUTO, AUTO, alike=False)


def batch(plain: LLM, drafted: LLM, rows: list[dict]) -> Report:
    sixteen = [row | {"max_tokens": 48} for row in rows * 16 if row["kind"] != "edit"][:16]
    return race([plain, drafted], [("16 at once", sixteen)], PLAIN, AUTO, alike=False)


def useless(plain: LLM, _: LLM, rows: list[dict]) -> Report:
    source = ModelSource.find(SMOLLM).folder
    with tempfile.TemporaryDirectory() as parent:
        folder = write_random(json.loads((source / "config.json").read_text()), Path(parent, "draft"))
        shutil.copy(source / "tokenizer.json", folder)
        with load(folder) as drafted:
            jobs = [("useless draft", job) for _, job in of_kind(rows, "open")]
            return race([plain, drafted], jobs, PLAIN, AUTO, alike=False)


def peer(_: LLM, drafted: LLM, rows: list[dict]) -> Report:
    def run_peer(settings: llama_cpp.Speculation, row: dict, tokens: int) -> tuple[int, float]:
        prompt = drafted.chat_prompt(row["messages"])["prompt"]
        return llama_cpp.time_speculative(TARGET, SMOLLM, settings, default_threads(), prompt, tokens)

    def trial(settings: llama_cpp.Speculation) -> float:
        if settings not in tried:
            tokens, seconds = run_peer(settings, read_rows(DECODE_PROMPTS)[-1], TRIAL_TOKENS)
            tried[settings] = tokens / seconds
            print(f"  {settings}: {tried[settings]:.1f} tokens/s", flush=True)
        return tried[settings]

    tried: dict[llama_cpp.Speculation, float] = {}
    kinds = [
        llama_cpp.Speculation(name, flash, 3, 0) for name in llama_cpp.FORMATS for flash in (False, True)
    ]
    kind = max(kinds, key=trial)
    best = max((kind._replace(most_tokens=most, least_chance=least) for most, least in LENGTHS), key=trial)
    ours, theirs = [], []
    for _, (row,) in of_kind(rows, "open"):
        (result,) = drafted.chat(row["messages"], SamplingParams(temperature=0, max_tokens=row["max_tokens"]))
        ours.append((len(result.outputs[0].token_ids) - 1, result.metrics.decode_seconds))
        theirs.append(run_peer(best, row, row["max_tokens"]))
    own, other = (sum(count for count, _ in side) / sum(time for _, time in side) for side in (ours, theirs))
    print(f"  llama.cpp with {best}: {own / other:.2f}x  {other:.1f} -> {own:.1f} tokens/s")
    return {"settings": best._asdict(), "ascend-llm": own, "llama.cpp": other}


PARTS = {"single": single, "batch": batch, "useless": useless, "peer": peer}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", type=Path, default=DATA / "more_decode.jsonl")
    add_parts(parser, PARTS)


def run(options: argparse.Namespace) -> Report:
    print(machine())
    rows = read_rows(options.prompts)
    with load(None) as plain, load(SMOLLM) as drafted:
        return {name: PARTS[name](plain, drafted, rows) for name in options.parts}
