import contextlib
import os
import shutil
import signal
import subprocess

import pytest
import torch

from tests.engine.checks import greedy
from tests.engine.parallel.jobs import TORCHRUN, local_torchrun, next_output, start_program


def assert_right(logits, plain):
    assert (torch.tensor(logits) - plain.generate("hello", greedy(8))[0].outputs[0].logits).abs().max() < 1e-4


def test_under_torchrun_rank_0_alone_goes_on(tiny_moe, plain, tmp_path):
    with start_program(tmp_path, tiny_moe[0], launcher=local_torchrun(2)) as job:
        assert_right(next_output(job), plain)
        assert job.communicate(timeout=60)[0] == "" and job.returncode == 0


@pytest.fixture
def two_hosts():
    """Two new network namespaces, joined only to each other. Returns each one's command prefix."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(holder, **pipes)) for _ in range(2)]
        assert all(each.stdout.readline() for each in holders)
        hosts = [["nsenter", "--net", "--target", str(each.pid)] for each in holders]
        link = f"ip link add link0 type veth peer name link1 netns {holders[1].pid}"
        if subprocess.run([*hosts[0], *link.split()]).returncode:
            pytest.skip("needs a kernel with veth links")
        for index, host in enumerate(hosts):
            steps = (
                f"address add 10.77.0.{index + 1}/24 dev link{index}\nlink set link{index} up\nlink set lo up"
            )
            subprocess.run([*host, "ip", "-batch", "-"], input=steps, text=True, check=True)
        yield hosts


def test_two_hosts_give_the_one_host_result_and_a_cut_link_gives_an_error(
    two_hosts, tiny_moe, plain, tmp_path
):
    nodes = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "10.77.0.1", "--local-addr"]
    jobs = [
        start_program(
            tmp_path,
            tiny_moe[0],
            "for ever",
            launcher=[*host, *TORCHRUN, *nodes, f"10.77.0.{rank + 1}", "--node-rank", rank],
        )
        for rank, host in enumerate(two_hosts)
    ]
    try:
        assert_right(next_output(jobs[0]), plain)
        subprocess.run([*two_hosts[1], "ip", "link", "set", "link1", "down"], check=True)
        assert "The link to rank 1 was lost" in next_output(jobs[0])
        assert jobs[1].wait(90) != 0
    finally:
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
