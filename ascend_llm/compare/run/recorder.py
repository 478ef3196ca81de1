"""The observer that copies a section's taps to the host, and feeds its stages other values."""

import torch
from torch import Tensor

from ascend_llm.compare import stages
from ascend_llm.compare.judge import routing
from ascend_llm.compare.stages import (
    COUNTS,
    EXPERT_IDS,
    EXPERT_ROWS,
    EXPERT_WEIGHTS,
    ROUTER_LOGITS,
    ROW_INDEX,
    Taps,
)
from ascend_llm.models.blocks.moe import Moe
from ascend_llm.models.blocks.sigmoid_moe import SigmoidMoe
from ascend_llm.runtime.layerwise import Section


class Recorder:
    """Keeps what each stage computed, then overwrites it if `feed` has that stage.

    Fed expert ids replay a routing: the weights are put in their order, and the counts and the row index
    are those that follow from them, so that a wrong index cannot derail the stages after it.
    """

    def __init__(self, section: Section, feed: Taps, own: range | None, moe: Moe | None) -> None:
        """own: this rank's experts, if it has only some. The rows of the others are recorded as zeros."""
        self._section, self._feed, self._own, self._moe = section, feed, own, moe
        self._recorded: dict[str, list[Tensor]] = {}
        self.begin(slice(0))

    def begin(self, rows: slice) -> None:
        """Starts the step that has these tokens."""
        self._rows = rows
        self._pending = dict.fromkeys(self._section.taps)

    def next_stage(self) -> str:
        """The first that this step has not reached."""
        return next(iter(self._pending), list(self._section.taps)[-1])

    def taps(self) -> Taps:
        return {stage: torch.cat(steps) for stage, steps in self._recorded.items()}

    def __call__(self, name: str, tensor: Tensor) -> Tensor | None:
        stage = name.removeprefix(self._section.prefix)
        computed = tensor.to("cpu", copy=True)
        fed = self._feed[stage][self._rows] if stage in self._feed else None
        replays = EXPERT_IDS in self._feed
        if stage == EXPERT_IDS:
            self._ids = computed if fed is None else fed
        elif stage in EXPERT_ROWS:
            ids = routing.local_ids(self._ids, self._own) if self._own else self._ids
            computed = computed[routing.expanded_rows(ids)]
            if self._own:
                computed[ids == len(self._own)] = 0
            fed = None if fed is None else routing.sorted_by_expert(fed, ids)
        elif stage in (COUNTS, ROW_INDEX):
            experts = self._own or range(self._section.taps[COUNTS].shape[0])
            fed = routing.dispatch(self._ids, experts)[stage].flatten() if replays else None
            computed = computed[None] if stage == COUNTS else computed.reshape(self._ids.shape)
        elif stage == EXPERT_WEIGHTS and replays:
            slots = routing.matching_slots(self._recorded[EXPERT_IDS][-1], self._ids)
            computed = self._with_fed_experts(computed, slots)
            fed = computed.gather(1, slots) if fed is None else fed
        self._recorded.setdefault(stage, []).append(computed)
        self._pending.pop(stage, None)
        if fed is None:
            return None
        fed = fed.to(tensor.dtype).to(tensor.device, copy=True)
        if stage == "ffn_input" and stages.branch_before(self._section, stage) not in self._feed:
            # The fused add and norm saw another sum. A new tensor makes the layer norm this one.
            return fed
        # Writing in place keeps the strides that the next operator meets in generation, and lets the layer
        # keep the result of the fused add and norm.
        tensor.copy_(fed)
        return None

    def _with_fed_experts(self, weights: Tensor, slots: Tensor) -> Tensor:
        """Experts whose biased scores tie may have any weights, so a token that flipped gets new ones."""
        if not isinstance(self._moe, SigmoidMoe):
            return weights
        logits = (
            self._feed[ROUTER_LOGITS][self._rows]
            if ROUTER_LOGITS in self._feed
            else self._recorded[ROUTER_LOGITS][-1]
        )
        right = self._moe.weigh(logits.float().sigmoid().gather(1, self._ids.long())).to(weights.dtype)
        flipped = routing.differs(self._recorded[EXPERT_IDS][-1], self._ids)
        return torch.where(flipped[:, None], weights.scatter(1, slots, right), weights)
