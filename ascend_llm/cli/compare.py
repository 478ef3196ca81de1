"""ascend-llm compare"""

import inspect
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ascend_llm.cli.options import ENGINE_OPTIONS, Group, Options, flag_of, with_options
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

if TYPE_CHECKING:
    from ascend_llm.compare import Report

ENGINE_ONLY: Group = {
    name: option
    for name, option in ENGINE_OPTIONS.items()
    if name
    in (
        "max_model_len",
        "max_num_seqs",
        "max_num_batched_tokens",
        "gpu_memory_utilization",
        "lookahead",
        "speculative_config",
        "enable_prefix_caching",
        "mamba_ssm_cache_dtype",
        "enforce_eager",
        "device_map",
        "hf_overrides",
    )
}
SUBJECT_OPTIONS: Group = {
    "server": (str, "Judge the OpenAI API at this URL. A key is taken from ASCEND_LLM_API_KEY."),
    "served_model_name": (str, "Which of the server's models to ask, if it has several."),
    "quantized": (bool, "The server runs a quantised copy, so measure its loss."),
    "timeout": (float, "Seconds for each request to the server: 120 by default."),
    "engine": (bool, "Judge our whole engine in the same way, with batches, graphs and sampling."),
    "length": (int, "Tokens in the longest prompt for either: 640 by default."),
    "seed": (int, "Of those prompts."),
    "dump": (str, "Judge an msprobe dump of level L0, a trace, or safetensors with any of the taps."),
    "names": (
        str,
        'For a dump, JSON such as \'{"blocks.*.wq": "attn.q"}\' with the tap that a module returns.',
    ),
}
# Each of these options chooses a function, and gives it this argument.
FUNCTIONS = {
    "server": ("compare_server", "url"),
    "dump": ("compare_dump", "dump"),
    "engine": ("compare_engine", None),
}


@with_options(tested=TESTED_OPTIONS | ENGINE_ONLY, subject=SUBJECT_OPTIONS)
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
    subject: Options,
    tested: Options,
) -> None:
    """Find where our numbers, or another engine's, first differ from a reference's by more than rounding."""
    ids = parse_token_ids(token_ids)
    for path in filter(None, (json_file, html_file)):
        check_writable(path)
    if json_file and html_file and os.path.realpath(json_file) == os.path.realpath(html_file):
        raise InvalidInputError(f"--json and --html both name {json_file}. Give each its own file.")
    let_threads_sleep()
    given = {
        "prompt": prompt,
        "token_ids": ids,
        "layer": layer,
        "tolerance": tolerance,
        "float_model": float_model,
    }
    given["reference"] = None if reference == "auto" else reference
    report = _run(
        model, {name: value for name, value in given.items() if value is not None} | subject | tested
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


def _run(model: str, options: Options) -> "Report":
    """Refuses an option that the chosen kind of comparison would ignore."""
    from ascend_llm import compare as api

    chosen = next((flag for flag in FUNCTIONS if flag in options), None)
    name, argument = FUNCTIONS[chosen] if chosen else ("compare", None)
    function, value = getattr(api, name), options.pop(chosen) if chosen else None
    known = {
        *inspect.signature(function).parameters,
        *(TESTED_OPTIONS | ENGINE_ONLY if chosen == "engine" else ()),
    }
    for option in options.keys() - known:
        flag = "--float" if option == "float_model" else flag_of(option)
        problem = f"does not go with --{chosen}" if chosen else "needs --server, --engine or --dump"
        raise InvalidInputError(f"{flag} {problem}. Leave it out.")
    report: Report = function(model, **options, **({argument: value} if argument else {}))
    return report
