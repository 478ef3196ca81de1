"""Finds the ranks that a faulty tap comes from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.interface import Backend
from ascend_llm.backends.weights import as_float
from ascend_llm.checkpoint.formats.base import read_weight
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.compare.formats.trace_folder import Trace
from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import TINY, norm
from ascend_llm.compare.judge.rounding import tolerance_used
from ascend_llm.compare.judge.verdicts import Observation
from ascend_llm.compare.report.results import TapResult
from ascend_llm.compare.run.parallel import ParallelRunner
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.runner import PlainRunner
from ascend_llm.compare.run.sharding import Sharding
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_ROWS, ROW_INDEX, Taps
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.layerwise import Section

GATHERED = ("embed", "logits")  # each rank computes some columns, and receives them all
ROUNDING_SHARE = 0.5  # of a tolerance: rounding alone stays below it
# The most that a checksum changes, relatively, from storing the weights in 16 bits, and from summing them.
CHECKSUM_ROUNDING, CHECKSUM_NOISE = 1e-2, 1e-5


class _Unconnected(ProcessGroup):
    def sum(self, backend: Backend, x: Tensor) -> Tensor:
        return x


@dataclass
class RankOutputs:
    """Each rank's own taps of one section's isolated run, and what that run was given."""

    runner: ParallelRunner
    taps: list[Taps]
    reference: Reference
    hidden: Hidden | None
    feed: Taps
    seen: Observation

    def faulty_ranks(self, fault: TapResult) -> list[int]:
        """Empty if no rank's own work explains the fault."""
        stage, sharding, known = fault.stage, self.runner.sharding, self.seen.known
        got = [routing.in_order_of(taps, known)[stage] for taps in self.taps]
        ranks, ids = sharding.ranks, known.get(EXPERT_IDS)
        if stage in (COUNTS, ROW_INDEX):
            right = [sharding.dispatch(rank, stage, known[EXPERT_IDS]) for rank in ranks]
            return [index for index, own in enumerate(got) if (own != right[index]).any()]
        if stage == EXPERT_IDS:
            return [index for index, own in enumerate(got) if routing.differs(own, known[stage])[fault.token]]
        if fault.token is None or fault.accumulated_tolerance_used is not None:  # it passed in isolation
            return []

        used = _tolerance_meter(self.seen, stage)
        is_reduced = sharding.section.is_summed(stage) and not sharding.divides(stage)
        if is_reduced:
            term = stage.replace(".out", ".partial")  # a rank's value before the all-reduce
            terms = [used(own[term] - exact[term]) for own, exact in zip(self.taps, self._exact, strict=True)]
            blamed = _outliers(terms, ROUNDING_SHARE) or self._with_other_weights(stage)
            if blamed or term == stage:
                return blamed
        errors = [got[rank.index].float() - sharding.share(rank, stage, known[stage], ids) for rank in ranks]
        blamed = _outliers([used(error) for error in errors])
        if len(blamed) == len(got) and (is_reduced or stage in GATHERED):
            # All received the same wrong result from the collective.
            return _by_columns(sharding, errors[0], used) if stage in GATHERED else []
        return blamed

    def _with_other_weights(self, stage: str) -> list[int]:
        section = self.seen.section
        theirs = self.reference.read_checksums(section)
        ours = checksums(self.runner.stored, section, self.seen.known) if theirs else {}
        return _by_checksums(self.runner.sharding, stage, ours, theirs)

    @functools.cached_property
    def _exact(self) -> list[Taps]:
        """What each rank should have had before the sums, in float32."""
        taps = []
        for rank in self.runner.sharding.ranks:
            group = _Unconnected(rank.index, rank.world_size)
            runner = PlainRunner(self.runner.stored.for_rank(rank), self.reference.workload, group=group)
            runner.load(self.seen.section)
            taps.append(runner.run(self.hidden, self.runner.sharding.feed(rank, self.feed)))
        return taps


def ranks_in_trace(
    sharding: Sharding, tested: Trace, reference: Trace, seen: Observation, fault: TapResult
) -> list[int]:
    """A trace holds only the joined taps, which show the rank where its work has its own place in them."""
    stage, own, ids = fault.stage, seen.judged.taps, seen.reference.get(EXPERT_IDS)
    if not sharding.divides(stage) and stage not in GATHERED:
        sums = (trace.read_checksums(seen.section) for trace in (tested, reference))
        return _by_checksums(sharding, stage, *sums)
    error, used = own[stage].float() - seen.reference[stage].float(), _tolerance_meter(seen, stage)
    if stage in GATHERED:
        return _by_columns(sharding, error, used)
    if stage in EXPERT_ROWS:
        error[routing.differs(own[EXPERT_IDS], seen.reference[EXPERT_IDS])] = 0
    return _outliers([used(sharding.share(rank, stage, error, ids)) for rank in sharding.ranks])


def checksums(stored: StoredModel, section: Section, taps: Taps) -> Taps:
    """For each product that is summed over the ranks, [matrices, in]: a checksum of each input column.

    They tell in which rank's columns two checkpoints differ. An expert that no token chose has NaN.
    """
    pieces = section.pieces(stored)

    def checksum(piece: Piece) -> Tensor:
        matrix = as_float(read_weight(stored.shards, piece))
        return torch.arange(len(matrix), dtype=torch.float64).square().cos().float() @ matrix.float()

    sums = {}
    for stage, product in section.products.items():
        if section.is_summed(stage):
            matrices = pieces.parts_of(product.role)
            sums[stage] = torch.full((len(matrices), matrices[0].sliced_shape[1]), torch.nan)
            for index in taps[EXPERT_IDS].unique().tolist() if stage in EXPERT_ROWS else [0]:
                if 0 <= index < len(matrices):  # a faulty gating may give any id
                    sums[stage][index] = checksum(matrices[index])
    stored.shards.unmap()
    return sums


def _tolerance_meter(seen: Observation, stage: str) -> Callable[[Tensor], float]:
    """Returns a function from one rank's error to the share of the whole stage's tolerance that it uses."""
    rounding = seen.judged.rounding[stage]
    sizes = norm(seen.known[stage].float().reshape(*rounding.shape, -1), 2) + TINY
    every_token = torch.ones(len(rounding), dtype=torch.bool)

    def used(error: Tensor) -> float:
        errors = norm(error.float().reshape(*rounding.shape, -1), 2) / sizes
        return tolerance_used(errors, rounding, every_token)[0]

    return used


def _by_columns(sharding: Sharding, error: Tensor, used: Callable[[Tensor], float]) -> list[int]:
    return _outliers([used(error[:, rank.share(error.shape[1])]) for rank in sharding.ranks])


def _by_checksums(sharding: Sharding, stage: str, own: Taps, other: Taps) -> list[int]:
    if stage not in own or stage not in other or own[stage].shape != other[stage].shape:
        return []
    change, sums = (own[stage] - other[stage]).nan_to_num(0), other[stage].nan_to_num(0)
    shares = [rank.share(sums.shape[1]) for rank in sharding.ranks]
    changes = [float(norm(change[:, at]) / (norm(sums[:, at]) + TINY)) for at in shares]
    return _outliers([change / CHECKSUM_ROUNDING for change in changes], CHECKSUM_NOISE / CHECKSUM_ROUNDING)


def _outliers(used: list[float], least: float = 0.0) -> list[int]:
    """The ranks over their limit. A fault may be so spread out that none is, and then the worst are named."""
    limit = min(1.0, max(least, max(used) / 2))
    return [rank for rank, share in enumerate(used) if share > limit]
