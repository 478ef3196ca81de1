"""Finds the ranks that a faulty tap comes from."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.interface import Backend
from ascend_llm.compare.explain.checksums import checksums
from ascend_llm.compare.formats.trace_folder import Trace
from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import TINY, norm
from ascend_llm.compare.judge.tolerance import in_order_of, tolerance_used
from ascend_llm.compare.judge.verdicts import Observed
from ascend_llm.compare.report.results import TapResult
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.runner import Runner
from ascend_llm.compare.run.split import Split
from ascend_llm.compare.run.widening import WideningBackend
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_ROWS, ROW_INDEX, SUMMED, Taps
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel

JOINED = ("embed", "logits")  # each rank computes some columns, and gets them all
HONEST_SHARE = 0.5  # of a tolerance: rounding stays below it
# Relative changes of a checksum: at most this from storing the weights in 16 bits, and from summing them.
CHECKSUM_ROUNDING, CHECKSUM_NOISE = 1e-2, 1e-5


class _Unconnected(ProcessGroup):
    def sum(self, backend: Backend, x: Tensor) -> Tensor:
        return x


class Suspects:
    """Each rank's taps of one part's isolated run."""

    def __init__(
        self,
        split: Split,
        taps: list[Taps],
        stored: StoredModel,
        reference: Reference,
        entering: Hidden | None,
        feed: Taps,
        seen: Observed,
    ) -> None:
        self._split, self._stored, self._reference = split, stored, reference
        self._taps = [in_order_of(own, seen.reference) for own in taps]
        self._entering, self._feed, self._seen = entering, feed, seen

    def ranks_of(self, fault: TapResult) -> list[int]:
        """Empty if no rank's own work explains the fault."""
        stage, split, known = fault.stage, self._split, self._seen.known
        ranks, ids = split.ranks, known.get(EXPERT_IDS)
        got = [own[stage] for own in self._taps]
        if stage in (COUNTS, ROW_INDEX):
            right = [split.dispatch(rank, stage, known[EXPERT_IDS]) for rank in ranks]
            return [index for index, own in enumerate(got) if (own != right[index]).any()]
        if stage == EXPERT_IDS:
            return [index for index, own in enumerate(got) if routing.differs(own, known[stage])[fault.token]]
        if fault.token is None or fault.accumulated_tolerance_used is not None:  # it passed in isolation
            return []
        used = _meter(self._seen, stage)
        if stage in SUMMED and not split.divides(stage):
            term = stage.replace(".out", ".partial")
            terms = [
                used(own[term] - right[term]) for own, right in zip(self._taps, self._exact, strict=True)
            ]
            if blamed := _outstanding(terms, HONEST_SHARE) or self._with_other_weights(stage):
                return blamed
            if term == stage:
                return []
        errors = [
            own.float() - split.share(rank, stage, known[stage], ids)
            for rank, own in zip(ranks, got, strict=True)
        ]
        blamed = _outstanding(list(map(used, errors)))
        if stage in (*SUMMED, *JOINED) and not split.divides(stage) and len(blamed) == len(ranks):
            # All got the same wrong result from the collective.
            return _by_columns(split, errors[0], used) if stage in JOINED else []
        return blamed

    def _with_other_weights(self, stage: str) -> list[int]:
        if not (read := self._reference.read_columns):
            return []
        part = self._seen.part
        return _by_checksums(self._split, stage, checksums(self._stored, part, self._seen.known), read(part))

    @functools.cached_property
    def _exact(self) -> list[Taps]:
        """What each rank should have had before the sums, in float32."""
        taps = []
        for rank in self._split.ranks:
            stored, group = self._stored.for_rank(rank), _Unconnected(rank.index, rank.world_size)
            runner = Runner(stored, WideningBackend(), self._reference.workload, group)
            runner.load(self._seen.part)
            taps.append(runner.run(self._entering, self._split.feed(rank, self._feed)))
        return taps


def ranks_in_trace(
    split: Split, tested: Trace, reference: Trace, seen: Observed, fault: TapResult
) -> list[int]:
    """A trace holds only the joined taps, which show the rank where its work has its own place in them."""
    stage, own, ids = fault.stage, seen.judged.taps, seen.reference.get(EXPERT_IDS)
    if not split.divides(stage) and stage not in JOINED:
        return _by_checksums(split, stage, tested.read_columns(seen.part), reference.read_columns(seen.part))
    error, used = own[stage].float() - seen.reference[stage].float(), _meter(seen, stage)
    if stage in JOINED:
        return _by_columns(split, error, used)
    if stage in EXPERT_ROWS:
        error[routing.differs(own[EXPERT_IDS], seen.reference[EXPERT_IDS])] = 0
    return _outstanding([used(split.share(rank, stage, error, ids)) for rank in split.ranks])


def _meter(seen: Observed, stage: str) -> Callable[[Tensor], float]:
    """Gives the share of the whole stage's tolerance that one rank's error uses."""
    rounding = seen.judged.rounding[stage]
    sizes = norm(seen.known[stage].float().reshape(*rounding.shape, -1), 2) + TINY
    every_token = torch.ones(len(rounding), dtype=torch.bool)

    def used(error: Tensor) -> float:
        errors = norm(error.float().reshape(*rounding.shape, -1), 2) / sizes
        return tolerance_used(errors, rounding, every_token)[0]

    return used


def _by_columns(split: Split, error: Tensor, used: Callable[[Tensor], float]) -> list[int]:
    return _outstanding([used(error[:, rank.share(error.shape[1])]) for rank in split.ranks])


def _by_checksums(split: Split, stage: str, own: Taps, other: Taps) -> list[int]:
    if stage not in own or stage not in other or own[stage].shape != other[stage].shape:
        return []
    change, sums = (own[stage] - other[stage]).nan_to_num(0), other[stage].nan_to_num(0)
    shares = [rank.share(sums.shape[1]) for rank in split.ranks]
    changes = [float(norm(change[:, at]) / (norm(sums[:, at]) + TINY)) for at in shares]
    return _outstanding(
        [change / CHECKSUM_ROUNDING for change in changes], CHECKSUM_NOISE / CHECKSUM_ROUNDING
    )


def _outstanding(used: list[float], least: float = 0.0) -> list[int]:
    """A fault may be spread so that no rank is over the limit alone. Then the worst ones are named."""
    limit = min(1.0, max(least, max(used) / 2))
    return [rank for rank, share in enumerate(used) if share > limit]
