"""Ranks as threads of this process, since a worker takes seconds to start."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.compare.run.parallel import Service
from ascend_llm.runtime.parallel.service import RankPlacement


class ThreadGroup(ProcessGroup):
    def __init__(self, index, terms, barrier):
        super().__init__(index, len(terms))
        self._terms, self._barrier = terms, barrier

    def _all_reduce(self, x):
        self._terms[self.index] = x.clone()
        self._barrier.wait()
        x.copy_(sum(self._terms))  # rounded after each addition, as in a ring
        self._barrier.wait()

    def _all_gather(self, x):
        self._terms[self.index] = x
        self._barrier.wait()
        parts = torch.stack(self._terms)
        self._barrier.wait()
        return parts


class ThreadService(Service):
    def connect(self):
        """The threads share their terms already."""

    def _set_environment(self):
        """It is the tests' own."""


class ThreadWorkers:
    def __init__(self, service, size, backend, device, self_check, *, graphs):
        terms, self._barrier = [torch.empty(0)] * size, threading.Barrier(size, timeout=60)
        self._pool, self._services = ThreadPoolExecutor(size), []
        for rank in range(size):
            self._services.append(
                ThreadService(RankPlacement(rank, size, rank, size, "", [], 60), lambda: None)
            )
            self._services[-1].group = ThreadGroup(rank, terms, self._barrier)

    def call(self, method, *arguments, limit=None):
        def answer(service):
            return getattr(service, method)(*copy.deepcopy(arguments))

        return list(self._pool.map(answer, self._services))

    def close(self):
        self._barrier.abort()
        self._pool.shutdown()
