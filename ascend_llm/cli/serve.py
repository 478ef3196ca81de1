"""ascend-llm serve"""

import gc
import importlib.util
import logging
import os
import sys
from typing import Annotated

import typer

import ascend_llm
from ascend_llm.cli.options import ENGINE_OPTIONS, Model, Options, with_options
from ascend_llm.cli.requests import RequestOptions, TemplateVariables
from ascend_llm.cli.terminal import note
from ascend_llm.errors import InvalidInputError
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
    chat_template_kwargs: TemplateVariables = None,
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
    if missing := [name for name in EXTRA if importlib.util.find_spec(name) is None]:
        raise InvalidInputError(
            f"The server needs {', '.join(missing)}. In the clone, run `pip install '.[serve]'`, or use "
            "`scripts/run serve`."
        )
    settings = Settings(
        served_model_name=model if served_model_name is None else served_model_name,
        api_key=os.environ.get(KEY_VARIABLE) if api_key is None else api_key,
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        max_queue_bytes=max_queue_bytes,
        client_timeout=client_timeout,
        drain_timeout=drain_timeout,
        template_variables=RequestOptions.parse({}, None, False, chat_template_kwargs).template_variables,
    )
    with listen(host, port, settings.client_timeout) as listener:
        if settings.api_key is None and not is_loopback(listener):
            note(f"warning: Anyone who can reach {host} may use this server. Set {KEY_VARIABLE}.")
        from ascend_llm.server import generation, lifecycle

        with ascend_llm.LLM(model, **engine) as llm:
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


class _ErrorHandler(logging.Handler):
    """Other commands end with their error, but a server goes on, so its log has to tell them."""

    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {self.format(record)}")
