"""/v1/chat/completions"""

import re
import uuid
from collections.abc import Sequence

from ascend_llm.checkpoint.text.reasoning import CALL
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.request import Completion
from ascend_llm.errors import InvalidInputError
from ascend_llm.server import logprobs
from ascend_llm.server.answer_parser import AnswerParser, Parts
from ascend_llm.server.async_engine import AsyncEngine
from ascend_llm.server.encoding import Json
from ascend_llm.server.endpoint import Endpoint
from ascend_llm.server.errors import ApiError
from ascend_llm.server.reply import Reply
from ascend_llm.server.schema import ChatBody
from ascend_llm.server.settings import Settings


class Chat(Endpoint[ChatBody]):
    BODY, PROMPT_FIELD = ChatBody, "messages"

    def __init__(self, engine: AsyncEngine, settings: Settings) -> None:
        super().__init__(engine, settings)
        self._calls_tools = self._asks_for_json_calls()

    def _open_reply(self, body: ChatBody, budget: MemoryBudget) -> Reply:
        if not self._llm.has_chat_template:
            raise InvalidInputError("This model has no chat template. Use /v1/completions.")
        tools = body.tools if body.tool_choice == "auto" else []
        if not self._calls_tools and (tools or any(message.get("tool_calls") for message in body.messages)):
            message = (
                f"This model's chat template does not ask for JSON in {CALL} tags, the one form of tool "
                "call that this server reads. Leave tools and tool_calls out, or serve a model such as Qwen3."
            )
            raise ApiError(400, message, "tools" if tools else "messages", "unsupported_parameter")
        prompt = self._llm.chat_prompt(
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=tools or None,
            chat_template_kwargs=self._settings.template_variables | body.chat_template_kwargs,
        )
        sampling = body.sampling() | {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        completions = self._prepare(prompt, sampling, budget)
        prefix = prompt.get("answer_prefix", "")
        parsers = [
            AnswerParser(prefix, tools=bool(tools), parallel_calls=body.parallel_tool_calls)
            for _ in completions
        ]
        return ChatReply(self._settings.served_model_name, body, completions, parsers, self._tokenizer)

    def _asks_for_json_calls(self) -> bool:
        function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            prompt = self._llm.chat_prompt(
                [{"role": "user", "content": "Hi"}], tools=[{"type": "function", "function": function}]
            )
        except InvalidInputError:
            return False
        return re.search(CALL + r"\s*\{", prompt["prompt"]) is not None


class ChatReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        model: str,
        body: ChatBody,
        completions: list[Completion],
        parsers: list[AnswerParser],
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(model, body, completions)
        self._parsers, self._tokenizer = parsers, tokenizer
        self._top = body.top_logprobs
        self._calls: dict[int, int] = {}  # made so far, by each choice that has begun

    def whole(self, deltas: Sequence[StreamDelta]) -> Json:
        return super().whole(deltas) | self._prompt_logprobs(0)

    def _choices(self, delta: StreamDelta) -> list[Json]:
        index, begins = delta.index, delta.index not in self._calls
        parts = self._parsers[index].feed(
            delta.text, final=delta.finish_reason is not None, truncated=delta.finish_reason == "length"
        )
        fields = self._fields(index, parts)
        reason = "tool_calls" if delta.finish_reason == "stop" and self._calls[index] else delta.finish_reason
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reason}
        if delta.logprobs is not None:
            content = logprobs.for_chat(self._tokenizer, delta.token_ids, delta.logprobs, self._top)
            choice["logprobs"] = {"content": content}
        if not self.streams:
            empty = None if self._calls[index] else ""
            return [choice | {"message": {"role": "assistant", "content": empty, **fields}}]

        choices = [choice | {"delta": fields}] if fields or reason or delta.logprobs else []
        # The role has a chunk of its own: the openai client would count a first chunk's logprobs twice.
        role = {"role": "assistant", "content": ""}
        opening = {"index": index, "logprobs": None, "finish_reason": None, "delta": role}
        return [opening, *choices] if begins else choices

    def _fields(self, index: int, parts: Parts) -> Json:
        fields: Json = {"reasoning_content": parts.reasoning} if parts.reasoning else {}
        if parts.content:
            fields["content"] = parts.content
        made = self._calls.setdefault(index, 0)
        for place, call in enumerate(parts.calls, made):
            entry: Json = {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": call._asdict(),
            }
            fields.setdefault("tool_calls", []).append({"index": place, **entry} if self.streams else entry)
            self._calls[index] += 1
        return fields
