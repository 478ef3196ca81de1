"""Runs the decoder on a step's segments, directly or from a recording."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ascend_llm.backends.interface import Backend, Graph, LayerCache
from ascend_llm.backends.step import Step
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.drafts.drafter import Drafter
from ascend_llm.runtime.cache import Cache, padding_pages
from ascend_llm.runtime.drafts.features import Features
from ascend_llm.runtime.drafts.runner import DraftRunner
from ascend_llm.runtime.padding import next_power_of_two
from ascend_llm.runtime.states import pack_commits
from ascend_llm.runtime.step_plan import StepOutput, StepPlan, StepResult
from ascend_llm.runtime.steps import Segment, StepBuffers, StepShape, build_step


def _forward(
    decoder: Decoder, caches: Sequence[LayerCache], features: Features | None, steps: Mapping[Backend, Step]
) -> Tensor:
    return decoder.forward(steps, caches, None, features)


class EagerRunner:
    _replays = _pads = False

    def __init__(
        self, decoder: Decoder, pages: int, states: int = 0, log_rows: int = 0, drafter: Drafter | None = None
    ) -> None:
        self.decoder, self.backend = decoder, decoder.backend
        self.drafts = DraftRunner(drafter, pages, decoder.group, pads=self._pads) if drafter else None
        features = self.drafts.features if self.drafts else None
        pages += self._pads * padding_pages(self.backend.page_size)
        self.cache = Cache(decoder.layers, pages, states, log_rows, features.move if features else None)
        # Graphs keep this. If it referred to the runner, that cycle would keep the weights after `close`.
        self._forward = partial(_forward, decoder, self.cache.tensors, features)

    def draft(self, plan: StepPlan) -> StepResult:
        assert self.drafts is not None and plan.passes is not None
        self.update_cache(plan)
        self.backend.activate()
        return self.drafts.submit(plan.segments, plan.passes, replays=self._replays)

    def submit(self, plan: StepPlan) -> StepResult:
        self.update_cache(plan)
        self.backend.activate()
        logits = self.run(plan.segments) if plan.segments else None

        def read_back() -> StepOutput:
            output = StepOutput()
            if logits is None or self.decoder.group.index:  # only the first rank needs to look at the logits
                return output
            if plan.sampling:
                output.sampled = self.backend.sample(logits, plan.sampling)
            if plan.returns_logits:
                output.logits = logits
            return output

        return StepResult(read_back)

    def update_cache(self, plan: StepPlan) -> None:
        if plan.moves:
            self.cache.move(torch.tensor(plan.moves, dtype=torch.int32).T.contiguous())
        if plan.clears:
            self.cache.clear(plan.clears)
            if self.drafts:
                self.drafts.cache.clear(plan.clears)
        if plan.commits:
            self.cache.commit(torch.from_numpy(pack_commits(plan.commits)))

    def run(self, segments: Sequence[Segment]) -> Tensor:
        """Returns the segments' logits, [rows, vocab_size], valid until the next run."""
        steps = {backend: self._step_on(backend, segments) for backend in self.decoder.backends}
        return self._forward(steps)

    def _step_on(self, backend: Backend, segments: Sequence[Segment]) -> Step:
        if backend.page_size != self.cache.page_size:
            segments = [replace(each, pages=self.cache.pages_on(backend, each.pages)) for each in segments]
        return build_step(segments, backend.page_size, backend.device)


class RecordingRunner(EagerRunner):
    """For the cpu backend, where a recording costs no more than the step that it records and padding would
    cost real work. Each small shape is recorded exactly as it comes."""

    MAX_TOKENS = 64  # above this, Python's share of a step is too small to matter
    MAX_RECORDINGS = 192
    _replays = True

    def __init__(
        self, decoder: Decoder, pages: int, states: int = 0, log_rows: int = 0, drafter: Drafter | None = None
    ) -> None:
        super().__init__(decoder, pages, states, log_rows, drafter)
        self._recordings: OrderedDict[StepShape, tuple[StepBuffers, Graph]] = OrderedDict()

    def run(self, segments: Sequence[Segment]) -> Tensor:
        shape = StepShape.of(segments, self.backend.page_size)
        if shape.tokens > self.MAX_TOKENS:
            return super().run(segments)
        shape = shape._replace(pages=max(256, next_power_of_two(shape.pages)))
        if shape in self._recordings:
            self._recordings.move_to_end(shape)
            buffers, graph = self._recordings[shape]
            return graph.replay(buffers.fill(segments))

        buffers = StepBuffers(shape, self.backend.page_size, self.backend.device)
        steps = {self.backend: buffers.fill(segments)}
        graph, logits = self.backend.capture(partial(self._forward, steps))
        self._recordings[shape] = buffers, graph
        if len(self._recordings) > self.MAX_RECORDINGS:
            self._recordings.popitem(last=False)
        return logits
