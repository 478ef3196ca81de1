"""The host's time for a decode step of 94 Qwen3-MoE layers. Run it with scripts/npu-sim.

Values are off, so this times Python, torch and torch_npu's adapters, and neither CANN nor a device. The
layers are narrow, which changes no call.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from measuring import machine, seconds

from ascend_llm import LLM
from ascend_llm.runtime.steps import Segment

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.npu_sim import record, values_off
from tests.tiny import write_tiny

LAYERS = 94


def main() -> None:
    print(f"{LAYERS} layers on the simulated NPU; {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder), head_dim=128, num_hidden_layers=LAYERS)
        runner = LLM(
            folder, lookahead=None, self_check="off", max_num_seqs=16, max_model_len=256
        )._engine.executor.runners["engine"]
    rope = runner.decoder.config.rope
    for batch in (1, 16):
        segments = [Segment([1], 100, [page], rope, 1) for page in range(batch)]
        runner.run(segments)
        for name, run in (("eager", runner.run_eagerly), ("replayed", runner.run)):
            with record() as seen:
                run(segments)
            with values_off():
                times = [seconds(lambda: run(segments)) for _ in range(15)]  # noqa: B023
            assert runner._graphs, "replay was turned off"
            median = statistics.median(times) * 1e3
            print(f"  batch {batch:2}, {name:8} {median:6.1f} ms, {len(seen.aclnn)} aclnn calls")


if __name__ == "__main__":
    main()
