"""Prompts of exact lengths. Text is preferred, because random tokens reach an MoE's experts differently."""

import random
from pydoc_data.topics import topics

from ascend_llm.checkpoint.text.tokenizer import Tokenizer

TEXT_CHARACTERS = 200_000

Prompts = list[list[int]]


class PromptSource:
    def __init__(self, vocab_size: int, tokenizer: Tokenizer | None) -> None:
        self.kind = "text" if tokenizer else "random tokens"
        if tokenizer:  # Python's own manual is on every host
            prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
            self._tokens = tokenizer.encode(prose[:TEXT_CHARACTERS])
        else:
            self._tokens = random.Random(0).choices(range(vocab_size), k=TEXT_CHARACTERS)

    def take(self, count: int, length: int, seed: int = 0) -> Prompts:
        tokens = self._tokens
        starts = random.Random(seed).choices(range(len(tokens)), k=count)
        return [[tokens[(start + i) % len(tokens)] for i in range(length)] for start in starts]
