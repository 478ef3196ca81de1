"""What is asked of the engine under test, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

Logprobs = dict[int, float]  # by token
TOP_LOGPROBS = 5  # OpenAI's limit for completions


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]  # as the checkpoint's tokenizer and template have it
    max_tokens: int
    scores_prompt: bool = False  # if the engine can
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    # One of these may be sent in place of the ids.
    text: str | None = None
    messages: Sequence[dict[str, str]] | None = None


@dataclass
class Reply:
    request: Request  # as it was sent
    tokens: list[int]  # as far as they can be identified
    logprobs: list[Logprobs]  # for each of them: its own, and those of any likeliest tokens
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from the second token on
    # What the engine says that it read:
    prompt: tuple[int, ...] | None = None
    prompt_length: int | None = None

    @property
    def context(self) -> tuple[int, ...]:
        return self.prompt or self.request.prompt


class Subject(ABC):
    description: str
    notes: list[str]
    facts: dict[str, object]
    context_length: int
    is_quantized = False  # as far as it says
    tokenizes = False  # whether it has a tokenizer and a chat template of its own

    @abstractmethod
    def send(self, requests: Sequence[Request]) -> list[Reply]:
        """All at once. A text or a conversation that the engine cannot take gets no reply."""

    @abstractmethod
    def reproduce(self, rounds: Sequence[Sequence[Request]]) -> str:
        """Commands or code that send each round's requests at once, and the rounds in turn."""
