"""Runs the tested side on several ranks, and makes them look like one."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ascend_llm.backends import select
from ascend_llm.backends.group import PeerError
from ascend_llm.compare.explain.moe import check_stacks
from ascend_llm.compare.report.results import StackCheck
from ascend_llm.compare.run.runner import LocalRunner, Runner, StageError
from ascend_llm.compare.run.sharding import Sharding
from ascend_llm.compare.run.tested import BackendOptions, ModelUnderTest
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import Taps
from ascend_llm.models.decoder import Hidden
from ascend_llm.runtime.layerwise import Section
from ascend_llm.runtime.parallel.executor import connect_ranks, start_workers
from ascend_llm.runtime.parallel.service import RankService
from ascend_llm.runtime.parallel.worker import RankError
from ascend_llm.runtime.parallel.worker_group import LOAD_VARIABLE, WorkerGroup


class ParallelRunner(Runner):
    def __init__(
        self, workers: WorkerGroup, model: ModelUnderTest, sections: list[Section], workload: Workload
    ) -> None:
        self.stored, self.workload = model.stored, workload
        self._workers, self._parallelism = workers, model.parallelism
        self.rank_taps: list[Taps] = []  # of the last run
        options = vars(model.options) | {"dtype": str(model.options.dtype)}
        options["device"] = options["device"] and str(options["device"])
        names = [section.name for section in sections]
        arguments = (model.name, model.revision, options, names, workload.prompt, workload.extra)
        facts = workers.call("open", *arguments, limit=LOAD_VARIABLE)
        connect_ranks(workers, facts)
        self.dtype = select.DTYPES[facts[0]["dtype"]]
        self.facts = facts[0] | {"ranks": len(facts), "expert_parallel": model.parallelism.splits_experts}

    def load(self, section: Section) -> None:
        self.section, self.sharding = section, Sharding(section, self.workload, self._parallelism)
        self._workers.call("load", section.name, limit=LOAD_VARIABLE)

    def run(self, hidden: Hidden | None, feed: Taps | None = None) -> Taps:
        self.rank_taps = self._call("run", hidden, feed or {})
        return self.sharding.join(self.rank_taps, feed or {})

    def check_stacks(self) -> dict[str, StackCheck]:
        found = self._call("check_stacks")
        return {stage: self._join_stacks([StackCheck(**own[stage]) for own in found]) for stage in found[0]}

    def _join_stacks(self, checks: list[StackCheck]) -> StackCheck:
        """Each rank numbers its experts from 0."""
        holds: dict[int, int | None] = {}
        scales_of: dict[int, int | None] = {}
        for rank, check in zip(self.sharding.ranks, checks, strict=True):
            own = self.sharding.experts(rank)
            for joined, others in ((holds, check.holds), (scales_of, check.scales_of)):
                for expert, other in zip(check.wrong_experts, others, strict=True):
                    joined.setdefault(own[expert], None if other is None else own[other])
        ranks = [rank for rank, check in enumerate(checks) if check.wrong_experts]
        return dataclasses.replace(
            checks[min(ranks, default=0)],
            stored_bytes=sum(check.stored_bytes for check in checks),
            values=sum(check.values for check in checks),
            bit_mismatches=sum(check.bit_mismatches for check in checks),
            wrong_experts=list(holds),
            holds=list(holds.values()),
            scales_of=list(scales_of.values()),
            ranks=ranks,
        )

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        try:
            return self._workers.call(method, *arguments)
        except RankError as error:
            raise StageError(self.section, **error.details, rank=error.rank) from None


AnyRunner = LocalRunner | ParallelRunner


@contextlib.contextmanager
def open_runner(model: ModelUnderTest, sections: list[Section], workload: Workload) -> Iterator[AnyRunner]:
    options, ranks = model.options, model.parallelism.world_size
    if options.threads:  # most of the work is the reference's, in torch
        torch.set_num_threads(options.threads)
    if ranks == 1:
        yield LocalRunner(model.stored, model.open_backend(sections), workload)
        return
    model.check_files(sections)
    device = None if options.device is None else str(options.device)
    workers = start_workers(
        "compare.run.parallel", ranks, options.backend, device, options.self_check, graphs=False
    )
    with contextlib.closing(workers):
        yield ParallelRunner(workers, model, sections, workload)


class Service(RankService):
    """One rank's side of a `ParallelRunner`."""

    def open(
        self, name: str, revision: str | None, options: dict[str, Any], sections: list[str], *tokens: Any
    ) -> dict[str, object]:
        """tokens: the workload's prompt and its extra ones."""
        options["device"] = self.own_device(options["backend"], options["device"])
        options["threads"] = self.own_threads(options["threads"])
        torch.set_num_threads(options["threads"])
        self._model = ModelUnderTest(name, revision, None, BackendOptions(**options), self.place.rank)
        self._sections = {each.name: each for each in self._model.sections if each.name in sections}
        backend = self._model.open_backend(list(self._sections.values()), self.place.local_size)
        prompt, extra = map(tuple, tokens)
        self._runner = LocalRunner(self._model.stored, backend, Workload(prompt, extra), self.group)
        return self._runner.facts

    def load(self, section: str) -> None:
        self._runner.load(self._sections[section])

    def run(self, hidden: list[Any] | None, feed: Taps) -> Taps:
        runner = self._runner
        sharding = Sharding(runner.section, runner.workload, self._model.parallelism)
        with _as_rank_error():
            return runner.run(Hidden(*hidden) if hidden else None, sharding.feed(runner.stored.rank, feed))

    def check_stacks(self) -> dict[str, dict[str, Any]]:
        with _as_rank_error():
            return {stage: vars(check) for stage, check in check_stacks(self._runner).items()}


@contextlib.contextmanager
def _as_rank_error() -> Iterator[None]:
    """A failure cannot be returned as a result, because the other ranks wait for this one in a sum."""
    try:
        yield
    except StageError as error:
        if isinstance(error.__cause__, PeerError):  # another rank's fault
            raise error.__cause__ from None
        details = {"stage": error.stage, "phase": error.phase, "error": error.reason}
        raise RankError(str(error), details) from None
