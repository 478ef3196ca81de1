"""Memory for the cpu backend's weights, made ready while torch is still being imported.

A virtual machine can take over a second to hand out each fresh gigabyte, however many threads ask.
"""

import contextlib
import ctypes
import mmap
import threading

from ascend_llm.errors import InvalidInputError
from ascend_llm.util.host import memory_advice

STEP_BYTES = 32 << 20  # after each step the thread waits for the GIL


class EarlyMemory:
    """Zeros, of which a thread has the system provide the first `ready_size` bytes."""

    def __init__(self, size: int, ready_size: int) -> None:
        self.region = map_anonymous(size, huge_pages=True)
        self.ready = 0
        self._taken = False
        self.thread = threading.Thread(target=self._write_zeros, args=(ready_size,), daemon=True)
        self.thread.start()

    def take(self) -> mmap.mmap:
        """Stops the thread, which would otherwise overwrite the weights."""
        self._taken = True
        self.thread.join()
        return self.region

    def _write_zeros(self, size: int) -> None:
        """MADV_POPULATE_WRITE would lock the address space, and so stall the imports."""
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.region))
        while self.ready < size and not self._taken:
            step = min(STEP_BYTES, size - self.ready)
            ctypes.memset(start + self.ready, 0, step)
            self.ready += step


waiting: list[EarlyMemory] = []  # for the first backend that loads weights


def map_anonymous(size: int, *, huge_pages: bool) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise InvalidInputError(
            f"The system refused {size / 2**20:.1f} MiB more memory ({error.strerror}). {memory_advice()}, "
            "lower kv_cache_memory_bytes or max_model_len, or use a smaller model."
        ) from None
    with contextlib.suppress(AttributeError, OSError):  # a system without transparent huge pages
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return region
