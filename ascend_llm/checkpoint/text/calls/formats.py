"""A format is a few strings. The parser reads what they describe, and the grammar enforces it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

CALL, END_CALL = "<tool_call>", "</tool_call>"
# In a format without an `arguments_key`, a call is <function=NAME>, and a <parameter=KEY> for each argument.
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"


@dataclass(frozen=True)
class CallFormat:
    """A group of calls is an opener, `start`, the calls with a `separator` between them, and `end`.

    White space in these strings is what the model was trained on. The parser takes any.
    """

    name: str  # as vLLM's --tool-call-parser has it
    sign: str  # a pattern by which a prompt with tools shows that it asks for this format
    openers: tuple[str, ...]
    start: str
    separator: str | None  # None if each call is a group of its own
    end: str
    arguments_key: str | None  # a call is JSON with "name" and this key
    is_bare: bool = False  # the calls are the whole answer, and may come without an opener

    def write_json(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """One group, for a template that does not show the calls of earlier turns."""
        assert self.separator and self.arguments_key
        objects = ({"name": call["name"], self.arguments_key: call["arguments"]} for call in calls)
        written = self.separator.join(json.dumps(each, ensure_ascii=False) for each in objects)
        return f"{self.openers[0]}{self.start}{written}{self.end}"


_FORMATS = (
    CallFormat("qwen3_coder", rf"{CALL}\s*{FUNCTION}", (CALL,), "\n", None, f"\n{END_CALL}", None),
    CallFormat("hermes", rf"{CALL}\s*\{{", (CALL,), "\n", None, f"\n{END_CALL}", "arguments"),
    CallFormat("granite", r"<\|tool_call\|>", ("<|tool_call|>", CALL), "[", ", ", "]", "arguments"),
    CallFormat(
        "llama3_json", '"parameters": dictionary', ("<|python_tag|>",), "", "; ", "", "parameters", True
    ),
)
FORMATS = {form.name: form for form in _FORMATS} | {"qwen3_xml": _FORMATS[0]}
CALL_TAGS = frozenset({END_CALL, *(opener for form in _FORMATS for opener in form.openers)})


def format_asked_by(prompt: str) -> CallFormat | None:
    return next((form for form in _FORMATS if re.search(form.sign, prompt)), None)
