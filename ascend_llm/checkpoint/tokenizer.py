"""Text to token ids and back."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from ascend_llm.checkpoint.fields import Fields, read_text
from ascend_llm.errors import CheckpointError, InvalidInputError


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise CheckpointError(
                f"{path} is missing. Download it, or pass skip_tokenizer_init=True and give token ids."
            )
        definition = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a usable tokenizer ({error}). Download it again.") from None
        # Settings left over from training would silently cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.special_tokens = read_special_tokens(folder)

    @property
    def end_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self._tokenizer.token_to_id(token)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(
                f"The text is not valid Unicode at character {error.start}. Decode it with its true encoding."
            ) from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Ids without text, which pad many vocabularies, are left out."""
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=skip_special_tokens))


def read_special_tokens(folder: Path) -> dict[str, str]:
    """`eos_token` and its like, each stored as a string or as an object with `content`."""
    tokens = {}
    for file_name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in Fields.read(folder / file_name, optional=True).values.items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                tokens[key] = content
    return tokens
