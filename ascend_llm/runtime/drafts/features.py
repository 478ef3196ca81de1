"""Keeps what a draft head reads of the target, for every cached token."""

from functools import partial

import torch
from torch import Tensor

from ascend_llm.backends.step import Step
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.drafts.drafter import Head


class Features:
    """They lie in the slots of the KV cache, so prefix caching and preemption cover them. The head can then
    rest while drafts do not pay, and catch up later. This is the decoder's `StateReader`."""

    def __init__(self, head: Head, slots: int) -> None:
        self._head, self._backend, self.layers = head, head.backend, head.target_layers
        device = self._backend.device
        allocate = torch.empty if device.type == "cpu" else torch.zeros  # untouched host pages are free
        self._rows = allocate(slots, head.config.hidden_size, dtype=self._backend.dtype, device=device)

    def keep(self, streams: list[Hidden], normed: Tensor, step: Step) -> None:
        self._backend.run_torch(partial(self.write, step.slots), self._head.features(streams, normed))

    def read(self, step: Step) -> Tensor:
        rows, backend = self._rows, self._backend
        like = torch.empty(len(step.slots), 0, dtype=backend.activation_dtype, device=backend.device)
        return backend.run_torch(lambda out: out.copy_(rows.index_select(0, step.slots)), like, rows.shape[1])

    def write(self, slots: Tensor, features: Tensor) -> None:
        self._rows.index_copy_(0, slots.long(), features.to(self._rows.dtype))

    def move(self, moves: Tensor) -> None:
        sources, targets = moves.to(self._rows.device)
        self.write(targets, self._rows.index_select(0, sources))
