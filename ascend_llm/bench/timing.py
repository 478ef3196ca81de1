"""Times one batch of requests through the public interface."""

import math
import statistics
from dataclasses import dataclass

from ascend_llm.api.llm import LLM
from ascend_llm.bench.internals import step_tokens
from ascend_llm.bench.prompts import Prompts
from ascend_llm.bench.results import Case
from ascend_llm.engine.outputs import RequestMetrics, RequestOutput
from ascend_llm.engine.params import SamplingParams
from ascend_llm.errors import GenerationError
from ascend_llm.lookahead.config import LookaheadSetting


def head_start(case: Case, tokens_in_step: int) -> int:
    """The most steps that the first request can decode while the last one's prompt is still being read."""
    total = case.batch_size * case.prompt_length
    if case.batch_size == 1 or case.output_length == 1 or total <= tokens_in_step:
        return 0
    return math.ceil(total / max(1, tokens_in_step - case.batch_size))


@dataclass(frozen=True)
class TimedBatch:
    """Prefill lasts until the last request's first token. Decode is the time from there to its last."""

    results: list[RequestOutput]

    @property
    def timed(self) -> RequestMetrics:
        return self.results[-1].metrics

    @property
    def prefill_rate(self) -> float:
        tokens = sum(len(result.prompt_token_ids) - result.num_cached_tokens for result in self.results)
        return tokens / self.timed.first_token_seconds

    @property
    def first_token_seconds(self) -> float:
        return statistics.median(result.metrics.first_token_seconds for result in self.results)

    @property
    def step_seconds(self) -> float:
        return self.timed.decode_seconds / self.timed.steps

    @property
    def decode_rate(self) -> float:
        tokens_per_step = 0.0
        for metrics in (result.metrics for result in self.results):
            # With drafts, or with too small a cache, a request may end before the last one does.
            end = metrics.first_token_seconds + metrics.decode_seconds
            share_of_decode = (end - self.timed.first_token_seconds) / self.timed.decode_seconds
            tokens_per_step += metrics.tokens_per_step * min(1, max(0, share_of_decode))
        return tokens_per_step / self.step_seconds


def run_batch(
    llm: LLM, prompts: Prompts, output_length: int, lookahead: LookaheadSetting = "auto"
) -> TimedBatch:
    """Earlier requests run on for longer, so that the batch is full for all of the last one's decode."""
    extra = head_start(Case(len(prompts), len(prompts[0]), output_length), step_tokens(llm))
    lengths = [output_length + extra] * (len(prompts) - 1) + [output_length]
    params = [
        SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, lookahead=lookahead) for n in lengths
    ]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    for result in results:
        if result.outputs[0].error:
            raise GenerationError(result.outputs[0].error)
    return TimedBatch(results)
