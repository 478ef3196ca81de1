"""Decode speed with lookahead over plain decoding, for each kind of prompt. The settings take turns."""

import argparse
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

WINDOW = LookaheadConfig(5, 4, 5)


def decode(llm: LLM, rows: list[dict], lookahead: object) -> tuple[Counter, list[list[int]]]:
    params = [
        SamplingParams(temperature=0, max_tokens=row["max_tokens"], lookahead=lookahead) for row in rows
    ]
    results = llm.chat([row["messages"] for row in rows], params)
    tokens = [result.outputs[0].token_ids for result in results]
    start = min(result.metrics.first_token_seconds for result in results)
    end = max(result.metrics.first_token_seconds + result.metrics.decode_seconds for result in results)
    steps = sum(result.metrics.steps for result in results)
    return Counter(tokens=sum(len(own) - 1 for own in tokens), seconds=end - start, steps=steps), tokens


def speed(llm: LLM, rows: list[dict], rounds: int) -> None:
    kinds = list(dict.fromkeys(row["kind"] for row in rows))
    jobs = [(row["kind"], [row]) for row in rows]
    jobs += [("batch of 16, mixed", (rows * 16)[:16])]
    jobs += [
        (f"batch of 16, {kind}", ([row for row in rows if row["kind"] == kind] * 16)[:16]) for kind in kinds
    ]
    totals: dict[str, dict[object, Counter]] = defaultdict(lambda: defaultdict(Counter))
    for turn, (kind, batch) in enumerate(jobs * rounds):
        decode(llm, [row | {"max_tokens": 1} for row in batch], None)  # both settings find the prompts cached
        outputs = []
        for setting in (None, "auto")[:: -1 if turn % 2 else 1]:
            counts, tokens = decode(llm, batch, setting)
            totals[kind][setting].update(counts)
            outputs.append(tokens)
        assert outputs[0] == outputs[1] or llm.backend != "cpu", "lookahead changed the tokens"
    for kind, by_setting in totals.items():
        plain, auto = (
            by_setting[setting]["tokens"] / by_setting[setting]["seconds"] for setting in (None, "auto")
        )
        each_step = by_setting["auto"]["tokens"] / by_setting["auto"]["steps"]
        print(
            f"  {kind:20} {plain:6.1f} -> {auto:6.1f} tokens/s  {auto / plain:.2f}x  {each_step:.2f} a step"
        )


def window(llm: LLM, rows: list[dict]) -> None:
    """The same pool and candidates, fed by the text alone and then also by the window."""
    for kind in dict.fromkeys(row["kind"] for row in rows):
        without, with_window = Counter(), Counter()
        for row in (row for row in rows if row["kind"] == kind):
            with mock.patch.object(JacobiDrafter, "add_window"):
                without.update(decode(llm, [row], WINDOW)[0])
            with_window.update(decode(llm, [row], WINDOW)[0])
        steps, time_taken = (with_window[name] / without[name] for name in ("steps", "seconds"))
        print(f"  {kind:20} with the window: {steps:.2f}x the steps, {time_taken:.2f}x the time")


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
    parser.add_argument(
        "--parts", nargs="+", choices=["speed", "window", "host"], default=["speed", "window", "host"]
    )
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.prompts.read_text("utf-8-sig").splitlines() if line.strip()]
    for model in options.models:
        with LLM(model) as llm:
            print(f"{model} on the {llm.backend} backend; {machine()}")
            if "speed" in options.parts:
                speed(llm, rows, options.rounds)
            if "window" in options.parts:
                window(llm, rows)
            if "host" in options.parts:
                host_share(llm, rows)


if __name__ == "__main__":
    main()
