"""What requests return. Names follow vLLM."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

FinishReason = Literal["stop", "length", "error", "abort"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None = None


TokenLogprobs = dict[int, Logprob]  # the token at this place first, then the likeliest ones


@dataclass
class CompletionOutput:
    index: int
    text: str  # without end tokens and stop strings
    token_ids: list[int]  # with the token that stopped the request
    finish_reason: FinishReason
    stop_reason: int | str | None = None  # the stop string or the entry of stop_token_ids that was met
    error: str | None = None  # why, if finish_reason is "error"
    logprobs: list[TokenLogprobs] | None = None
    cumulative_logprob: float | None = None
    logits: Tensor | None = field(default=None, repr=False)  # float32 [tokens, vocab_size]


@dataclass
class DraftCounts:
    """One proposer's guesses. Entry d is for those that lay d + 1 tokens ahead."""

    verified: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)


@dataclass
class RequestMetrics:
    """For a request with several completions, these describe the first."""

    steps: int = 0  # forward passes after prefill
    first_token_seconds: float = 0.0  # from the call, waiting included
    decode_seconds: float = 0.0  # from the first token to the last
    preemptions: int = 0
    draft_tokens: int = 0  # guesses that were verified, right or wrong
    acceptance_histogram: list[int] = field(default_factory=list)  # entry a: steps that emitted a + 1 tokens
    # By proposer: "lookup", "grammar", "jacobi", or the method of a trained drafter.
    drafts: dict[str, DraftCounts] = field(default_factory=dict)

    @property
    def tokens_per_step(self) -> float:
        """After prefill. Plain decoding has 1."""
        accepted = sum(count * steps for count, steps in enumerate(self.acceptance_histogram))
        return 1 + accepted / max(self.steps, 1)


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    num_cached_tokens: int = 0  # of the prompt, found in the prefix cache
    request_id: str = field(default="", compare=False)  # a number, which rises with each request
    finished: bool = True  # a result is made only when all its completions have ended


@dataclass
class StreamDelta:
    """What one step added to one completion. The text may be empty while a character is incomplete."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    logits: Tensor | None = field(default=None, repr=False)  # if asked for: [len(token_ids), vocab_size]
    result: RequestOutput | None = None  # on the stream's last delta
