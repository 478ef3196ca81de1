"""The other end of one request: it may send too much, stall, or leave."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from ascend_llm.server.encoding import Json, event_pieces, json_pieces, to_utf8
from ascend_llm.server.errors import ApiError
from ascend_llm.server.settings import Settings
from ascend_llm.server.sharing import SharedCpu, take_slice

T = TypeVar("T")

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class Client:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, settings: Settings, cpu: SharedCpu
    ) -> None:
        self._request, self._send = Request(scope, receive), send
        self._settings, self._cpu = settings, cpu
        self._is_streaming = self._has_started = False
        self._sending_since: float | None = None

    async def read(self, on_progress: Callable[[int], None]) -> bytearray:
        """`on_progress` gets the number of bytes so far, and may raise."""
        if int(self._request.headers.get("content-length", 0)) > self._settings.max_body_bytes:
            raise self._too_large()
        seconds = self._settings.client_timeout
        try:
            return await asyncio.wait_for(self._read_chunks(on_progress), seconds)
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

    async def refuse(self, error: ApiError) -> None:
        """In the middle of a JSON body there is no place for it. The connection is then closed."""
        if self._is_streaming:
            await self.attend(self.send_events([error.body()], last=True))
        elif not self._has_started:
            await error.response()(self._request.scope, self._request.receive, self._timed_send)

    async def send_json(self, value: Json) -> None:
        pieces = json_pieces(value)
        text, has_ended = take_slice(pieces)
        headers = [(b"content-type", b"application/json")]
        if has_ended:  # a longer body goes in chunks, as it is made
            headers.append((b"content-length", b"%d" % len(to_utf8(text))))
        await self._start(headers)
        await self._send_slices(text, None if has_ended else pieces, last=True)

    async def start_stream(self) -> None:
        self._is_streaming = True
        await self._start(STREAM_HEADERS)

    async def send_events(self, values: Iterable[Json], *, last: bool) -> None:
        pieces = event_pieces(values, last=last)
        text, has_ended = take_slice(pieces)
        if text:
            await self._send_slices(text, None if has_ended else pieces, last=last)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_started = True
        await self._timed_send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _send_slices(self, text: str, rest: Iterator[str] | None, *, last: bool) -> None:
        """Makes each slice only once the one before is sent, so the work ends when the client leaves."""
        while rest is not None:
            await self._timed_send({"type": "http.response.body", "body": to_utf8(text), "more_body": True})
            text, has_ended = await self._cpu.next_slice(rest)
            if has_ended:
                break
        await self._timed_send({"type": "http.response.body", "body": to_utf8(text), "more_body": not last})

    async def _timed_send(self, message: Message) -> None:
        self._sending_since = time.monotonic()  # a timer for each token would cost more than the token's JSON
        await self._send(message)
        self._sending_since = None

    async def _read_chunks(self, on_progress: Callable[[int], None]) -> bytearray:
        body = bytearray()
        async for chunk in self._request.stream():
            body += chunk
            if len(body) > self._settings.max_body_bytes:
                raise self._too_large()
            on_progress(len(body))
        return body

    def _too_large(self) -> ApiError:
        limit = self._settings.max_body_bytes
        message = f"The body is larger than {limit} bytes. Send less at once, or raise --max-body-bytes."
        return ApiError(413, message, code="request_too_large")
