"""A model's conventions for text: its tokenizer, its chat format and the tokens that end an answer."""

import sys
from pathlib import Path
from typing import Any

from ascend_llm.checkpoint.generation import GenerationDefaults
from ascend_llm.checkpoint.text import limits, qwen_chat
from ascend_llm.checkpoint.text.chat import ChatFormat
from ascend_llm.checkpoint.text.conversation import REASONING_KEYS, Conversation, read_conversation
from ascend_llm.checkpoint.text.reasoning import THINK
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import InvalidInputError, quote


class PromptBuilder:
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
        self.context_length = sys.maxsize  # the engine lowers it, once it has sized its cache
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

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Refuses a text that is far too long for the context, and does so cheaply."""
        tokenizer = self.require_tokenizer()
        limits.check_text(text, tokenizer, self.context_length)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def chat_prompt(
        self, messages: object, chat_template: object = None, **options: object
    ) -> dict[str, Any]:
        """`options` are those of `read_conversation`."""
        tokenizer = self.require_tokenizer()
        assert self._templates is not None
        if not isinstance(chat_template, str | None):
            raise InvalidInputError(
                f"chat_template must be a template's text or name, got {quote(chat_template)}."
            )
        limits.check_template_inputs([messages, options], self.context_length)
        conversation = read_conversation(messages, **options)
        # Again, now that the caller's objects have become lists and dicts.
        limits.check_template_inputs(vars(conversation), self.context_length)
        name = chat_template or (None if self._templates.templates else self._format)
        if self._format and name in qwen_chat.STOP_TOKENS:
            contents = [message["content"] for message in conversation.messages]
            for text in ["".join(contents)] if name == "raw" else contents:  # chatml drops old turns itself
                limits.check_text(text, tokenizer, self.context_length)
            return qwen_chat.format_prompt(name, tokenizer, conversation, self._window)
        text = self._templates.render(conversation, chat_template)
        return {
            "prompt": text,
            "prompt_token_ids": self.encode(text, add_special_tokens=False),
            "answer_prefix": _answer_prefix(conversation, text),
        }


def _answer_prefix(conversation: Conversation, prompt: str) -> str:
    """What the prompt holds of the assistant's turn, which shows whether the reasoning is already open."""
    key = conversation.continued_key
    continued: str = conversation.messages[-1][key] if key else ""
    if key in REASONING_KEYS:
        return THINK + continued
    return continued or (THINK if prompt.rstrip().endswith(THINK) else "")
