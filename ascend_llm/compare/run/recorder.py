"""The observer that copies a part's taps to the host, and feeds its stages other values."""

import torch
from torch import Tensor

from ascend_llm.compare.judge import routing
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_ROWS, EXPERT_WEIGHTS, ROW_INDEX, Part, Taps


class Recorder:
    """Keeps what each stage computed, then overwrites it if `feed` has that stage.

    Fed expert ids replay a routing: the weights are put in their order, and the counts and the row index
    are those that follow from them, so that a wrong index cannot derail the stages after it.
    """

    def __init__(self, part: Part, feed: Taps, own: range | None = None) -> None:
        """own: this rank's experts, if it has only some. The others' rows are kept as zeros."""
        self._prefix, self._feed, self._own = part.prefix, feed, own
        self._seen: dict[str, list[Tensor]] = {}
        self.begin(slice(0))

    def begin(self, rows: slice) -> None:
        """Starts the step that has these tokens."""
        self._rows = rows
        self.reached: list[str] = []

    def taps(self) -> Taps:
        return {stage: torch.cat(steps) for stage, steps in self._seen.items()}

    def __call__(self, name: str, tensor: Tensor) -> Tensor | None:
        stage = name.removeprefix(self._prefix)
        seen = tensor.to("cpu", copy=True)
        fed = self._feed[stage][self._rows] if stage in self._feed else None
        if stage == EXPERT_IDS:
            self._ids = seen if fed is None else fed
        elif stage in EXPERT_ROWS:
            ids = routing.narrowed(self._ids, self._own) if self._own else self._ids
            seen = seen[routing.expanded_rows(ids)]
            if self._own:
                seen[ids == len(self._own)] = 0
            fed = None if fed is None else fed.flatten(0, 1)[routing.expanded_order(ids)]
        elif stage in (COUNTS, ROW_INDEX):
            fed = self._dispatch(stage, len(seen))
            seen = seen[None] if stage == COUNTS else seen.reshape(self._ids.shape)
        elif stage == EXPERT_WEIGHTS and fed is None and EXPERT_IDS in self._feed:
            fed = seen.gather(1, routing.matching_slots(self._seen[EXPERT_IDS][-1], self._ids))
        self._seen.setdefault(stage, []).append(seen)
        self.reached.append(stage)
        if fed is None:
            return None
        fed = fed.to(tensor.dtype).to(tensor.device, copy=True)
        if stage == "ffn_input" and "attn.out" not in self._feed:
            return fed  # the fused norm saw another sum, and a new tensor makes the decoder norm it again
        # In place, the next operator meets the strides that it meets in generation, and the decoder keeps
        # the result of the fused add and norm.
        tensor.copy_(fed)
        return None

    def _dispatch(self, stage: str, length: int) -> Tensor | None:
        if EXPERT_IDS not in self._feed:
            return None
        if self._own:
            counts, index = routing.dispatch(self._ids, self._own)
            return counts if stage == COUNTS else index.flatten()
        if stage == COUNTS:
            return routing.expert_counts(self._ids, length)
        return routing.expanded_rows(self._ids).flatten()
