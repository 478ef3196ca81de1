"""What this process may use of the machine, container limits included."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

INSTRUCTION_SET_VARIABLE = "ASCEND_LLM_CPU_ISA"
MAX_DEFAULT_THREADS = 64  # beyond this, handing out a decode step's small tasks costs more than it gains


def default_threads(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Threads spin between kernels, so one that has only part of a core would get the others throttled.
    return max(1, math.floor(min(cores, cpu_quota(root), MAX_DEFAULT_THREADS)))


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
    return free, total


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
