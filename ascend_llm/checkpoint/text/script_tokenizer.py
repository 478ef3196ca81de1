"""The tokenizer that `LLM.get_tokenizer` returns. It has what scripts use of transformers' tokenizers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ascend_llm.checkpoint.text.chat import ChatFormat
from ascend_llm.checkpoint.text.conversation import read_conversation
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import InvalidInputError, check_choice, quote


class Encoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class ScriptTokenizer(Tokenizer):
    padding_side = "right"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.chat_format = ChatFormat(folder, self.special_tokens)
        self.chat_template = self.chat_format.templates.get("default")
        named = [self.special_tokens.get(f"{role}_token") for role in ("bos", "eos", "pad")]
        self.bos_token, self.eos_token, self.pad_token = named
        ids = [None if token is None else self.special_id(token) for token in named]
        self.bos_token_id, self.eos_token_id, self.pad_token_id = ids

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
    ) -> Encoding:
        """`padding` is to the longest row, with `pad_token_id` or else `eos_token_id`."""
        if padding not in (False, True, "longest"):
            raise InvalidInputError(f"padding must be True or False, got {quote(padding)}.")
        texts = [text] if isinstance(text, str) else text
        rows = [self.encode(each, add_special_tokens=add_special_tokens) for each in texts]
        rows = [row[: max_length if truncation else None] for row in rows]
        masks, longest = [[1] * len(row) for row in rows], max(map(len, rows), default=0)
        if padding:
            filler = self.eos_token_id if self.pad_token_id is None else self.pad_token_id
            rows, masks = self._padded(rows, filler or 0, longest), self._padded(masks, 0, longest)
        if return_tensors is None:
            is_one = isinstance(text, str)
            return Encoding(
                input_ids=rows[0] if is_one else rows, attention_mask=masks[0] if is_one else masks
            )
        check_choice("return_tensors", return_tensors, ("pt", "np"))
        if any(len(row) != longest for row in rows):
            raise InvalidInputError("The texts differ in length, so they make no tensor. Pass padding=True.")
        convert = torch.tensor if return_tensors == "pt" else np.array
        return Encoding(input_ids=convert(rows), attention_mask=convert(masks))

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: object = None,
        documents: object = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        padding: bool = False,
        return_tensors: str | None = None,
        return_dict: bool = False,
        **variables: object,
    ) -> Any:
        """Returns the text or the token ids of one conversation, or of each in a list."""

        def render(messages: object) -> str:
            read = read_conversation(
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                documents=documents,
                chat_template_kwargs=variables,
            )
            return self.chat_format.render(read, chat_template or self._own_template())

        are_several = bool(conversation) and isinstance(conversation[0], list | tuple)
        text = list(map(render, conversation)) if are_several else render(conversation)
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False, padding=padding, return_tensors=return_tensors)
        return encoding if return_dict else encoding.input_ids

    def batch_decode(
        self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        """Special tokens stay by default, as in transformers and unlike in `decode`."""
        return [self.decode(row, skip_special_tokens=skip_special_tokens) for row in sequences]

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> int | list[int | None] | None:
        """None for a token that the vocabulary lacks."""
        return self.special_id(tokens) if isinstance(tokens, str) else list(map(self.special_id, tokens))

    def _own_template(self) -> str | None:
        """The one that a script has assigned to `chat_template`, if any."""
        return None if self.chat_template == self.chat_format.templates.get("default") else self.chat_template

    def _padded(self, rows: list[list[int]], filler: int, length: int) -> list[list[int]]:
        fills = [[filler] * (length - len(row)) for row in rows]
        is_left = self.padding_side == "left"
        return [fill + row if is_left else row + fill for row, fill in zip(rows, fills, strict=True)]
