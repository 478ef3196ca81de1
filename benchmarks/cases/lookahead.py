"""Decode speed with lookahead over plain decoding, for each kind of prompt.

Two engines take turns, a few tokens each, so that a machine whose speed drifts slows both alike.
"""

import argparse
import contextlib
import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

from measuring import GRANITE, SMOLLM, machine

from ascend_llm import LLM, LookaheadConfig, SamplingParams
from ascend_llm.engine import engine
from ascend_llm.lookahead.jacobi import JacobiDrafter
from ascend_llm.lookahead.tree import DraftTree

WINDOW = LookaheadConfig(3, 3, 3)


TURN_TOKENS = 12  # for each request


class Run:
    """One batch on one engine, with its prompts already read."""

    def __init__(self, llm: LLM, rows: list[dict], lookahead: object, *, window: bool = True) -> None:
        self.engine, self.seconds, self.window = llm._engine, 0.0, window
        self.completions = []
        for row in rows:
            params = SamplingParams(temperature=0, max_tokens=row["max_tokens"], lookahead=lookahead)
            self.completions += llm._prepare(llm.chat_prompt(row["messages"]), params)
        self.engine.submit(self.completions)
        while not all(completion.generated for completion in self.completions):
            self._advance()
        self.first_tokens = self.tokens

    @property
    def tokens(self) -> int:
        return sum(completion.generated for completion in self.completions)

    @property
    def unfinished(self) -> int:
        return sum(not completion.finish_reason for completion in self.completions)

    def take_turn(self) -> None:
        time.sleep(0.003)  # until the other engine's threads have stopped spinning
        start, goal = time.perf_counter(), self.tokens + TURN_TOKENS * min(self.unfinished, 4)
        while self.unfinished and self.tokens < goal:
            self._advance()
        self.seconds += time.perf_counter() - start

    def _advance(self) -> None:
        with (
            contextlib.nullcontext()
            if self.window
            else mock.patch.object(JacobiDrafter, "add_window", lambda *_: None)
        ):
            self.engine.advance()

    def counts(self) -> Counter:
        steps = sum(completion.metrics.steps for completion in self.completions)
        return Counter(
            drafts=sum(completion.metrics.draft_tokens for completion in self.completions),
            tokens=self.tokens - self.first_tokens,
            seconds=self.seconds,
            steps=steps,
            all=self.tokens - len(self.completions),
        )


def race(llms: list[LLM], jobs: list[tuple[str, list[dict]]], settings: list[dict]) -> None:
    """Prints the second setting against the first."""
    totals: dict[str, list[Counter]] = defaultdict(lambda: [Counter(), Counter()])
    for kind, rows in jobs:
        llms = llms[::-1]  # in case one engine's memory lies better
        runs = [Run(llm, rows, **own) for llm, own in zip(llms, settings, strict=True)]
        while waiting := [run for run in runs if run.unfinished]:
            min(waiting, key=lambda run: run.tokens).take_turn()
        same = [c.tokens for c in runs[0].completions] == [c.tokens for c in runs[1].completions]
        assert same or llms[0].backend != "cpu", "lookahead changed the tokens"
        for total, run in zip(totals[kind], runs, strict=True):
            total.update(run.counts())
    for kind, pair in totals.items():
        before, after = (total["tokens"] / total["seconds"] for total in pair)
        each = " -> ".join(f"{total['all'] / total['steps']:.2f}" for total in pair)
        print(
            f"  {kind:18} {after / before:.2f}x  {before:6.1f} -> {after:6.1f} tokens/s  {each} a step, "
            f"{pair[1]['drafts']} draft tokens",
            flush=True,
        )


def host_share(llm: LLM, rows: list[dict]) -> None:
    """Planning, masks and verification, while an edit is made after some other text."""
    spent = Counter()

    def timed(owner: object, name: str) -> object:
        original = getattr(owner, name)

        def run(*arguments: object) -> object:
            start = time.perf_counter()
            result = original(*arguments)
            spent["host"] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, name, run)

    filler = llm.get_tokenizer().encode(Path(engine.__file__).read_text()) * 10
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
            timed(engine, "plan_drafts"),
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOLLM, GRANITE])
    parser.add_argument("--prompts", type=Path, default=Path(__file__).parents[1] / "data/decode.jsonl")
    parts = ["single", "batch", "window", "host"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.prompts.read_text("utf-8-sig").splitlines() if line.strip()]
    singles = [(row["kind"], [row]) for row in rows]
    batches = [("16, all kinds", (rows * 16)[:16])]
    batches += [("16, no edits", ([row for row in rows if row["kind"] != "edit"] * 16)[:16])]
    plain_and_auto = [{"lookahead": None}, {"lookahead": "auto"}]
    for model in options.models:
        with LLM(model) as llm, LLM(model) as other:
            print(f"{model} on the {llm.backend} backend; {machine()}")
            if "single" in options.parts:
                race([other, llm], singles, plain_and_auto)
            if "batch" in options.parts:
                race([other, llm], batches, plain_and_auto)
            if "window" in options.parts:
                print(f" {WINDOW}, with its window against its pool fed by the text alone:")
                race([other, llm], singles, [{"lookahead": WINDOW, "window": False}, {"lookahead": WINDOW}])
            if "host" in options.parts:
                host_share(llm, rows)


if __name__ == "__main__":
    main()
