"""A worker's loop: takes calls for one service object, and reports its results, logs and errors."""

import contextlib
import importlib
import logging
import os
import select
import signal
import socket
import threading
import time
from typing import Any

from ascend_llm.backends.ascend.environment import describe_error
from ascend_llm.errors import CheckpointError, DeviceError, InvalidInputError
from ascend_llm.runtime.parallel.channel import Channel

OWN_ERRORS = {kind.__name__: kind for kind in (CheckpointError, DeviceError, InvalidInputError)}
BEAT_SECONDS = 0.5
LINK_LOST = 3  # an exit code


class RankError(DeviceError):
    """Raised by a service, it reaches the caller with its `details`, which are JSON values, and its rank."""

    def __init__(self, message: str, details: dict[str, Any], rank: int | None = None) -> None:
        super().__init__(message)
        self.details, self.rank = details, rank


def _sendable(text: str) -> str:
    """A message may quote a file name that is not valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def main(descriptor: str) -> None:
    _Worker(Channel(socket.socket(fileno=int(descriptor)))).serve()


class _Worker(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._service: Any = None
        self._busy_since: float | None = None

    def serve(self) -> None:
        self._channel.connection.setblocking(True)
        logger = logging.getLogger("ascend_llm")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            while True:
                message = self._channel.receive()
                self._busy_since = time.monotonic()
                reply = self._answer(message["call"], message["arguments"])
                self._busy_since = None
                self._channel.send(reply)  # after an error it stays, so that its peers do not fail first
        except OSError as error:
            os._exit(0 if isinstance(error, ConnectionError) else LINK_LOST)

    def _answer(self, call: str, arguments: list[Any]) -> dict[str, Any]:
        try:
            if self._service is None:
                from ascend_llm.runtime.parallel.service import RankPlacement

                module, place = arguments
                self._service = importlib.import_module(f"ascend_llm.{module}").Service(
                    RankPlacement(**place), self._progress
                )
                return {"result": None}
            return {"result": getattr(self._service, call)(*arguments)}
        except RankError as error:
            return {"error": str(error), "details": error.details}
        except Exception as error:
            kind = type(error).__name__
            return {
                "error": _sendable(str(error) if kind in OWN_ERRORS else describe_error(error)),
                "kind": kind,
            }

    def _progress(self) -> None:
        self._channel.send({"progress": None})

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._channel.send({"log": _sendable(record.getMessage()), "level": record.levelno})

    def _watch(self) -> None:
        """The main thread may be stuck in a device or a collective when the caller goes."""
        poller = select.poll()
        poller.register(self._channel, getattr(select, "POLLRDHUP", select.POLLHUP))
        try:
            while not poller.poll(BEAT_SECONDS * 1000):
                if (start := self._busy_since) and time.monotonic() - start > BEAT_SECONDS:
                    self._channel.send({"beat": self._service.collectives() if self._service else 0})
            self._channel.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except (ConnectionError, BlockingIOError):
            pass
        except OSError:
            os._exit(LINK_LOST)
        if self._busy_since:
            os.killpg(0, signal.SIGKILL)  # with any compiler processes
        os._exit(0)
