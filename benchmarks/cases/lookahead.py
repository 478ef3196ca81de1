"""Decode speed with lookahead over plain decoding, for each kind of prompt.

Two engines take turns, a few tokens each, so that a machine whose speed drifts slows both alike.
"""

import argparse
import contextlib
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from ascend_llm import LLM, LookaheadConfig, SamplingParams
from ascend_llm.engine import loop
from ascend_llm.lookahead.jacobi import JacobiDrafter
from ascend_llm.lookahead.tree import DraftTree
from benchmarks.measuring import (
    DECODE_PROMPTS,
    GRANITE,
    MODEL_HELP,
    SMOLLM,
    BenchmarkError,
    Report,
    add_parts,
    in_turn,
    let_threads_rest,
    machine,
    model_name,
    read_rows,
)

WINDOW = LookaheadConfig(3, 3, 3)
TURN_TOKENS = 12  # for each request
STEP_TOKENS = 8192  # all of a batch's prompts are read in one step, so none decodes before the clock starts


class Setting(NamedTuple):
    lookahead: LookaheadConfig | str | None
    with_window: bool = True


class Run:
    """One batch on one engine, with its prompts already read."""

    def __init__(self, llm: LLM, rows: list[dict], setting: Setting) -> None:
        self.setting, self.seconds, self.metrics = setting, 0.0, []
        self.token_ids: list[list[int]] = [[] for _ in rows]
        self.streams = {}  # the unfinished ones, by row
        for index, row in enumerate(rows):
            sampling = row.get("sampling", {"temperature": 0})
            params = SamplingParams(max_tokens=row["max_tokens"], lookahead=setting.lookahead, **sampling)
            self.streams[index] = llm.stream(row.get("prompt") or row["messages"], params)
        with self._window():
            self._step()

    @property
    def decoded(self) -> int:
        return sum(len(tokens) - 1 for tokens in self.token_ids)

    def take_turn(self) -> None:
        let_threads_rest()
        goal = self.decoded + TURN_TOKENS * min(len(self.streams), 4)
        with self._window():
            start = time.perf_counter()
            while self.streams and self.decoded < goal:
                self._step()
            self.seconds += time.perf_counter() - start

    def counts(self) -> Counter:
        steps = sum(metrics.steps for metrics in self.metrics)
        drafts = sum(metrics.draft_tokens for metrics in self.metrics)
        return Counter(tokens=self.decoded, seconds=self.seconds, steps=steps, draft_tokens=drafts)

    def _step(self) -> None:
        """Reading the first stream runs a step for all of them."""
        for index, stream in list(self.streams.items()):
            delta = next(stream)
            self.token_ids[index] += delta.token_ids
            if delta.result:
                self.metrics.append(delta.result.metrics)
                del self.streams[index]

    def _window(self) -> contextlib.AbstractContextManager:
        if self.setting.with_window:
            return contextlib.nullcontext()
        return mock.patch.object(JacobiDrafter, "add_window", lambda *_: None)


def race(
    llms: list[LLM], jobs: list[tuple[str, list[dict]]], *settings: Setting, alike: bool = True
) -> Report:
    """Prints the second setting against the first, for each kind of job. `alike` engines swap sides."""
    totals: dict[str, list[Counter]] = defaultdict(lambda: [Counter(), Counter()])
    for number, (kind, rows) in enumerate(jobs):
        engines = in_turn(llms, number * alike)  # in case one engine's memory lies better
        runs = [Run(llm, rows, setting) for llm, setting in zip(engines, settings, strict=True)]
        while waiting := [each for each in runs if each.streams]:
            min(waiting, key=lambda each: each.decoded).take_turn()
        if llms[0].backend == "cpu" and runs[0].token_ids != runs[1].token_ids:
            raise BenchmarkError(f"Lookahead changed the tokens of {kind!r}.")
        for total, each in zip(totals[kind], runs, strict=True):
            total.update(each.counts())
    for kind, pair in totals.items():
        before, after = (total["tokens"] / total["seconds"] for total in pair)
        per_step = " -> ".join(f"{total['tokens'] / total['steps']:.2f}" for total in pair)
        print(
            f"  {kind:18} {after / before:.2f}x  {before:6.1f} -> {after:6.1f} tokens/s  {per_step} a step, "
            f"{pair[1]['draft_tokens']} draft tokens",
            flush=True,
        )
    return totals


def host_share(llm: LLM, rows: list[dict]) -> Report:
    """Planning, masks and verification, while an edit is made after some other text."""
    spent, report = Counter(), {}

    def timed(owner: object, name: str) -> object:
        original = getattr(owner, name)

        def call(*arguments: object) -> object:
            start = time.perf_counter()
            result = original(*arguments)
            spent["host"] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, name, call)

    filler = llm.get_tokenizer().encode(Path(loop.__file__).read_text()) * 10
    task = llm.chat_prompt(rows[0]["messages"])["prompt_token_ids"]
    for length in (500, 5000):
        prompt = {"prompt_token_ids": filler[: length - len(task)] + task}
        stream = llm.stream(prompt, SamplingParams(temperature=0, max_tokens=120, ignore_eos=True))
        next(stream)
        first = time.perf_counter()
        next(stream)  # indexes the prompt, once
        spent.clear()
        start = time.perf_counter()
        with (
            timed(loop, "plan_drafts"),
            timed(DraftTree, "paths"),
            timed(DraftTree, "mask"),
            timed(DraftTree, "verify"),
        ):
            steps = len(list(stream))
        share, each = spent["host"] / (time.perf_counter() - start), spent["host"] / steps
        print(
            f"  after {length:4} tokens: {each * 1e6:.0f} us a step, {share:.2%}; "
            f"first step {(start - first) * 1e3:.0f} ms"
        )
        report[length] = {"seconds_a_step": each, "share": share, "first_step_seconds": start - first}
    return report


def measure(model: str, rows: list[dict], parts: list[str]) -> Report:
    singles = [(row["kind"], [row]) for row in rows]
    no_edits = [row for row in rows if row["kind"] != "edit"]
    batches = [("16, all kinds", (rows * 16)[:16]), ("16, no edits", (no_edits * 16)[:16])]
    report = {}
    with (
        LLM(model, max_num_batched_tokens=STEP_TOKENS) as llm,
        LLM(model, max_num_batched_tokens=STEP_TOKENS) as other,
    ):
        print(f"{model} on the {llm.backend} backend; {machine()}")
        if "single" in parts:
            report["single"] = race([llm, other], singles, Setting(None), Setting("auto"))
        if "batch" in parts:
            report["batch"] = race([llm, other], batches, Setting(None), Setting("auto"))
        if "window" in parts:
            print(f" {WINDOW}, with its window against its pool fed by the text alone:")
            report["window"] = race(
                [llm, other], singles, Setting(WINDOW, with_window=False), Setting(WINDOW)
            )
        if "host" in parts:
            report["host"] = host_share(llm, rows)
    return report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=model_name, nargs="*", default=[SMOLLM, GRANITE], help=MODEL_HELP)
    parser.add_argument("--prompts", type=Path, default=DECODE_PROMPTS)
    add_parts(parser, ["single", "batch", "window", "host"])


def run(options: argparse.Namespace) -> Report:
    rows = read_rows(options.prompts)
    return {"models": {model: measure(model, rows, options.parts) for model in options.models}}
