"""Runs the tested side on several ranks, and makes them look like one `Runner`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ascend_llm.backends import select
from ascend_llm.backends.group import PeerError
from ascend_llm.compare.explain.stacks import check_stacks
from ascend_llm.compare.report.results import StackCheck
from ascend_llm.compare.run.runner import Runner, StageError
from ascend_llm.compare.run.tested import BackendChoice, Subject
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EMBED, Part, Taps
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.decoder import Hidden
from ascend_llm.runtime.parallel.executor import start_team
from ascend_llm.runtime.parallel.service import RankService
from ascend_llm.runtime.parallel.team import LOAD_VARIABLE, Team
from ascend_llm.runtime.parallel.worker import RankError


@contextlib.contextmanager
def open_runner(subject: Subject, parts: list[Part], workload: Workload) -> Iterator["Runner | TeamRunner"]:
    choice = subject.choice
    if choice.tensor_parallel_size == 1:
        yield Runner(subject.stored, subject.open_backend(parts), workload)
        return
    subject.check_files(parts)
    if choice.threads:
        torch.set_num_threads(choice.threads)
    device = None if choice.device is None else str(choice.device)
    team = start_team(
        "compare.run.parallel", choice.tensor_parallel_size, choice.backend, device, graphs=False
    )
    with contextlib.closing(team):
        yield TeamRunner(team, subject, parts, workload)


class TeamRunner:
    """Takes and returns taps in the shapes of one rank."""

    def __init__(self, team: Team, subject: Subject, parts: list[Part], workload: Workload) -> None:
        self._team, self.stored, self.workload, self.part = team, subject.stored, workload, EMBED
        self.split = subject.split(workload)
        self.rank_taps: list[Taps] = []  # of the last run
        choice = subject.choice
        fields = vars(choice) | {"device": choice.device and str(choice.device), "dtype": str(choice.dtype)}
        source, names = (subject.name, subject.revision), [vars(part) for part in parts]
        facts = team.call("open", source, fields, names, workload.prompt, workload.extra, limit=LOAD_VARIABLE)
        if len(kinds := {(own["backend"], own["dtype"]) for own in facts}) > 1:
            raise InvalidInputError(f"The hosts chose differently: {sorted(kinds)}. Give backend and dtype.")
        team.call("connect")
        self.dtype = select.DTYPES[facts[0]["dtype"]]
        self._facts = facts[0] | {"ranks": len(facts), "expert_parallel": choice.enable_expert_parallel}

    def describe(self) -> dict[str, object]:
        return dict(self._facts)

    def load(self, part: Part) -> None:
        self.part = part
        self._team.call("load", vars(part), limit=LOAD_VARIABLE)

    def run(self, entering: Hidden | None, feed: Taps | None = None) -> Taps:
        self.rank_taps = self._call("run", entering, feed or {})
        return self.split.join(self.rank_taps, feed or {})

    def check_stacks(self) -> dict[str, StackCheck]:
        found = self._call("check_stacks")
        return {stage: self._join_stacks([StackCheck(**own[stage]) for own in found]) for stage in found[0]}

    def _join_stacks(self, checks: list[StackCheck]) -> StackCheck:
        holds: dict[int, int | None] = {}
        scales_of: dict[int, int | None] = {}
        for rank, check in zip(self.split.ranks, checks, strict=True):
            own = self.split.experts(rank)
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
            return self._team.call(method, *arguments)
        except RankError as error:
            raise StageError(self.part, **error.details, rank=error.rank) from None


class Service(RankService):
    """One rank's side of a `TeamRunner`."""

    def open(
        self,
        source: list[Any],
        fields: dict[str, Any],
        parts: list[dict[str, Any]],
        prompt: list[int],
        extra: list[int],
    ) -> dict[str, object]:
        fields["device"] = self.own_device(fields["backend"], fields["device"])
        fields["threads"] = self.own_threads(fields["threads"])
        model, revision = source
        subject = Subject(model, revision, None, BackendChoice(**fields), self.place.rank)
        workload = Workload(tuple(prompt), tuple(extra))
        backend = subject.open_backend([Part(**part) for part in parts], self.place.local_size)
        self._runner = Runner(subject.stored, backend, workload, self.group)
        self._split = subject.split(workload)
        return backend.describe()

    def load(self, part: dict[str, Any]) -> None:
        self._runner.load(Part(**part))

    def run(self, entering: list[Any] | None, feed: Taps) -> Taps:
        own = self._split.feed(self._runner.stored.rank, feed)
        with _reporting_stages():
            return self._runner.run(Hidden(*entering) if entering else None, own)

    def check_stacks(self) -> dict[str, dict[str, Any]]:
        with _reporting_stages():
            return {stage: vars(check) for stage, check in check_stacks(self._runner).items()}


@contextlib.contextmanager
def _reporting_stages() -> Iterator[None]:
    try:
        yield
    except StageError as error:
        if isinstance(error.__cause__, PeerError):  # another rank's fault
            raise error.__cause__ from None
        # It cannot be an answer, because the others wait for this rank in a sum.
        raise RankError(
            str(error), {"stage": error.stage, "phase": error.phase, "error": error.reason}
        ) from None
