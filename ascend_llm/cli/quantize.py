"""ascend-llm quantize"""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Annotated

import typer

from ascend_llm.cli.options import BACKEND_OPTIONS, Group, JsonFile, Model, Options, with_options
from ascend_llm.cli.terminal import note, show
from ascend_llm.cli.trace import let_threads_sleep
from ascend_llm.errors import InvalidInputError
from ascend_llm.util.files import write_json

RECIPE_OPTIONS: Group = {
    "scheme": (str, "w8a8 (the default) or w4a8 for ModelSlim's format, or w4a16 for compressed-tensors."),
    "group_size": (int, "Inputs that share a scale at 4 bits: 64 by default, or 256 for w4a8's experts."),
    "calibration": (str, "A text file like what the model will see, in place of the built-in text."),
    "calibration_tokens": (int, "The most to take of it; 4096 by default. A quarter is held out."),
    "float_budget": (float, "The share of the layers' weights that may stay wider; 0.05 by default."),
    "keep_float": (list[str], "Keep this in float too, such as layers.7.down or 'layers.*.qkv'. Repeatable."),
    "quantize_head": (bool, "Make the vocabulary projection int8 as well."),
}


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default these end the process at once, which would leave the unfinished folder on the disk."""

    def stop(number: int, _: object) -> None:
        for each in fatal:  # a second one must not interrupt the clean-up
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    usual = (signal.SIG_DFL, signal.default_int_handler)  # and not ignored, as under nohup
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    fatal = [each for each, handler in handlers.items() if handler in usual]
    for each in fatal:
        signal.signal(each, stop)
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, handlers[each])


@with_options(
    recipe=RECIPE_OPTIONS, loading={name: BACKEND_OPTIONS[name] for name in ("revision", "threads")}
)
def quantize(
    model: Model,
    *,
    out: Annotated[str, typer.Option(help="A new or empty folder.")],
    json_file: JsonFile = None,
    recipe: Options,
    loading: Options,
) -> None:
    """Write a checkpoint with 8-bit or 4-bit weights, and report the quality that it cost."""
    if json_file and os.path.realpath(json_file) == os.path.realpath(out):
        raise InvalidInputError("--json and --out name the same place. Give the report its own file.")
    let_threads_sleep()
    from ascend_llm import quantize as api

    with _unwinding_on_signals():
        report = api.quantize(model, out, **recipe, **loading)
    note(f"Wrote {out}")
    show(f"{report}\n")
    write_json(json_file, report.to_json())
