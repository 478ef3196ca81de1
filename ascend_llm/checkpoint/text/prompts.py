"""A model's conventions for text: its tokenizer, its chat format and the tokens that end an answer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ascend_llm.checkpoint.generation import GenerationDefaults
from ascend_llm.checkpoint.text import qwen_chat
from ascend_llm.checkpoint.text.chat import ChatFormat, Message, check_messages
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import InvalidInputError, check_integer, quote


class Prompter:
    """`built_in_format` is the default of a family whose checkpoints have no chat template."""

    def __init__(
        self,
        folder: Path,
        defaults: GenerationDefaults,
        built_in_format: str | None,
        *,
        with_tokenizer: bool,
    ) -> None:
        self.tokenizer = Tokenizer(folder) if with_tokenizer else None
        self.end_tokens = defaults.end_token_ids
        self._templates = ChatFormat(folder, self.tokenizer.special_tokens) if self.tokenizer else None
        self._format, self._window = None, qwen_chat.DEFAULT_WINDOW
        if built_in_format:
            fields = defaults.fields
            self._format = fields.text("chat_format", default=built_in_format)
            self._window = fields.integer("max_window_size", default=self._window)
            if self._format not in qwen_chat.STOP_TOKENS:
                raise fields.error(f"chat_format must be chatml or raw, got {self._format!r}.")
            self.end_tokens |= qwen_chat.stop_token_ids(self._format, self.tokenizer)
            qwen_chat.refuse_cut_vocabulary(folder, self.tokenizer, defaults.end_token_ids)
        if self.tokenizer and self.tokenizer.end_token_id is not None:
            self.end_tokens |= {self.tokenizer.end_token_id}

    @property
    def can_chat(self) -> bool:
        return bool(self._templates and (self._templates.templates or self._format))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidInputError(
                'Text needs the tokenizer. Pass {"prompt_token_ids": [...]}, or drop skip_tokenizer_init.'
            )
        return self.tokenizer

    def chat_prompt(
        self,
        messages: Sequence[Message],
        template: str | None,
        add_generation_prompt: bool,
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None,
    ) -> dict[str, Any]:
        tokenizer = self.require_tokenizer()
        assert self._templates is not None
        _check_options(template, add_generation_prompt, tools, variables)
        name = template or (None if self._templates.templates else self._format)
        if not self._format or name not in qwen_chat.STOP_TOKENS:
            text = self._templates.render(
                messages,
                template=template,
                add_generation_prompt=add_generation_prompt,
                tools=tools,
                variables=variables,
            )
            return {"prompt": text, "prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}

        if tools:
            raise InvalidInputError(
                f"The {name} format has no place for tools. Put them in a message, or pass chat_template."
            )
        conversation, variables = check_messages(messages), variables or {}
        if name == "raw":
            return qwen_chat.raw_prompt(tokenizer, conversation)
        window = check_integer("max_window_size", variables.get("max_window_size", self._window), 0)
        answerer = str(variables.get("assistant_role", "assistant")) if add_generation_prompt else None
        return qwen_chat.chatml_prompt(tokenizer, conversation, window, answerer)


def _check_options(template: object, add_generation_prompt: object, tools: object, variables: object) -> None:
    is_tool_list = isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    for name, value, right, wanted in (
        ("chat_template", template, isinstance(template, str), "a template's text or name"),
        ("add_generation_prompt", add_generation_prompt, add_generation_prompt in (0, 1), "true or false"),
        ("tools", tools, is_tool_list, "a list of JSON schemas"),
        ("chat_template_kwargs", variables, isinstance(variables, Mapping), "a dict"),
    ):
        if value is not None and not right:
            raise InvalidInputError(f"{name} must be {wanted}, got {quote(value)}.")
