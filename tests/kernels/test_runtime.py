"""What surrounds the arithmetic: the choice of instruction set, threads, the GIL, forks and recordings."""

import multiprocessing
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import assert_same_bits, ints, nans, normal, pack

FASTEST = _C.instruction_sets()[0]
PATIENCE = 60  # seconds until a wait counts as a hang


class Product:
    """A product of several tasks, and its result on one thread."""

    def __init__(self, rng, rows=8, size=256):
        self.x, self.panels = normal(rng, rows, size), pack(normal(rng, size, size))
        self.expected = self.run(_C.Kernels(FASTEST, 1))

    def run(self, kernels):
        out = nans(*self.x.shape)
        kernels.linear(self.x, self.panels, None, 1.0, out)
        return out

    def check(self, kernels):
        assert_same_bits(self.run(kernels), self.expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_instruction_sets_are_those_of_this_cpu_fastest_first():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    vnni = avx512 | {"avx512_vnni"}
    needs = {"avx512_bf16": vnni | {"avx512_bf16"}, "avx512_vnni": vnni, "avx512": avx512, "avx2": avx2}
    if platform.machine() == "aarch64":
        needs = {"neon_dot": {"asimddp"}, "neon": set()}
    offered = [name for name in needs if needs[name] <= flags]
    if "avx512_bf16" in offered and FASTEST != "avx512_bf16":
        offered.remove("avx512_bf16")  # gcc 9 cannot build it
    assert _C.instruction_sets() == [*offered, "portable"]


def test_an_instruction_set_that_is_not_available_is_refused():
    for name in {"", "sse9", "neon", "avx2", "avx512", "avx512_bf16"} - set(_C.instruction_sets()):
        with pytest.raises(ValueError, match=f"'{name}' is not available.*portable"):
            _C.Kernels(name, 1)


@pytest.mark.parametrize("threads", [0, -1])
def test_fewer_than_one_thread_is_refused(threads):
    with pytest.raises(ValueError, match="at least 1"):
        _C.Kernels(FASTEST, threads)


def test_no_task_is_lost_while_workers_fall_asleep_and_wake(rng):
    product, kernels = Product(rng), _C.Kernels(FASTEST, 4)
    for pause in np.linspace(0, 0.004, 60):  # workers spin for 2 ms
        time.sleep(pause)
        for _ in range(5):
            product.check(kernels)


def test_python_threads_may_share_kernels(rng):
    products, kernels = [Product(rng, rows) for rows in (1, 5, 30)], _C.Kernels(FASTEST, 2)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda product: product.check(kernels), products * 40))


@contextmanager
def repeating(call):
    """Repeats a call on another thread. The body runs only while that call has let go of the GIL."""
    deadline, done = time.monotonic() + PATIENCE, threading.Event()

    def repeat():
        while not done.is_set() and time.monotonic() < deadline:
            call()

    thread, interval = threading.Thread(target=repeat), sys.getswitchinterval()
    sys.setswitchinterval(10 * PATIENCE)  # the interpreter itself never switches
    try:
        thread.start()
        yield thread
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("replayed", [False, True])
def test_the_gil_is_released(rng, replayed):
    product, kernels = Product(rng), _C.Kernels(FASTEST, 1)
    kernels.start_recording()
    out = product.run(kernels)
    recording = kernels.stop_recording()
    arguments = (recording,) if replayed else (product.x, product.panels, None, 1.0, out)
    with repeating(lambda: (kernels.replay if replayed else kernels.linear)(*arguments)) as thread:
        assert thread.is_alive()


BUSY_AT_EXIT = """
import threading, time, numpy as np
from ascend_llm import _C

class SlowToFinalize:  # gives the thread time to ask for the GIL
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

def repeat(kernels, x, out, started):
    while True:
        started.set()
        kernels.swiglu(x, out)

started, time.slow = threading.Event(), SlowToFinalize()
arguments = _C.Kernels("portable", 2), np.ones((64, 4096), "f"), np.ones((64, 2048), "f"), started
threading.Thread(target=repeat, args=arguments, daemon=True).start()
started.wait()
"""


def test_python_exits_cleanly_while_a_daemon_thread_runs_a_kernel():
    result = subprocess.run([sys.executable, "-c", BUSY_AT_EXIT], capture_output=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr


def exit_code_of_fork(body):
    child = multiprocessing.get_context("fork").Process(target=body)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestFork:
    def test_a_child_can_use_and_drop_its_parents_kernels(self, rng):
        product, held = Product(rng), [_C.Kernels(FASTEST, 3), _C.Kernels(FASTEST, 3)]

        def use_one_and_drop_both():
            product.check(held[0])
            held.clear()

        assert exit_code_of_fork(use_one_and_drop_both) == 0
        product.check(held[0])

    def test_a_child_does_not_wait_for_a_kernel_that_its_parent_was_running(self, rng):
        product, kernels, out = Product(rng, 128, 1024), _C.Kernels(FASTEST, 2), nans(128, 1024)
        with repeating(lambda: kernels.linear(product.x, product.panels, None, 1.0, out)):
            for _ in range(3):
                assert exit_code_of_fork(lambda: product.check(kernels)) == 0


class TestRecording:
    @pytest.fixture
    def kernels(self):
        return _C.Kernels(FASTEST, 2)

    def test_a_replay_repeats_the_calls_in_order_on_what_the_buffers_now_hold(self, kernels, rng):
        x, rows, panels = normal(rng, 9, 33), ints([0, 1, 2]), pack(normal(rng, 70, 33))
        taken, product, out = nans(3, 33), nans(3, 70), nans(3, 35)

        def forward():
            kernels.take_rows(x, rows, taken)
            kernels.linear(taken, panels, None, 2.0, product)
            kernels.swiglu(product, out)
            return out.copy()

        kernels.start_recording()
        first = forward()
        recording = kernels.stop_recording()
        assert np.isfinite(first).all()

        x[:], rows[:] = normal(rng, 9, 33), [8, 0, 4]
        expected = forward()
        Product(rng, 100).check(kernels)  # moves the working memory
        taken[:] = product[:] = out[:] = np.nan
        kernels.replay(recording)
        assert_same_bits(out, expected)

    def test_a_replay_checks_indices_again(self, kernels, rng):
        x, rows, out = normal(rng, 4, 8), ints([3]), nans(1, 8)
        kernels.start_recording()
        kernels.take_rows(x, rows, out)
        recording = kernels.stop_recording()
        rows[0] = 4
        with pytest.raises(ValueError, match=r"rows\[0\] is 4"):
            kernels.replay(recording)
        rows[0] = 1
        kernels.replay(recording)
        assert_same_bits(out, x[rows])

    def test_a_refused_call_is_not_recorded(self, kernels, rng):
        x, rows, out = normal(rng, 4, 8), ints([4]), nans(1, 8)
        kernels.start_recording()
        with pytest.raises(ValueError, match="outside"):
            kernels.take_rows(x, rows, out)
        rows[0] = 0
        kernels.replay(kernels.stop_recording())
        assert np.isnan(out).all()

    def test_calls_out_of_turn_are_refused(self, kernels):
        kernels.start_recording()
        recording = kernels.stop_recording()
        with pytest.raises(ValueError, match="nothing is being recorded"):
            kernels.stop_recording()
        kernels.start_recording()
        with pytest.raises(ValueError, match="cannot be recorded"):
            kernels.replay(recording)
