"""Turns the user's text or ids into a workload."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.compare.run.workload import EXTRA_DEPTH, Workload
from ascend_llm.compare.stages import Architecture, shapes_of
from ascend_llm.errors import InvalidInputError, check_integer
from ascend_llm.models.stored import StoredModel
from ascend_llm.util.host import host_memory

DEFAULT_TEXT = "In 1969, Apollo 11 landed on the Moon. Its crew spent 21 hours there before flying home."
DEFAULT_LENGTH = 24
COPIES_OF_THE_TAPS = 10  # six runs' taps, and the temporaries of their metrics


@dataclass(frozen=True)
class Prompt:
    text: str | None
    token_ids: tuple[int, ...] | None

    @classmethod
    def of(cls, text: object, token_ids: object) -> "Prompt":
        if text is not None and token_ids is not None:
            raise InvalidInputError("Give a prompt or token ids, not both.")
        if text is not None and not isinstance(text, str):
            raise InvalidInputError(f"prompt must be text, got {text!r:.60}. Pass ids as token_ids.")
        if isinstance(token_ids, str | bytes) or not isinstance(token_ids, Iterable | None):
            raise InvalidInputError(f"token_ids must be a list of integers, got {token_ids!r:.60}.")
        ids = None if token_ids is None else tuple(check_integer("A token id", id_, 0) for id_ in token_ids)
        if text == "" or ids == ():
            raise InvalidInputError("The prompt is empty. Give it at least one token, or leave it out.")
        return cls(text, ids)

    @property
    def given(self) -> bool:
        return self.text is not None or self.token_ids is not None

    def encode(self, stored: StoredModel) -> tuple[int, ...]:
        if self.token_ids:
            return self.token_ids
        folder, config = stored.source.folder, stored.config
        room = max(1, config.max_positions - EXTRA_DEPTH)
        if has_tokenizer(folder):
            ids = tuple(Tokenizer(folder).encode(self.text or DEFAULT_TEXT))
            return ids if self.text else ids[:room]
        if self.text:
            raise InvalidInputError(
                f"{folder} has no tokenizer. Give token ids instead, as --token-ids 1,2,3."
            )
        return tuple(i * config.vocab_size // DEFAULT_LENGTH for i in range(min(DEFAULT_LENGTH, room)))

    def checked_ids(self, stored: StoredModel) -> tuple[int, ...]:
        ids, config = self.encode(stored), stored.config
        if not ids:
            raise InvalidInputError("The prompt has no tokens. Give it more text.")
        if max(ids) >= config.vocab_size:
            raise InvalidInputError(
                f"The token id {max(ids)} is outside the vocabulary. Use ids below {config.vocab_size}."
            )
        if len(ids) + EXTRA_DEPTH > config.max_positions:
            raise InvalidInputError(
                f"The prompt has {len(ids)} tokens and decoding adds {EXTRA_DEPTH}, but the model has "
                f"{config.max_positions} positions. Shorten it."
            )
        return ids

    def workload(self, stored: StoredModel) -> Workload:
        workload = Workload.continuing(self.checked_ids(stored), stored.config.vocab_size)
        check_memory(Architecture.of(stored.config), len(workload))
        return workload


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("tokenizer.json", "qwen.tiktoken"))


def tap_bytes(architecture: Architecture, tokens: int) -> list[int]:
    """Of each section, in float32."""
    return [4 * sum(map(math.prod, shapes_of(section, tokens).values())) for section in architecture.sections]


def check_memory(architecture: Architecture, tokens: int) -> None:
    masks = 8 * tokens**2
    needed = COPIES_OF_THE_TAPS * max(tap_bytes(architecture, tokens)) + masks
    free = host_memory()[0]
    if needed > free:
        raise InvalidInputError(
            f"The taps of {tokens} tokens need about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is "
            "free. Use fewer tokens: a few dozen show most faults."
        )
