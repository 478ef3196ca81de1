"""JSON over HTTP, to one address only: no proxy is used, and no redirect is followed."""

import http.client
import json
import os
import time
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from ascend_llm.errors import InvalidInputError, check_number

KEY_VARIABLE = "ASCEND_LLM_API_KEY"
MAX_REPLY_BYTES = 1 << 26
UNSUPPORTED = (400, 404, 405, 415, 422, 500, 501)  # how servers answer what they do not know


class RefusalError(InvalidInputError):
    """The server cannot do what was asked, but may do something simpler."""


class Connection:
    """Any thread may call it."""

    def __init__(self, url: object, timeout: float) -> None:
        try:
            parts = urlsplit(url.strip() if isinstance(url, str) else "")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            parts, self._host = urlsplit(""), ""
        if parts.scheme not in ("http", "https") or not self._host or parts.query or "@" in parts.netloc:
            raise InvalidInputError(
                f"The server's URL must be like http://127.0.0.1:8000/v1. Put any key in {KEY_VARIABLE}."
            )
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._path}"
        self._timeout = check_number("timeout", timeout, 0, 86_400, above_low=True)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InvalidInputError(f"{KEY_VARIABLE} has characters that a header cannot hold. Set it again.")
        self.has_key = bool(self._key)

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        url = self.url + route
        try:
            status, data = self._exchange(route, body)
        except TimeoutError:
            raise InvalidInputError(
                f"{url} did not answer within {self._timeout:g} s. Raise --timeout."
            ) from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = self._shown(str(error) or type(error).__name__)
            raise InvalidInputError(f"{url} gave no answer: {cause}. Check the URL and the server.") from None
        text = data.decode(errors="replace")
        if status != 200:
            advice = {401: f"Put its key in {KEY_VARIABLE}.", 403: f"Check {KEY_VARIABLE}."}.get(status, "")
            advice = "Give the final URL: redirects are not followed." if 300 <= status < 400 else advice
            kind = RefusalError if status in UNSUPPORTED else InvalidInputError
            raise kind(f"{url} answered with status {status}: {self._shown(text)} {advice}".strip())
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InvalidInputError(
                f"{url} answered {self._shown(text)}, which is not JSON. Check the URL."
            ) from None

    def _exchange(self, route: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        deadline, data = time.monotonic() + self._timeout, bytearray()
        with closing(self._kind(self._host, self._port, timeout=self._timeout)) as connection:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, self._path + route, payload, headers)
            with connection.getresponse() as response:
                while piece := response.read1(1 << 16):
                    data += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(data) > MAX_REPLY_BYTES:
                        raise ValueError(f"its reply is over {MAX_REPLY_BYTES >> 20} MiB")
                return response.status, bytes(data)

    def _shown(self, text: str) -> str:
        """Some servers repeat the key."""
        return repr((text.replace(self._key, "KEY") if self._key else text).strip()[:300])
