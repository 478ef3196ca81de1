"""What workers cost: handing over a step, noticing a death, and each rank's share of the weights."""

import argparse
import time
from unittest import mock

import psutil

from ascend_llm import LLM, DeviceError, LookaheadConfig, SamplingParams
from ascend_llm.api.llm import engine_of
from ascend_llm.engine.sampling import greedy_batch
from ascend_llm.runtime.step_plan import StepPlan
from ascend_llm.runtime.steps import Segment
from benchmarks.measuring import GRANITE, MIB, MODEL_HELP, Report, at_least, machine, model_name, show_spread

TEXT = "Copy this exactly, twice: The quick brown fox jumps over the lazy dog near the quiet river bank."
MESSAGES = [{"role": "user", "content": TEXT}]
GREEDY = SamplingParams(temperature=0, max_tokens=40)
SETTINGS = {"backend": "cpu", "lookahead": LookaheadConfig(2, 4, 2)}


def hand_over(llm: LLM) -> Report:
    """A real step's message goes out and every rank's answer comes back, with no model run between."""
    executor, arrivals, report = engine_of(llm).executor, [], {}
    start_call, results = executor.workers.start, executor.workers.results

    def ping(_: str, plan: bytes, **options: int) -> dict:
        return start_call("ping", plan, **options)

    def answers(call: dict) -> list:
        arrivals.append(max(results(call)))
        return [{"sampled": {"tokens": [0], "argmax": [0], "scores": None, "logits": None}}]

    with mock.patch.multiple(executor.workers, start=ping, results=answers):
        for batch in (1, 16):
            segments = [Segment([1], 1000, list(range(63)), executor.model.rope, 1)] * batch
            there, back = [], []
            for _ in range(500):
                start = time.monotonic()
                executor.submit(StepPlan("engine", segments, greedy_batch(batch))).wait()
                back.append(1e3 * (time.monotonic() - start))
                there.append(1e3 * (arrivals[-1] - start))
            report |= show_spread(f"a step of {batch} reaches the last worker, ms", there)
            report |= show_spread(f"all have answered a step of {batch}, ms", back)
    return report


def notice_a_death(llm: LLM, worker: psutil.Process) -> Report:
    worker.kill()
    start = time.perf_counter()
    try:
        llm.chat(MESSAGES, GREEDY)
    except DeviceError:
        return show_spread("a killed worker ends the call, s", [time.perf_counter() - start])
    return {"failed_checks": ["a killed worker ends the call"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=model_name, nargs="?", default=GRANITE, help=MODEL_HELP)
    parser.add_argument("--ranks", type=at_least(2), default=2)


def run(options: argparse.Namespace) -> Report:
    print(f"{options.model}; {machine()}")
    imports = psutil.Process().memory_info().rss
    with LLM(options.model, **SETTINGS) as llm:
        (expected,) = llm.chat(MESSAGES, GREEDY)
        weights = psutil.Process().memory_info().rss - imports
    report = {}
    for split in ("tensor", "expert"):
        layout = {"tensor_parallel_size": options.ranks, "enable_expert_parallel": split == "expert"}
        with LLM(options.model, **layout, **SETTINGS) as llm:
            (result,) = llm.chat(MESSAGES, GREEDY)
            workers = [
                psutil.Process(member.process.pid) for member in engine_of(llm).executor.workers._members
            ]
            same = result.outputs[0].token_ids == expected.outputs[0].token_ids
            speed = expected.metrics.decode_seconds / result.metrics.decode_seconds
            share = max(worker.memory_info().rss - imports for worker in workers) / weights
            print(
                f"  {split} parallel: same tokens {same}, {result.metrics.tokens_per_step:.2f} a step, "
                f"{speed:.2f}x one rank's speed; "
                f"the largest rank holds {share:.1%} of one rank's {weights / MIB:.0f} MiB"
            )
            report[split] = {"same_tokens": same, "speed_over_one_rank": speed, "share_of_weights": share}
            if split == "expert":
                report |= hand_over(llm)
                report |= notice_a_death(llm, workers[-1])
    return report
