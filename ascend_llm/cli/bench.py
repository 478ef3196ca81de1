"""ascend-llm bench"""

import dataclasses
import itertools
from pathlib import Path
from typing import Annotated

import typer

from ascend_llm.cli.options import ENGINE_OPTIONS, JsonFile, Model, Options, with_options
from ascend_llm.cli.terminal import show
from ascend_llm.errors import InvalidInputError
from ascend_llm.util.files import write_json


@with_options(engine=ENGINE_OPTIONS)
def bench(
    model: Model,
    engine: Options,
    prompt_length: Annotated[
        str, typer.Option(help="Tokens in each prompt, such as 512 or 16,4096.")
    ] = "512",
    output_length: Annotated[str, typer.Option(help="Tokens to generate. 1 times the prefill alone.")] = "64",
    batch_size: Annotated[str, typer.Option(help="Requests at once, such as 1,16.")] = "1",
    rounds: Annotated[int, typer.Option(help="Timed runs of each case, after a warm-up.")] = 3,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read only the config. MODEL may then be a JSON file.")
    ] = False,
    layers: Annotated[int | None, typer.Option(help="With random weights, keep this many layers.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Break the prefill and a decode step down by operator.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(help="A folder for the device profiler's trace. With --profile on an NPU: npu-trace."),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Measure speed and memory, for each mix of the lengths and batch sizes.

    Lookahead and prefix caching are off unless asked for.
    """
    sizes = itertools.product(
        _numbers("--batch-size", batch_size),
        _numbers("--prompt-length", prompt_length),
        _numbers("--output-length", output_length),
    )

    from ascend_llm.bench.report import render
    from ascend_llm.bench.results import Case
    from ascend_llm.bench.suite import benchmark

    cases = [Case(*size) for size in sizes]
    report = benchmark(
        model,
        cases,
        rounds=rounds,
        random_weights=random_weights,
        layers=layers,
        profile=profile,
        trace=trace,
        **engine,
    )
    show(render(report) + "\n")
    write_json(json_file, dataclasses.asdict(report))


def _numbers(option: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 10 and int(part) for part in parts):
        raise InvalidInputError(f"{option} must be positive integers, such as 1 or 1,16; got {text!r}.")
    return list(dict.fromkeys(map(int, parts)))
