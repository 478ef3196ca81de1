"""How a tap of the whole model divides among the ranks, and how the ranks' taps join into one again."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import TINY, norm
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_ROWS, EXPERT_WEIGHTS, ROW_INDEX, Taps
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Split
from ascend_llm.runtime.layerwise import Section

# For the splits of the last axis: the runs that it consists of, of which each rank has a share.
RUNS = {Split.WIDTH: 1, Split.GATE_UP: 2}


class Parallelism(NamedTuple):
    world_size: int = 1
    splits_experts: bool = False

    def describe(self) -> str:
        """The end of a sentence about a backend."""
        kind = "expert" if self.splits_experts else "tensor"
        return f", {self.world_size} ranks, {kind} parallel" if self.world_size > 1 else ""


class Sharding:
    """Of one section's taps."""

    def __init__(self, section: Section, workload: Workload, parallelism: Parallelism) -> None:
        self.section, self._workload = section, workload
        count, self._splits_experts = parallelism.world_size, parallelism.splits_experts
        self.ranks = [Rank(index, count, self._splits_experts) for index in range(count)]

    def divides(self, stage: str) -> bool:
        """Whether each value of the stage is the work of only some ranks."""
        return self.section.taps[stage].split in (Split.HEADS, *RUNS) or self._by_expert(stage)

    def share(self, rank: Rank, stage: str, whole: Tensor, expert_ids: Tensor | None = None) -> Tensor:
        """What a rank has of a tap. Rows of other ranks' experts are zero."""
        split = self.section.taps[stage].split
        if self._by_expert(stage) and expert_ids is not None:
            return whole.masked_fill(~routing.is_among(expert_ids, self.experts(rank))[..., None], 0)
        if split is Split.HEADS:
            return whole[:, list(rank.heads(whole.shape[1]))]
        if split in RUNS:
            runs: Tensor = whole.unflatten(-1, (RUNS[split], -1))
            return runs[..., rank.share(runs.shape[-1])].flatten(-2)
        return whole

    def feed(self, rank: Rank, whole: Taps) -> Taps:
        """What a rank is fed. It works out its own counts and row index."""
        feed = {}
        for stage in whole.keys() - {COUNTS, ROW_INDEX}:
            if self.section.taps[stage].split is Split.TERMS and not self._by_expert(stage):
                feed[stage] = whole[stage].float() / rank.world_size  # any terms with the right sum will do
            else:
                feed[stage] = self.share(rank, stage, whole[stage], whole.get(EXPERT_IDS))
        return feed

    def join(self, taps: list[Taps], feed: Taps) -> Taps:
        """Of a value that several ranks compute, the worst copy is kept, so that no fault can hide."""
        whole: Taps = {}
        for stage, spec in self.section.taps.items():
            parts, expected = [own[stage] for own in taps], feed.get(stage)
            if stage in (COUNTS, ROW_INDEX):
                whole[stage] = self._join_dispatch(stage, parts, feed.get(EXPERT_IDS, whole[EXPERT_IDS]))
            elif stage == EXPERT_IDS:
                sets = [ids.sort(1).values for ids in parts]
                whole[stage] = parts[_worst(sets, None if expected is None else expected.sort(1).values)]
            elif stage == EXPERT_WEIGHTS:
                parts = [routing.in_order_of(own, whole)[stage] for own in taps]
                whole[stage] = parts[_worst(parts, routing.in_order_of(feed, whole).get(stage))]
            elif spec.split is Split.TERMS or self._by_expert(stage):
                whole[stage] = torch.stack(parts).sum(0, dtype=torch.float32).to(parts[0].dtype)
            elif spec.split is Split.HEADS:
                whole[stage] = self._join_heads(stage, parts, expected)
            elif spec.split in RUNS:
                runs = [part.unflatten(-1, (RUNS[spec.split], -1)) for part in parts]
                whole[stage] = torch.cat(runs, -1).flatten(-2)
            else:
                whole[stage] = parts[_worst(parts, expected)]
        return whole

    def dispatch(self, rank: Rank, stage: str, expert_ids: Tensor) -> Tensor:
        """The counts or the row index that a rank should make of these ids."""
        steps, own = self._workload.steps.values(), self.experts(rank)
        return torch.cat([routing.dispatch(expert_ids[rows], own)[stage] for rows in steps])

    def experts(self, rank: Rank) -> range:
        experts = range(self.section.taps[COUNTS].shape[0])
        return experts[rank.share(len(experts))] if self._splits_experts else experts

    def _by_expert(self, stage: str) -> bool:
        return self._splits_experts and stage in EXPERT_ROWS

    def _join_heads(self, stage: str, parts: list[Tensor], expected: Tensor | None) -> Tensor:
        """With fewer heads than ranks, neighbouring ranks have copies of one head."""
        copies = max(1, len(parts) // self.section.taps[stage].shape[0])
        heads = []
        for rank in self.ranks[::copies]:
            same = parts[rank.index : rank.index + copies]
            heads.append(same[_worst(same, None if expected is None else self.share(rank, stage, expected))])
        return torch.cat(heads, 1)

    def _join_dispatch(self, stage: str, parts: list[Tensor], expert_ids: Tensor) -> Tensor:
        expected = [self.dispatch(rank, stage, expert_ids) for rank in self.ranks]
        if not self._splits_experts:
            return parts[_worst(parts, expected[0])]
        if stage == COUNTS:
            return torch.cat(parts, 1)
        # Each rank numbers its own rows. So take the index of the unsplit model, and add the ranks' errors.
        errors = (torch.stack(parts) - torch.stack(expected)).abs().sum(0)
        return (self.dispatch(Rank(), stage, expert_ids) + errors).to(parts[0].dtype)


def _worst(copies: list[Tensor], expected: Tensor | None) -> int:
    """The copy furthest from the right value or, where that is unknown, from the copies' median."""
    if all(torch.equal(copy, copies[0]) for copy in copies[1:]):
        return 0
    centre = torch.stack(copies).float().nanmedian(0).values if expected is None else expected.float()
    sizes = norm(centre.flatten(1), 1).clamp(min=TINY)
    errors = [(norm((copy.float() - centre).flatten(1), 1) / sizes).max() for copy in copies]
    return int(torch.stack(errors).nan_to_num(torch.inf).argmax())
