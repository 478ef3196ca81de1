"""The loop: schedule, run one step, sample, append."""

import dataclasses
import logging
import random
import threading
from collections.abc import Iterable

import torch

from ascend_llm.backends.sampling import NOT_FINITE, Sampled
from ascend_llm.checkpoint.tokenizer import Tokenizer
from ascend_llm.engine.config import EngineConfig
from ascend_llm.engine.outputs import Logprob, TokenLogprobs
from ascend_llm.engine.pages import PagePool
from ascend_llm.engine.params import SamplingParams
from ascend_llm.engine.request import Completion, Request
from ascend_llm.engine.runners import EagerRunner, RecordingRunner
from ascend_llm.engine.sampling import SamplingRows
from ascend_llm.engine.scheduler import Scheduler
from ascend_llm.engine.steps import Segment
from ascend_llm.engine.text import OutputText
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.decoder import Decoder

logger = logging.getLogger(__name__)


class Engine:
    """Any thread may submit, abort and advance. Whoever advances runs everyone's requests."""

    def __init__(
        self, decoder: Decoder, config: EngineConfig, tokenizer: Tokenizer | None, end_tokens: frozenset[int]
    ) -> None:
        self.backend, self.model = decoder.backend, decoder.config
        self.tokenizer, self.end_tokens = tokenizer, end_tokens
        pages, self.max_model_len = config.size_cache(decoder)
        self.pages = PagePool(pages, self.backend.page_size)
        self.scheduler = Scheduler(self.pages, config.max_num_seqs, config.max_num_batched_tokens)
        replays = self.backend.can_capture() and not config.enforce_eager
        self.runner = (RecordingRunner if replays else EagerRunner)(decoder, pages)
        self._seeds = random.Random(config.seed)
        self._lock = threading.Lock()
        self._half_updated: Completion | None = None
        self._warm_up()

    def prepare(self, prompt: str | None, token_ids: list[int], params: SamplingParams) -> list[Completion]:
        """Checks a request and returns its completions, not yet submitted."""
        params = dataclasses.replace(params)  # checks fields that were set after construction, too
        self._check(token_ids, params)
        request = Request(
            prompt,
            token_ids,
            params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            rope=self.model.rope_for(len(token_ids)),
            end_tokens=frozenset(params.stop_token_ids or ()).union(
                () if params.ignore_eos else self.end_tokens
            ),
            max_length=min(self.max_model_len, len(token_ids) + (params.max_tokens or self.max_model_len)),
        )
        return [Completion(request, index, self._new_text(request)) for index in range(params.n)]

    def submit(self, completions: list[Completion]) -> None:
        self.scheduler.waiting.extend(completions)

    def abort(self, completions: Iterable[Completion]) -> None:
        """Never blocks: the garbage collector may call it for an abandoned stream, even during a step."""
        for completion in completions:
            completion.finish_reason = completion.finish_reason or "abort"
        if self._lock.acquire(blocking=False):
            try:
                self.scheduler.drop_finished()
            finally:
                self._lock.release()

    def advance(self) -> None:
        """Runs one step, or waits a moment for the thread that is running one."""
        if not self._lock.acquire(timeout=0.005):
            return
        try:
            self._step()
        except BaseException:
            if self._half_updated:
                self._half_updated.fail("The step was interrupted while it added this request's tokens.")
                self._half_updated = None
            self.scheduler.restart()
            raise
        finally:
            self._lock.release()

    def _step(self) -> None:
        self.scheduler.drop_finished()
        chosen = self.scheduler.schedule()
        if not chosen:
            return
        rows = SamplingRows(self.model.vocab_size)
        segments = [self._segment(completion, count, rows) for completion, count in chosen]
        logits = self.runner.run(segments)
        sampled = self.backend.sample(logits, rows.batch()) if len(logits) else Sampled([], [], None, None)
        first_row = 0
        for (completion, _), segment in zip(chosen, segments, strict=True):
            if not completion.finish_reason:
                self._half_updated = completion
                self._accept(completion, segment, sampled, first_row)
                self._half_updated = None
            first_row += segment.logit_count
        self.scheduler.drop_finished()

    def _segment(self, completion: Completion, count: int, rows: SamplingRows) -> Segment:
        start, end = completion.cached, completion.cached + count
        wanted = range(max(start, completion.first_logits_position), end)
        for position in wanted:
            if position + 1 < len(completion.tokens):
                rows.add_prompt_token(completion, completion.tokens[position + 1])
            else:
                rows.add_draw(completion)
        return Segment(
            completion.tokens[start:end], start, completion.pages, completion.request.rope, len(wanted)
        )

    def _accept(self, completion: Completion, segment: Segment, sampled: Sampled, first_row: int) -> None:
        params = completion.params
        completion.cached += len(segment.tokens)
        for row, position in enumerate(
            range(completion.cached - segment.logit_count, completion.cached), first_row
        ):
            token = sampled.tokens[row]
            if token == NOT_FINITE:
                self._fail_not_finite(completion, position)
                return
            if position + 1 < len(completion.tokens):
                assert completion.prompt_logprobs is not None
                given = completion.tokens[position + 1]
                completion.prompt_logprobs.append(
                    self._logprobs(sampled, row, given, params.prompt_logprobs or 0)
                )
                continue
            if params.logprobs is not None:
                completion.logprobs.append(self._logprobs(sampled, row, token, params.logprobs))
            if params.output_logits:
                assert sampled.logits is not None
                completion.logits.append(sampled.logits[row].copy())
            completion.report(completion.append(token))

    def _logprobs(self, sampled: Sampled, row: int, token: int, top: int) -> TokenLogprobs:
        assert sampled.scores is not None
        logprobs = sampled.scores.logprobs[row, : top + 1].tolist()
        own_rank, *likeliest = sampled.scores.ids[row, : top + 1].tolist()
        ranks = [own_rank, *range(1, len(likeliest) + 1)]
        return {
            entry: Logprob(
                logprob,
                rank,
                self.tokenizer.decode([entry], skip_special_tokens=False) if self.tokenizer else None,
            )
            for entry, logprob, rank in zip([token, *likeliest], logprobs, ranks, strict=True)
        }

    def _fail_not_finite(self, completion: Completion, position: int) -> None:
        overflow = (
            'float16 overflows easily: try dtype="bfloat16". ' if self.backend.dtype == torch.float16 else ""
        )
        message = (
            f"The logits at position {position} are not finite. {overflow}Check the weights for NaN or Inf."
        )
        logger.error("A request ended early. %s", message)
        self.backend.clear_pages(self.runner.caches, completion.pages)
        completion.fail(message)

    def _check(self, token_ids: list[int], params: SamplingParams) -> None:
        if not token_ids:
            raise InvalidInputError("The prompt is empty. Give it at least one token.")
        if len(token_ids) >= self.max_model_len:
            raise InvalidInputError(
                f"The prompt has {len(token_ids)} tokens, which leaves no room for output in a context of "
                f"{self.max_model_len}. Shorten it, or raise max_model_len (to {self.model.max_positions})."
            )
        for name, tokens in (("The prompt", token_ids), ("stop_token_ids", params.stop_token_ids or [0])):
            for token in (min(tokens), max(tokens)):
                if not 0 <= token < self.model.vocab_size:
                    raise InvalidInputError(
                        f"{name} holds the token id {token}, outside this model's vocabulary (0 to "
                        f"{self.model.vocab_size - 1}). Use ids from its own tokenizer."
                    )
        if params.stop and not self.tokenizer:
            raise InvalidInputError(
                "Stop strings need the tokenizer. Use stop_token_ids, or drop skip_tokenizer_init."
            )

    def _new_text(self, request: Request) -> OutputText | None:
        if self.tokenizer is None:
            return None
        params = request.params
        return OutputText(
            self.tokenizer, request.prompt_token_ids, params.stop or (), params.skip_special_tokens
        )

    def _warm_up(self) -> None:
        """A short prefill and a decode step, so that the first request does not pay for first calls."""
        for tokens in ([0, 0], [0]):
            self.runner.run([Segment(tokens, 0, [0], self.model.rope_for(len(tokens)), logit_count=1)])
        self.backend.clear_pages(self.runner.caches, [0])
