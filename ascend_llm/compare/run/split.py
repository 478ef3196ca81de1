"""How a one-rank tap divides among the ranks, and how theirs join into one again."""

import torch
from torch import Tensor

from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import norm
from ascend_llm.compare.judge.tolerance import in_order_of
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_ROWS, EXPERT_WEIGHTS, ROW_INDEX, Sizes, Taps
from ascend_llm.models.rank import Rank

QUERIES = ("attn.q", "attn.q_norm", "attn.q_rope", "attn.context")
KEYS = ("attn.k", "attn.k_norm", "attn.k_rope", "attn.v")
HALVES = {"mlp.gate_up": 2, "mlp.act": 1, "moe.gate_up": 2, "moe.act": 1}  # split by width, each half apart


class Split:
    def __init__(self, sizes: Sizes, workload: Workload, count: int, splits_experts: bool) -> None:
        self.ranks = [Rank(index, count, splits_experts) for index in range(count)]
        self._sizes, self._workload, self._splits_experts = sizes, workload, splits_experts

    def divides(self, stage: str) -> bool:
        """Whether each value of the stage is the work of only some ranks."""
        return stage in (*QUERIES, *KEYS, *HALVES) or self._by_expert(stage)

    def share(self, rank: Rank, stage: str, whole: Tensor, expert_ids: Tensor | None) -> Tensor:
        """Rows of other ranks' experts are zero."""
        if self._by_expert(stage) and expert_ids is not None:
            return whole.masked_fill(~self._owns(rank, expert_ids)[..., None], 0)
        if stage in (*QUERIES, *KEYS):
            return whole[:, list(rank.heads(whole.shape[1]))]
        if stage in HALVES:
            halves: Tensor = whole.unflatten(-1, (HALVES[stage], -1))
            return halves[..., rank.share(halves.shape[-1])].flatten(-2)
        return whole

    def feed(self, rank: Rank, whole: Taps) -> Taps:
        feed = {
            stage: self.share(rank, stage, tap, whole.get(EXPERT_IDS))
            for stage, tap in whole.items()
            if stage not in (COUNTS, ROW_INDEX)
        }
        if "moe.down" in feed and not self._splits_experts:  # any terms with the right sum will do
            feed["moe.down"] = feed["moe.down"].float() / rank.world_size
        return feed

    def join(self, taps: list[Taps], feed: Taps) -> Taps:
        """Of a value that several ranks compute, the worst copy is kept, so that none can hide."""
        whole: Taps = {}
        for stage in (name for name in taps[0] if not name.endswith(".partial")):
            parts, wanted = [own[stage] for own in taps], feed.get(stage)
            if stage in (COUNTS, ROW_INDEX):
                whole[stage] = self._join_dispatch(stage, parts, feed.get(EXPERT_IDS, whole[EXPERT_IDS]))
            elif stage == EXPERT_IDS:
                sets = [ids.sort(1).values for ids in parts]
                whole[stage] = parts[_worst(sets, None if wanted is None else wanted.sort(1).values)]
            elif stage == EXPERT_WEIGHTS:
                parts = [in_order_of(own, whole)[stage] for own in taps]
                whole[stage] = parts[_worst(parts, in_order_of(feed, whole).get(stage))]
            elif self._by_expert(stage) or stage == "moe.down":
                whole[stage] = torch.stack(parts).sum(0, dtype=torch.float32).to(parts[0].dtype)
            elif stage in (*QUERIES, *KEYS):
                whole[stage] = self._join_heads(stage, parts, wanted)
            elif stage in HALVES:
                halves = [part.unflatten(-1, (HALVES[stage], -1)) for part in parts]
                whole[stage] = torch.cat(halves, -1).flatten(-2)
            else:
                whole[stage] = parts[_worst(parts, wanted)]
        return whole

    def dispatch(self, rank: Rank, stage: str, expert_ids: Tensor) -> Tensor:
        """The counts or the row index that a rank should make of these ids."""
        steps = [
            routing.dispatch(expert_ids[rows], self.experts(rank)) for rows in self._workload.steps.values()
        ]
        counts, indices = zip(*steps, strict=True)
        return torch.stack(counts) if stage == COUNTS else torch.cat(indices)

    def experts(self, rank: Rank) -> range:
        experts = range(self._sizes.num_experts)
        return experts[rank.share(len(experts))] if self._splits_experts else experts

    def _by_expert(self, stage: str) -> bool:
        return self._splits_experts and stage in EXPERT_ROWS

    def _owns(self, rank: Rank, expert_ids: Tensor) -> Tensor:
        return routing.is_among(expert_ids, self.experts(rank))

    def _join_heads(self, stage: str, parts: list[Tensor], wanted: Tensor | None) -> Tensor:
        copies = max(1, len(parts) // self._sizes.num_kv_heads) if stage in KEYS else 1
        heads = []
        for rank in self.ranks[::copies]:
            same = parts[rank.index : rank.index + copies]
            heads.append(
                same[_worst(same, None if wanted is None else self.share(rank, stage, wanted, None))]
            )
        return torch.cat(heads, 1)

    def _join_dispatch(self, stage: str, parts: list[Tensor], expert_ids: Tensor) -> Tensor:
        right = [self.dispatch(rank, stage, expert_ids) for rank in self.ranks]
        if not self._splits_experts:
            return parts[_worst(parts, right[0])]
        if stage == COUNTS:
            return torch.cat(parts, 1)
        # One rank's index, off wherever any rank's is off.
        rows = torch.cat([routing.expanded_rows(expert_ids[step]) for step in self._workload.steps.values()])
        return (rows + (torch.stack(parts) - torch.stack(right)).abs().sum(0)).to(parts[0].dtype)


def _worst(copies: list[Tensor], wanted: Tensor | None) -> int:
    """The copy furthest from the right value or, where that is unknown, from the copies' median."""
    if all(torch.equal(copy, copies[0]) for copy in copies[1:]):
        return 0
    centre = torch.stack(copies).float().nanmedian(0).values if wanted is None else wanted.float()
    sizes = norm(centre.flatten(1), 1).clamp(min=1e-10)
    errors = [(norm((copy.float() - centre).flatten(1), 1) / sizes).max() for copy in copies]
    return int(torch.stack(errors).nan_to_num(torch.inf).argmax())
