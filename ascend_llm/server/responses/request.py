"""Reads a request for a response as the chat that it stands for."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pydantic import Field

from ascend_llm.checkpoint.text.calls.answer_parser import AnswerParser
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.server.encoding import Json
from ascend_llm.server.endpoint import Endpoint
from ascend_llm.server.errors import ApiError, unsupported
from ascend_llm.server.reply import Reply
from ascend_llm.server.responses.reply import ResponseReply
from ascend_llm.server.schema import ChatBody, RequestBody, Sampling, StreamOptions, StrictFields, check_body

STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
REPEATED = (
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
)
SAME_IN_A_CHAT = {
    *Sampling.model_fields,
    "stream",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
}


class TextOptions(StrictFields):
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {"verbosity": ["medium"]}

    format: Json = Field(default={"type": "text"})


class ReasoningOptions(StrictFields):
    IGNORED = ("summary", "generate_summary", "context")  # the whole reasoning is sent, and none is stored

    effort: str | None = None


class ResponseBody(RequestBody, Sampling):
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    def check(self) -> None:
        for name in self.model_fields_set.intersection(STATEFUL_FIELDS):
            raise unsupported(name, "It stores nothing, so send the whole conversation in input.")
        if self.n != 1 or self.prompt_logprobs is not None:
            raise unsupported("n" if self.n != 1 else "prompt_logprobs", "Use /v1/chat/completions.")
        for index, tool in enumerate(self.tools):
            if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
                example = '{"type": "function", "name": ..., "parameters": ...}'
                raise ApiError(400, f"A tool must be like {example}. No tool is built in.", f"tools[{index}]")

    def field_for(self, argument: str | None) -> str | None:
        names = {
            "response_format": "text",
            "reasoning_effort": "reasoning",
            "max_tokens": "max_output_tokens",
        }
        if argument == "structured_outputs" and self.structured_outputs is None:
            return "text"
        return "input" if (argument or "").startswith("messages") else names.get(argument or "", argument)

    def as_chat(self) -> ChatBody:
        functions = (
            {key: value for key, value in tool.items() if key != "type" and value is not None}
            for tool in self.tools
        )
        fields = {name: getattr(self, name) for name in self.model_fields_set & SAME_IN_A_CHAT} | {
            "messages": ([{"role": "system", "content": self.instructions}] if self.instructions else [])
            + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.effort,
            "tools": [{"type": "function", "function": function} for function in functions],
        }
        try:
            return check_body(ChatBody, fields)
        except ApiError as error:
            error.param = self.field_for(error.param)
            raise

    def echo(self) -> Json:
        """The settings that a response repeats."""
        options = {"text": {"format": self.text.format}, "reasoning": {"effort": self.reasoning.effort}}
        return {name: getattr(self, name) for name in REPEATED} | options | {"store": False, "metadata": {}}


def _messages(items: object) -> list[Json]:
    """An assistant's reasoning, text and calls come as separate items, and a template wants one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise ApiError(
            400, 'input must be text, or a list such as [{"role": "user", "content": "Hi"}].', "input"
        )
    messages: list[Json] = []

    def own_turn(is_open: Callable[[Json], bool]) -> Json:
        if not (messages and messages[-1]["role"] == "assistant" and is_open(messages[-1])):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            own_turn(lambda turn: "content" not in turn)["content"] = item.get("content")
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary")
            texts = (
                (part.get("text") for part in parts if isinstance(part, dict))
                if isinstance(parts, list)
                else ()
            )
            messages.append(
                {"role": "assistant", "reasoning_content": "\n".join(map(str, filter(None, texts)))}
            )
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            own_turn(bool).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
        else:
            raise unsupported(
                f"input[{index}].type", "Send messages, reasoning, function calls and their outputs."
            )
    return messages


class Responses(Endpoint[ResponseBody]):
    BODY, PROMPT_FIELD = ResponseBody, "input"

    def _open_reply(self, body: ResponseBody, budget: MemoryBudget) -> Reply:
        chat = body.as_chat()
        prompt = self._chat_prompt(chat)
        completions = self._prepare(prompt, chat.sampling() | {"max_tokens": chat.max_tokens}, budget)
        settings = body.echo() | {"model": self._settings.served_model_name}
        return ResponseReply(chat, completions, AnswerParser.after(prompt), settings)
