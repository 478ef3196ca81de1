"""ascend-llm generate"""

from typing import Annotated, Any

import typer

from ascend_llm.cli.jobs.input import open_input
from ascend_llm.cli.jobs.output import open_output
from ascend_llm.cli.opening import open_llm
from ascend_llm.cli.options import ENGINE_OPTIONS, SAMPLING_OPTIONS, Model, Options, with_options
from ascend_llm.cli.requests import RequestOptions, System, TemplateVariables, summary
from ascend_llm.cli.terminal import note, show
from ascend_llm.errors import InvalidInputError


def _job_option(flag: str, description: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, help=description, metavar=metavar, rich_help_panel="Batch job")


@with_options(sampling=SAMPLING_OPTIONS, engine=ENGINE_OPTIONS)
def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Your message, or with --raw the text to continue.")
    ] = None,
    *,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the model's chat template.")] = False,
    chat_template_kwargs: TemplateVariables = None,
    input_name: Annotated[
        str | None,
        _job_option("--input", "Prompts as text lines, JSON Lines or a JSON array; - is stdin.", "FILE"),
    ] = None,
    output_name: Annotated[
        str | None,
        _job_option("--output", "JSON Lines in the input's order. An unfinished file is resumed.", "FILE"),
    ] = None,
    overwrite: Annotated[bool, _job_option("--overwrite", "Start the output again.")] = False,
    input_format: Annotated[str | None, _job_option("--input-format", "auto, text, jsonl or json.")] = None,
    encoding: Annotated[
        str | None, _job_option("--encoding", "The input's, such as gbk, if not Unicode.")
    ] = None,
    sampling: Options,
    engine: Options,
) -> None:
    """Stream a model's answer to a prompt, or answer a file of prompts."""
    if (prompt is None) == (input_name is None):
        raise InvalidInputError("Give either a PROMPT or --input FILE.")
    if input_name is None and (output_name or overwrite or input_format or encoding):
        raise InvalidInputError("--output, --overwrite, --input-format and --encoding go with --input FILE.")
    if prompt == "":
        raise InvalidInputError("The prompt is empty. Give it some text.")
    options = RequestOptions.parse(sampling, system, raw, chat_template_kwargs)
    if input_name is None:
        assert prompt is not None
        _answer(model, engine, options, prompt)
        return

    from ascend_llm.cli.jobs.job import Job

    with (
        open_input(input_name, input_format or "auto", encoding) as source,
        open_output(output_name, input_name) as output,
    ):
        if not Job(model, engine, options, source, output).run(overwrite=overwrite):
            raise typer.Exit(1)


def _answer(model: str, engine: Options, options: RequestOptions, prompt: str) -> None:
    with open_llm(model, engine) as llm:
        for delta in llm.stream(options.text_prompt(llm, prompt), options.params(llm)):
            show(delta.text)
        show("\n")
        assert delta.result is not None
        note(summary(delta.result, llm.backend))
