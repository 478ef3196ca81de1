"""The `ascend-llm` command. Exit 0 is success, 1 a failed check or request, 2 bad input.

Command modules import torch only when they run, so that help is quick and `doctor` works without it.
"""

import logging
import os
import sys
from typing import Annotated

import typer

import ascend_llm
from ascend_llm.backends.ascend.environment import describe_error, likely_cause
from ascend_llm.cli import bench, chat, compare, doctor, generate, plan, quantize, serve, trace
from ascend_llm.cli.options import ExplainingCommand
from ascend_llm.cli.terminal import NoteHandler, note
from ascend_llm.errors import DeviceError, GenerationError, InvalidInputError
from ascend_llm.util.host import default_threads, is_out_of_memory, memory_advice, ulimits

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(generate.generate)
app.command()(chat.chat)
app.command(cls=ExplainingCommand)(serve.serve)
app.command()(compare.compare)
app.command()(trace.trace)
app.command()(doctor.doctor)
app.command()(plan.plan)
app.command()(quantize.quantize)
app.command()(bench.bench)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(ascend_llm.__version__)
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run language models on Huawei Ascend NPUs and on CPUs."""


def main() -> None:
    logger = logging.getLogger("ascend_llm")
    logger.addHandler(NoteHandler())
    logger.setLevel(logging.INFO)
    if ulimits():  # these libraries would reserve a stack and a heap for each core of the host
        for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(variable, str(default_threads()))
    try:
        app(prog_name="ascend-llm")
    except (InvalidInputError, GenerationError, DeviceError) as error:
        note(f"error: {error}")
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
    except Exception as error:
        cause = describe_error(error.__cause__ or error)
        if is_out_of_memory(error):
            note(f"error: Out of memory ({cause}). {memory_advice()}, or use a smaller model or input.")
        elif "backend extension: torch_npu" in str(error):
            advice = f"{likely_cause(cause)} Run `ascend-llm doctor`."
            note(f"error: torch_npu breaks `import torch`: {cause}. {advice}")
        else:
            raise
        sys.exit(1)
