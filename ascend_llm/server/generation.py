"""One request with a body, from its first byte to its last."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.server.admission import Admission, Ticket
from ascend_llm.server.async_engine import AsyncEngine, EngineStoppedError, Subscription
from ascend_llm.server.client import Client
from ascend_llm.server.encoding import Json
from ascend_llm.server.endpoint import Endpoint, check_model
from ascend_llm.server.errors import ApiError
from ascend_llm.server.metrics import Metrics
from ascend_llm.server.reply import Reply
from ascend_llm.server.schema import read_body
from ascend_llm.server.settings import Settings
from ascend_llm.server.sharing import SharedCpu

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's


@dataclass(eq=False)
class GenerationRoute:
    """An ASGI application: a framework's route would neither notice that a client has left nor bound it."""

    endpoint: Endpoint[Any]
    engine: AsyncEngine
    admission: Admission
    cpu: SharedCpu
    metrics: Metrics
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, ticket = Client(scope, receive, send, self.settings, self.cpu), Ticket(self.admission)
        arrival = time.perf_counter()
        try:
            status, detail = await self._handle(client, ticket, arrival)
        except ClientDisconnect:
            status, detail = CLIENT_LEFT, "the client left or stopped reading"
        finally:
            ticket.release()
        self.metrics.count_request(status)
        logger.info("%s %d in %.2f s: %s", scope["path"], status, time.perf_counter() - arrival, detail)

    async def _handle(self, client: Client, ticket: Ticket, arrival: float) -> tuple[int, str]:
        """Returns the status, and a line for the log with nothing of the client's but a field's name."""
        try:
            self.engine.check()
            ticket.hold_places(1)
            raw = await client.read(ticket.hold_input)
            reply = await client.attend(self._answer(client, ticket, raw))
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = _as_api_error(error)
        else:
            if reply is None:
                return 200, "nothing to generate"
            self.metrics.count_answer(reply, time.perf_counter() - arrival)
            return 200, f"{reply.id}, {reply.prompt_tokens} prompt tokens, {reply.completion_tokens} new"
        await client.refuse(refusal)
        cause = refusal.code or refusal.body()["error"]["type"]
        return refusal.status, f"{cause} in {refusal.param!a:.80}" if refusal.param else cause

    async def _answer(self, client: Client, ticket: Ticket, raw: bytearray) -> Reply | None:
        budget = MemoryBudget(self.settings.max_queue_bytes, is_reply=True)
        try:
            reply = await self.cpu.prepare(len(raw), lambda: self._open_reply(raw, budget))
        finally:
            raw.clear()  # work that was cancelled stays in its thread's queue for a while
        if not isinstance(reply, Reply):
            await client.send_json(reply)
            return None
        ticket.hold_places(len(reply.completions))
        ticket.hold_input(budget.prompt_bytes)

        def count_output(tokens: int) -> None:
            ticket.hold_output(tokens * budget.token_bytes)

        with self.engine.submit(reply.completions, count_output, streams=reply.streams) as subscription:
            if reply.streams:
                await _stream(client, reply, subscription)
            else:
                await client.send_json(reply.whole(await _take(reply, subscription)))
        return reply

    def _open_reply(self, raw: bytearray, budget: MemoryBudget) -> Reply | Json:
        """Runs in a thread. Only it holds the parsed body, which is many times the size of the raw one."""
        body = read_body(self.endpoint.BODY, raw, self.settings.max_body_bytes)
        check_model(body.model, self.settings)
        self.admission.check_choices(body.choices)
        return self.endpoint.open_reply(body, budget)


async def _stream(client: Client, reply: Reply, subscription: Subscription) -> None:
    await client.start_stream()
    while subscription.unfinished:
        deltas = await _take(reply, subscription)
        await client.send_events(
            reply.chunks(deltas, last=not subscription.unfinished), last=not subscription.unfinished
        )


async def _take(reply: Reply, subscription: Subscription) -> list[StreamDelta]:
    deltas = await subscription.take()
    for delta in deltas:
        if delta.finish_reason == "error":
            raise ApiError(500, str(reply.completions[delta.index].error), code="generation_failed")
    return deltas


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        # Its tracebacks lead to the request's data, in cycles that only a full collection would free.
        error.__context__ = None
        return error.with_traceback(None)
    if isinstance(error, EngineStoppedError):
        return ApiError(503, str(error), code="engine_stopped")
    logger.error("A request failed.", exc_info=error)
    return ApiError(
        500, f"The server failed on this request ({type(error).__name__}). Its log has the cause."
    )
