"""Runs a workload through the real decoder, one part at a time."""

import math
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from ascend_llm.backends.group import ALONE, ProcessGroup
from ascend_llm.backends.interface import Backend, PreparedStep
from ascend_llm.backends.step import Step
from ascend_llm.compare.run.recorder import Recorder
from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.compare.run.widening import LeftOnDisk, WideningBackend
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EMBED, Part, Sizes, Taps
from ascend_llm.errors import DeviceError
from ascend_llm.models.decoder import Ends, Hidden, Layer
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.steps import Segment, build_step, slots_of


class StageError(DeviceError):
    """An operator raised."""

    def __init__(
        self, part: Part, stage: str, phase: str, error: Exception | str, rank: int | None = None
    ) -> None:
        self.stage, self.phase, self.ranks = stage, phase, [] if rank is None else [rank]
        self.reason = error if isinstance(error, str) else f"{type(error).__name__}: {str(error).strip()}"
        who = "" if rank is None else f"Rank {rank}: "
        super().__init__(f"{who}{part.prefix}{stage} raised in {phase}: {self.reason}")


@dataclass(frozen=True)
class PlannedStep:
    phase: str
    rows: slice
    step: Step
    prepared: PreparedStep
    moves: tuple[list[int], list[int]]  # the KV slots of an accepted branch, and where they belong


def stream_after(taps: Taps) -> Hidden | None:
    """What a part hands to the next, if these taps of it say."""
    if "embed" in taps:
        return Hidden(taps["embed"])
    branch = taps.get("moe.out", taps.get("mlp.out"))
    return Hidden(taps["ffn_input"], branch) if branch is not None and "ffn_input" in taps else None


class Runner:
    def __init__(
        self, stored: StoredModel, backend: Backend, workload: Workload, group: ProcessGroup = ALONE
    ) -> None:
        self.stored, self.backend, self.workload, self._group = stored, backend, workload, group
        self.dtype, self.describe = backend.dtype, backend.describe
        self._own_experts = stored.config.moe.own_experts(stored.rank) if stored.config.moe else None
        # Backwards, so that an operator which ignores the page table is found out.
        self._pages = list(range(math.ceil(len(workload) / backend.page_size)))[::-1]
        # A reference takes all tokens at once: it then reads each weight once, and relies on no earlier step.
        steps = {"prefill": slice(0, len(workload))} if self._widens else workload.steps
        self._steps = self._plan(steps)
        self.part = EMBED
        self.module: Layer | Ends | None = None

    @classmethod
    def widening(
        cls,
        stored: StoredModel,
        workload: Workload,
        dtype: torch.dtype = torch.float32,
        quantizer: Quantizer | None = None,
    ) -> "Runner":
        return cls(stored, WideningBackend(dtype, quantizer), workload)

    @property
    def _widens(self) -> bool:
        return isinstance(self.backend, WideningBackend)

    def _plan(self, steps: dict[str, slice]) -> list[PlannedStep]:
        workload, backend, pages = self.workload, self.backend, self._pages
        rope = self.stored.config.rope_for(len(workload.prompt))
        places: dict[int, int] = {}  # where each token's key is
        planned = []
        for phase, rows in steps.items():
            tokens, cached = workload.tokens[rows], workload.positions[rows.start]
            ancestors = workload.visible[rows.start, : rows.start].nonzero().flatten().tolist()
            moved = {token: place for place, token in enumerate(ancestors) if places[token] != place}
            sources = slots_of(pages, [places[token] for token in moved], backend.page_size)
            targets = slots_of(pages, list(moved.values()), backend.page_size)
            places |= moved | {rows.start + i: cached + i for i in range(len(tokens))}
            segment = Segment(tokens, cached, pages, rope, logit_count=len(tokens))
            offsets = [position - cached for position in workload.positions[rows]]
            if offsets != list(range(len(tokens))):
                segment.offsets, segment.mask = offsets, workload.visible[rows, rows].contiguous().numpy()
            step = build_step([segment], backend.page_size, backend.device)
            planned.append(PlannedStep(phase, rows, step, backend.prepare(step), (sources, targets)))
        return planned

    def load(self, part: Part) -> None:
        self.part, self.module = part, None  # the last part's memory is free before the next is read
        stored = LeftOnDisk(self.stored) if self._widens else self.stored
        if part.layer is None:
            self.module = Ends(stored, self.backend, self._group)
        else:
            self.module = Layer(stored, part.layer, self.backend, self._group)

    def run(self, entering: Hidden | None, feed: Taps | None = None) -> Taps:
        """`entering` is on the host, with all the workload's tokens. The embedding needs none."""
        recorder, module = Recorder(self.part, feed or {}, self._own_experts), self.module
        cache = None
        if isinstance(module, Layer):
            # A spare page and zeros, so that a slot that is slightly off gives the same error each time.
            cache = module.new_cache(len(self._pages) + 1)
            self.backend.clear_pages([cache], range(len(self._pages) + 1))
        for planned in self._steps:
            recorder.begin(planned.rows)
            try:
                self._run_step(planned, entering, cache, recorder)
            except Exception as error:  # vendor operators raise anything
                if self._widens:  # the yardstick's failure is not the backend's fault
                    raise
                stages = Sizes.of(self.stored.config).shapes(self.part, 0)
                stage = next((name for name in stages if name not in recorder.reached), list(stages)[-1])
                raise StageError(self.part, stage, planned.phase, error) from error
        return recorder.taps()

    def _run_step(
        self, planned: PlannedStep, entering: Hidden | None, cache: object, recorder: Recorder
    ) -> None:
        module, backend, config = self.module, self.backend, self.stored.config
        if entering is None:
            assert isinstance(module, Ends)
            module.embed(planned.step, recorder)
            return
        branch = None if entering.branch is None else self.upload(entering.branch[planned.rows])
        hidden = Hidden(self.upload(entering.residual[planned.rows]), branch)
        if isinstance(module, Ends):
            module.logits(hidden, planned.step, recorder)
            return
        assert module is not None
        if planned.moves[0]:
            backend.move_kv([cache], *planned.moves)
        stream, branch = module(hidden, planned.prepared, cache, recorder)
        assert branch is not None
        # The decoder leaves this sum to the next layer's norm, whose weights may be in another shard.
        _, total = backend.add_rms_norm(
            stream, branch, config.residual_scale, module.weights["ffn_norm"], config.norm_epsilon
        )
        recorder("output", total)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backend.activation_dtype).to(self.backend.device, copy=True)


class Runs(Protocol):
    def run(self, entering: Hidden | None, feed: Taps | None = None) -> Taps: ...


AnyRunner = TypeVar("AnyRunner", bound=Runs)


class Stream(Generic[AnyRunner]):
    """A runner that hands each part's own result to the next."""

    def __init__(self, runner: AnyRunner) -> None:
        self.runner = runner
        self.hidden: Hidden | None = None

    def advance(self, feed: Taps | None = None) -> Taps:
        taps = self.runner.run(self.hidden, feed)
        self.hidden = stream_after(taps)
        return taps
