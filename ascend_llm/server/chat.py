"""/v1/chat/completions"""

import uuid
from collections.abc import Iterator, Sequence

from ascend_llm.checkpoint.text.calls.answer_parser import Answer, AnswerParser
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.request import Completion
from ascend_llm.server import logprobs
from ascend_llm.server.encoding import Json
from ascend_llm.server.endpoint import Endpoint
from ascend_llm.server.reply import ChoicesReply, Reply
from ascend_llm.server.schema import ChatBody


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class Chat(Endpoint[ChatBody]):
    BODY, PROMPT_FIELD = ChatBody, "messages"

    def _open_reply(self, body: ChatBody, budget: MemoryBudget) -> Reply:
        prompt = self._chat_prompt(body)
        sampling = body.sampling() | {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        completions = self._prepare(prompt, sampling, budget)
        return ChatReply(self._settings.served_model_name, body, completions, prompt, self._tokenizer)


class ChatReply(ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: str, body: ChatBody, completions: list[Completion], prompt: Json, tokenizer: Tokenizer
    ) -> None:
        super().__init__(model, body, completions)
        self._parsers = [AnswerParser.after(prompt) for _ in completions]
        self._tokenizer, self._top = tokenizer, body.top_logprobs
        self._calls: dict[int, int] = {}  # begun so far, by each choice that has begun
        self._unsent = {"prompt_token_ids": prompt["prompt_token_ids"]} if body.return_token_ids else {}

    def whole(self, deltas: Sequence[StreamDelta]) -> Json:
        return super().whole(deltas) | self._prompt_logprobs(0) | self._unsent

    def chunks(self, deltas: Sequence[StreamDelta], *, last: bool) -> Iterator[Json]:
        for chunk in super().chunks(deltas, last=last):
            yield chunk | self._unsent
            self._unsent = {}

    def _choices(self, delta: StreamDelta) -> list[Json]:
        index, begins = delta.index, delta.index not in self._calls
        parts = self._parsers[index].feed(
            delta.text, final=delta.finish_reason is not None, truncated=delta.finish_reason == "length"
        )
        fields = self._fields(index, Answer.of(parts))
        reason = "tool_calls" if delta.finish_reason == "stop" and self._calls[index] else delta.finish_reason
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reason}
        if delta.logprobs is not None:
            content = logprobs.for_chat(self._tokenizer, delta.token_ids, delta.logprobs, self._top)
            choice["logprobs"] = {"content": content}
        if not self.streams:
            empty = None if self._calls[index] else ""
            return [choice | {"message": {"role": "assistant", "content": empty, **fields}}]

        choices = (
            [choice | {"delta": fields}] if fields or reason or delta.logprobs or self._returns_ids else []
        )
        # The role has a chunk of its own: the openai client would count a first chunk's logprobs twice.
        role = {"role": "assistant", "content": ""}
        opening = {"index": index, "logprobs": None, "finish_reason": None, "delta": role}
        return [opening, *choices] if begins else choices

    def _fields(self, index: int, answer: Answer) -> Json:
        fields: Json = dict.fromkeys(
            ("reasoning", "reasoning_content") if answer.reasoning else (), answer.reasoning
        )
        if answer.content:
            fields["content"] = answer.content
        self._calls.setdefault(index, 0)
        for call in answer.calls:
            entry: Json = {"function": {"arguments": call.arguments}}
            if call.name is not None:
                entry = {"id": new_call_id(), "type": "function", "function": vars(call)}
                self._calls[index] += 1
            fields.setdefault("tool_calls", []).append(
                {"index": self._calls[index] - 1, **entry} if self.streams else entry
            )
        return fields
