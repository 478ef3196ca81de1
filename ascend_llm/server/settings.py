"""The server's limits."""

import re
from dataclasses import dataclass, field
from typing import Any

from ascend_llm.checkpoint.text.calls.formats import FORMATS
from ascend_llm.errors import InvalidInputError, check_choice, check_integer, check_number

MAX_CHOICES = 128  # `n`
MAX_TOP_LOGPROBS = 20
# The engine's thread looks for stop strings after each token, so everyone waits for that.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
# Parsing holds the GIL, and a value of 2 bytes can take 80 once it is parsed. These are for a body limit of
# up to 8 MiB, and grow with a larger one.
MAX_JSON_VALUES = 1 << 20
MAX_JSON_OBJECTS = 1 << 17  # strings, keys, arrays and objects


@dataclass(frozen=True)
class Settings:
    served_model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 8 << 20
    max_queue: int = 1024
    max_queue_bytes: int = 192 << 20
    client_timeout: float = 60
    drain_timeout: float = 30
    template_variables: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    tool_call_parser: str | None = None
    allowed_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_integer("--max-body-bytes", self.max_body_bytes, 1)
        check_integer("--max-queue", self.max_queue, 0)
        check_integer("--max-queue-bytes", self.max_queue_bytes, 1)
        check_number("--client-timeout", self.client_timeout, 0, 86_400, above_low=True)
        check_number("--drain-timeout", self.drain_timeout, 0)
        if not self.served_model_name:
            raise InvalidInputError("--served-model-name is empty. Give a name, or leave the option out.")
        if self.tool_call_parser is not None:
            check_choice("--tool-call-parser", self.tool_call_parser, FORMATS)
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
                raise InvalidInputError(
                    f"--allowed-origins has {origin!r:.80}. Write an origin without a path, like https://example.com."
                )
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise InvalidInputError(
                "The API key must be printable ASCII, not empty and with no space at either end. "
                "Check --api-key and ASCEND_LLM_API_KEY."
            )
