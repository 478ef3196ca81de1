"""Splits an answer into reasoning, content and tool calls. How the text is cut into chunks never matters."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_llm.server.encoding import parse_json

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class AnswerParser:
    """Reasoning can only come first. The white space around it, and around a call, belongs to neither side.

    Each state is a method that takes what it can from `_held`, and returns whether the state has changed.
    """

    def __init__(self, *, thinking: bool, tools: bool) -> None:
        """thinking: the prompt has opened the reasoning. tools: calls are looked for."""
        self._state: Callable[[Parts, bool], bool] = self._at_start
        self._thinking, self._tools = thinking, tools
        self._held = ""
        self._skips_space = False
        self._opening = ""  # a call's tag, with the space before it
        self._searched = 0  # no closing tag of the open call starts before this

    def feed(self, text: str, *, final: bool) -> Parts:
        self._held += text
        parts = Parts()
        while True:
            if self._skips_space:
                self._held = self._held.lstrip()
                self._skips_space = not self._held
            if not self._state(parts, final):
                return parts

    def _at_start(self, parts: Parts, final: bool) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._thinking = start[len(THINK) :], True
        elif THINK.startswith(start) and not final:
            return False
        self._state = self._in_reasoning if self._thinking else self._in_content
        self._skips_space = self._thinking
        return True

    def _in_reasoning(self, parts: Parts, final: bool) -> bool:
        text, closing = self._take_until(END_THINK, final)
        parts.reasoning += text
        if closing:
            self._state, self._skips_space = self._in_content, True
        return bool(closing)

    def _in_content(self, parts: Parts, final: bool) -> bool:
        if not self._tools:
            parts.content, self._held = parts.content + self._held, ""
            return False
        text, self._opening = self._take_until(CALL, final)
        parts.content += text
        if self._opening:
            self._state, self._searched = self._in_call, 0
        return bool(self._opening)

    def _in_call(self, parts: Parts, final: bool) -> bool:
        end = self._held.find(END_CALL, self._searched)
        while end >= 0 and _ends_inside_string(self._held[:end]):
            end = self._held.find(END_CALL, end + 1)
        if end < 0 and not final:
            self._searched = max(0, len(self._held) - len(END_CALL) + 1)
            return False
        end, after = (len(self._held),) * 2 if end < 0 else (end, end + len(END_CALL))
        if call := _read_call(self._held[:end]):
            parts.calls.append(call)
        else:
            parts.content += self._opening + self._held[:after]
        self._state, self._held, self._skips_space = self._in_content, self._held[after:], bool(call)
        return True

    def _take_until(self, tag: str, final: bool) -> tuple[str, str]:
        """The text that is surely before `tag`, and the tag with the space before it, if it has come."""
        held = self._held
        if (at := held.find(tag)) >= 0:
            text, self._held = held[:at].rstrip(), held[at + len(tag) :]
            return text, held[len(text) : at + len(tag)]
        at = held.rfind("<")
        text = held if final else (held[:at] if at >= 0 and tag.startswith(held[at:]) else held).rstrip()
        self._held = held[len(text) :]
        return text, ""


def _ends_inside_string(text: str) -> bool:
    """An argument may quote the closing tag."""
    try:
        parse_json(text)
    except ValueError as error:
        return isinstance(error, json.JSONDecodeError) and error.msg.startswith("Unterminated string")
    return False


def _read_call(text: str) -> ToolCall | None:
    try:
        call = parse_json(text)
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        if name and isinstance(name, str) and isinstance(arguments, dict):
            return ToolCall(name, json.dumps(arguments, ensure_ascii=False))
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None
