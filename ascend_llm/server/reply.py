"""What replies share: whole or streamed delivery, and for those with `choices` the envelope and the usage."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from ascend_llm.engine.outputs import StreamDelta
from ascend_llm.engine.request import Completion
from ascend_llm.server import logprobs
from ascend_llm.server.encoding import Json
from ascend_llm.server.schema import Body


class Reply(ABC):
    """Turns the deltas of its completions into JSON. Each prompt's n completions lie together."""

    def __init__(self, id_prefix: str, body: Body, completions: list[Completion]) -> None:
        self.completions, self.streams = completions, body.stream
        self.id = f"{id_prefix}{uuid.uuid4().hex}"
        self._firsts = completions[:: body.n]
        self.prompt_tokens = sum(first.prompt_length for first in self._firsts)
        self.completion_tokens = 0

    @property
    def cached_tokens(self) -> int:
        return sum(first.reused_tokens for first in self._firsts)

    @abstractmethod
    def whole(self, deltas: Sequence[StreamDelta]) -> Json:
        """For `json_pieces`, from one delta for each completion."""

    @abstractmethod
    def chunks(self, deltas: Sequence[StreamDelta], *, last: bool) -> Iterator[Json]: ...


class ChoicesReply(Reply):
    """A choice's index is its place in `completions`."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: str, body: Body, completions: list[Completion]) -> None:
        super().__init__(f"{self.ID_PREFIX}-", body, completions)
        self._n, self._options, self._prompt_top = body.n, body.stream_options, body.prompt_logprobs
        self._returns_ids = body.return_token_ids
        kind = self.CHUNK_OBJECT if body.stream else self.OBJECT
        self._envelope = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, deltas: Sequence[StreamDelta]) -> Json:
        """The choices are made as they are sent, and then the usage."""
        choices = (choice for delta in deltas for choice in self._counted_choices(delta))
        return {**self._envelope, "choices": choices, "usage": self._usage}

    def chunks(self, deltas: Sequence[StreamDelta], *, last: bool) -> Iterator[Json]:
        for delta in deltas:
            for choice in self._counted_choices(delta):
                chunk = {**self._envelope, "choices": [choice]}
                if self._options.include_usage:
                    chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
                yield chunk
        if last and self._options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _choices(self, delta: StreamDelta) -> list[Json]:
        """The entries of `choices` for a delta: one for a whole answer, and any number for a stream."""

    def _counted_choices(self, delta: StreamDelta) -> list[Json]:
        choices = self._choices(delta)
        self.completion_tokens += len(delta.token_ids)
        if self._returns_ids:
            choices[-1]["token_ids"] = delta.token_ids
        if delta.finish_reason:
            choices[-1]["stop_reason"] = (
                self.completions[delta.index].stop_reason if delta.token_ids else None
            )
        return choices

    def _first_of_prompt(self, index: int) -> Completion:
        """It alone scores the prompt, and it does so before the others emit anything."""
        return self.completions[index - index % self._n]

    def _prompt_logprobs(self, index: int) -> Json:
        if self._prompt_top is None:
            return {}
        entries = self._first_of_prompt(index).prompt_logprobs or []
        return {"prompt_logprobs": logprobs.for_vllm(entries, self._prompt_top)}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
