"""Splits an answer into reasoning, content and tool calls. How the text is cut into chunks never matters.

Only tags, and the white space next to them, are left out. What is not a call stays text, as it was written.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ascend_llm.checkpoint.text.calls.arriving import ArrivingText, Reader
from ascend_llm.checkpoint.text.calls.formats import CALL, FORMATS, NamedJson, Tags
from ascend_llm.checkpoint.text.calls.reading import (
    OpenCall,
    read_json_call,
    read_named_call,
    read_tagged_call,
)
from ascend_llm.checkpoint.text.calls.tool_use import ToolUse
from ascend_llm.checkpoint.text.reasoning import ReasoningSplitter, TagScanner, strip_gap


class Part(NamedTuple):
    """A "call" has a function's name as its text. Its "arguments" follow it, and together are JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


@dataclass
class ToolCall:
    name: str | None  # None if an earlier part began the call
    arguments: str = ""


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Answer":
        answer = cls()
        for kind, text in parts:
            if kind == "reasoning":
                answer.reasoning += text
            elif kind == "content":
                answer.content += text
            elif kind == "call":
                answer.calls.append(ToolCall(text))
            else:
                answer.calls = answer.calls or [ToolCall(None)]
                answer.calls[-1].arguments += text
        return answer


class AnswerParser:
    def __init__(self, answer_prefix: str, tools: ToolUse | None) -> None:
        self._splitter = ReasoningSplitter(answer_prefix)
        self._calls = CallSplitter(tools) if tools else None
        self._reasoning = TagScanner()
        self._call_in_reasoning = False

    @classmethod
    def after(cls, prompt: Mapping[str, Any]) -> "AnswerParser":
        """prompt: as `chat_prompt` returns it."""
        return cls(prompt.get("answer_prefix", ""), prompt.get("tool_use"))

    def feed(self, text: str, *, final: bool, truncated: bool = False) -> list[Part]:
        """`truncated`: the text ends at a token limit, and not where the model ended it."""
        reasoning, answer = self._splitter.feed(text, final=final)
        parts = [Part("content", answer)]
        if self._calls:
            reasoning, parts = self._find_calls(self._calls, reasoning, answer, final, truncated)
        return [part for part in (Part("reasoning", reasoning), *parts) if part.text]

    def _find_calls(
        self, calls: "CallSplitter", reasoning: str, answer: str, final: bool, truncated: bool
    ) -> tuple[str, list[Part]]:
        # A model may call a tool and end its turn without closing its reasoning. A call before the closing
        # tag is only a thought, though. So the reasoning from the first call on waits until we know which.
        scanner, unclosed = self._reasoning, self._splitter.in_reasoning
        scanner.unread += reasoning
        reasoning = ""
        if not self._call_in_reasoning:
            reasoning, self._call_in_reasoning = scanner.take_until(calls.opener, final or not unclosed)
        if self._call_in_reasoning and (final or not unclosed):
            self._call_in_reasoning = False
            space, held = scanner.take_space(), calls.opener + scanner.take_all()
            if unclosed and not truncated:
                parts = calls.feed(held, final=True)
                if calls.has_called:
                    return reasoning, parts
            reasoning += space + held
        return reasoning, calls.feed(answer, final=final)


class CallSplitter:
    """Takes the calls out of the content. If they may not be parallel, it takes only the first."""

    def __init__(self, tools: ToolUse) -> None:
        self._tools, self._format = tools, FORMATS[tools["format"]]
        form = self._format
        self.opener = CALL if CALL in form.openers or form.is_bare else form.openers[0]  # in a reasoning
        self._text, self._parts = ArrivingText(), list[Part]()
        self._reader = self._read_answer()
        self._space = ""  # at the end of the content so far, which a call would take with it
        self._has_content = self.has_called = False
        self._separator: str | None = None  # after a call: what keeps the content on its two sides apart

    def feed(self, text: str, *, final: bool) -> list[Part]:
        self._text.text += text
        self._text.is_whole = final
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    @property
    def _may_call(self) -> bool:
        return self._tools["is_parallel"] or not self.has_called

    def _read_answer(self) -> Reader[None]:
        text, form = self._text, self._format
        if form.is_bare:
            yield from text.take(*form.openers)
            yield from self._read_group(0)
        else:
            while self._may_call and (opener := (yield from text.until(form.openers, self._add_content))):
                yield from self._read_group(text.at - len(opener))
        yield from text.until((), self._add_content)
        if self._separator is None:
            self._parts.append(Part("content", self._space))

    def _read_group(self, start: int) -> Reader[None]:
        """After an opener. The text from `start` on stays content unless it is a call."""
        text, form = self._text, self._format
        separator, end = (form.separator or "").strip(), form.end.strip()
        are_adjacent = form.separator is not None and not separator  # each has its own closing tag
        goes_on = not form.start.strip() or (yield from text.take_all(form.start.strip()))
        while goes_on and self._may_call:
            call = OpenCall(self._begin_call, lambda piece: self._parts.append(Part("arguments", piece)))
            if isinstance(form.call, Tags):
                is_valid = yield from read_tagged_call(text, call, form.call, self._tools["functions"])
            elif isinstance(form.call, NamedJson):
                is_valid = yield from read_named_call(text, call, form.call)
            else:
                is_valid = yield from read_json_call(text, call, self._is_tool)
            following = yield from text.take(*filter(None, (separator, end)))
            if not call.is_sent and not (is_valid and (following or text.is_over or are_adjacent)):
                break
            call.send()
            start, goes_on = text.at, following == separator or (are_adjacent and not following)
        self._add_content(text.text[start : text.at])

    def _is_tool(self, name: str) -> bool:
        """Without an opener, only the name tells a call from an answer in JSON."""
        return not self._format.is_bare or name in self._tools["functions"]

    def _begin_call(self, name: str) -> None:
        self.has_called, self._separator, self._space = True, self._space or "\n", ""
        self._parts.append(Part("call", name))

    def _add_content(self, text: str) -> None:
        if not (words := text.rstrip()):
            self._space += text
            return
        text, self._space = self._space + words, text[len(words) :]
        if self._separator is not None:
            if not self._has_content:
                text = strip_gap(text)
            elif not text[0].isspace():
                text = self._separator + text
        self._has_content, self._separator = True, None
        self._parts.append(Part("content", text))
