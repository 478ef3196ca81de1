"""A response is a list of items, and its stream tells how each is opened, grows and is closed."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ascend_llm.checkpoint.text.calls.answer_parser import AnswerParser, Part
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.request import Completion
from ascend_llm.server.chat import new_call_id
from ascend_llm.server.encoding import Json
from ascend_llm.server.reply import Reply
from ascend_llm.server.schema import Body


class ItemKind(NamedTuple):
    type: str
    id_prefix: str
    text_type: str  # names its events, and the one part of its content


REASONING = ItemKind("reasoning", "rs", "reasoning_text")
MESSAGE = ItemKind("message", "msg", "output_text")
CALL = ItemKind("function_call", "fc", "function_call_arguments")
KINDS = {"reasoning": REASONING, "content": MESSAGE, "call": CALL, "arguments": CALL}


class Item:
    """Its methods return events, without their numbers."""

    def __init__(self, kind: ItemKind, index: int, name: str) -> None:
        self.kind, self._index, self._name = kind, index, name
        self._id, self._call_id = f"{kind.id_prefix}_{uuid.uuid4().hex}", new_call_id()
        self._pieces: list[str] = []
        self._status = "in_progress"

    def to_json(self) -> Json:
        fields: Json = {"id": self._id, "type": self.kind.type, "status": self._status}
        if self.kind is CALL:
            return fields | {"call_id": self._call_id, "name": self._name, "arguments": "".join(self._pieces)}
        content = [] if self._status == "in_progress" else [self._part()]
        own: Json = {"role": "assistant"} if self.kind is MESSAGE else {"summary": []}
        return fields | {"content": content} | own

    def open(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.to_json()}
        if self.kind is not CALL:
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Json:
        self._pieces.append(text)
        return self._event(f"{self.kind.text_type}.delta", delta=text, **self._logprobs())

    def close(self, status: str) -> Iterator[Json]:
        self._status, text, done = status, "".join(self._pieces), f"{self.kind.text_type}.done"
        if self.kind is CALL:
            yield self._event(done, name=self._name, arguments=text)
        else:
            yield self._event(done, text=text, **self._logprobs())
            yield self._event("content_part.done", part=self._part())
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.to_json()}

    def _part(self) -> Json:
        part = {"type": self.kind.text_type, "text": "".join(self._pieces)}
        return part | {"annotations": []} if self.kind is MESSAGE else part

    def _logprobs(self) -> Json:
        return {"logprobs": []} if self.kind is MESSAGE else {}

    def _event(self, event: str, **fields: object) -> Json:
        place: Json = {"item_id": self._id, "output_index": self._index}
        if self.kind is not CALL:
            place["content_index"] = 0
        return {"type": f"response.{event}", **place, **fields}


class ResponseReply(Reply):
    def __init__(
        self, body: Body, completions: list[Completion], parser: AnswerParser, settings: Json
    ) -> None:
        super().__init__("resp_", body, completions)
        self._parser, self._items, self._numbers = parser, list[Item](), itertools.count()
        self._envelope = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            **settings,
        }

    def whole(self, deltas: Sequence[StreamDelta]) -> Json:
        response: Json = deque(self.chunks(deltas, last=True), maxlen=1)[0]["response"]
        return response

    def chunks(self, deltas: Sequence[StreamDelta], *, last: bool) -> Iterator[Json]:
        for delta in deltas:
            for event in self._events(delta):
                yield event | {"sequence_number": next(self._numbers)}

    def _events(self, delta: StreamDelta) -> Iterator[Json]:
        if not self.completion_tokens:
            for name in ("created", "in_progress"):
                yield {"type": f"response.{name}", "response": self._response("in_progress")}
        self.completion_tokens += len(delta.token_ids)
        is_cut = delta.finish_reason == "length"
        parts = self._parser.feed(delta.text, final=delta.finish_reason is not None, truncated=is_cut)
        if delta.finish_reason and not (parts or self._items):  # clients expect a message, even an empty one
            parts = [Part("content", "")]
        for part in parts:
            yield from self._add(part)
        if delta.finish_reason:
            status = "incomplete" if is_cut else "completed"
            yield from self._items[-1].close(status)
            yield {"type": f"response.{status}", "response": self._response(status)}

    def _add(self, part: Part) -> Iterator[Json]:
        if not self._items or part.kind == "call" or KINDS[part.kind] is not self._items[-1].kind:
            if self._items:
                yield from self._items[-1].close("completed")
            self._items.append(Item(KINDS[part.kind], len(self._items), part.text))
            yield from self._items[-1].open()
        if part.kind != "call":
            yield self._items[-1].add(part.text)

    def _response(self, status: str) -> Json:
        text = self.completions[0].text
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": text.reasoning_tokens if text else 0},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return self._envelope | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.to_json() for item in self._items],
            "usage": None if status == "in_progress" else usage,
        }
