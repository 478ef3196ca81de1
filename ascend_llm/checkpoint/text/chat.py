"""Turns a conversation into prompt text with the model's own template, in a sandbox."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ascend_llm.checkpoint.fields import Fields, read_text
from ascend_llm.errors import CheckpointError, InvalidInputError

Message = Mapping[str, Any]


class ChatFormat:
    def __init__(self, folder: Path, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        self.templates = _read_templates(folder)

    def render(
        self,
        messages: Sequence[Message],
        *,
        template: str | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`template` is a template's text, or the name of one of the model's."""
        conversation = check_messages(messages)
        name = template or ("tool_use" if tools is not None and "tool_use" in self.templates else "default")
        source = self.templates.get(name, template)
        if not source:
            raise InvalidInputError("This model has no chat template. Use generate(), or pass chat_template.")
        if name not in self.templates and "{" not in source:
            raise InvalidInputError(
                f"chat_template must be a Jinja template's text or one of {sorted(self.templates)}, "
                f"got {source!r:.60}."
            )
        context: dict[str, Any] = {**self._special_tokens, "documents": None, "tools": tools}
        context |= {
            "add_generation_prompt": add_generation_prompt,
            **(variables or {}),
            "messages": conversation,
        }
        try:
            return _compile(source).render(context)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"The chat template is broken at line {error.lineno} ({error.message}). Fix "
                "chat_template.jinja or tokenizer_config.json, or pass another chat_template."
            ) from None
        except Exception as error:  # a template is a program, and can fail as any expression can
            raise InvalidInputError(f"The chat template cannot format these messages: {error}") from None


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


def check_messages(messages: Sequence[Message]) -> list[Message]:
    """Also joins content that is given as a list of text parts."""
    example = '{"role": "user", "content": "Hi"}'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidInputError(f"messages must be a non-empty list such as [{example}].")
    checked: list[Message] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidInputError(f"Message {index} must be a dict with a role, such as {example}.")
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        elif isinstance(content, list) and all(map(_is_text_part, content)):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise InvalidInputError(f"The content of message {index} must be text, such as {example}.")
        checked.append({**message, "content": content})
    return checked


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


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
