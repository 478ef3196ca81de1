"""JSON as it comes and goes."""

import json
import math
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

_readable = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_ascii = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def parse_json(text: str | bytes | bytearray) -> Any:
    """Raises ValueError for all that is not JSON, NaN included. Bytes may start with a byte order mark."""
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # UTF-8 has no lone surrogates, and Python's escape for one is JSON's too.
    return Response(_readable(value).encode(errors="backslashreplace"), status, headers, "application/json")


def event(value: Json) -> bytes:
    """A server-sent event. It is ASCII because some clients also end a line at U+0085 or U+2028."""
    return f"data: {_ascii(value)}\n\n".encode()


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number
