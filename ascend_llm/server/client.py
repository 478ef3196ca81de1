"""The other end of one request: it may send too much, stall, or leave."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ascend_llm.server.errors import ApiError
from ascend_llm.server.settings import Settings

T = TypeVar("T")

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self._request, self._send, self._settings = Request(scope, receive), send, settings
        self.is_streaming = False
        self._sending_since: float | None = None

    async def read(self) -> bytearray:
        if int(self._request.headers.get("content-length", 0)) > self._settings.max_body_bytes:
            raise self._too_large()
        seconds = self._settings.client_timeout
        try:
            return await asyncio.wait_for(self._read_chunks(), seconds)
        except asyncio.TimeoutError:
            raise ApiError(408, f"The body did not arrive within {seconds:g} s (--client-timeout).") from None

    async def attend(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work`, but cancels it and raises ClientDisconnect if the client leaves or stops reading."""
        seconds = self._settings.client_timeout
        # With the body read, the next message is that the client has left or that the reply is complete.
        working, left = asyncio.ensure_future(work), asyncio.ensure_future(self._request.receive())
        try:
            while not (working.done() or left.done()):
                if self._sending_since and time.monotonic() - self._sending_since > seconds:
                    break
                await asyncio.wait([working, left], timeout=seconds / 4, return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ClientDisconnect
            return working.result()
        finally:
            left.cancel()
            if working.cancel():
                await asyncio.wait([working])

    async def respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._timed_send)

    async def start_stream(self) -> None:
        self.is_streaming = True
        await self._timed_send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})

    async def write(self, events: bytes) -> None:
        await self._timed_send({"type": "http.response.body", "body": events, "more_body": True})

    async def end_stream(self, events: bytes) -> None:
        await self._timed_send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})

    async def _timed_send(self, message: Message) -> None:
        self._sending_since = time.monotonic()  # a timer for each token would cost more than the token's JSON
        await self._send(message)
        self._sending_since = None

    async def _read_chunks(self) -> bytearray:
        body = bytearray()
        async for chunk in self._request.stream():
            body += chunk
            if len(body) > self._settings.max_body_bytes:
                raise self._too_large()
        return body

    def _too_large(self) -> ApiError:
        limit = self._settings.max_body_bytes
        message = f"The body is larger than {limit} bytes. Send less at once, or raise --max-body-bytes."
        return ApiError(413, message, code="request_too_large")
