"""What this process may use of the machine, within the limits of its container and of `ulimit`."""

import math
import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

INSTRUCTION_SET_VARIABLE = "ASCEND_LLM_CPU_ISA"
MAX_DEFAULT_THREADS = 64  # beyond this, handing out a decode step's small tasks costs more than it gains
# `ulimit` counts memory that is only reserved too. Each thread of ours, of torch and of the tokenizer
# reserves a stack and a 64 MiB heap.
ULIMIT_BYTES_PER_THREAD = 512 << 20
MAX_ULIMIT_HEADROOM = 2 << 30
_ULIMITS = {"-v": (resource.RLIMIT_AS, "vms"), "-d": (resource.RLIMIT_DATA, "data")}  # with psutil's name
_OUT_OF_MEMORY = re.compile(r"allocate memory|failed to map|cannot map zero-fill|bad_alloc", re.IGNORECASE)
_NO_THREAD = re.compile("can't start new thread|Resource temporarily unavailable")


def default_threads(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    affordable = min(ulimits().values(), default=sys.maxsize) // ULIMIT_BYTES_PER_THREAD
    # Threads spin between kernels, so one that has only part of a core would get the others throttled.
    return max(1, math.floor(min(cores, cpu_quota(root), affordable, MAX_DEFAULT_THREADS)))


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores."""
    cores = math.inf
    for folder in _cgroup_folders(root, "cpu"):
        limit = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, int(limit[0]) / int(limit[1]))
    return cores


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Free and total bytes. Cached files count as free."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for folder in _cgroup_folders(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            used = int(usage.get("anon") or usage.get("total_rss") or 0)
            free, total = min(free, int(limit[0]) - used), min(total, int(limit[0]))
    for flag, size in ulimits().items():
        room = max(0, size - getattr(psutil.Process().memory_info(), _ULIMITS[flag][1], 0))
        # The headroom is for what reserves far more than it uses: threads, and mapped weight files.
        free, total = min(free, room - min(room // 2, MAX_ULIMIT_HEADROOM)), min(total, size)
    return free, total


def ulimits() -> dict[str, int]:
    """This process's limits on memory, in bytes, by their flag in the shell."""
    limits = {flag: resource.getrlimit(kind)[0] for flag, (kind, _) in _ULIMITS.items()}
    return {flag: limit for flag, limit in limits.items() if limit != resource.RLIM_INFINITY}


def is_out_of_memory(error: BaseException) -> bool:
    """Libraries report it under many types, so this goes by their words."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return True
    return bool(ulimits() and _NO_THREAD.search(str(error)))


def memory_advice() -> str:
    limits = [f"`ulimit {flag}` (now {limit >> 10})" for flag, limit in ulimits().items()]
    return f"Raise {' and '.join(limits)}" if limits else "Free some memory"


def cpu_name() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2: a limit on any of them applies."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()
