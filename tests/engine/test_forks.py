"""An LLM that a forked child inherits."""

import multiprocessing
import threading

import pytest
import torch

from ascend_llm import LLM, DeviceError, SamplingParams
from tests.engine.checks import assert_idle, greedy
from tests.tiny import random_prompt

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_a_child(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()))
    child.start()
    theirs.close()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def tokens(llm, params):
    return llm.generate(random_prompt(40), params)[0].outputs[0].token_ids


@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (1, 1)])
def test_children_draw_their_own_samples_unless_the_llm_has_a_seed(cpu_llm, seed, distinct):
    llm, params = cpu_llm(seed=seed), SamplingParams(temperature=100, max_tokens=20, ignore_eos=True)
    draws = [in_a_child(lambda: tokens(llm, params)), in_a_child(lambda: tokens(llm, params))]
    assert len({*map(tuple, draws), tuple(tokens(llm, params))}) == distinct


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_child_generates_while_its_parents_other_thread_does(tiny_moe, backend):
    threads, stop, busy = torch.get_num_threads(), threading.Event(), threading.Event()
    llm = LLM(tiny_moe[0], backend=backend, threads=2, lookahead=None, dtype="float32")
    expected, answers = tokens(llm, greedy(30)), []

    def keep_generating():
        while not stop.is_set():
            answers.append(tokens(llm, greedy(30)))
            busy.set()

    def generate_alone():
        assert tokens(llm, greedy(1)) == expected[:1]
        assert_idle(llm)  # the other thread's request does not run on for nobody
        return tokens(llm, greedy(30))

    thread = threading.Thread(target=keep_generating)
    thread.start()
    try:
        assert busy.wait(60)
        assert [in_a_child(generate_alone) for _ in range(3)] == [expected] * 3
    finally:
        stop.set()
        thread.join()
        torch.set_num_threads(threads)
    assert answers == [expected] * len(answers)


def test_an_open_stream_goes_on_in_both_processes(cpu_llm):
    llm = cpu_llm()
    stream = llm.stream(random_prompt(40), greedy(9))
    next(stream)

    def finish():
        return list(stream)[-1].result.outputs[0].token_ids

    assert in_a_child(finish) == finish() == tokens(llm, greedy(9))


def test_a_child_is_told_that_the_workers_are_its_parents(cpu_llm):
    def try_it():
        for call in (llm.generate, llm.stream, lambda _: llm.forward([[1]])):
            with pytest.raises(DeviceError, match="Create the LLM in the child"):
                call("a")
        llm.close()
        return "refused"

    with cpu_llm(tensor_parallel_size=2, threads=2) as llm:
        before = tokens(llm, greedy())
        assert in_a_child(try_it) == "refused"
        assert tokens(llm, greedy()) == before
