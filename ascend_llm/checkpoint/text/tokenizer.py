"""Text to token ids and back."""

import os
from collections.abc import Sequence
from pathlib import Path

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.text.vocabularies import (
    END_OF_TEXT,
    JsonVocabulary,
    TiktokenVocabulary,
    Vocabulary,
)
from ascend_llm.errors import CheckpointError, InvalidInputError


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.special_tokens = read_special_tokens(folder)
        self._vocabulary: Vocabulary
        if os.path.lexists(folder / "tokenizer.json"):
            self._vocabulary = JsonVocabulary(folder / "tokenizer.json")
        elif os.path.lexists(folder / "qwen.tiktoken"):
            self._vocabulary = TiktokenVocabulary(folder / "qwen.tiktoken")
            self.special_tokens.setdefault("eos_token", END_OF_TEXT)
        elif os.path.lexists(folder / "vocab.json") and _tokenizer_class(folder).startswith("Qwen2Tokenizer"):
            self._vocabulary = JsonVocabulary(folder / "vocab.json")
        else:
            raise CheckpointError(
                f"{folder} has no tokenizer.json (or, for Qwen-1, qwen.tiktoken). Copy it from the model's "
                "release, or pass skip_tokenizer_init=True and give token ids."
            )

    @property
    def end_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self.special_id(token)

    def special_id(self, token: str) -> int | None:
        return self._vocabulary.special_id(token)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, split_special_tokens: bool = False
    ) -> list[int]:
        """With `split_special_tokens`, a special token's name in the text is encoded as ordinary text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(
                f"The text is not valid Unicode at character {error.start}. Decode it with its true encoding."
            ) from None
        return self._vocabulary.encode(text, add_special_tokens, split_special_tokens)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Ids without text, which pad many vocabularies, are left out."""
        return self._vocabulary.decode(list(map(int, token_ids)), skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        return self._vocabulary.token_bytes(token)


def _tokenizer_class(folder: Path) -> str:
    return Fields.read(folder / "tokenizer_config.json", optional=True).text("tokenizer_class", default="")


def read_special_tokens(folder: Path) -> dict[str, str]:
    """`eos_token` and its like, each stored as a string or as an object with `content`."""
    tokens = {}
    for file_name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in Fields.read(folder / file_name, optional=True).values.items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                tokens[key] = content
    return tokens
