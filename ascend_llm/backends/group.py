"""The ranks that compute one model together. All-reduce is the only collective that a step uses."""

import datetime
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from ascend_llm.backends.interface import Backend

LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


class PeerError(RuntimeError):
    """A collective failed, which usually means that another rank did."""


class ProcessGroup:
    """Usable once connected. A group of one needs no connection, and does nothing."""

    def __init__(self, index: int = 0, size: int = 1) -> None:
        self.index, self.size = index, size
        self.collectives = 0  # begun so far; after a stall, the rank with the fewest is the one behind
        self._on_host: Any = None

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

    def sum(self, backend: Backend, x: Tensor) -> Tensor:
        """In place."""
        if self.size == 1:
            return x
        # A ring adds in an order that depends on an element's place in the buffer, so on the batch.
        in_order = backend.batch_invariant and self.size > 2
        return backend.run_torch(self._sum_in_order if in_order else self._all_reduce, x)

    def join_columns(self, backend: Backend, part: Tensor, own: slice, columns: int) -> Tensor:
        """Each rank has the columns `own` of [rows, columns], and gets them all. Adding zeros is exact."""
        if self.size == 1:
            return part
        if not len(part):
            return part.new_empty(0, columns)

        def join(whole: Tensor) -> None:
            whole.zero_()[:, own].copy_(part)
            self._all_reduce(whole)

        return backend.run_torch(join, part, columns)

    def all_agree(self, passed: bool) -> bool:
        """On the host, so that the ranks take the same way after one of them met a problem."""
        if self.size == 1:
            return passed
        failures = torch.tensor([not passed], dtype=torch.int32, device="cpu")
        self._call(distributed.all_reduce, failures, group=self._on_host)
        return not failures

    def _all_reduce(self, x: Tensor) -> None:
        self._call(distributed.all_reduce, x)

    def _sum_in_order(self, x: Tensor) -> None:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._call(distributed.all_gather, parts, x)
        x.copy_(functools.reduce(Tensor.add_, parts))

    def _call(self, collective: Callable[..., object], *tensors: object, **options: object) -> None:
        self.collectives += 1
        try:
            collective(*tensors, **options)
        except RuntimeError as error:
            raise PeerError(str(error)) from error


ALONE = ProcessGroup()
