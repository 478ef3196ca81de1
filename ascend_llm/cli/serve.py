"""ascend-llm serve"""

import contextlib
import gc
import importlib.util
import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import ascend_llm
from ascend_llm.checkpoint.fields import read_text
from ascend_llm.checkpoint.text.calls.formats import FORMATS
from ascend_llm.checkpoint.text.chat import check_template
from ascend_llm.cli.options import ENGINE_OPTIONS, Model, Options, with_options
from ascend_llm.cli.requests import RequestOptions, TemplateVariables
from ascend_llm.cli.terminal import note
from ascend_llm.errors import InvalidInputError, check_choice
from ascend_llm.server.listening import is_loopback, listen
from ascend_llm.server.settings import Settings

KEY_VARIABLE = "ASCEND_LLM_API_KEY"
EXTRA = ("fastapi", "prometheus_client", "pydantic", "uvicorn")
# A step gives up the GIL hundreds of times. Beside a busy thread, it waits this long each time.
SWITCH_SECONDS = 0.0002


@with_options(engine=ENGINE_OPTIONS)
def serve(
    model: Model,
    *,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients ask for. By default MODEL.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help=f"Required of clients, except for /health. By default ${KEY_VARIABLE}.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja template's file or text, in place of the model's.")
    ] = None,
    chat_template_kwargs: TemplateVariables = None,
    tool_call_parser: Annotated[
        str | None, typer.Option(help=f"{', '.join(FORMATS)}. By default, what the template asks for.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="Accepted as in vLLM. It is always on.")
    ] = False,
    reasoning_parser: Annotated[
        str | None, typer.Option(help="Accepted as in vLLM. Reasoning in <think> tags is always split off.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="An origin whose pages may call the server. May be repeated.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Seeds the requests that have no seed of their own.")
    ] = None,
    max_body_bytes: Annotated[int, typer.Option(help="A larger body gets 413.")] = Settings.max_body_bytes,
    max_queue: Annotated[
        int, typer.Option(help="Choices that may wait beside the running ones. More get 429.")
    ] = Settings.max_queue,
    max_queue_bytes: Annotated[
        int, typer.Option(help="Memory for open requests' prompts and results. One that needs more gets 400.")
    ] = Settings.max_queue_bytes,
    client_timeout: Annotated[
        float, typer.Option(help="Seconds that a client may take to send a body, or go without reading.")
    ] = Settings.client_timeout,
    drain_timeout: Annotated[
        float, typer.Option(help="Seconds that open requests get after SIGTERM.")
    ] = Settings.drain_timeout,
    log_requests: Annotated[bool, typer.Option(help="Write a line for each request.")] = True,
    engine: Options,
) -> None:
    """Serve a model over the OpenAI API."""
    check_server_extra("The server")
    if reasoning_parser is not None:
        check_choice("--reasoning-parser", reasoning_parser, ("qwen3", "deepseek_r1"))
    settings = Settings(
        served_model_name=model if served_model_name is None else served_model_name,
        api_key=os.environ.get(KEY_VARIABLE) if api_key is None else api_key,
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        max_queue_bytes=max_queue_bytes,
        client_timeout=client_timeout,
        drain_timeout=drain_timeout,
        template_variables=RequestOptions.parse({}, None, False, chat_template_kwargs).template_variables,
        chat_template=None if chat_template is None else _read_template(chat_template),
        tool_call_parser=tool_call_parser,
        allowed_origins=tuple(origin for given in allowed_origins or () for origin in _read_origins(given)),
    )
    with listen(host, port, settings.client_timeout) as listener:
        if settings.api_key is None and not is_loopback(listener):
            note(f"warning: Anyone who can reach {host} may use this server. Set {KEY_VARIABLE}.")
        from ascend_llm.server import generation, lifecycle

        with ascend_llm.LLM(model, seed=seed, **engine) as llm:
            server = lifecycle.Server(llm, settings)
            logging.getLogger("ascend_llm").addHandler(_ErrorHandler(logging.ERROR))
            logging.getLogger("uvicorn").addHandler(_ErrorHandler(logging.WARNING))
            generation.logger.setLevel(logging.INFO if log_requests else logging.WARNING)
            gc.freeze()  # or each full collection would stall all requests while it walks torch's objects
            usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(SWITCH_SECONDS)
            try:
                server.run([listener])
            finally:
                sys.setswitchinterval(usual_switch_seconds)
                gc.unfreeze()
    if server.engine.is_dead:
        raise typer.Exit(1)


def check_server_extra(user: str) -> None:
    if missing := [name for name in EXTRA if importlib.util.find_spec(name) is None]:
        raise InvalidInputError(
            f"{user} needs {', '.join(missing)}. In the clone, run `pip install '.[serve]'`, or start "
            "`scripts/run serve` once."
        )


def _read_template(given: str) -> str:
    is_text = "{" in given and not os.path.isfile(given)
    source = given if is_text else read_text(Path(os.path.expanduser(given)))
    check_template(source)
    return source


def _read_origins(given: str) -> list[str]:
    """vLLM takes them as a JSON list."""
    with contextlib.suppress(ValueError):
        if isinstance(listed := json.loads(given), list):
            return list(map(str, listed))
    return [given]


class _ErrorHandler(logging.Handler):
    """Other commands end with their error, but a server goes on, so its log has to tell them."""

    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {self.format(record)}")
