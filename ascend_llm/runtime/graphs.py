"""Replays decode and verification steps on a device: one copy in, one replay and one read-back."""

import copy
import dataclasses
import logging
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.graphs import BadGraphError, on_all_ranks
from ascend_llm.backends.interface import Graph
from ascend_llm.backends.step import MAX_GRAPH_TOKENS, SPARE, Step
from ascend_llm.backends.torch_ops import sampler as sampling
from ascend_llm.backends.torch_ops.sampler import TOKEN, Sampler
from ascend_llm.errors import DeviceError
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.drafts.drafter import Drafter
from ascend_llm.runtime.padding import COMMIT_WIDTH, Bucket, Padder, logit_rows, padded_sampler
from ascend_llm.runtime.runners import EagerRunner
from ascend_llm.runtime.states import pack_commits
from ascend_llm.runtime.step_plan import StepOutput, StepPlan, StepResult
from ascend_llm.runtime.steps import StepBuffers, StepShape

logger = logging.getLogger(__name__)

MAX_GRAPHS = 32  # each takes streams, and an NPU runs out of those
MAX_DIFFERENCE = 0.02  # relative; a replay runs the same kernels, but some add in no fixed order


@dataclass(frozen=True)
class _Captured:
    buffers: StepBuffers
    graph: Graph
    samples: Tensor | None  # where the graph's sampler writes, [tokens, columns]


class GraphRunner(EagerRunner):
    """A bucket is captured when it is first needed, and its first replay is compared with an eager run.

    If a graph of the whole step fails that trial, graphs hold only the model from then on. If such a graph
    fails too, steps run eagerly.
    """

    _pads = True

    def __init__(
        self, decoder: Decoder, pages: int, states: int = 0, log_rows: int = 0, drafter: Drafter | None = None
    ) -> None:
        super().__init__(decoder, pages, states, log_rows, drafter)
        self._padder = Padder(pages, decoder.backend.page_size, decoder.config)
        self.cache.clear([self._padder.blank_page])
        self._graphs: OrderedDict[Bucket, _Captured] = OrderedDict()  # least recently used first
        # One place for all logits, or each graph would pin its own in the pool.
        self._logits = self._empty(MAX_GRAPH_TOKENS, decoder.config.vocab_size)
        self._replays = self._replays_whole_steps = True
        self._running: StepResult | None = None
        self._hang: DeviceError | None = None

    def submit(self, plan: StepPlan) -> StepResult:
        if self._hang:
            raise self._hang  # any further call to a stuck device would block for ever
        self.backend.activate()
        bucket = self._bucket_for(plan)
        if bucket and bucket in self._graphs:
            result = self._replay(bucket, plan)
        else:
            plan = self._finish_last_step(plan)
            self.update_cache(plan)
            if bucket:
                self._add_graph(bucket, _repeatable(plan))
            result = self._sample(self.run(plan.segments), plan) if plan.segments else StepResult(StepOutput)
        self._running = result
        return result

    def draft(self, plan: StepPlan) -> StepResult:
        if self._hang:
            raise self._hang
        self._finish_last_step(plan)
        try:
            result = super().draft(plan)
            result.wait()  # the engine has nothing to do meanwhile
        except DeviceError as hang:
            self._hang = hang
            raise
        return result

    def _bucket_for(self, plan: StepPlan) -> Bucket | None:
        if not (self._replays and plan.sampling):
            return None
        bucket = self._padder.bucket_for(plan.segments, self.cache.pool_pages)
        if bucket is None:
            return None
        if not self._replays_whole_steps:
            return bucket._replace(has_trees=bucket.queries > 1)
        sampler = padded_sampler(Sampler.of(plan.sampling), self.decoder.config.vocab_size)
        bucket = bucket._replace(sampler=sampler).with_room_for(plan.commits)
        if bucket not in self._graphs and len(self._graphs) >= MAX_GRAPHS:
            # A graph that does a little more costs less than dropping one and capturing another.
            return next((other for other in self._graphs if other.can_serve(bucket)), bucket)
        return bucket

    def _finish_last_step(self, plan: StepPlan) -> StepPlan:
        """Waits for it, because the next step overwrites its inputs and results. Returns the plan with any
        tokens that it takes from that step."""
        running, self._running = self._running, None
        drawn = running.wait().sampled.tokens if running else []
        if not plan.follows:
            return plan
        # A request that drew no token has failed, and whatever this step makes of it is dropped.
        pairs = zip(plan.segments, drawn, strict=True)
        segments = [dataclasses.replace(segment, tokens=[max(token, 0)]) for segment, token in pairs]
        return dataclasses.replace(plan, segments=segments)

    def _replay(self, bucket: Bucket, plan: StepPlan) -> StepResult:
        self._graphs.move_to_end(bucket)
        captured = self._graphs[bucket]
        inside, before = _divide_updates(plan, bucket)
        step = self._write(captured.buffers, bucket, inside)
        plan = self._finish_last_step(plan)
        if plan.follows:
            tokens = [segment.tokens[0] for segment in plan.segments]
            captured.buffers.inputs.host["token_ids"][: len(tokens)] = tokens
        self.update_cache(before)
        captured.buffers.inputs.upload()
        try:
            captured.graph.replay(step)
        except DeviceError as hang:
            self._hang = hang
            raise
        except RuntimeError as error:
            if self.decoder.group.size > 1:  # the other ranks would not follow
                raise
            self._stop_replaying(_on_one_line(error))
            # Slots may have moved and states advanced, so the engine has to compute its requests again.
            if plan.moves or self.decoder.config.has_states:
                raise
            return self._sample(self.run(plan.segments), plan)

        assert plan.sampling is not None
        logits = self._logits[: len(plan.sampling.settings)]
        if bucket.sampler is None or captured.samples is None:
            self._wait_for(captured.graph)
            return self._sample(logits, plan)
        return self._result(bucket.sampler, captured.samples[: len(logits)], logits, plan, captured.graph)

    def _write(self, buffers: StepBuffers, bucket: Bucket, plan: StepPlan) -> Step:
        """Fills a graph's inputs on the host, which the device does not read."""
        step = buffers.write(self._padder.pad(plan.segments, bucket), logit_rows(plan.segments, bucket))
        if bucket.sampler:
            buffers.inputs.host["moves"].T[:] = self._padder.pad_moves(plan.moves, bucket)
            if bucket.commits:
                buffers.inputs.host["commits"][:] = pack_commits(plan.commits, bucket.commits, COMMIT_WIDTH)
            if plan.sampling:
                bucket.sampler.write(plan.sampling, buffers.inputs.host)
        return step

    def _sample(self, logits: Tensor, plan: StepPlan) -> StepResult:
        if plan.sampling is None:
            return StepResult(StepOutput)
        sampler = Sampler.of(plan.sampling)
        samples = _with_first_ranks_tokens(self.decoder, sampling.run_eagerly(sampler, logits, plan.sampling))
        return self._result(sampler, samples, logits, plan)

    def _result(
        self, sampler: Sampler, samples: Tensor, logits: Tensor, plan: StepPlan, graph: Graph | None = None
    ) -> StepResult:
        def read_back() -> StepOutput:
            if graph:
                self._wait_for(graph)
            wants_logits = plan.sampling and plan.sampling.return_logits and self.decoder.group.index == 0
            return StepOutput(sampler.read_back(samples, logits if wants_logits else None))

        return StepResult(read_back)

    def _wait_for(self, graph: Graph) -> None:
        try:
            graph.wait()
        except DeviceError as hang:
            self._hang = hang
            raise

    def _add_graph(self, bucket: Bucket, plan: StepPlan) -> None:
        if len(self._graphs) >= MAX_GRAPHS:
            self._graphs.popitem(last=False)
        try:
            self._graphs[bucket] = self._capture(bucket, plan)
        except BadGraphError as error:
            self._graphs.clear()
            problem = _on_one_line(error)
            if not self._replays_whole_steps:
                self._stop_replaying(problem)
                return
            self._replays_whole_steps = False
            simpler = self._bucket_for(plan)
            assert simpler is not None
            self._add_graph(simpler, plan)
            if self._replays:
                logger.warning("Graphs now hold only the model, so steps take more launches: %s", problem)

    def _stop_replaying(self, problem: str) -> None:
        self._replays = False
        self._graphs.clear()
        logger.warning("Graph replay is off, and steps run eagerly, which is slower: %s", problem)

    def _capture(self, bucket: Bucket, plan: StepPlan) -> _Captured:
        size, sampler = self.backend.page_size, bucket.sampler
        shape = StepShape.of(self._padder.pad([], bucket), size)._replace(pages=bucket.pages)
        extra, samples = {}, None
        if sampler:
            extra = {"moves": (torch.int32, (2, bucket.moves)), **sampler.input_specs(bucket.tokens)}
            extra["commits"] = torch.int32, (bucket.commits, 3 + COMMIT_WIDTH)
            samples = self._empty(bucket.tokens, sampler.columns)
        buffers = StepBuffers(shape, size, self.backend.device, extra)
        # Capturing padding alone gives the first replay other lengths, so its trial covers their update.
        blank_step = self._write(buffers, bucket, StepPlan(plan.cache))
        buffers.inputs.upload()
        # The graph keeps this function, which must not keep the runner and so close a cycle.
        decoder, cache, inputs, forward = self.decoder, self.cache, buffers.inputs.tensors, self._forward
        logits = self._logits[: bucket.tokens]

        def run() -> Tensor:
            if sampler:
                cache.move(inputs["moves"])
            if bucket.commits:
                cache.commit(inputs["commits"])
            logits.copy_(forward({decoder.backend: blank_step}))
            if sampler and samples is not None:
                samples.copy_(_with_first_ranks_tokens(decoder, sampler.run(logits, inputs)))
            return logits

        graph, _ = on_all_ranks(decoder.group, lambda: self.backend.capture(run))
        captured = _Captured(buffers, graph, samples)
        on_all_ranks(decoder.group, lambda: self._check_first_replay(captured, bucket, plan), in_step=True)
        return captured

    def _check_first_replay(self, captured: _Captured, bucket: Bucket, plan: StepPlan) -> None:
        step = self._write(captured.buffers, bucket, plan)
        captured.buffers.inputs.upload()
        captured.graph.replay(step)
        self._wait_for(captured.graph)
        logits = self._logits[: bucket.tokens]
        difference = _largest_difference(logits, self._forward({self.backend: step}))
        if bucket.sampler and captured.samples is not None:
            eager = _with_first_ranks_tokens(
                self.decoder, bucket.sampler.run(logits, captured.buffers.inputs.tensors)
            )
            if not torch.allclose(captured.samples.cpu(), eager.cpu(), rtol=0, atol=1e-3, equal_nan=True):
                raise BadGraphError(f"the first replay of {bucket} samples other tokens than the eager step")
        if not difference <= MAX_DIFFERENCE:
            raise BadGraphError(
                f"the first replay of {bucket} differs from the eager step by {difference:.2g}"
            )

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.backend.device)


def _repeatable(plan: StepPlan) -> StepPlan:
    """For a new graph's trial, which runs the step twice. It moves no slot and changes no request's state."""
    segments = [
        dataclasses.replace(segment, runs=[run._replace(target=SPARE) for run in segment.runs])
        for segment in plan.segments
    ]
    return dataclasses.replace(plan, segments=segments, moves=[], clears=[], commits=[])


def _divide_updates(plan: StepPlan, bucket: Bucket) -> tuple[StepPlan, StepPlan]:
    """The plan with the moves and commits that the graph has room for, and what must be done before it."""
    inside, before = copy.copy(plan), StepPlan(plan.cache, clears=plan.clears)
    if len(plan.moves) > bucket.moves:
        inside.moves, before.moves = [], plan.moves
    if plan.commits and not (bucket.commits and bucket.with_room_for(plan.commits).commits):
        inside.commits, before.commits = [], plan.commits
    return inside, before


def _with_first_ranks_tokens(decoder: Decoder, samples: Tensor) -> Tensor:
    """Every rank feeds these tokens to its next step, and a running sum may round differently on each."""
    group = decoder.group
    if group.size > 1:
        samples[:, TOKEN] = group.sum(decoder.backend, samples[:, TOKEN] * (group.index == 0))
    return samples


def _on_one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _largest_difference(replayed: Tensor, eager: Tensor) -> float:
    replayed, eager = replayed.nan_to_num(0, 0, 0), eager.nan_to_num(0, 0, 0)
    return float(((replayed - eager).norm(dim=1) / eager.norm(dim=1).clamp(min=1e-6)).max())
