"""Running under `ulimit`, and being interrupted while weights are read."""

import itertools
import json
import resource
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from ascend_llm import LLM, CheckpointError, SamplingParams
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.util import host
from tests.tiny import write_tiny

GIB = 1 << 30
USES = """
import json, sys
from ascend_llm import LLM, InvalidInputError, SamplingParams

with LLM(sys.argv[1], lookahead=None) as llm:
    (result,) = llm.generate("Hi", SamplingParams(temperature=0, max_tokens=4))
    best = int(llm.forward([result.prompt_token_ids])[0][-1].argmax())
    context = llm.max_model_len
refusals = []
for options in ({"kv_cache_memory_bytes": 1 << 40}, {"max_model_len": 1 << 24}):
    try:
        LLM(sys.argv[1], lookahead=None, **options)
    except InvalidInputError as error:
        refusals.append(str(error))
print(json.dumps([result.outputs[0].token_ids, best, context, refusals]))
"""


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """Its whole context takes 32 GiB."""
    folder = tmp_path_factory.mktemp("long")
    write_tiny(folder, "llama", max_position_embeddings=1 << 24)
    return folder


def run_under(flag, size, *arguments):
    command = ["bash", "-c", f'ulimit {flag} {size >> 10} && exec "$@"', "-", sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_both_caches_are_sized_to_the_limit_and_too_much_is_refused(long_model, flag):
    limit = 6 * GIB if torch.version.cuda and flag == "-v" else 2 * GIB  # CUDA's libraries are mapped too
    process = run_under(flag, limit, "-c", USES, long_model)
    assert process.returncode == 0, process.stderr
    tokens, best, context, refusals = json.loads(process.stdout)
    unlimited = LLM(long_model, lookahead=None, max_model_len=64)
    (expected,) = unlimited.generate("Hi", SamplingParams(temperature=0, max_tokens=4))
    assert (tokens, best) == (expected.outputs[0].token_ids, tokens[0])
    assert 1 << 16 < context < limit // 2048
    assert len(refusals) == 2 and all(f"`ulimit {flag}` (now {limit >> 10})" in text for text in refusals)


def test_a_limit_too_low_for_torch_is_one_line(long_model):
    process = run_under("-v", 300 << 20, "-m", "ascend_llm", "generate", long_model, "Hi")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "Out of memory" in process.stderr and "ulimit -v" in process.stderr


def test_a_file_that_cannot_be_mapped_names_the_limit(tmp_path):
    size = 64 * GIB  # sparse
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GIB, before[1]))
    try:
        with pytest.raises(CheckpointError, match=r"too little memory to map .*ulimit -v"):
            Shards(ModelSource(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_threads_are_as_many_as_the_limit_has_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(192)))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (6_000_000 << 10, resource.RLIM_INFINITY))
    assert host.default_threads(tmp_path) == 11


def count_interruptible_calls(action):
    """Runs it with Ctrl-C sent as its first Python call begins, then its second, and so on. That includes
    the calls that torch's C++ and the garbage collector make."""
    for number in itertools.count():
        calls = itertools.count()

        def watch(frame, event, argument, calls=calls, number=number):
            if event == "call" and next(calls) == number:
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(watch)
        try:
            action()
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
        break
    assert next(calls) <= number, "the interrupt was swallowed"
    return number


def test_ctrl_c_anywhere_in_a_weight_read_is_a_keyboard_interrupt(long_model):
    shards, piece = Shards(ModelSource(long_model)), Piece("model.norm.weight", (96,))
    assert count_interruptible_calls(lambda: (shards.unmap(), shards.read(piece))) > 5


def test_ctrl_c_is_not_lost_while_the_cpu_backend_frees_a_large_tensor():
    backend, gate_up = CpuBackend(torch.float32, 1), torch.zeros(512, 2048)
    assert count_interruptible_calls(lambda: backend.swiglu(gate_up).shape) > 3
