"""ascend-llm trace, and the options that it shares with compare."""

import os
import re
from typing import Annotated

import typer

from ascend_llm.cli.options import (
    BACKEND_OPTIONS,
    ENGINE_OPTIONS,
    PARALLEL_OPTIONS,
    Group,
    Model,
    Options,
    with_options,
)
from ascend_llm.cli.terminal import note
from ascend_llm.errors import InvalidInputError

PromptText = Annotated[str | None, typer.Option("--prompt", help="Text, without a chat template.")]
TokenIds = Annotated[str | None, typer.Option("--token-ids", help="Such as 1,2,3. Needs no tokenizer.")]
Layer = Annotated[int | None, typer.Option("--layer", help="Only this layer, counted from 0.")]

TESTED_OPTIONS: Group = {
    **BACKEND_OPTIONS,
    **PARALLEL_OPTIONS,
    "self_check": (
        str,
        "off (the default) shows a faulty Ascend operator; replace or strict are as in generate.",
    ),
    "manual_finalize": ENGINE_OPTIONS["manual_finalize"],
}


def parse_token_ids(text: str | None) -> list[int] | None:
    if text is None:
        return None
    numbers = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,18}", number) for number in numbers):
        raise InvalidInputError(f"--token-ids must be numbers from 0 up, such as 1,2,3; got {text!r:.60}.")
    return list(map(int, numbers))


def let_threads_sleep() -> None:
    """Before torch loads. A comparison is many small operations, and on a shared host OpenMP's spinning
    between them takes the cores from the threads that it waits for."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@with_options(tested=TESTED_OPTIONS)
def trace(
    model: Model,
    *,
    out: Annotated[str, typer.Option(help="A new or empty folder.")],
    prompt: PromptText = None,
    token_ids: TokenIds = None,
    layer: Layer = None,
    format: Annotated[
        str, typer.Option(help="safetensors, or raw for one MoE layer's headerless files.")
    ] = "safetensors",
    tested: Options,
) -> None:
    """Record every tap, to compare with later or on another machine."""
    ids = parse_token_ids(token_ids)
    let_threads_sleep()
    from ascend_llm import compare as api

    note(f"Wrote {api.trace(model, out, prompt, token_ids=ids, layer=layer, format=format, **tested)}")
