"""Measures how fast memory can be read. No one way is the fastest on every machine, so it tries several."""

import contextlib
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.cpu.memory import WeightArena
from ascend_llm.backends.interface import Backend
from ascend_llm.bench.internals import synchronize
from ascend_llm.bench.results import Bandwidth

LEAST_BYTES = 1 << 30
CACHE_MULTIPLE = 8
PASSES = 5
ROW = 4096  # numbers


def measure_bandwidth(backend: Backend) -> Bandwidth:
    """On the backend's device, with as many threads as it has."""
    on_host = backend.device.type == "cpu"
    size = max(LEAST_BYTES, CACHE_MULTIPLE * _cache_bytes()) if on_host else 4 * LEAST_BYTES
    size = max(1, min(size, backend.memory()[0] // 2) >> 24) << 24
    if on_host:
        threads = int(str(backend.describe()["threads"]))
        methods = _read_with_libraries(size, threads) | _read_with_our_kernel(size, threads)
    else:
        methods = _read_on_device(size, backend.device, backend.dtype)
        torch.get_device_module(backend.device).empty_cache()
    return Bandwidth(max(methods.values()), methods, size)


def _best_rate(size: int, read: Callable[[], object]) -> float:
    """Disturbances only slow a pass down, so the fastest is nearest to the hardware's limit."""
    seconds = []
    for _ in range(PASSES):
        start = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - start)
    return size / min(seconds)


def _read_with_libraries(size: int, threads: int) -> dict[str, float]:
    numbers = WeightArena(size).zeros((size // 4,), torch.float32)
    numbers.view("uint8").fill(0x3C)  # pages that were never written would all be the same one
    libc = ctypes.CDLL(None)  # its calls release the GIL
    libc.memchr.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]
    libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    half = size // threads // 128 * 64
    starts = [numbers.ctypes.data + 2 * half * thread for thread in range(threads)]
    with ThreadPoolExecutor(threads) as pool:

        def rate(read: Callable[[int], object]) -> float:
            return _best_rate(2 * half * threads, lambda: list(pool.map(read, starts)))

        rates = {
            "memchr, one stream a thread": rate(lambda start: libc.memchr(start, 0, 2 * half)),
            "memcmp, two streams a thread": rate(lambda start: libc.memcmp(start, start + half, half)),
        }
    matrix, before = torch.from_numpy(numbers).view(-1, ROW), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        rates["torch sum"] = _best_rate(size, matrix.sum)
        rates["torch matrix by vector"] = _best_rate(size, lambda: matrix @ matrix[0])
    finally:
        torch.set_num_threads(before)
    return rates


def _read_with_our_kernel(size: int, threads: int) -> dict[str, float]:
    """In float32, which has the least arithmetic for each byte."""
    backend, block = CpuBackend(torch.float32, threads), torch.ones(256, ROW)
    matrix = backend.load_matrix([block] * (size // block.nbytes))
    return {"cpu backend linear": _best_rate(size, lambda: backend.linear(block[:1], matrix))}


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
