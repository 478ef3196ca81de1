"""What workers cost: handing over a step, noticing a death, and each rank's share of the weights."""

import argparse
import statistics
import time

import psutil
from measuring import GRANITE, machine

from ascend_llm import LLM, DeviceError, LookaheadConfig, SamplingParams
from ascend_llm.engine.sampling import greedy_batch
from ascend_llm.runtime.steps import Segment

MIB = 1 << 20
TEXT = "Copy this exactly, twice: The quick brown fox jumps over the lazy dog near the quiet river bank."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    print(f"{options.model}; {machine()}")
    messages, params = [{"role": "user", "content": TEXT}], SamplingParams(temperature=0, max_tokens=40)
    settings = {"backend": "cpu", "lookahead": LookaheadConfig(2, 4, 2)}

    before = psutil.Process().memory_info().rss
    with LLM(options.model, **settings) as llm:
        (expected,) = llm.chat(messages, params)
        weights = psutil.Process().memory_info().rss - before
    for experts in (False, True):
        with LLM(
            options.model, tensor_parallel_size=options.ranks, enable_expert_parallel=experts, **settings
        ) as llm:
            (result,) = llm.chat(messages, params)
            executor = llm._engine.executor
            workers = [psutil.Process(member.process.pid) for member in executor.team._members]
            share = max(worker.memory_info().rss - before for worker in workers) / weights
            print(
                f"  {'expert' if experts else 'tensor'} parallel: same tokens "
                f"{result.outputs[0].token_ids == expected.outputs[0].token_ids}, "
                f"{result.metrics.tokens_per_step:.2f} a step, "
                f"{expected.metrics.decode_seconds / result.metrics.decode_seconds:.2f}x one rank's speed; "
                f"the largest rank holds {share:.1%} of one rank's {weights / MIB:.0f} MiB"
            )
            if experts:
                hand_over(executor)
                workers[-1].kill()
                start = time.perf_counter()
                try:
                    llm.chat(messages, params)
                except DeviceError:
                    print(f"  a killed worker ended the call in {time.perf_counter() - start:.2f} s")


def hand_over(executor: object) -> None:
    """A real step's message goes out and every rank's answer comes back, with no model run between."""
    call, arrivals = executor.team.call, []
    executor.team.call = lambda _, *step: [
        arrivals.append(max(call("ping", *step))) or [[0], [0], None, None]
    ]
    for batch in (1, 16):
        segments = [Segment([1], 1000, list(range(63)), executor.model.rope, 1)] * batch
        there, back = [], []
        for _ in range(500):
            start = time.monotonic()
            executor.sample("engine", segments, greedy_batch(batch))
            back.append(time.monotonic() - start)
            there.append(arrivals[-1] - start)
        print(
            f"  a step of {batch} reaches the last worker in {statistics.median(there) * 1e3:.2f} ms, "
            f"and all have answered after {statistics.median(back) * 1e3:.2f} ms"
        )
    executor.team.call = call


if __name__ == "__main__":
    main()
