"""The step loop: schedule, draft, run one step, sample, accept."""

import logging
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_llm.backends.sampling import NOT_FINITE, Sampled
from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.engine.cache.pages import PagePool
from ascend_llm.engine.cache.sizing import size_cache
from ascend_llm.engine.cache.states import StatePool
from ascend_llm.engine.config import EngineConfig
from ascend_llm.engine.drafting import plan_drafts
from ascend_llm.engine.outputs import FinishReason, Logprob, TokenLogprobs
from ascend_llm.engine.request import Completion
from ascend_llm.engine.sampling import SamplingRows, greedy_batch
from ascend_llm.engine.scheduler import Scheduler
from ascend_llm.engine.step_costs import drafter_costs, step_costs
from ascend_llm.engine.trained_drafts import StepDrafting, TrainedDrafter
from ascend_llm.lookahead.budget import Budget
from ascend_llm.lookahead.tree import ROOT, DraftTree
from ascend_llm.runtime.executor import Executor
from ascend_llm.runtime.padding import padded_size
from ascend_llm.runtime.states import Commit, unkept_runs
from ascend_llm.runtime.step_plan import Passes, StepPlan, StepResult
from ascend_llm.runtime.steps import Segment, slots_of
from ascend_llm.util.interrupts import DeferredInterrupts

logger = logging.getLogger(__name__)

IDLE_HOST_CACHE_BYTES = 256 << 20  # on the CPU, cached prefixes may make the process grow by this much
MAX_LOGPROBS_AHEAD = 32  # a worker's answer must fit in its socket while the next plan is sent


class Work(NamedTuple):
    """A completion's part in a step."""

    completion: Completion
    computed: int  # of its uncached tokens
    tree: DraftTree | None

    @property
    def branches(self) -> bool:
        return self.tree is not None and not self.tree.is_chain


class Submitted(NamedTuple):
    works: list[Work]
    segments: list[Segment]
    result: StepResult


class StepLoop:
    """Owns the scheduler and the cache. `Engine` lets one thread at a time call it."""

    def __init__(self, executor: Executor, config: EngineConfig, prompt_builder: PromptBuilder) -> None:
        self.executor, self.model, traits = executor, executor.model, executor.traits
        self.tokenizer = prompt_builder.tokenizer
        pages, self.max_model_len, states = size_cache(config, executor)
        most_idle = traits.cache_bytes.tokens_in(IDLE_HOST_CACHE_BYTES) // traits.page_size
        self.pages = PagePool(pages, traits.page_size, most_idle if traits.on_host else None)
        self.states = StatePool(states, traits.page_size, prompt_builder.end_tokens) if states.slots else None
        logit_rows = config.logit_rows(on_host=traits.on_host)
        self.scheduler = Scheduler(self.pages, config, logit_rows, self.states)
        executor.open_cache("engine", pages, traits.replays, states.slots, states.log_rows)
        self._half_updated: Completion | None = None
        # Accepted draft tokens move into place at the start of the next step, before anything reads them.
        self._moves: list[tuple[int, int]] = []
        self._commits: list[Commit] = []
        self._next: Submitted | None = None  # started before the last step's tokens were known
        self.warm_up()
        self.budget: Budget | None = None
        self.trained: TrainedDrafter | None = None
        if config.lookahead == "auto" and (costs := step_costs(executor, self.max_model_len, logit_rows)):
            self.budget = Budget(
                costs,
                padded_size if traits.uses_graphs else None,
                logit_rows,
                branches=not traits.has_slow_trees,
            )
            if traits.draft_method and (own := drafter_costs(executor, self.max_model_len, logit_rows)):
                limits = config.most_passes, config.max_num_batched_tokens
                self.trained = TrainedDrafter(executor, self.pages, own, *limits)

    def step(self) -> None:
        """Finishes one step. On a device, it may start the next before that."""
        current, self._next = self._next or self._submit(), None
        if current is None:
            return
        if self.executor.traits.uses_graphs and not any(work.tree for work in current.works):
            self._next = self._submit_ahead([work.completion for work in current.works])
        sampled = current.result.wait().sampled
        with DeferredInterrupts():  # these requests may be other callers'
            self._accept_all(current.works, current.segments, sampled)

    def restart(self) -> None:
        """After a step was cut short: the open completions will be computed again."""
        if self._half_updated:
            self._half_updated.fail("The step failed while it added this request's tokens.")
            self._half_updated = None
        self._moves, self._commits, self._next = [], [], None
        self.scheduler.restart()

    def warm_up(self) -> None:
        """A short prefill and a decode step, so that the first request does not pay for first calls."""
        tokens, rope = [token % self.model.vocab_size for token in range(3)], self.model.rope_for(2)
        for segment in (Segment(tokens[:2], 0, [0], rope, 1), Segment(tokens[2:], 2, [0], rope, 1)):
            segment.runs = unkept_runs(self.model, len(segment.tokens))
            self.executor.submit(StepPlan("engine", [segment], greedy_batch(1))).wait()
        self.executor.submit(StepPlan("engine", clears=[0])).wait()

    def _submit(self) -> Submitted | None:
        chosen = self.scheduler.schedule()
        if not chosen:
            return None
        drafting = partial(StepDrafting, self.trained, self._run_passes) if self.trained else None
        trees = plan_drafts([each for each, _ in chosen], self.pages, self.budget, self.states, drafting)
        works = sorted((Work(c, count, trees.get(c)) for c, count in chosen), key=attrgetter("branches"))
        rows = SamplingRows(self.model.vocab_size)
        segments = [_with_state(self._segment(work, rows), work.completion) for work in works]
        plan = StepPlan("engine", segments, rows.batch(), self._moves, sorted(self.pages.dirty))
        plan.commits = self._commits
        result = self.executor.submit(plan)
        self._moves, self._commits = [], []
        self.pages.dirty.clear()
        return Submitted(works, segments, result)

    def _run_passes(self, segments: list[Segment], passes: Passes) -> NDArray[np.float32]:
        plan = StepPlan("engine", segments, None, self._moves, sorted(self.pages.dirty), passes=passes)
        guesses = self.executor.submit(plan).wait().guesses
        self._moves = []
        self.pages.dirty.clear()
        assert guesses is not None
        return guesses

    def _submit_ahead(self, completions: list[Completion]) -> Submitted | None:
        """Starts the step after the running one, if only its tokens depend on that one's result.

        A request that stops meanwhile has one token computed in vain, and no step starts ahead of that one.
        So no page that the token is written to can have a new holder by then.
        """
        if not completions or completions != self.scheduler.running:
            return None
        if self.pages.dirty or self.scheduler.may_admit:
            return None
        if not all(map(_can_run_ahead, completions)):
            return None
        if not all(self.pages.grow(each.pages, len(each.tokens) + 1) for each in completions):
            return None
        rows, segments = SamplingRows(self.model.vocab_size), []
        if self.states:
            self.states.begin_step()
        for completion in completions:
            unknown_token = [0]
            rows.add_draw(completion, unknown_token)
            pages = list(completion.pages)  # its own list is emptied if it stops
            segment = Segment(unknown_token, completion.cached + 1, pages, completion.request.rope, 1)
            self.scheduler.plan_runs(completion, segment.cached, 1)
            segments.append(_with_state(segment, completion))
            if completion.proposer:
                completion.proposer.resting_steps -= 1
        result = self.executor.submit(StepPlan("engine", segments, rows.batch(), follows=True))
        return Submitted([Work(completion, 1, None) for completion in completions], segments, result)

    def _accept_all(self, works: list[Work], segments: list[Segment], sampled: Sampled) -> None:
        first_row = 0
        for (completion, count, tree), segment in zip(works, segments, strict=True):
            own_rows = range(first_row, first_row + segment.logit_count)
            self._half_updated = completion
            if not completion.pages:  # it ended after this step was started, and gave up its pages
                if sampled.tokens[first_row] == NOT_FINITE:
                    self.pages.dirty.add(segment.pages[segment.cached // self.pages.page_size])
            elif tree is None:
                self._accept(completion, count, sampled, own_rows)
            else:
                self._moves += self._accept_draft(completion, tree, sampled, own_rows)
            self._half_updated = None
            first_row = own_rows.stop
        self.scheduler.drop_finished()

    def _segment(self, work: Work, rows: SamplingRows) -> Segment:
        completion, count, tree = work
        start, pages, rope = completion.cached, completion.pages, completion.request.rope
        if tree is not None:
            rows.add_draws(completion, tree)
            offsets, mask = (tree.offsets, tree.mask()) if work.branches else (None, None)
            return Segment(tree.tokens, start, pages, rope, len(tree), offsets, mask)
        wanted = range(max(start, completion.first_logits_position), start + count)
        for position in wanted:
            if position + 1 < len(completion.tokens):
                rows.add_prompt_token(completion, completion.tokens[position + 1])
            else:
                rows.add_draws(completion, None)
        return Segment(completion.tokens[start : start + count], start, pages, rope, len(wanted))

    def _accept(self, completion: Completion, count: int, sampled: Sampled, rows: range) -> None:
        completion.cached += count
        for position, row in enumerate(rows, completion.cached - len(rows)):
            if sampled.tokens[row] == NOT_FINITE:
                self._fail_not_finite(completion, position)
            if completion.finish_reason:
                return
            if position + 1 < len(completion.tokens):
                assert completion.prompt_logprobs is not None
                given, top = completion.tokens[position + 1], completion.params.prompt_logprobs or 0
                completion.prompt_logprobs.append(self._logprobs(sampled, row, given, top))
            else:
                completion.report(self._emit(completion, sampled, row))

    def _accept_draft(
        self, completion: Completion, tree: DraftTree, sampled: Sampled, rows: range
    ) -> list[tuple[int, int]]:
        """Returns the slots to copy, from and to, so that the accepted nodes follow the root."""
        proposer, predicted = completion.proposer, sampled.tokens[rows.start : rows.stop]
        if NOT_FINITE in predicted:
            # A wrong guess may be the cause, and must not end the request: it starts over without drafts.
            completion.proposer = None
            self.scheduler.discard_cache(completion)
            return []
        if completion.finish_reason or proposer is None:
            return []
        accepted = tree.verify(predicted, completion.request.end_tokens, proposer.max_accepted)
        proposer.learn(tree, accepted, sampled.argmax[rows.start : rows.stop])
        root_place, finish_reason = completion.cached, None
        for node in (ROOT, *accepted):
            completion.cached += 1
            if finish_reason := self._emit(completion, sampled, rows[node]):
                break
        emitted = accepted[: completion.cached - root_place - 1]
        completion.count_drafts(tree, emitted)
        completion.report(finish_reason)
        if self.states and completion.state:
            commits = self.states.accept(completion.state, root_place + 1, emitted)
            self._commits += commits[:-1] if finish_reason else commits  # then only a checkpoint is kept
        sources = slots_of(completion.pages, [root_place + node for node in accepted], self.pages.page_size)
        targets = slots_of(completion.pages, range(root_place + 1, completion.cached), self.pages.page_size)
        return [
            (source, target) for source, target in zip(sources, targets, strict=False) if source != target
        ]

    def _emit(self, completion: Completion, sampled: Sampled, row: int) -> FinishReason | None:
        params, token = completion.params, sampled.tokens[row]
        if completion.constraint and (objection := completion.constraint.objection_to(token)):
            return completion.note_error(objection)
        if params.logprobs is not None:
            completion.logprobs.append(self._logprobs(sampled, row, token, params.logprobs))
        if params.output_logits:
            assert sampled.logits is not None
            completion.logits.append(sampled.logits[row].copy())
        return completion.append(token)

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
            'float16 overflows easily: try dtype="bfloat16". '
            if self.executor.traits.dtype == "float16"
            else ""
        )
        message = (
            f"The logits at position {position} are not finite. {overflow}"
            "`ascend-llm compare` finds the layer where that starts."
        )
        logger.error("A request ended early. %s", message)
        self.scheduler.discard_cache(completion)
        if not completion.finish_reason:
            completion.fail(message)


def _with_state(segment: Segment, completion: Completion) -> Segment:
    if completion.state:
        segment.runs, segment.log_rows = completion.state.runs, list(completion.state.log_rows)
    return segment


def _can_run_ahead(completion: Completion) -> bool:
    """Penalties, masks and drafts need the token that is still being drawn, and logits last only one step."""
    params, proposer = completion.params, completion.proposer
    return (
        completion.is_decoding
        and not completion.finish_reason
        and completion.draft_depth > 0
        and completion.token_counts is None
        and completion.constraint is None
        and (proposer is None or proposer.resting_steps > 0)
        and not params.output_logits
        and (params.logprobs or 0) <= MAX_LOGPROBS_AHEAD
    )
