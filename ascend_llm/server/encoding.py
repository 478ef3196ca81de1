"""JSON as it comes and goes."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

_readable = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_ascii = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def parse_json(text: str) -> Any:
    """Raises ValueError for all that is not JSON, NaN included."""
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_utf8(_readable(value)), status, headers, "application/json")


def to_utf8(text: str) -> bytes:
    # UTF-8 has no lone surrogates, and Python's escape for one is JSON's too.
    return text.encode(errors="backslashreplace")


def json_pieces(value: object, encode: Callable[[object], str] = _readable) -> Iterator[str]:
    """JSON that is made as it is read. An iterator stands for an array, and a function for its result."""
    if isinstance(value, Iterator):
        yield from _array_pieces(value, encode)
    elif callable(value):
        yield encode(value())
    elif not isinstance(value, dict | list):
        yield encode(value)
    elif (whole := _encode_if_plain(value, encode)) is not None:
        yield whole
    elif isinstance(value, list):
        yield from _array_pieces(value, encode)
    else:
        for index, (key, part) in enumerate(value.items()):
            yield f"{',' if index else '{'}{encode(key)}:"
            yield from json_pieces(part, encode)
        yield "}"


def event_pieces(values: Iterable[Json], *, last: bool) -> Iterator[str]:
    """Server-sent events. They are ASCII because some clients also end a line at U+0085 or U+2028."""
    for value in values:
        yield f"event: {value['type']}\ndata: " if "type" in value else "data: "
        yield from json_pieces(value, _ascii)
        yield "\n\n"
    if last:
        yield "data: [DONE]\n\n"


def _array_pieces(values: Iterable[object], encode: Callable[[object], str]) -> Iterator[str]:
    yield "["
    for index, value in enumerate(values):
        if index:
            yield ","
        yield from json_pieces(value, encode)
    yield "]"


def _encode_if_plain(value: object, encode: Callable[[object], str]) -> str | None:
    try:
        return encode(value)
    except TypeError:  # it holds an iterator or a function
        return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number
