"""Runs a trained drafter's passes. On a device each takes its token from the one before, without the host."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm.backends.graphs import BadGraphError, on_all_ranks
from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.interface import Graph
from ascend_llm.backends.step import Step
from ascend_llm.models.drafts.drafter import Drafter, Head
from ascend_llm.runtime.cache import Cache, padding_pages
from ascend_llm.runtime.drafts.config import MAX_DEPTH
from ascend_llm.runtime.drafts.features import Features
from ascend_llm.runtime.padding import Bucket, Padder, next_power_of_two
from ascend_llm.runtime.states import Run
from ascend_llm.runtime.step_plan import DRAFT_STATES, GUESSES, MAX_DRAFTING, Passes, StepOutput, StepResult
from ascend_llm.runtime.steps import Segment, StepBuffers, StepShape, slots_of

logger = logging.getLogger(__name__)

MAX_QUERIES = 16  # of a sequence, in a pass that is recorded
MAX_GRAPHS, MAX_RECORDINGS = 24, 96  # on a device, where graphs take streams, and on the CPU
CATCH_UP = -1  # in place of the index of a pass that guesses nothing


def best_guesses(logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The chances and the columns of the tokens that the target is likeliest to draw, each [rows, GUESSES].

    draws: [rows, 3], a temperature, the target's uniform number and a spread. The target draws the token at
    which its running share of probability passes that number. Its share is taken to be the drafter's, plus
    logistic noise of that spread.
    """
    temperature, uniform, spread = draws.split(1, 1)
    shares = (logits / temperature).softmax(1)
    own, ids = shares.topk(min(2 * GUESSES, logits.shape[1]))
    ends = shares.cumsum(1).gather(1, ids) - uniform
    inside = (ends / spread).sigmoid() - ((ends - own) / spread).sigmoid()
    chances, best = (inside / (((1 - uniform) / spread).sigmoid() - (-uniform / spread).sigmoid())).topk(
        GUESSES
    )
    return chances, ids.gather(1, best)


class _Recorded(NamedTuple):
    buffers: StepBuffers
    graph: Graph


class _Passes:
    """The work of a pass. Graphs keep this, and not the runner, which would close a cycle."""

    def __init__(self, drafter: Drafter, pages: int, page_size: int) -> None:
        self.drafter, self.cache = drafter, Cache(drafter.layers, pages, 2 * DRAFT_STATES)
        self.features = Features(drafter, pages * page_size) if isinstance(drafter, Head) else None
        self.guesses = torch.zeros(MAX_DEPTH, MAX_DRAFTING, 2, GUESSES, device=drafter.backend.device)

    def run(self, index: int, step: Step, inputs: dict[str, Tensor]) -> Tensor:
        drafter, features, guesses = self.drafter, self.features, self.guesses
        rows, run_torch = len(step.logit_rows), drafter.backend.run_torch
        if index > 0:
            run_torch(lambda ids: ids.copy_(guesses[index - 1, :rows, 0, 0]), step.token_ids)
        logits, following = drafter.forward(
            step, self.cache.tensors, features.read(step) if features else None
        )

        def guess(logits: Tensor) -> None:
            chances, ids = best_guesses(logits, inputs["draws"])
            guesses[index, :rows].copy_(torch.stack([drafter.target_ids(ids).float(), chances], 1))
            if features and following is not None:
                features.write(inputs["next_slots"], following.index_select(0, step.logit_rows))

        return logits if index == CATCH_UP else run_torch(guess, logits)


class DraftRunner:
    """The drafter's cache has the same pages as the target's.

    A wrong guess changes no output, so a graph needs no trial here beyond those of the target's graphs.
    """

    def __init__(self, drafter: Drafter, pages: int, group: ProcessGroup, *, pads: bool) -> None:
        """group: the target's, whose embedding a head may use even if it is not split itself."""
        self._group = group
        self.drafter, self._backend, self._size = drafter, drafter.backend, drafter.backend.page_size
        self._passes = _Passes(drafter, pages + pads * padding_pages(self._size), self._size)
        self.cache, self.features = self._passes.cache, self._passes.features
        self._padder = Padder(pages, self._size, drafter.config) if pads else None
        if self._padder:
            self.cache.clear([self._padder.blank_page])
        self._recorded: OrderedDict[Hashable, _Recorded] = OrderedDict()  # least recently used first
        self._can_record = self._backend.can_capture

    def submit(self, segments: list[Segment], passes: Passes, *, replays: bool) -> StepResult:
        """All inputs go to the device first, because a copy to it waits for what runs there."""
        count, config = len(passes.draws), self.drafter.config
        tokens = self.drafter.input_tokens
        segments = [
            replace(each, tokens=[t if t < tokens else 0 for t in each.tokens], rope=config.rope_for(1))
            for each in segments
        ]
        starts, graphs = list[Callable[[], object]](), list[Graph]()
        for index in range(count) if count else [CATCH_UP]:
            start, graph = self._prepare(index, segments, passes.draws[index] if count else None, replays)
            starts.append(start)
            graphs += [graph] if graph else []
            segments = [_following(each) for each in segments]
        for start in starts:
            start()

        def read_back() -> StepOutput:
            if graphs:
                graphs[-1].wait()
            return StepOutput(
                guesses=self._passes.guesses[:count].to("cpu", copy=True).numpy()[:, : len(segments)]
            )

        return StepResult(read_back)

    def _prepare(
        self, index: int, segments: list[Segment], draws: NDArray[np.float32] | None, replays: bool
    ) -> tuple[Callable[[], object], Graph | None]:
        """Returns what starts the pass."""
        is_short = index != CATCH_UP and all(len(each.tokens) <= MAX_QUERIES for each in segments)
        records = replays and self._can_record and is_short
        if records and self._padder:
            whole = [replace(each, logit_count=len(each.tokens)) for each in segments]
            bucket = self._padder.bucket_for(whole, self.cache.pool_pages)
            if recorded := bucket and self._graph_for(index, bucket):
                step = self._fill(recorded.buffers, segments, draws, bucket)
                return partial(recorded.graph.replay, step), recorded.graph
            records = False
        shape = StepShape.of(segments, self._size)
        if records:
            shape = shape._replace(pages=max(256, next_power_of_two(shape.pages)))
            if recorded := self._find((index, shape)):
                return partial(recorded.graph.replay, self._fill(recorded.buffers, segments, draws)), None
        buffers = self._buffers(shape)
        run = partial(self._passes.run, index, self._fill(buffers, segments, draws), buffers.inputs.tensors)
        if not records:
            return run, None
        # On the CPU, recording a pass also runs it.
        return lambda: self._add((index, shape), buffers, self._backend.capture(run)[0]), None

    def _graph_for(self, index: int, bucket: Bucket) -> _Recorded | None:
        """Each pass has its own, since a graph cannot be given new lengths while it still runs."""
        if recorded := self._find((index, bucket)):
            return recorded
        assert self._padder is not None
        shape = StepShape.of(self._padder.pad([], bucket), self._size)
        buffers = self._buffers(shape._replace(pages=bucket.pages, logit_rows=bucket.sequences))
        run = partial(self._passes.run, index, self._fill(buffers, [], None, bucket), buffers.inputs.tensors)
        try:
            graph, _ = on_all_ranks(self._group, lambda: self._backend.capture(run))
        except BadGraphError as error:
            self._can_record = False
            logger.warning("The drafter runs eagerly, which is slower: %s", error)
            return None
        return self._add((index, bucket), buffers, graph)

    def _find(self, key: Hashable) -> _Recorded | None:
        if key in self._recorded:
            self._recorded.move_to_end(key)
        return self._recorded.get(key)

    def _add(self, key: Hashable, buffers: StepBuffers, graph: Graph) -> _Recorded:
        self._recorded[key] = _Recorded(buffers, graph)
        if len(self._recorded) > (MAX_GRAPHS if self._padder else MAX_RECORDINGS):
            self._recorded.popitem(last=False)
        return self._recorded[key]

    def _buffers(self, shape: StepShape) -> StepBuffers:
        rows = shape.logit_rows
        extra = {"draws": (torch.float32, (rows, 3)), "next_slots": (torch.int32, (rows,))}
        return StepBuffers(shape, self._size, self._backend.device, extra)

    def _fill(
        self,
        buffers: StepBuffers,
        segments: list[Segment],
        draws: NDArray[np.float32] | None,
        bucket: Bucket | None = None,
    ) -> Step:
        host = buffers.inputs.host
        host["draws"][:] = 1
        if bucket and self._padder:
            last_rows = [row * bucket.queries + len(each.tokens) - 1 for row, each in enumerate(segments)]
            last_rows += [0] * (bucket.sequences - len(segments))
            step = buffers.write(self._padder.pad(segments, bucket), last_rows)
            host["next_slots"][:] = self._padder.spare_slots[: bucket.sequences]
        else:
            step = buffers.write(segments)
        if draws is not None:
            host["draws"][: len(segments)] = draws
            if self.features:
                host["next_slots"][: len(segments)] = [
                    slots_of(each.pages, [each.cached + len(each.tokens)], self._size)[0] for each in segments
                ]
        buffers.inputs.upload()
        return step


def _following(segment: Segment) -> Segment:
    """Its token comes from the pass before. Guesses go into the second state of a pair."""
    runs = [Run(run.target, run.target | 1, 1) for run in segment.runs]
    return replace(segment, tokens=[0], cached=segment.cached + len(segment.tokens), runs=runs)
