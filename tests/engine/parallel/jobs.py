"""Programs and checks that the tests of parallel runs share."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.engine.checks import greedy
from tests.engine.test_lookahead import LOOPING
from tests.insides import executor_of
from tests.tiny import random_prompt

ROOT = Path(__file__).parents[3]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PROMPTS = [random_prompt(length, seed=length) for length in (1, 30, 141)]
PARAMS = greedy(14, prompt_logprobs=1, **LOOPING)

# It has no main guard, on purpose.
PROGRAM = """
import json, sys
from ascend_llm import LLM, DeviceError, SamplingParams

llm = LLM(sys.argv[1], backend="cpu", tensor_parallel_size=2, lookahead=None)
params = SamplingParams(temperature=0, max_tokens=8, output_logits=True)
print(json.dumps(llm.generate("hello", params)[0].outputs[0].logits.tolist()), flush=True)
try:
    while sys.argv[2:]:
        llm.generate("hello", params)
except DeviceError as error:
    print(json.dumps(str(error)), flush=True)
"""


def local_torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [*TORCHRUN, "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]


def start_program(folder, model, *arguments, launcher=(sys.executable,)):
    (program := folder / "program.py").write_text(PROGRAM)
    command = [*map(str, launcher), program, model, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    )


def next_output(process):
    return json.loads(process.stdout.readline())


def workers_of(llm):
    return [psutil.Process(member.process.pid) for member in executor_of(llm).workers._members]


def assert_gone(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(runs, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
