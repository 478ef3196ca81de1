"""Starts the HTTP server and the engine's thread, and drains them."""

import asyncio
import logging
import socket
from types import FrameType

import uvicorn

from ascend_llm.api.llm import LLM, engine_of
from ascend_llm.server.app import create_app
from ascend_llm.server.async_engine import AsyncEngine
from ascend_llm.server.listening import BACKLOG, url_of
from ascend_llm.server.settings import Settings

logger = logging.getLogger(__name__)

# Longer than clients and load balancers keep a connection, or they would send on one that is being closed.
KEEP_ALIVE_SECONDS = 75
LAST_WORDS_SECONDS = 1  # for requests that were cut to get their error


class Server(uvicorn.Server):
    """`run([listener])` returns after SIGTERM or SIGINT, or once `should_exit` is set."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.engine, self._settings = AsyncEngine(llm), settings
        engine_of(llm).inputs.rule_maker.warm_up()
        config = uvicorn.Config(
            create_app(self.engine, settings),
            http="h11",  # httptools has no limit on the size of headers
            loop="asyncio",
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            proxy_headers=False,
            log_config=None,
            access_log=False,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        self._loop = asyncio.get_running_loop()
        self.engine.start()
        await super().startup(sockets)
        logger.info("Serving %s at %s/v1", self._settings.served_model_name, url_of(sockets[0]))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again at the end: the model is still to close."""
        if self.should_exit and self.started:
            self._loop.call_soon_threadsafe(self._cut)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._settings.drain_timeout
        logger.info("Stopping. Open requests have %g s to finish; a second signal ends them now.", seconds)
        self._loop.call_later(seconds, self._cut)
        await super().shutdown(sockets)
        await self.engine.close()

    def _cut(self) -> None:
        self.engine.stop("The server is shutting down. Send the request again.")
        self._loop.call_later(LAST_WORDS_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
