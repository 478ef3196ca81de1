"""Shares the CPU between requests, so that large ones delay only each other."""

import asyncio
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# For bodies up to each size in bytes, the threads that prepare them. A large one can take seconds and much
# memory, so those go one at a time.
THREADS_BY_SIZE = {1 << 14: 4, 1 << 18: 1, math.inf: 1}
SLICE_CHARACTERS = 1 << 14  # of a reply; with logprobs, some milliseconds of work
PAUSE_SECONDS = 0.001  # between slices, in which the engine's thread has the GIL to itself


class SharedCpu:
    def __init__(self) -> None:
        self._pools = {
            size: ThreadPoolExecutor(threads, "prepare") for size, threads in THREADS_BY_SIZE.items()
        }
        self._long_replies = asyncio.Lock()  # they take turns, in the order in which they ask

    async def prepare(self, body_bytes: int, work: Callable[[], T]) -> T:
        """If this is cancelled before a thread is free, the work never starts."""
        pool = next(pool for size, pool in self._pools.items() if body_bytes <= size)
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def next_slice(self, pieces: Iterator[str]) -> tuple[str, bool]:
        """Like `take_slice`, for the later slices of a reply. Other requests run in between."""
        async with self._long_replies:
            await asyncio.sleep(PAUSE_SECONDS)
            return take_slice(pieces)


def take_slice(pieces: Iterator[str]) -> tuple[str, bool]:
    """The next part of a text that is made as it is read, and whether the text has ended."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= SLICE_CHARACTERS:
            return "".join(taken), False
    return "".join(taken), True
