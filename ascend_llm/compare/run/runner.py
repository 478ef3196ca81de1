"""Runs a workload through the real decoder, one section at a time."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.group import ALONE, ProcessGroup
from ascend_llm.backends.interface import Backend, PreparedStep
from ascend_llm.backends.step import BLANK, FIRST_USABLE, Step
from ascend_llm.compare.run.arithmetic import EXACT, Quantizer
from ascend_llm.compare.run.recorder import Recorder
from ascend_llm.compare.run.widening import LeftOnDisk, WideningBackend
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import Taps, branch_before
from ascend_llm.errors import DeviceError
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.cache import Cache
from ascend_llm.runtime.layerwise import EMBED, LayerwiseModel, Section
from ascend_llm.runtime.states import Commit, Run, pack_commits
from ascend_llm.runtime.steps import Segment, build_step, slots_of

STATE_SLOT = FIRST_USABLE


class StageError(DeviceError):
    """An operator raised."""

    def __init__(
        self, section: Section, stage: str, phase: str, error: Exception | str, rank: int | None = None
    ) -> None:
        self.stage, self.phase = stage, phase
        self.ranks = [] if rank is None else [rank]
        self.reason = error if isinstance(error, str) else f"{type(error).__name__}: {str(error).strip()}"
        who = "" if rank is None else f"Rank {rank}: "
        super().__init__(f"{who}{section.prefix}{stage} raised in {phase}: {self.reason}")


def stream_after(section: Section, taps: Taps) -> Hidden | None:
    """What a section hands to the next, if these taps of it say."""
    if section.layer is None:
        return Hidden(taps["embed"]) if section == EMBED else None
    branch = branch_before(section, "output")
    return Hidden(taps["ffn_input"], taps[branch]) if branch in taps else None


class Runner(ABC):
    """Takes and returns tensors on the host, with all the workload's tokens, in the whole model's shapes."""

    stored: StoredModel
    workload: Workload
    dtype: torch.dtype
    facts: dict[str, object]  # about the backend, as JSON values
    section = EMBED  # the loaded one
    hidden: Hidden | None = None  # the stream that its own results have made so far

    @abstractmethod
    def load(self, section: Section) -> None: ...

    @abstractmethod
    def run(self, hidden: Hidden | None, feed: Taps | None = None) -> Taps:
        """Runs all steps through the loaded section. The embedding needs no `hidden`."""

    def advance(self, feed: Taps | None = None) -> Taps:
        """Runs the section on the runner's own stream."""
        taps = self.run(self.hidden, feed)
        self.hidden = stream_after(self.section, taps)
        return taps


@dataclass(frozen=True)
class _PlannedStep:
    phase: str
    rows: slice  # of the workload's tokens
    step: Step
    prepared: PreparedStep
    moves: tuple[list[int], list[int]]  # the cache slots of an accepted branch, and where they belong
    commits: list[Commit]  # of that branch, into a recurrent state


class LocalRunner(Runner):
    """One rank, in this process."""

    def __init__(
        self, stored: StoredModel, backend: Backend, workload: Workload, group: ProcessGroup = ALONE
    ) -> None:
        self.stored, self.backend, self.workload = stored, backend, workload
        self.dtype, self.facts = backend.dtype, backend.describe()
        self.model = LayerwiseModel(stored, backend, group)
        # Backwards, so that an operator which ignores the page table is found out.
        self._pages = list(reversed(range(math.ceil(len(workload) / backend.page_size))))
        self._steps = self._plan_steps()

    def _phases(self) -> dict[str, slice]:
        return self.workload.steps

    def _plan_steps(self) -> list[_PlannedStep]:
        workload, backend, pages = self.workload, self.backend, self._pages
        rope = self.stored.config.rope_for(len(workload.prompt))
        places: dict[int, int] = {}  # of each token in the cache
        logged: dict[int, int] = {}  # the log row of each of the last step's drafts
        planned = []
        for phase, rows in self._phases().items():
            tokens, cached = workload.tokens[rows], workload.positions[rows.start]
            # A step needs its ancestors at the start of the cache, without gaps.
            ancestors = workload.visible[rows.start, : rows.start].nonzero().flatten().tolist()
            moved = {token: place for place, token in enumerate(ancestors) if places[token] != place}
            sources = slots_of(pages, [places[token] for token in moved], backend.page_size)
            targets = slots_of(pages, list(moved.values()), backend.page_size)
            places |= moved | {rows.start + i: cached + i for i in range(len(tokens))}
            segment = Segment(tokens, cached, pages, rope, logit_count=len(tokens))
            offsets = [position - cached for position in workload.positions[rows]]
            if offsets != list(range(len(tokens))):  # a tree
                segment.offsets, segment.mask = offsets, workload.visible[rows, rows].contiguous().numpy()
            accepted = [logged[token] for token in ancestors if token in logged]
            commits = [Commit(STATE_SLOT, STATE_SLOT, accepted)] if accepted else []
            if self.stored.config.has_states:
                drafts = workload.drafts(rows)
                logged = {token: row for row, token in enumerate(drafts, FIRST_USABLE)}
                segment.runs = [Run(STATE_SLOT if cached else BLANK, STATE_SLOT, len(tokens) - len(drafts))]
                segment.log_rows = list(logged.values())
            step = build_step([segment], backend.page_size, backend.device)
            planned.append(
                _PlannedStep(phase, rows, step, backend.prepare(step), (sources, targets), commits)
            )
        return planned

    def load(self, section: Section) -> None:
        self.section = section
        self.model.load(section)

    def run(self, hidden: Hidden | None, feed: Taps | None = None) -> Taps:
        moe, rank = self.stored.config.moe, self.stored.rank
        recorder = Recorder(self.section, feed or {}, moe.own_experts(rank) if moe else None, moe)
        # With a spare page, a slot that is slightly off gives the same error each time.
        cache = self.model.new_cache(len(self._pages) + 1, 1, len(self.workload.extra))
        for planned in self._steps:
            recorder.begin(planned.rows)
            try:
                self._run_step(planned, hidden, cache, recorder)
            except Exception as error:  # vendor operators raise anything
                if isinstance(self, PlainRunner):  # a reference's failure is not the tested side's fault
                    raise
                raise StageError(self.section, recorder.next_stage(), planned.phase, error) from error
        return recorder.taps()

    def _run_step(
        self, planned: _PlannedStep, hidden: Hidden | None, cache: Cache | None, recorder: Recorder
    ) -> None:
        model, config, rows = self.model, self.stored.config, planned.rows
        if hidden is not None:
            branch = None if hidden.branch is None else self.upload(hidden.branch[rows])
            hidden = Hidden(self.upload(hidden.residual[rows]), branch)
        if cache is not None and planned.moves[0]:
            cache.move(torch.tensor(planned.moves, dtype=torch.int32))
        if cache is not None and planned.commits:
            cache.commit(torch.from_numpy(pack_commits(planned.commits)))
        stream, branch = model.run(hidden, planned.step, planned.prepared, cache, recorder)
        if self.section.layer is not None:
            # The next layer's norm would make this sum, but its weights may be in another shard.
            assert branch is not None
            any_norm, epsilon = model.layer.weights["ffn_norm"], config.norm_epsilon
            _, total = self.backend.add_rms_norm(stream, branch, config.residual_scale, any_norm, epsilon)
            recorder("output", total)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backend.activation_dtype).to(self.backend.device, copy=True)


class PlainRunner(LocalRunner):
    """Plain PyTorch on the host, with the matrices left on disk."""

    backend: WideningBackend

    def __init__(
        self,
        stored: StoredModel,
        workload: Workload,
        dtype: torch.dtype = torch.float32,
        quantizer: Quantizer = EXACT,
        group: ProcessGroup = ALONE,
    ) -> None:
        super().__init__(LeftOnDisk(stored), WideningBackend(dtype, quantizer), workload, group)

    def _phases(self) -> dict[str, slice]:
        """All tokens in one step: each weight is then read once, and nothing relies on an earlier step."""
        return {"prefill": slice(0, len(self.workload))}

    def load(self, section: Section) -> None:
        super().load(section)
        for role, slices in self.backend.quantizer.slices(section).items():
            self.model.layer.weights[role].slices = slices
