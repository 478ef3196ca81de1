"""Chooses whose tokens go into the next step."""

from collections import deque

from ascend_llm.engine.pages import PagePool
from ascend_llm.engine.request import Completion


class Scheduler:
    """First come, first served. When pages run out, the newest completion gives up its own and is computed
    again later. The oldest always fits, because the cache holds at least one whole context."""

    def __init__(self, pages: PagePool, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.pages = pages
        self.max_running = min(max_num_seqs, max_num_batched_tokens)
        self.max_tokens = max_num_batched_tokens
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []

    def schedule(self) -> list[tuple[Completion, int]]:
        """Returns completions, each with the number of its uncached tokens to compute."""
        index = 0
        while index < len(self.running):
            completion = self.running[index]
            if self.pages.grow(completion.pages, len(completion.tokens)):
                index += 1
            else:
                self._preempt_newest()

        # Only the newest can be partway through its prompt, so decoding never waits for a prefill.
        chosen: list[tuple[Completion, int]] = []
        budget = self.max_tokens
        while budget and (len(chosen) < len(self.running) or self._admit()):
            completion = self.running[len(chosen)]
            chosen.append((completion, min(completion.uncached, budget)))
            budget -= chosen[-1][1]
        return chosen

    def drop_finished(self) -> None:
        for completion in self.running:
            if completion.finish_reason:
                self.pages.release(completion.pages)
        self.running = [completion for completion in self.running if not completion.finish_reason]
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()

    def restart(self) -> None:
        """After a step was interrupted at an unknown point: nothing cached is trusted."""
        for completion in [*self.running, *self.waiting]:
            completion.pages, completion.cached = [], 0
        self.waiting.extendleft(reversed([c for c in self.running if c not in self.waiting]))
        self.running = []
        self.pages.reset()

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        # A page to spare for each running completion keeps the newcomer from being preempted at once.
        if not self.pages.grow(
            self.waiting[0].pages, len(self.waiting[0].tokens), keep_free=len(self.running)
        ):
            return False
        self.running.append(
            self.waiting[0]
        )  # before it leaves the queue, so that an interrupt cannot lose it
        self.waiting.popleft()
        return True

    def _preempt_newest(self) -> None:
        completion = self.running[-1]
        self.pages.release(completion.pages)
        completion.cached = 0
        completion.metrics.preemptions += 1
        self.waiting.appendleft(completion)
        self.running.pop()
