"""ascend-llm compare"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ascend_llm.cli.options import Options, with_options
from ascend_llm.cli.terminal import printable, show
from ascend_llm.cli.trace import (
    TESTED_OPTIONS,
    Layer,
    PromptText,
    TokenIds,
    let_threads_sleep,
    parse_token_ids,
)
from ascend_llm.errors import InvalidInputError
from ascend_llm.util.files import check_writable, write_whole


@with_options(tested=TESTED_OPTIONS)
def compare(
    model: Annotated[str, typer.Argument(help="A model's folder or hub name, or a trace.")],
    *,
    prompt: PromptText = None,
    token_ids: TokenIds = None,
    reference: Annotated[
        str,
        typer.Option(
            help="transformers, reference (our backend, in float32) or a folder. "
            "auto is transformers where it can run the whole model."
        ),
    ] = "auto",
    layer: Layer = None,
    tolerance: Annotated[
        float | None, typer.Option(help="A fixed limit on the relative L2 error, such as 5e-2.")
    ] = None,
    float_model: Annotated[
        str | None,
        typer.Option(
            "--float",
            help="The float model that a quantised one was made from. Also ranks the layers by their loss.",
        ),
    ] = None,
    every_tap: Annotated[
        bool, typer.Option("--every-tap", help="Print all taps and layers, not only the worst.")
    ] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the report here.")] = None,
    html_file: Annotated[Path | None, typer.Option("--html", help="Also write a page with charts.")] = None,
    tested: Options,
) -> None:
    """Find the first operator whose numbers differ from a reference's by more than rounding."""
    ids = parse_token_ids(token_ids)
    for path in filter(None, (json_file, html_file)):
        check_writable(path)
    if json_file and html_file and os.path.realpath(json_file) == os.path.realpath(html_file):
        raise InvalidInputError(f"--json and --html both name {json_file}. Give each its own file.")
    let_threads_sleep()
    from ascend_llm import compare as api

    report = api.compare(
        model,
        prompt,
        token_ids=ids,
        reference=reference,
        layer=layer,
        tolerance=tolerance,
        float_model=float_model,
        **tested,
    )
    verdict, _, rest = printable(report.to_text(every_tap=every_tap)).partition("\n")
    try:
        colour = ("green" if report.passed else "red") if not os.environ.get("NO_COLOR") else None
        typer.secho(verdict, fg=colour, file=sys.stdout)
        show(rest + "\n")
    finally:  # also if the reader of a pipe has left
        if json_file:
            write_whole(json_file, report.to_json())
        if html_file:
            write_whole(html_file, report.to_html())
    raise typer.Exit(0 if report.passed else 1)
