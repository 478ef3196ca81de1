"""Measures how fast memory can be read. No one way is the fastest on every machine, so it tries several."""

import contextlib
import ctypes
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.cpu.memory import WeightArena
from ascend_llm.backends.interface import Backend
from ascend_llm.bench.internals import synchronize
from ascend_llm.bench.results import Bandwidth

LEAST_BYTES = 1 << 30
CACHE_MULTIPLE = 8  # a buffer this many times the CPU's caches is read from memory
PASSES = 5
ROW = 4096  # numbers
PIECE = 1 << 24  # a buffer is a whole number of these, so it divides evenly into rows and blocks

Reader = tuple[str, Callable[[], object]]  # a name, and a function that reads the whole buffer


def measure_bandwidth(backend: Backend) -> Bandwidth:
    """On the backend's device, with as many threads as it has."""
    on_host = backend.device.type == "cpu"
    size = max(LEAST_BYTES, CACHE_MULTIPLE * _cache_bytes()) if on_host else 4 * LEAST_BYTES
    size = max(1, min(size, backend.memory()[0] // 2) // PIECE) * PIECE
    if on_host:
        threads = int(str(backend.describe()["threads"]))
        methods = {}
        for name, read in host_readers(size, threads):
            methods[name] = _best_rate(size, read)
            del read  # before the next one takes its memory
    else:
        methods = _read_on_device(size, backend.device, backend.dtype)
        torch.get_device_module(backend.device).empty_cache()
    return Bandwidth(max(methods.values()), methods, size)


def _best_rate(size: int, read: Callable[[], object]) -> float:
    """Disturbances only slow a pass down, so the fastest is nearest to the hardware's limit."""
    return size / min(timeit.repeat(read, number=1, repeat=PASSES))


def host_readers(size: int, threads: int) -> Iterator[Reader]:
    """Ways to read `size` bytes, by name. Each has its memory for as long as it is kept."""
    yield from _library_readers(size, threads)
    yield "cpu backend linear", _kernel_reader(size, threads, torch.float32)
    yield "cpu backend linear, bfloat16", _kernel_reader(size, threads, torch.bfloat16)


def _library_readers(size: int, threads: int) -> Iterator[Reader]:
    numbers = WeightArena(size).zeros((size // 4,), torch.float32)
    numbers.view("uint8").fill(0x3C)  # pages that were never written would all be the same one
    libc = ctypes.CDLL(None)  # its calls release the GIL
    libc.memchr.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]
    libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    half = size // threads // 128 * 64  # of one thread's part, in whole cache lines
    pool = ThreadPoolExecutor(threads)
    matrix = torch.from_numpy(numbers).view(-1, ROW)

    def on_each_thread(read: Callable[[int], object]) -> Callable[[], object]:
        return lambda: list(pool.map(read, (numbers.ctypes.data + 2 * half * i for i in range(threads))))

    def in_torch(read: Callable[[], object]) -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            read()
        finally:
            torch.set_num_threads(before)

    yield "memchr, one stream a thread", on_each_thread(lambda at: libc.memchr(at, 0, 2 * half))
    yield "memcmp, two streams a thread", on_each_thread(lambda at: libc.memcmp(at, at + half, half))
    yield "torch sum", lambda: in_torch(matrix.sum)
    yield "torch matrix by vector", lambda: in_torch(lambda: matrix @ matrix[0])


def _kernel_reader(size: int, threads: int, dtype: torch.dtype) -> Callable[[], object]:
    backend, block, row = CpuBackend(dtype, threads), torch.ones(256, ROW, dtype=dtype), torch.ones(1, ROW)
    matrix = backend.load_matrix([block] * (size // block.nbytes))
    return lambda: backend.linear(row, matrix)


def _read_on_device(size: int, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    matrix = torch.empty(size // dtype.itemsize // ROW, ROW, dtype=dtype, device=device).uniform_(-1, 1)
    repeats = 4  # spreads the cost of waiting

    def rate(read: Callable[[], object]) -> float:
        def read_and_wait() -> None:
            for _ in range(repeats):
                read()
            synchronize(device)

        return _best_rate(repeats * size, read_and_wait)

    return {
        "sum": rate(matrix.sum),
        "sum of each row": rate(lambda: matrix.sum(1)),
        "matrix by vector": rate(lambda: matrix[:1] @ matrix.T),
    }


def _cache_bytes() -> int:
    """All the last-level caches together."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3"):
        with contextlib.suppress(OSError, ValueError):
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[(cache / "shared_cpu_list").read_text()] = kibibytes << 10
    return sum(sizes.values())
