"""Rows of OpenAI's batch files. Each is answered by the server's own code, without a server."""

import json
import uuid
from collections.abc import Callable
from typing import Any

from ascend_llm.api.llm import LLM, engine_of
from ascend_llm.cli.requests import RequestOptions
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.server.encoding import Json, json_pieces
from ascend_llm.server.errors import ApiError
from ascend_llm.server.reply import Reply
from ascend_llm.server.routes import ENDPOINTS
from ascend_llm.server.schema import check_body
from ascend_llm.server.settings import Settings


def start_openai_row(llm: LLM, model: str, row: Json, options: RequestOptions) -> Callable[[], Json]:
    """Returns a function that waits for the result. The command names the model, not the body."""
    try:
        reply = _open_reply(llm, model, row, options)
    except ApiError as error:
        refused = _result(row, error)
        return lambda: refused
    if not isinstance(reply, Reply):
        return lambda: _result(row, reply)
    engine = engine_of(llm)
    engine.submit(reply.completions)

    def wait() -> Json:
        while not all(completion.finish_reason for completion in reply.completions):
            engine.advance()
        outputs = [completion.output() for completion in reply.completions]
        if error := next((output.error for output in outputs if output.error), None):
            return _result(row, ApiError(500, error, code="generation_failed"))
        deltas = [
            StreamDelta(index, output.text, output.token_ids, output.logprobs, output.finish_reason)
            for index, output in enumerate(outputs)
        ]
        return _result(row, reply.whole(deltas)) | {"new_tokens": reply.completion_tokens}

    return wait


def _open_reply(llm: LLM, model: str, row: Json, options: RequestOptions) -> Reply | Json:
    url, given = row.get("url"), row.get("body")
    if not isinstance(url, str) or url not in ENDPOINTS or row.get("method") not in ("POST", None):
        raise ApiError(404, f"A row must be a POST to one of {', '.join(ENDPOINTS)}.", "url")
    if options.system or options.raw:
        raise ApiError(
            400, "--system and --raw do not apply to OpenAI's rows. Write that in the body.", "body"
        )
    endpoint = ENDPOINTS[url](llm, Settings(model, template_variables=options.template_variables))
    defaults = dict(options.sampling)
    if "max_tokens" in defaults and url == "/v1/responses":
        defaults["max_output_tokens"] = defaults.pop("max_tokens")
    if isinstance(given, dict):
        defaults = {name: value for name, value in defaults.items() if name in endpoint.BODY.model_fields}
        given = defaults | {name: value for name, value in given.items() if value is not None}
    body = check_body(endpoint.BODY, given)
    if getattr(body, "stream", False):
        raise ApiError(400, "A batch row cannot be streamed. Turn stream off.", "stream")
    return endpoint.open_reply(body, MemoryBudget(engine_of(llm).inputs.memory_limit))


def _result(row: Json, outcome: Json | ApiError) -> dict[str, Any]:
    status, error = 200, None
    if isinstance(outcome, ApiError):
        status, error = outcome.status, {"code": outcome.code or "invalid_request", "message": str(outcome)}
        outcome = outcome.body()
    name = uuid.uuid4().hex
    response = {
        "status_code": status,
        "request_id": f"req_{name}",
        "body": json.loads("".join(json_pieces(outcome))),
    }
    return {
        "id": f"batch_req_{name}",
        "custom_id": row.get("custom_id"),
        "response": response,
        "error": error,
    }
