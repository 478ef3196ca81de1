"""Each wait here has a limit far above the promised one, so that only a real hang can fail it."""

import os
import resource
import shutil
import signal
import sys
import threading

import psutil
import pytest

from ascend_llm import LLM, CheckpointError, DeviceError
from tests.engine.checks import greedy
from tests.engine.parallel.jobs import PROMPTS, assert_gone, next_output, start_program, workers_of


@pytest.fixture
def pair(tiny_moe, monkeypatch, request):
    monkeypatch.setenv("ASCEND_LLM_STEP_TIMEOUT", getattr(request, "param", "120"))
    with LLM(tiny_moe[0], backend="cpu", tensor_parallel_size=2, lookahead=None) as llm:
        yield llm


def generate_for_ever(llm, meanwhile):
    threading.Timer(0.2, meanwhile).start()
    while True:
        llm.generate(PROMPTS, greedy(200))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_worker_is_named_and_the_others_end(pair, rank):
    workers = workers_of(pair)
    with pytest.raises(DeviceError, match=rf"Rank {rank} ended the process \(signal 9.*out of memory"):
        generate_for_ever(pair, workers[rank].kill)
    assert_gone(workers)
    with pytest.raises(DeviceError, match=f"Rank {rank} ended"):
        pair.generate("hello")


def test_a_worker_that_runs_out_of_memory_gives_its_own_error(pair):
    workers = workers_of(pair)
    pair.forward([[1]])  # makes its cache, which would be refused under the limit
    workers[1].rlimit(resource.RLIMIT_AS, (workers[1].memory_info().vms,) * 2)
    with pytest.raises(DeviceError, match=r"(?i)Rank 1: .*(memory|alloc)"):
        pair.forward([[1] * 500] * 4)
    assert_gone(workers)


@pytest.mark.parametrize("pair", ["5"], indirect=True)
def test_a_stalled_worker_is_named_after_the_time_out(pair):
    workers = workers_of(pair)
    with pytest.raises(DeviceError, match=r"Rank 1 stalled for 5 s.*ASCEND_LLM_STEP_TIMEOUT"):
        generate_for_ever(pair, workers[1].suspend)
    assert_gone(workers)


def test_ctrl_c_leaves_the_ranks_in_step_also_with_the_programs_own_handler(pair, request):
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    expected = pair.generate(PROMPTS, greedy(6))
    for handler in [signal.default_int_handler, lambda *_: sys.exit()] * 3:
        signal.signal(signal.SIGINT, handler)
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            generate_for_ever(pair, lambda: os.kill(os.getpid(), signal.SIGINT))
        for result, other in zip(pair.generate(PROMPTS, greedy(6)), expected, strict=True):
            assert result.outputs[0].logprobs == other.outputs[0].logprobs


def test_a_failure_to_load_comes_with_its_own_message(tiny_moe, tmp_path):
    folder = shutil.copytree(tiny_moe[0], tmp_path / "model")
    os.truncate(folder / "model.safetensors", 50_000)
    before = set(psutil.Process().children())
    with pytest.raises(CheckpointError, match=r"Rank \d: .*model.safetensors is truncated"):
        LLM(folder, backend="cpu", tensor_parallel_size=2)
    assert_gone(set(psutil.Process().children()) - before)


def test_no_worker_outlives_a_killed_parent_even_when_it_is_stuck(tiny_moe, tmp_path):
    with start_program(tmp_path, tiny_moe[0], "for ever") as program:
        next_output(program)
        workers = psutil.Process(program.pid).children()
        workers[0].suspend()
        program.kill()
    assert len(workers) == 2
    assert_gone(workers)
