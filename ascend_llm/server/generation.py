"""One generation request, from its first byte to its last."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.server.admission import Admission
from ascend_llm.server.async_engine import AsyncEngine, EngineStoppedError, Job
from ascend_llm.server.client import Client
from ascend_llm.server.encoding import event, json_response
from ascend_llm.server.endpoint import Endpoint, check_model
from ascend_llm.server.errors import ApiError
from ascend_llm.server.metrics import Metrics
from ascend_llm.server.reply import Reply
from ascend_llm.server.schema import read_body
from ascend_llm.server.settings import Settings

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's
LARGE_BODY = 1 << 16  # a smaller one is parsed sooner than a thread wakes


@dataclass(eq=False)
class GenerationRoute:
    """An ASGI application: a framework's route would neither notice that a client has left nor bound it."""

    endpoint: Endpoint[Any]
    engine: AsyncEngine
    admission: Admission
    metrics: Metrics
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, arrival = Client(scope, receive, send, self.settings), time.perf_counter()
        try:
            status, detail = await self._handle(client, arrival)
        except ClientDisconnect:
            status, detail = CLIENT_LEFT, "the client left or stopped reading"
        finally:
            self.admission.release(client)
        self.metrics.count_request(status)
        logger.info("%s %d in %.2f s: %s", scope["path"], status, time.perf_counter() - arrival, detail)

    async def _handle(self, client: Client, arrival: float) -> tuple[int, str]:
        """Returns the status, and a line for the log with nothing of the client's but a field's name."""
        try:
            self.engine.check()
            self.admission.hold(client, 1)
            reply = await client.attend(self._answer(client, await client.read()))
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = _as_api_error(error)
            if client.is_streaming:
                await client.attend(client.end_stream(event(refusal.body())))
            else:
                await client.respond(refusal.response())
            cause = refusal.code or refusal.body()["error"]["type"]
            return refusal.status, f"{cause} in {refusal.param!a:.80}" if refusal.param else cause
        self.metrics.count_answer(reply, time.perf_counter() - arrival)
        return 200, f"{reply.id}, {reply.prompt_tokens} prompt tokens, {reply.completion_tokens} new"

    async def _answer(self, client: Client, raw: bytearray) -> Reply:
        kind = self.endpoint.BODY
        body = (
            await asyncio.to_thread(read_body, kind, raw) if len(raw) > LARGE_BODY else read_body(kind, raw)
        )
        raw.clear()
        check_model(body.model, self.settings)
        self.admission.hold(client, self.endpoint.count_choices(body))
        reply = await asyncio.to_thread(self.endpoint.open_reply, body)
        with self.engine.submit(reply.completions, streams=reply.streams) as job:
            await (_stream if reply.streams else _send_whole)(client, reply, job)
        return reply


# Spelling out the log-probabilities of a long text takes up to seconds, so a thread does that.


async def _send_whole(client: Client, reply: Reply, job: Job) -> None:
    deltas = []
    while job.unfinished:
        deltas += await _take(reply, job)
    if reply.has_logprobs:
        await client.respond(await asyncio.to_thread(lambda: json_response(reply.whole(deltas))))
    else:
        await client.respond(json_response(reply.whole(deltas)))


async def _stream(client: Client, reply: Reply, job: Job) -> None:
    await client.start_stream()
    while True:
        deltas = await _take(reply, job)
        events = await asyncio.to_thread(reply.events, deltas) if reply.has_logprobs else reply.events(deltas)
        if not job.unfinished:
            return await client.end_stream(events + reply.usage_event())
        if events:
            await client.write(events)


async def _take(reply: Reply, job: Job) -> list[StreamDelta]:
    deltas = await job.take()
    for delta in deltas:
        if delta.finish_reason == "error":
            raise ApiError(500, str(reply.completions[delta.index].error), code="generation_failed")
    return deltas


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, EngineStoppedError):
        return ApiError(503, str(error), code="engine_stopped")
    logger.error("A request failed.", exc_info=error)
    return ApiError(
        500, f"The server failed on this request ({type(error).__name__}). Its log has the cause."
    )
