"""A request, and the state of each of its completions."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from ascend_llm.engine.cache.pages import PageList
from ascend_llm.engine.cache.states import HeldState
from ascend_llm.engine.constraints.constraint import Constraint, Rules
from ascend_llm.engine.detokenizer import OutputText
from ascend_llm.engine.outputs import (
    CompletionOutput,
    DraftCounts,
    FinishReason,
    RequestMetrics,
    RequestOutput,
    StreamDelta,
    TokenLogprobs,
)
from ascend_llm.engine.params import SamplingParams
from ascend_llm.engine.penalties import TokenCounts, has_penalties
from ascend_llm.lookahead.config import LookaheadSetting
from ascend_llm.lookahead.proposers import new_proposer
from ascend_llm.lookahead.tree import DraftTree
from ascend_llm.models.rope import Rope

_request_ids = itertools.count()


@dataclass(eq=False)
class Request:
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    seed: int
    rope: Rope
    end_tokens: frozenset[int]
    max_length: int  # of prompt and output together
    lookahead: LookaheadSetting
    answer_prefix: str | None = None  # in a chat, what the prompt holds of the assistant's turn
    rules: Rules | None = None
    id: int = field(default_factory=_request_ids.__next__)
    on_delta: Callable[[StreamDelta], None] | None = None  # called by the thread that runs the step
    client: object = None  # in the queue, different clients take turns
    arrival: float = field(default_factory=time.perf_counter)


class Completion:
    """One text being generated: the unit that the scheduler runs."""

    def __init__(self, request: Request, index: int, text: OutputText | None) -> None:
        self.request, self.index, self.text = request, index, text
        self.params = request.params
        self.tokens = list(request.prompt_token_ids)
        self.prompt_length = len(self.tokens)
        self.cached = 0  # tokens whose keys and values are in `pages`
        self.pages = PageList(request.rope)
        self.state: HeldState | None = None  # while it runs, if the model has recurrent layers
        self.reused_tokens = 0
        self.constraint = Constraint(request.rules, self.tokens) if request.rules else None
        self.proposer = new_proposer(request.lookahead, self.tokens, self.constraint)
        # The tokens that the scheduler sets aside for it in every step.
        self.step_tokens = (self.proposer and self.proposer.reserved_tokens) or 1
        params = request.params
        self.token_counts = (
            TokenCounts(params, self.tokens, self.prompt_length) if has_penalties(params) else None
        )
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self.logprobs: list[TokenLogprobs] = []
        self.logits: list[NDArray[np.float32]] = []
        wants_prompt_logprobs = index == 0 and self.params.prompt_logprobs is not None
        self.prompt_logprobs: list[TokenLogprobs | None] | None = [None] if wants_prompt_logprobs else None
        self.metrics = RequestMetrics()
        self._reported = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length <= self.cached == len(self.tokens) - 1

    @property
    def draft_depth(self) -> int:
        """How many tokens it may emit after the next one."""
        return self.request.max_length - len(self.tokens) - 1

    @property
    def first_logits_position(self) -> int:
        """Logits are wanted from this position on: for the next token, or for prompt log-probabilities."""
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length:
            return len(self.prompt_logprobs) - 1
        return len(self.tokens) - 1

    def append(self, token: int) -> FinishReason | None:
        """Returns why the completion must end here, if it must."""
        self.tokens.append(token)
        is_end_token = token in self.request.end_tokens
        is_full = len(self.tokens) >= self.request.max_length
        if self.text:
            self.text.finds_stops = self.generated > self.params.min_tokens
            if not is_end_token or (
                self.params.include_stop_str_in_output and token in (self.params.stop_token_ids or ())
            ):
                self.stop_reason = self.text.add(token)
            if self.stop_reason is None and (is_end_token or is_full):
                self.stop_reason = self.text.finish()
        if self.stop_reason is None and is_end_token and token in (self.params.stop_token_ids or ()):
            self.stop_reason = token
        if is_end_token or self.stop_reason is not None:
            return "stop"
        return "length" if is_full else None

    def report(self, finish_reason: FinishReason | None) -> None:
        """Publishes the tokens of a step. Other threads take a finish reason to mean that all is written."""
        start, self._reported = self._reported, self.generated
        self._update_metrics(start)
        if self.request.on_delta is not None:
            text = self.text.release(final=finish_reason is not None) if self.text else ""
            logprobs = None if self.params.logprobs is None else self.logprobs[start:]
            tokens = self.tokens[self.prompt_length + start :]
            logits = torch.from_numpy(np.stack(self.logits[start:])) if self.logits[start:] else None
            self.request.on_delta(StreamDelta(self.index, text, tokens, logprobs, finish_reason, logits))
        if finish_reason:
            self.finish_reason = finish_reason

    def _update_metrics(self, earlier_tokens: int) -> None:
        metrics, elapsed = self.metrics, time.perf_counter() - self.request.arrival
        if earlier_tokens == 0:
            metrics.first_token_seconds = elapsed
        elif self.generated > earlier_tokens:
            metrics.steps += 1
            metrics.decode_seconds = elapsed - metrics.first_token_seconds
            accepted_drafts = self.generated - earlier_tokens - 1
            while len(metrics.acceptance_histogram) <= accepted_drafts:
                metrics.acceptance_histogram.append(0)
            metrics.acceptance_histogram[accepted_drafts] += 1

    def count_drafts(self, tree: DraftTree, accepted: list[int]) -> None:
        drafts = self.metrics.drafts
        self.metrics.draft_tokens += len(tree) - 1
        for source, depth in zip(tree.sources[1:], tree.offsets[1:], strict=True):
            counts = drafts.get(source) or drafts.setdefault(source, DraftCounts())
            if (missing := depth - len(counts.verified)) > 0:
                counts.verified += [0] * missing
                counts.accepted += [0] * missing
            counts.verified[depth - 1] += 1
        for node in accepted:
            drafts[tree.sources[node]].accepted[tree.offsets[node] - 1] += 1

    def drop_working_state(self) -> None:
        """A call keeps its finished completions until the last one ends."""
        self.proposer = self.token_counts = self.constraint = None

    def fail(self, error: str) -> None:
        self.report(self.note_error(error))

    def note_error(self, error: str) -> FinishReason:
        """Like `append`, it leaves the report to the caller."""
        self.error = error
        if self.text and self.stop_reason is None:
            self.text.finish()
        return "error"

    def output(self) -> CompletionOutput:
        assert self.finish_reason is not None
        tokens = self.tokens[self.prompt_length :]
        text = self.text.text if self.text else ""
        output = CompletionOutput(self.index, text, tokens, self.finish_reason, self.stop_reason, self.error)
        if self.params.logprobs is not None:
            output.logprobs = self.logprobs
            output.cumulative_logprob = sum(
                entry[token].logprob for token, entry in zip(tokens, self.logprobs, strict=False)
            )
        if self.logits:
            output.logits = torch.from_numpy(np.stack(self.logits))
        return output


def request_output(completions: list[Completion]) -> RequestOutput:
    first = completions[0]
    outputs = [completion.output() for completion in completions]
    prompt, token_ids = first.request.prompt, first.request.prompt_token_ids
    return RequestOutput(
        prompt,
        token_ids,
        first.prompt_logprobs,
        outputs,
        first.metrics,
        first.reused_tokens,
        str(first.request.id),
    )
