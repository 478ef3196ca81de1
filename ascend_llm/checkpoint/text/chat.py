"""Turns a conversation into prompt text with the model's own template, in a sandbox."""

import functools
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ascend_llm.checkpoint.fields import Fields, read_text
from ascend_llm.checkpoint.text.calls.formats import CallFormat, NamedJson, format_asked_by
from ascend_llm.checkpoint.text.calls.prompting import with_numbered_calls, with_tools_in_system_message
from ascend_llm.checkpoint.text.conversation import REASONING_KEYS, Conversation
from ascend_llm.checkpoint.text.reasoning import THINK
from ascend_llm.errors import CheckpointError, InvalidInputError, quote

logger = logging.getLogger(__name__)

CONTINUE_HERE = "ASCEND_LLM_CONTINUE_HERE"


class ChatFormat:
    def __init__(self, folder: Path, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        self.templates = _read_templates(folder)
        self._warnings_given: set[str] = set()

    def render(self, conversation: Conversation, template: str | None) -> str:
        """`template` is a template's text, or the name of one of the model's."""
        source = self.source(template, has_tools=conversation.tools is not None)
        messages = conversation.messages_for(source)
        form = call_format_of(source) if conversation.has_tool_calls or conversation.tools else None
        if conversation.has_tool_calls and "tool_calls" not in source:  # Granite's
            messages = [_with_calls_as_content(message, form) for message in messages]
        tools = conversation.tools
        if form and isinstance(form.call, NamedJson):
            if form.call.is_numbered:
                messages = with_numbered_calls(messages)
            elif tools and not re.search(r"\btools\b", source):
                messages, tools = with_tools_in_system_message(messages, tools, form), None
        if conversation.continued_key:
            messages[-1] = _mark_continuation(messages[-1], conversation.continued_key)
        context = {**self._special_tokens, **conversation.variables, "messages": messages}
        if THINK in source and "enable_thinking" in context:  # DeepSeek's have another name for it
            context.setdefault("thinking", context["enable_thinking"])
        context |= {"tools": tools, "add_generation_prompt": conversation.add_generation_prompt}
        try:
            text = _render(source, context)
        except InvalidInputError:
            if not conversation.has_tool_calls:
                raise
            # Some templates, such as DeepSeek's, add a call's arguments to a string.
            context["messages"] = list(map(_with_arguments_as_text, messages))
            text = _render(source, context)
        self._check_nothing_is_dropped(source, context)
        return _cut_at_continuation(text) if conversation.continued_key else text

    def source(self, template: str | None, *, has_tools: bool) -> str:
        name = template or ("tool_use" if has_tools and "tool_use" in self.templates else "default")
        source = self.templates.get(name, template)
        if not source:
            raise InvalidInputError("This model has no chat template. Use generate(), or pass chat_template.")
        if name not in self.templates and "{" not in source:
            raise InvalidInputError(
                f"chat_template must be a Jinja template's text or one of {sorted(self.templates)}, "
                f"got {quote(source)}."
            )
        return source

    def _check_nothing_is_dropped(self, source: str, context: dict[str, Any]) -> None:
        """Renders the conversation with a label in place of each text and call, to see which are shown."""
        messages = context["messages"]
        probe = context | {"messages": [_labelled(message, index) for index, message in enumerate(messages)]}
        text = _try_render(source, probe)
        if text is None:  # the template looks into the texts
            return
        for name in ("tools", "documents"):
            if context[name] and _try_render(source, probe | {name: None}) == text:
                raise InvalidInputError(
                    f"This chat template has no place for {name}, so the model would not see them. Leave "
                    "them out, put them in a message, or use another model or template.",
                    argument=name,
                )
        shown = set(re.findall(r"~\d+~|_\d+_", text))
        for index, message in enumerate(messages):
            role = message["role"]
            if message["content"] and f"~{index}~" not in shown:
                # A template may keep only the latest turns, or only the calls of a message, on purpose.
                if role not in ("user", "assistant"):
                    raise InvalidInputError(
                        f"This chat template has no place for message {index}, whose role is {quote(role)}, "
                        "so the model would not see it. Give it another role or position."
                    )
                self._warn_once("The chat template leaves out the text of some messages.")
            if "tool_calls" in message and f"_{index}_" not in shown:
                if "tools" not in source:
                    raise InvalidInputError(
                        f"This chat template has no place for the tool_calls of message {index}, so the "
                        "model would not see them. Write them in its content, or use another model."
                    )
                self._warn_once("The chat template leaves out tool_calls. Write them in the content instead.")

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings_given:
            self._warnings_given.add(warning)
            logger.warning("%s", warning)


@functools.lru_cache(maxsize=8)
def call_format_of(source: str) -> CallFormat | None:
    """The format in which a template asks the model to call tools."""
    function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
    messages, tools = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": function}]
    context = {
        "messages": messages,
        "tools": tools,
        "add_generation_prompt": True,
        "bos_token": "",
        "eos_token": "",
    }
    if form := format_asked_by(_try_render(source, context) or ""):
        return form
    # DeepSeek's and Kimi's show the format only in an earlier call.
    call = {"id": "0", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    context["messages"] = [*messages, {"role": "assistant", "content": "", "tool_calls": [call]}]
    form = format_asked_by(_try_render(source, context) or "")
    return form if form and isinstance(form.call, NamedJson) else None


def _with_calls_as_content(message: dict[str, Any], form: CallFormat | None) -> dict[str, Any]:
    if "tool_calls" not in message or not form or not form.separator or not isinstance(form.call, str):
        return message
    message = dict(message)
    calls = [call.get("function", call) for call in message.pop("tool_calls")]
    return message | {"content": message["content"] + form.write_json(calls)}


def check_template(source: str) -> None:
    try:
        _compile(source)
    except RecursionError:
        raise CheckpointError("The chat template is nested too deeply. Pass another chat_template.") from None
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"The chat template is broken at line {error.lineno} ({error.message}). Fix "
            "chat_template.jinja or tokenizer_config.json, or pass another chat_template."
        ) from None


def _render(source: str, context: dict[str, Any]) -> str:
    check_template(source)
    try:
        return _compile(source).render(context)
    except Exception as error:  # a template is a program, and can fail as any expression can
        raise InvalidInputError(f"The chat template cannot format these messages: {error}") from None


def _try_render(source: str, context: dict[str, Any]) -> str | None:
    try:
        return _render(source, context)
    except InvalidInputError:
        return None


def _labelled(message: dict[str, Any], index: int) -> dict[str, Any]:
    labelled = message | {"content": f"~{index}~" if message["content"] else ""}
    return _edit_calls(labelled, lambda function: {"name": f"_{index}_"})


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        return {} if isinstance(arguments, str) else {"arguments": json.dumps(arguments, ensure_ascii=False)}

    return _edit_calls(message, as_text)


def _edit_calls(
    message: dict[str, Any], changes: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """A copy of the message, with `changes` made to the name or arguments of each call."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        function = function | changes(function)
        calls.append(call | {"function": function} if "function" in call else function)
    return message | {"tool_calls": calls} if calls else message


def _mark_continuation(message: dict[str, Any], key: str) -> dict[str, Any]:
    """The mark ends with a space, which shows whether the template trims the text."""
    keys = REASONING_KEYS if key in REASONING_KEYS else (key,)
    return message | {name: f"{message[key]}{CONTINUE_HERE} " for name in keys if name in message}


def _cut_at_continuation(text: str) -> str:
    before, mark, after = text.rpartition(CONTINUE_HERE)
    if not mark:
        raise InvalidInputError(
            "The chat template does not show the text that continue_final_message is to continue.",
            argument="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


def _read_templates(folder: Path) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if os.path.lexists(folder / "chat_template.jinja"):
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    for file_name in ("tokenizer_config.json", "chat_template.json"):
        fields = Fields.read(folder / file_name, optional=True)
        stored = fields.values.get("chat_template")
        if isinstance(stored, list):
            named = [Fields(entry if isinstance(entry, dict) else {}, fields.origin) for entry in stored]
            return {entry.text("name"): entry.text("template") for entry in named}
        if stored:
            return {"default": fields.text("chat_template")}
    return {}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """The settings and helpers are those that templates are written against in transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
