"""Host memory for weights, KV pages and recorded steps."""

import ctypes
import math
import mmap
import sys
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm.backends import early_memory
from ascend_llm.backends.early_memory import map_anonymous
from ascend_llm.backends.extension import buffer

HUGE_PAGE = 2 << 20
MADV_POPULATE_WRITE = 23  # changes no contents; before Linux 5.14 it does nothing


def map_zeros(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    """Bytes that take up memory only once they are touched."""
    return np.frombuffer(map_anonymous(size, huge_pages=huge_pages), np.uint8)[:size]


def populate(array: NDArray[Any], threads: int) -> None:
    """Has the system zero an array's pages now, a run for each thread. Threads that pack one matrix would
    wait for the same huge page."""
    start, end = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE, array.ctypes.data + array.nbytes
    runs = min(threads, array.nbytes // HUGE_PAGE)
    if runs < 2 or sys.platform != "linux":
        return
    size = math.ceil((end - start) / runs / HUGE_PAGE) * HUGE_PAGE
    madvise = ctypes.CDLL(None).madvise  # releases the GIL
    with ThreadPoolExecutor(runs) as pool:
        for at in range(start, end, size):
            pool.submit(
                madvise, ctypes.c_void_p(at), ctypes.c_size_t(min(size, end - at)), MADV_POPULATE_WRITE
            )


def as_array(memory: NDArray[np.uint8], shape: tuple[int, ...], dtype: torch.dtype) -> NDArray[Any]:
    return memory.view(buffer(torch.empty(0, dtype=dtype)).dtype).reshape(shape)


class WeightArena:
    """Lays zeroed arrays end to end on huge pages: decoding streams through all of them for each token."""

    def __init__(self, chunk_bytes: int = 256 << 20) -> None:
        self._chunk_bytes = chunk_bytes
        self._rest = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if early_memory.waiting:
            self._start_chunk(np.frombuffer(early_memory.waiting.pop().take(), np.uint8))
        if size > len(self._rest):
            self._start_chunk(map_zeros(max(size, self._chunk_bytes) + HUGE_PAGE, huge_pages=True))
        memory, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return as_array(memory, shape, dtype)

    def _start_chunk(self, chunk: NDArray[np.uint8]) -> None:
        self._rest = chunk[-chunk.ctypes.data % HUGE_PAGE :]


class _Lease(weakref.ref[NDArray[Any]]):
    """A weak reference to the array that uses a block, or that used it last."""

    block: NDArray[np.uint8]


class BlockPool:
    """Intermediates. A block is reused once its tensor is gone, so a step works in a few blocks that stay
    mapped and in the cache.

    Blocks live as long as the pool, because recordings hold their addresses. All recordings share the
    blocks of one pool.
    """

    def __init__(self) -> None:
        self._leases: dict[int, _Lease] = {}  # the newest of each block, by the block's id
        self._free: defaultdict[int, list[_Lease]] = defaultdict(list)

    def start_recording(self) -> None:
        self._free = defaultdict(list)  # tensors of earlier recordings return their blocks to the old lists
        for lease in self._leases.values():
            self._free[len(lease.block)].append(lease)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        capacity = max(1 << (size - 1).bit_length(), mmap.PAGESIZE)
        free = self._free[capacity]
        try:
            block = free.pop().block
        except IndexError:
            block = map_zeros(capacity, huge_pages=capacity >= HUGE_PAGE)
        array = as_array(block[:size], shape, dtype)
        # The tensor and all its views keep `array` alive. A callback written in Python would swallow Ctrl-C.
        lease = _Lease(array, free.append)
        lease.block = block
        self._leases[id(block)] = lease
        return torch.from_numpy(array)
