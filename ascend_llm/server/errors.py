"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import Response

from ascend_llm.server.encoding import json_response

MAX_MESSAGE = 600  # characters; a message may quote what the client sent
TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message if len(message) <= MAX_MESSAGE else message[:MAX_MESSAGE] + "...")
        self.status, self.param, self.code = status, param and param[:MAX_MESSAGE], code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, HEADERS.get(self.status))


def unsupported(param: str, advice: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"This server does not support {param}. {advice}", param, "unsupported_parameter")
