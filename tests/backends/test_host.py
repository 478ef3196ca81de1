import os

import pytest

from ascend_llm.util import host
from ascend_llm.util.result_cache import CachedResult


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}
V2 = {"proc/self/cgroup": "0::/pod/job"}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 32),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000"}, 32),
        (
            V2
            | {
                "sys/fs/cgroup/pod/job/cpu.max": "800000 100000",
                "sys/fs/cgroup/pod/cpu.max": "350000 100000",
            },
            3,
        ),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 32),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000"}, 4),
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    write(tmp_path, files)
    assert host.default_threads(tmp_path) == threads


def test_a_containers_memory_limit_counts_and_its_cached_files_do_not(tmp_path):
    write(
        tmp_path,
        V2 | {"sys/fs/cgroup/pod/memory.max": "1000", "sys/fs/cgroup/pod/memory.stat": "anon 300\nfile 600"},
    )
    assert host.host_memory(tmp_path) == (700, 1000)


def test_a_kept_result_holds_for_its_key_and_is_never_an_obstacle(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_LLM_CACHE", str(tmp_path))
    kept = CachedResult("test", {"shape": (1, 2)})
    assert kept.settle([1]) == CachedResult("test", {"shape": (1, 2)}).settle([2]) == [1]
    assert CachedResult("test", {"shape": (1, 3)}).read() is None
    kept.path.write_text('{"version": 1, "ke')
    assert kept.read() is None
    monkeypatch.setenv("ASCEND_LLM_CACHE", str(kept.path))  # a file, so nothing can be stored
    assert CachedResult("test", {}).settle([3]) == [3]
