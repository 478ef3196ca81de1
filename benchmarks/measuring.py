"""What the cases share. It does not import torch, which would count in the peak memory of child processes."""

import argparse
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from ascend_llm import _C
from ascend_llm.bench.results import Spread
from ascend_llm.util import host
from ascend_llm.util.files import write_whole

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "data"
DECODE_PROMPTS = DATA / "decode.jsonl"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "granite, smollm, a folder or a hub name"
MIB = 1 << 20

Report = dict[str, Any]
Side = TypeVar("Side")


class BenchmarkError(RuntimeError):
    """A program that a case starts has failed."""


def model_name(text: str) -> str:
    return {"granite": GRANITE, "smollm": SMOLLM}.get(text, text)


def at_least(least: int) -> Callable[[str], int]:
    """The type of an option that counts something."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--rounds", type=at_least(1), default=default, help="by default %(default)s")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=at_least(1), default=host.default_threads())


def add_parts(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    parser.add_argument("--parts", nargs="+", choices=list(names), default=list(names))


def instruction_set() -> str:
    return os.environ.get(host.INSTRUCTION_SET_VARIABLE) or _C.instruction_sets()[0]


def machine(threads: int | None = None) -> str:
    return f"{host.cpu_name()}, {instruction_set()}, {threads or host.default_threads()} threads"


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def let_threads_rest() -> None:
    """Threads spin for a moment after their last kernel, which would slow down whoever runs next."""
    time.sleep(0.003)


def in_turn(sides: Sequence[Side], round_number: int) -> Sequence[Side]:
    """Every other round runs backwards, so that a drift in the machine's speed favours no side."""
    return sides[::-1] if round_number % 2 else sides


def random_prompt(length: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(100, 20_000), k=length)}


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show_spread(name: str, values: Iterable[float]) -> Report:
    """Prints the median and the range, and returns them as an entry for a report."""
    spread = Spread.of(values)
    print(f"  {name}: {spread}", flush=True)
    return {name: spread}


def failed(checks: dict[str, bool]) -> list[str]:
    return [name for name, passed in checks.items() if not passed]


def to_json(report: Report) -> str:
    return json.dumps({"version": 1} | report, indent=1, default=asdict) + "\n"


def write_report(path: Path | None, report: Report) -> None:
    if path:
        write_whole(path, to_json(report))
