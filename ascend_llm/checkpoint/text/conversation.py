"""Brings a conversation, in any form that transformers or an OpenAI client takes, into the one form that
templates are written for. Every entrance comes through here."""

import contextlib
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ascend_llm.checkpoint.text.function_schema import function_schema
from ascend_llm.errors import InvalidInputError, quote

Message = Mapping[str, Any]

EXAMPLE = '{"role": "user", "content": "Hi"}'
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates read the first two
# Few templates know "developer". "function" is the older name in OpenAI's API.
ROLE_SUBSTITUTES = {"developer": "system", "function": "tool"}
# What the openai client adds to the calls that it has received.
CLIENT_CALL_KEYS = ("index", "parsed_arguments")
MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]  # each with a `role`, a text as its `content`, and no nulls
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # for the template
    add_generation_prompt: bool
    continued_key: str | None  # the key of the last message whose text the model is to continue

    @property
    def has_tool_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)

    def messages_for(self, template: str) -> list[dict[str, Any]]:
        """The messages, with the roles that this template's text knows."""
        substitutes = dict(ROLE_SUBSTITUTES)
        if "'developer'" in template or '"developer"' in template:
            del substitutes["developer"]
        return [m | {"role": substitutes.get(m["role"], m["role"])} for m in self.messages]


def read_conversation(
    messages: object,
    *,
    add_generation_prompt: object = None,
    continue_final_message: object = False,
    tools: object = None,
    documents: object = None,
    chat_template_kwargs: object = None,
    **unknown: object,
) -> Conversation:
    if unknown:
        raise InvalidInputError(
            f"Unknown chat arguments: {', '.join(unknown)}. Sampling settings go in SamplingParams, and a "
            "template's own variables, such as enable_thinking, in chat_template_kwargs."
        )
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise _wrong("chat_template_kwargs", "a dict", chat_template_kwargs)
    # Clients of vLLM send these options among the template's variables.
    variables = {"documents": _plain(documents, "documents"), **(chat_template_kwargs or {})}
    add_generation_prompt = variables.pop("add_generation_prompt", add_generation_prompt)
    continue_final_message = variables.pop("continue_final_message", continue_final_message)
    tools = variables.pop("tools", tools)

    given = _plain(messages, "messages")
    if not isinstance(given, list | tuple) or not given:
        raise InvalidInputError(f"messages must be a non-empty list such as [{EXAMPLE}].")
    checked = [_read_message(message, index) for index, message in enumerate(given)]
    continued_key = _continued_key(continue_final_message, checked[-1])
    if add_generation_prompt is None:
        add_generation_prompt = continued_key is None
    elif not isinstance(add_generation_prompt, int) or add_generation_prompt not in (0, 1):
        raise _wrong("add_generation_prompt", "true or false", add_generation_prompt)
    if add_generation_prompt and continued_key:
        raise InvalidInputError(
            "add_generation_prompt opens a new message, and continue_final_message continues the last one. "
            "Set only one of them.",
            argument="continue_final_message",
        )
    return Conversation(checked, _read_tools(tools), variables, bool(add_generation_prompt), continued_key)


def _plain(value: object, name: str) -> Any:
    """A copy made of dicts, lists and scalars, so that a template cannot call the user's objects."""

    def convert(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, str):
            return "".join(item)  # the text of a subclass of str, such as numpy's
        if isinstance(item, Sequence):
            return list(item)
        for method in ("model_dump", "tolist"):  # pydantic's models, as the openai client's are; arrays
            if hasattr(item, method):
                return getattr(item, method)()
        if name == "tools" and (inspect.isfunction(item) or inspect.ismethod(item)):
            return function_schema(item)
        # Bytes are neither text nor JSON, so this is refused wherever the object would have been read.
        return type(item).__name__.encode()

    try:
        return msgspec.to_builtins(value, enc_hook=convert, builtin_types=(bytes, bytearray))
    except (TypeError, RecursionError) as error:
        raise InvalidInputError(f"{name} must be data as JSON holds it ({error}).", argument=name) from None


def _read_message(given: object, index: int) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InvalidInputError(
            f"Message {index} must be a dict with a role, such as {EXAMPLE}.", argument=f"messages[{index}]"
        )
    message = {key: value for key, value in given.items() if value is not None}
    calls = message.pop("tool_calls", [])
    if "function_call" in message and not calls:  # OpenAI's older form
        calls = [{"function": message.pop("function_call")}]
    if calls:
        message["tool_calls"] = _read_calls(calls, f"messages[{index}].tool_calls")
    for key in REASONING_KEYS:
        if key in message and not isinstance(message[key], str):
            raise _wrong(f"messages[{index}].{key}", "text", message[key])
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if reasoning is not None:
        message["reasoning_content"] = reasoning
        message.setdefault("thinking", reasoning)
    message["content"] = _read_content(message, index)
    return message


def _read_content(message: dict[str, Any], index: int) -> str:
    content: Any = message.get("content")
    is_tool_result = message["role"] in ("tool", "function", "ipython")
    may_be_empty = is_tool_result or message["role"] == "assistant" or "tool_calls" in message
    if may_be_empty and content in (None, ""):
        content = message.get("refusal", "")
    if isinstance(content, str):
        return content
    is_list = isinstance(content, list | tuple)
    if is_tool_result and not (is_list and content and all(map(_is_part, content))):
        with contextlib.suppress(TypeError):  # what a tool returned, not yet serialised
            return json.dumps(content, ensure_ascii=False)
    elif is_list and all(isinstance(part, dict) and part.get("type") not in MEDIA_TYPES for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise InvalidInputError(
        f'The content of message {index} must be text, or a list of parts such as {{"type": "text", '
        '"text": "Hi"}. Images, audio and files are not supported.',
        argument=None if content is None else f"messages[{index}].content",
    )


def _is_part(item: object) -> bool:
    """Whether it is a part of a content, and not a record in the list that a tool returned."""
    if not isinstance(item, dict):
        return False
    return item.get("type") in ("text", "input_text", "output_text", *MEDIA_TYPES) or list(item) == ["text"]


def _read_calls(calls: object, name: str) -> list[dict[str, Any]]:
    """A call is {"type": "function", "function": {"name": ..., "arguments": ...}}, or only the inner dict."""
    if not isinstance(calls, list | tuple):
        raise _wrong(name, "a list", calls)
    checked = []
    for index, call in enumerate(calls):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _wrong(f"{name}[{index}]", 'like {"function": {"name": ..., "arguments": ...}}', call)
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            # Templates are written for an object. What a model got wrong goes back to it as it was.
            with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
                arguments = msgspec.json.decode(arguments, type=dict)
        # Templates may print the whole dict, and models write the name first.
        function = {"name": function["name"], **_without_client_keys(function), "arguments": arguments}
        if "function" in call:
            checked.append(_without_client_keys(call) | {"type": "function", "function": function})
        else:
            checked.append(function)
    return checked


def _without_client_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None and key not in CLIENT_CALL_KEYS}


def _read_tools(given: object) -> list[dict[str, Any]] | None:
    if given is None:
        return None
    tools = _plain(given, "tools")
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise _wrong("tools", "a list of JSON schemas or Python functions", given)
    return list(tools)


def _continued_key(setting: object, last_message: dict[str, Any]) -> str | None:
    """As in transformers, True means the content, and a string names another key."""
    if not isinstance(setting, bool | str | None):
        raise _wrong("continue_final_message", "true, false or a key of the last message", setting)
    if not setting:
        return None
    key = setting if isinstance(setting, str) else "content"
    if not isinstance(last_message.get(key), str):
        raise InvalidInputError(
            f"continue_final_message is {quote(key)}, but the last message has no text under that key.",
            argument="continue_final_message",
        )
    return key


def _wrong(name: str, wanted: str, value: object) -> InvalidInputError:
    return InvalidInputError(f"{name} must be {wanted}, got {quote(value)}.", argument=name)
