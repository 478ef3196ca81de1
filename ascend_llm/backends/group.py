"""The ranks that compute one model together, and the collectives between them."""

import datetime
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from ascend_llm.backends.interface import Backend

logger = logging.getLogger(__name__)

LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


class PeerError(RuntimeError):
    """A collective failed, which usually means that another rank did."""


class ProcessGroup:
    """Usable once connected. A group of one needs no connection, and does nothing."""

    def __init__(self, index: int = 0, size: int = 1) -> None:
        self.index, self.size = index, size
        self.collectives = 0  # begun so far; after a stall, the rank with the fewest is the one behind
        self._on_host: Any = None
        self._can_gather = True

    def connect(self, device: torch.device, store: Any, seconds: float) -> None:
        """Takes the process's default group, and makes its first call, which is when links and buffers are
        set up."""
        timeout = datetime.timedelta(seconds=seconds)
        library = LIBRARIES[device.type]
        distributed.init_process_group(
            library, store=store, rank=self.index, world_size=self.size, timeout=timeout
        )
        self._on_host = None if library == "gloo" else distributed.new_group(backend="gloo", timeout=timeout)
        ones = torch.ones(8, device=device)
        self._all_reduce(ones)
        if ones.tolist() != [self.size] * 8:
            raise RuntimeError(f"{library} summed a 1 from each of {self.size} ranks to {ones.tolist()}.")
        try:
            ranks = self._all_gather(torch.full((1, 8), float(self.index), device=device))
            self._can_gather = ranks.flatten(1).tolist() == [[rank] * 8 for rank in range(self.size)]
        except PeerError:
            self._can_gather = False
        self._can_gather = self.all_agree(self._can_gather)
        if not self._can_gather:
            logger.warning("%s's all-gather failed its trial, so all-reduces take its place.", library)

    def sum(self, backend: Backend, x: Tensor) -> Tensor:
        """In place."""
        if self.size == 1:
            return x
        # A ring adds in an order that depends on an element's place in the buffer, so on the batch.
        in_order = backend.batch_invariant and self.size > 2
        return backend.run_torch(self._sum_in_order if in_order else self._all_reduce, x)

    def join_columns(
        self, backend: Backend, part: Tensor, widths: Sequence[int], sent_as: torch.dtype
    ) -> Tensor:
        """Rank i has [rows, widths[i]], and each gets them all side by side. `sent_as` must lose nothing."""
        if self.size == 1:
            return part
        if not len(part):
            return part.new_empty(0, sum(widths))

        def join(whole: Tensor) -> None:
            own, missing = part.to(sent_as), max(widths) - part.shape[1]
            parts = self._all_gather(functional.pad(own, (0, missing)) if missing else own.contiguous())
            whole.copy_(torch.cat([each[:, :width] for each, width in zip(parts, widths, strict=True)], 1))

        return backend.run_torch(join, part, sum(widths))

    def all_agree(self, passed: bool) -> bool:
        """On the host, so that the ranks take the same way after one of them met a problem."""
        if self.size == 1:
            return passed
        failures = torch.tensor([not passed], dtype=torch.int32, device="cpu")
        self._call(distributed.all_reduce, failures, group=self._on_host)
        return not failures

    def _all_reduce(self, x: Tensor) -> None:
        self._call(distributed.all_reduce, x)

    def _all_gather(self, x: Tensor) -> Tensor:
        """Returns [ranks, *x.shape]."""
        parts = x.new_empty(self.size, *x.shape)
        if self._can_gather:
            self._call(distributed.all_gather_into_tensor, parts.flatten(0, 1), x)
        else:  # adding zeros is exact, but sends twice as much
            parts.zero_()[self.index].copy_(x)
            self._all_reduce(parts)
        return parts

    def _sum_in_order(self, x: Tensor) -> None:
        x.copy_(functools.reduce(Tensor.add_, self._all_gather(x)))

    def _call(self, collective: Callable[..., object], *tensors: object, **options: object) -> None:
        self.collectives += 1
        try:
            collective(*tensors, **options)
        except RuntimeError as error:
            raise PeerError(str(error)) from error


ALONE = ProcessGroup()
