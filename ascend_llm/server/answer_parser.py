"""Splits an answer into reasoning, content and tool calls. How the text is cut into chunks never matters.

Only tags, and the white space next to them, are left out. What is not a call stays text, as it was written.
"""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from ascend_llm.checkpoint.text.reasoning import CALL, END_CALL, ReasoningSplitter, TagScanner, strip_gap

ARGUMENT_KEYS = {"arguments", "parameters"}
LABEL_KEYS = {"name", "type", "id"}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object, in the model's own spelling


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class AnswerParser:
    """`answer_prefix` comes from the chat prompt. With `tools`, calls are looked for."""

    def __init__(self, answer_prefix: str, *, tools: bool, parallel_calls: bool = True) -> None:
        self._splitter = ReasoningSplitter(answer_prefix)
        self._calls = CallSplitter(parallel_calls) if tools else None
        self._reasoning = TagScanner()
        self._call_in_reasoning = False

    def feed(self, text: str, *, final: bool, truncated: bool = False) -> Parts:
        """`truncated`: the text ends at a token limit, and not where the model ended it."""
        reasoning, answer = self._splitter.feed(text, final=final)
        if self._calls is None:
            return Parts(reasoning, answer)

        # A model may call a tool and end its turn without closing its reasoning. A call before the closing
        # tag is only a thought, though. So the reasoning from the first call on waits until we know which.
        scanner, unclosed = self._reasoning, self._splitter.in_reasoning
        scanner.unread += reasoning
        reasoning = ""
        if not self._call_in_reasoning:
            reasoning, self._call_in_reasoning = scanner.take_until(CALL, final or not unclosed)
        if self._call_in_reasoning and (final or not unclosed):
            self._call_in_reasoning = False
            held = scanner.take_space() + CALL + scanner.take_all()
            if unclosed and not truncated:
                content, calls = self._calls.feed(held, final=True)
                if calls:
                    return Parts(reasoning, strip_gap(content), calls)
            reasoning += held
        return Parts(reasoning, *self._calls.feed(answer, final=final))


class CallSplitter:
    """Takes calls in <tool_call> tags out of the content. Without `parallel`, it takes only the first."""

    def __init__(self, parallel: bool) -> None:
        self._parallel = parallel
        self._scanner = TagScanner()
        self._in_call = False
        self._searched = 0  # no closing tag of the open call starts before this
        self._has_content = self._has_called = False
        self._separator: str | None = None  # after a call: what keeps the content on its two sides apart

    def feed(self, text: str, *, final: bool) -> tuple[str, list[ToolCall]]:
        scanner, content, calls = self._scanner, "", list[ToolCall]()
        scanner.unread += text
        while True:
            if not self._in_call:
                before, self._in_call = scanner.take_until(CALL, final)
                content += self._as_content(before)
            if not self._in_call:
                return content, calls
            end = self._end_of_call()
            if end is None and not final:
                return content, calls

            end = len(scanner.unread) if end is None else end
            after = end + len(END_CALL)
            space = scanner.take_space()
            call = _read_call(scanner.unread[:end]) if self._parallel or not self._has_called else None
            if call:
                calls.append(call)
                self._has_called, self._separator = True, space or "\n"
            else:
                content += self._as_content(space + CALL + scanner.unread[:after])
            scanner.unread = scanner.unread[after:]
            self._in_call, self._searched = False, 0

    def _end_of_call(self) -> int | None:
        text = self._scanner.unread
        end = text.find(END_CALL, self._searched)
        while end >= 0 and _ends_inside_string(text[:end]):
            end = text.find(END_CALL, end + 1)
        self._searched = max(0, len(text) - len(END_CALL) + 1)
        return end if end >= 0 else None

    def _as_content(self, text: str) -> str:
        if self._separator is not None:
            if not text.strip():
                return ""
            if not self._has_content:
                text = strip_gap(text)
            elif not text[0].isspace():
                text = self._separator + text
            self._separator = None
        self._has_content = self._has_content or bool(text)
        return text


def _ends_inside_string(text: str) -> bool:
    """An argument may quote the closing tag."""
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and error.msg.startswith("Unterminated string")
    return False


def _read_call(text: str) -> ToolCall | None:
    """None unless a call can carry all that the text says. Numbers and repeated keys stay as written."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        pairs = json.loads(text, object_pairs_hook=list, parse_int=str)
        others = fields.keys() - LABEL_KEYS
        if len(pairs) > len(fields) or len(others) > 1 or not others <= ARGUMENT_KEYS:
            return None
        name = msgspec.json.decode(fields["name"], type=str)
        arguments = bytes(fields[others.pop()]).decode() if others else "{}"
        if arguments.startswith('"'):  # an object inside a string, as OpenAI's API writes it
            arguments = json.loads(arguments)
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, ValueError, KeyError, RecursionError):
        return None
    return ToolCall(name, arguments) if name else None
