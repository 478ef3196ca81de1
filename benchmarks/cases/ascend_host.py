"""What a decode step of 94 Qwen3-MoE layers asks of the host, and a model of the device's idle share.

Run it with scripts/npu-sim. The layers are narrow, which changes no count of launches or read-backs.
The idle share is a MODEL, not a measurement: the program's own Python is timed here, and every cost of CANN
and of the device is one of the stated figures, for Qwen3-235B on 8 cards.
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from ascend_llm import LLM, SamplingParams
from ascend_llm.util.table import table
from benchmarks.fallbacks import one_thing_at_a_time
from benchmarks.measuring import Report, at_least, machine
from tests import npu_sim
from tests.tiny import random_prompt, write_tiny

WARM_UP_STEPS, STEPS, ROUNDS = 4, 4, 3
KERNELS_IN_A_LAYER = 19
# One rank's share of a layer of Qwen3-235B in bfloat16.
EXPERTS, TOP_K, EXPERT_BYTES, ATTENTION_BYTES = 128, 8, 3 * 4096 * 192 * 2, (1280 + 1024) * 4096 * 2
BYTES_PER_SECOND, KERNEL_SECONDS, ALL_REDUCE_SECONDS = 1.6e12, 5e-6, 20e-6


def layer_seconds(batch: int) -> float:
    experts_in_use = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** batch)
    reading = (ATTENTION_BYTES + experts_in_use * EXPERT_BYTES) / BYTES_PER_SECOND
    return reading + KERNELS_IN_A_LAYER * KERNEL_SECONDS + 2 * ALL_REDUCE_SECONDS


def measure(llm: LLM, batch: int) -> Report:
    params = SamplingParams(temperature=0.7, top_p=0.9, seed=0, max_tokens=60, ignore_eos=True)
    streams = [llm.stream(random_prompt(2, seed=seed), params) for seed in range(batch)]

    def advance(steps: int) -> None:
        for _ in range(steps):
            next(streams[0])

    advance(WARM_UP_STEPS)
    costs, lines = npu_sim.Costs(kernel=layer_seconds(batch) / KERNELS_IN_A_LAYER), []
    for _ in range(ROUNDS):
        with npu_sim.timeline(costs) as line, npu_sim.record() as seen:
            advance(STEPS)
        lines.append(line)
    for stream in streams:
        stream.close()
    updates = sum("FusedInferAttentionScore" in name for name in seen.aclnn)
    return {
        "launches": (len(seen.aclnn) - updates) / STEPS,
        "updates": updates / STEPS,
        "read_backs": seen.read_backs / STEPS,
        "modelled_milliseconds": 1e3 * statistics.median(line.seconds for line in lines) / STEPS,
        "modelled_idle_share": statistics.median(line.idle_share for line in lines),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=at_least(1), default=94)
    parser.add_argument("--batches", type=at_least(1), nargs="+", default=[1, 4, 16, 64])


def run(options: argparse.Namespace) -> Report:
    if not npu_sim.is_active():
        raise ValueError("This needs the simulated NPU. Run scripts/npu-sim -m benchmarks ascend_host.")
    print(f"{options.layers} layers on the simulated NPU; {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder), head_dim=128, num_hidden_layers=options.layers)
        llm = LLM(folder, lookahead=None, self_check="off", max_model_len=128, max_num_batched_tokens=256)
    report, rows = {}, [("", "launches", "updates", "read-backs", "ms (model)", "device idle (model)")]
    for batch in options.batches:
        for name, order in (("fallbacks", one_thing_at_a_time(llm)), ("default", contextlib.nullcontext())):
            with order:
                report[f"batch {batch}, {name}"] = figures = measure(llm, batch)
            *numbers, idle = figures.values()
            rows.append((f"batch {batch}, {name}", *(f"{number:.3g}" for number in numbers), f"{idle:.1%}"))
    print(table(rows))
    return report
