"""A model's conventions for text: its tokenizer, its chat format and the tokens that end an answer."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from ascend_llm.checkpoint.generation import GenerationDefaults
from ascend_llm.checkpoint.text import limits, qwen_chat
from ascend_llm.checkpoint.text.calls.formats import FORMATS, CallFormat
from ascend_llm.checkpoint.text.calls.tool_use import read_tool_use
from ascend_llm.checkpoint.text.chat import call_format_of
from ascend_llm.checkpoint.text.conversation import REASONING_KEYS, Conversation, read_conversation
from ascend_llm.checkpoint.text.reasoning import END_THINK, THINK, effort_variables
from ascend_llm.checkpoint.text.script_tokenizer import ScriptTokenizer
from ascend_llm.errors import InvalidInputError, check_choice, check_flag, quote


class PromptBuilder:
    """`built_in_format` is the default of a family whose checkpoints have no chat template: one of
    Qwen-1's formats, or the name of a template beside this file."""

    def __init__(
        self,
        folder: Path,
        defaults: GenerationDefaults,
        built_in_format: str | None,
        *,
        with_tokenizer: bool,
    ) -> None:
        self.tokenizer = ScriptTokenizer(folder) if with_tokenizer else None
        self.context_length = sys.maxsize  # the engine lowers it, once it has sized its cache
        self.end_tokens = defaults.end_token_ids
        self._templates = self.tokenizer.chat_format if self.tokenizer else None
        self._format, self._window = None, qwen_chat.DEFAULT_WINDOW
        if built_in_format and built_in_format not in qwen_chat.STOP_TOKENS:
            if self.tokenizer and self._templates and not self._templates.templates:
                template = Path(__file__).with_name(f"{built_in_format}.jinja").read_text(encoding="utf-8")
                self.tokenizer.chat_template = self._templates.templates["default"] = template
        elif built_in_format:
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

    def require_tokenizer(self) -> ScriptTokenizer:
        if self.tokenizer is None:
            raise InvalidInputError(
                'Text needs the tokenizer. Pass {"prompt_token_ids": [...]}, or drop skip_tokenizer_init.'
            )
        return self.tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Refuses a text that is far too long for the context, and does so cheaply."""
        tokenizer = self.require_tokenizer()
        limits.check_text(text, tokenizer, self.context_length)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def call_format(self, chat_template: str | None, tool_call_parser: str | None) -> CallFormat | None:
        """The one that is named, or else the one that the template asks for."""
        if tool_call_parser is not None:
            check_choice("tool_call_parser", tool_call_parser, FORMATS)
            return FORMATS[tool_call_parser]
        if not self._templates or not (chat_template or self._templates.templates):
            return None
        return call_format_of(self._templates.source(chat_template, has_tools=True))

    def chat_prompt(
        self,
        messages: object,
        chat_template: object = None,
        *,
        tool_choice: object = "auto",
        parallel_tool_calls: object = True,
        tool_call_parser: str | None = None,
        reasoning_effort: object = None,
        **options: object,
    ) -> dict[str, Any]:
        """The other `options` are those of `read_conversation`."""
        tokenizer = self.require_tokenizer()
        assert self._templates is not None
        if not isinstance(chat_template, str | None):
            raise InvalidInputError(
                f"chat_template must be a template's text or name, got {quote(chat_template)}."
            )
        limits.check_template_inputs([messages, options], self.context_length)
        conversation = read_conversation(messages, **options)
        variables = effort_variables(reasoning_effort) | conversation.variables
        tools = None if tool_choice == "none" else conversation.tools
        conversation = dataclasses.replace(conversation, variables=variables, tools=tools)
        # Again, now that the caller's objects have become lists and dicts.
        limits.check_template_inputs(vars(conversation), self.context_length)
        name = chat_template or (None if self._templates.templates else self._format)
        is_built_in = self._format and name in qwen_chat.STOP_TOKENS
        form = self.call_format(chat_template, tool_call_parser) if tools and not is_built_in else None
        tool_use = read_tool_use(
            tools, tool_choice, check_flag("parallel_tool_calls", parallel_tool_calls), form
        )
        if is_built_in:
            assert name is not None
            contents = [message["content"] for message in conversation.messages]
            for text in ["".join(contents)] if name == "raw" else contents:  # chatml drops old turns itself
                limits.check_text(text, tokenizer, self.context_length)
            return qwen_chat.format_prompt(name, tokenizer, conversation, self._window)
        text = self._templates.render(conversation, chat_template)
        prompt: dict[str, Any] = {
            "prompt": text,
            "prompt_token_ids": self.encode(text, add_special_tokens=False),
            "answer_prefix": _answer_prefix(conversation, text),
        }
        knows_reasoning = THINK in self._templates.source(chat_template, has_tools=tools is not None)
        if knows_reasoning and not prompt["answer_prefix"] and not text.rstrip().endswith(END_THINK):
            prompt["may_reason"] = True  # if the model opens its reasoning itself
        return prompt | {"tool_use": tool_use} if tool_use else prompt


def _answer_prefix(conversation: Conversation, prompt: str) -> str:
    """What the prompt holds of the assistant's turn, which shows whether the reasoning is already open."""
    key = conversation.continued_key
    continued: str = conversation.messages[-1][key] if key else ""
    if key in REASONING_KEYS:
        return THINK + continued
    return continued or (THINK if prompt.rstrip().endswith(THINK) else "")
