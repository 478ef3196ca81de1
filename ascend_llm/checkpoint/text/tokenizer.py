"""Text to token ids and back."""

import codecs
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from ascend_llm.checkpoint.text.added_tokens import named_tokens, read_tokenizer_config
from ascend_llm.checkpoint.text.vocabularies import (
    END_OF_TEXT,
    KIMI_FILE,
    REPLACEMENT,
    JsonVocabulary,
    TiktokenVocabulary,
    Vocabulary,
)
from ascend_llm.errors import CheckpointError, InvalidInputError

TOKENIZER_FILES = ("tokenizer.json", "qwen.tiktoken", KIMI_FILE, "vocab.json")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        config = read_tokenizer_config(folder)
        self.special_tokens = {name: token.content for name, token in named_tokens(config).items()}
        is_qwen2 = config.text("tokenizer_class", default="").startswith("Qwen2Tokenizer")
        self._vocabulary: Vocabulary
        if os.path.lexists(folder / "tokenizer.json"):
            self._vocabulary = JsonVocabulary(folder / "tokenizer.json", config)
        elif os.path.lexists(folder / "qwen.tiktoken"):
            self._vocabulary = TiktokenVocabulary(folder / "qwen.tiktoken", config)
            self.special_tokens.setdefault("eos_token", END_OF_TEXT)
        elif os.path.lexists(folder / KIMI_FILE):
            self._vocabulary = TiktokenVocabulary(folder / KIMI_FILE, config)
        elif os.path.lexists(folder / "vocab.json") and is_qwen2:
            self._vocabulary = JsonVocabulary(folder / "vocab.json", config)
        else:
            raise CheckpointError(
                f"{folder} has no tokenizer.json (or, for Qwen-1, qwen.tiktoken). Copy it from the model's "
                "release, or pass skip_tokenizer_init=True and give token ids."
            )
        self.utf8_errors = self._vocabulary.utf8_errors
        # Filled as tokens occur, because reading a whole vocabulary takes about a second.
        self._bytes: dict[tuple[int, bool], bytes] = {}
        self._skipped: dict[int, bool] = {}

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
        tokens = list(map(int, token_ids))
        text = self._vocabulary.decode(tokens, skip_special_tokens)
        if REPLACEMENT not in text:
            return text
        # For one invalid byte, the tokenizers library replaces a whole run of byte tokens, valid ones too.
        decoder = TokenDecoder(self, (), skip_special_tokens)
        return "".join(piece for token in tokens for piece in decoder.add(token)) + decoder.flush()

    def decode_token(self, token: int) -> str:
        """A token's text in the middle of others, with its leading space, or a special token's name."""
        return self.token_bytes(token).decode(errors=self.utf8_errors)

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """What a token adds to a text, which may be part of a character. The `first` may lose a space."""
        if (token, first) not in self._bytes:
            self._bytes[token, first] = self._vocabulary.token_bytes(token, first)
        return self._bytes[token, first]

    def all_token_bytes(self, vocab_size: int) -> list[bytes]:
        return [self._vocabulary.token_bytes(token, False) for token in range(vocab_size)]

    def is_skipped(self, token: int) -> bool:
        """Whether `skip_special_tokens` leaves it out."""
        if token not in self._skipped:
            self._skipped[token] = not self._vocabulary.decode([token, token], True)
        return self._skipped[token]


class TokenDecoder:
    """Decodes the tokens that follow `prompt` one at a time, with the same small work for each."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(tokenizer.utf8_errors)
        # A prompt of ids may end with up to three bytes of a character, which the output can complete.
        ending = list(itertools.islice(itertools.filterfalse(self.skips, reversed(prompt)), 3))
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, reversed(ending))))
        self._prompt_leftover = self._utf8.getstate()[0].decode(errors=tokenizer.utf8_errors)
        self._at_start = not ending

    def skips(self, token: int) -> bool:
        if self._skip_special:
            return self._tokenizer.is_skipped(token)
        return not self._tokenizer.token_bytes(token)

    def add(self, token: int) -> tuple[str, str]:
        """The replacement for an earlier character that this token leaves unfinished, and its own text."""
        if self.skips(token):
            return "", ""
        data = self._tokenizer.token_bytes(token, first=self._at_start)
        self._at_start = False
        continues_character = b"\x80" <= data[:1] <= b"\xbf"
        leftover = "" if continues_character else self.flush()
        return leftover, self._after_prompt(self._utf8.decode(data))

    def flush(self) -> str:
        """The replacement for a character that is still unfinished, if there is one."""
        return self._after_prompt(self._utf8.decode(b"", final=True))

    def _after_prompt(self, text: str) -> str:
        if text and self._prompt_leftover:  # the prompt's own text already has that replacement
            text, self._prompt_leftover = text.removeprefix(self._prompt_leftover), ""
        return text
