"""Chooses whose tokens go into the next step."""

from collections import deque

from ascend_llm.engine.cache.pages import PageList, PagePool
from ascend_llm.engine.cache.states import HeldState, StatePool
from ascend_llm.engine.config import EngineConfig
from ascend_llm.engine.request import Completion


class Scheduler:
    """First come, first served. When pages run out, the newest completion gives up its own and is computed
    again later. The oldest always fits, because the cache holds at least one whole context."""

    def __init__(
        self, pages: PagePool, config: EngineConfig, max_logit_rows: int, states: StatePool | None = None
    ) -> None:
        self.pages, self.states = pages, states
        self.capacity = states.counts.running if states else config.max_num_seqs
        self.max_running, self.max_tokens = self.capacity, config.max_num_batched_tokens
        self._max_logit_rows = max_logit_rows
        self.caches_prefixes = config.enable_prefix_caching
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []
        # The first in the queue, if it found no room. Only a completion that leaves can make some.
        self._short_of_pages: Completion | None = None

    @property
    def may_admit(self) -> bool:
        has_place = len(self.running) < self.max_running
        return has_place and bool(self.waiting) and self.waiting[0] is not self._short_of_pages

    def schedule(self) -> list[tuple[Completion, int]]:
        """Returns completions, each with the number of its uncached tokens to compute."""
        if self.states:
            self.states.begin_step()
        index = 0
        while index < len(self.running):
            if self.pages.grow(self.running[index].pages, self._room_for(self.running[index])):
                index += 1
            else:
                self._preempt_newest()

        # Decoding never waits for a prefill: each running completion's share of the step is set aside first.
        reserved = sum(completion.step_tokens for completion in self.running)
        spare, spare_rows = self.max_tokens - reserved, self._max_logit_rows - reserved
        chosen: list[tuple[Completion, int]] = []
        while True:
            if len(chosen) == len(self.running):
                if not self._admit(min(spare, spare_rows)):
                    return chosen
                spare -= self.running[-1].step_tokens
                spare_rows -= self.running[-1].step_tokens
            completion = self.running[len(chosen)]
            share = completion.step_tokens
            unscored = max(0, completion.first_logits_position - completion.cached)
            count = min(completion.uncached, share + spare, unscored + share + spare_rows)
            spare -= max(0, count - share)
            spare_rows -= max(0, count - unscored - share)
            chosen.append((completion, count))
            # Each layer stores all of a step's keys before it attends, so this very step can share them.
            self._publish(completion, completion.cached + count)
            self.plan_runs(completion, completion.cached, count)

    def plan_runs(self, completion: Completion, start: int, count: int) -> None:
        """Says which slots its recurrent state passes through, if it has one."""
        if self.states:
            completion.state = completion.state or HeldState(decodes_from=len(completion.tokens))
            self.states.plan_runs(completion.state, completion.pages.lineage, start, start + count)

    def discard_cache(self, completion: Completion) -> None:
        """For one whose keys or state may hold NaN. If it goes on, it is computed again."""
        if self.states and completion.state:
            self.states.discard(completion.state, completion.pages.lineage)
        self.pages.discard(completion.pages)
        completion.cached, completion.state = 0, None

    def drop_finished(self) -> None:
        for completion in self.running:
            if completion.finish_reason:
                self._release(completion)
                completion.drop_working_state()
        self.running = [completion for completion in self.running if not completion.finish_reason]
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()

    def drop_cancelled(self) -> None:
        """From anywhere in the queue. No other thread may submit meanwhile."""
        self.waiting = deque(completion for completion in self.waiting if not completion.finish_reason)

    def restart(self) -> None:
        """After a step was interrupted at an unknown point: nothing cached is trusted."""
        for completion in [*self.running, *self.waiting]:
            completion.pages, completion.cached, completion.state = PageList(completion.request.rope), 0, None
        self.waiting.extendleft(reversed([c for c in self.running if c not in self.waiting]))
        self.running, self._short_of_pages = [], None
        self.pages.reset()
        if self.states:
            self.states.reset()

    def _room_for(self, completion: Completion) -> int:
        return min(
            len(completion.tokens) + completion.step_tokens - 1, self.pages.count * self.pages.page_size
        )

    def _admit(self, spare_tokens: int) -> bool:
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.may_admit:
            return False
        completion = self.waiting[0]
        if completion.step_tokens > spare_tokens:
            return False
        matched = self.pages.reuse(completion.pages, completion.tokens, completion.first_logits_position)
        if self.states:
            self.pages.release(completion.pages, keep=self.states.resumable_pages(completion.pages.lineage))
        cached = len(completion.pages) * self.pages.page_size
        # A page to spare for each one that may grow keeps the newcomer from being preempted at once.
        growing = sum(
            each.request.max_length > len(each.pages) * self.pages.page_size for each in self.running
        )
        if not self.pages.grow(completion.pages, self._room_for(completion), keep_free=growing):
            self.pages.release(completion.pages)
            self._short_of_pages = completion
            return False
        self.running.append(completion)  # before it leaves the queue, so that an interrupt cannot lose it
        self.waiting.popleft()
        completion.cached = cached
        if self.states:
            completion.state = self.states.start(completion.tokens, completion.pages.lineage, matched)
        if not completion.generated and not completion.metrics.preemptions:
            completion.reused_tokens = completion.cached
        return True

    def _preempt_newest(self) -> None:
        completion = self.running[-1]
        self._release(completion)
        completion.metrics.preemptions += 1
        self.waiting.appendleft(completion)
        self.running.pop()

    def _publish(self, completion: Completion, written: int) -> None:
        if self.caches_prefixes:
            self.pages.publish(completion.pages, completion.tokens, written)

    def _release(self, completion: Completion) -> None:
        self._short_of_pages = None
        if completion.cached and completion.uncached > 1:  # no logits have shown that its keys are finite
            self.discard_cache(completion)
            return
        self._publish(completion, completion.cached)
        if self.states and completion.state:
            self.states.release(completion.state, completion.pages.lineage)
        self.pages.release(completion.pages)
        completion.cached, completion.state = 0, None
