"""The host's time for a decode step of 94 Qwen3-MoE layers. Run it with scripts/npu-sim.

Values are off, so this times Python, torch and torch_npu's adapters, and neither CANN nor a device. The
layers are narrow, which changes no call.
"""

import argparse
import tempfile
from pathlib import Path

from ascend_llm import LLM
from ascend_llm.api.llm import engine_of
from ascend_llm.bench.results import Spread
from ascend_llm.runtime.steps import Segment
from benchmarks.measuring import Report, at_least, machine, seconds
from tests import npu_sim
from tests.tiny import write_tiny

STEPS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=at_least(1), default=94)


def run(options: argparse.Namespace) -> Report:
    if not npu_sim.is_active():
        raise ValueError("This needs the simulated NPU. Run scripts/npu-sim -m benchmarks ascend_host.")
    print(f"{options.layers} layers on the simulated NPU; {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder), head_dim=128, num_hidden_layers=options.layers)
        llm = LLM(folder, lookahead=None, self_check="off", max_num_seqs=16, max_model_len=256)
    runner = engine_of(llm).executor.runners["engine"]
    rope = runner.decoder.config.rope
    report = {}
    for batch in (1, 16):
        segments = [Segment([1], 100, [page], rope, 1) for page in range(batch)]
        runner.run(segments)
        for name, run_step in (("eager", runner.run_eagerly), ("replayed", runner.run)):
            with npu_sim.record() as seen:
                run_step(segments)
            with npu_sim.values_off():
                times = [1e3 * seconds(run_step, segments) for _ in range(STEPS)]
            assert runner._graphs, "replay was turned off"
            title, calls, milliseconds = f"batch {batch}, {name}", len(seen.aclnn), Spread.of(times)
            print(f"  {title}: {milliseconds} ms, {calls} aclnn calls")
            report[title] = {"milliseconds": milliseconds, "aclnn_calls": calls}
    return report
