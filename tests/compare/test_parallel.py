"""Two ranks in bfloat16. Workers are slow to start, so most tests have threads in their place."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_llm.compare import compare, trace
from ascend_llm.errors import InvalidInputError
from ascend_llm.runtime.parallel import torchrun
from tests.compare.models import TOKENS, blamed, copy, edit_tensor
from tests.engine.parallel.jobs import local_torchrun
from tests.tiny import SIZES, write_tiny

TWO_RANKS = {"token_ids": TOKENS, "dtype": "bfloat16", "tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A dense layer and one with experts. Neither the experts nor the widths divide evenly."""
    folder = tmp_path_factory.mktemp("mixed")
    write_tiny(folder, mlp_only_layers=[0], num_experts=7, moe_intermediate_size=47, attention_bias=True)
    return folder


@pytest.fixture(scope="module")
def intact(mixed, tmp_path_factory):
    return trace(mixed, tmp_path_factory.mktemp("intact"), token_ids=TOKENS, dtype="float32")


def scale_operators(backend):
    def scale(operation, applies=lambda *arguments: True):
        right = getattr(backend, operation)
        setattr(
            backend, operation, lambda *arguments: right(*arguments) * (1.1 if applies(*arguments) else 1)
        )

    scale("attention")
    scale("finalize")
    scale("logits")
    scale("linear", lambda x, _: x.shape[1] != SIZES["hidden_size"])  # attention's output
    scale("grouped_matmul", lambda x, *_: x.shape[1] != SIZES["hidden_size"])  # the experts' down
    scale("rms_norm", lambda x, *_: x.ndim == 2)  # of the stream, which every rank has


def with_scaled_slices(model, tmp_path, slices):
    changed = copy(model, tmp_path)
    for name, at in slices.items():

        def scale(weight, at=at):
            weight[at] *= 1.2
            return weight

        edit_tensor(changed / "model.safetensors", f"{name}.weight", scale)
    return changed


@pytest.mark.parametrize("experts", [False, True])
def test_faulty_operators_are_traced_to_their_rank(mixed, in_threads, experts):
    in_threads(scale_operators)
    report = compare(
        mixed, reference="reference", backend="reference", enable_expert_parallel=experts, **TWO_RANKS
    )
    faults = blamed(report)
    stages = ("0.attn_norm", "0.attn.context", "0.attn.out", "0.mlp.out", "1.moe.down", "1.moe.out")
    assert faults.keys() >= {"logits", *(f"layers.{stage}" for stage in stages)}
    assert all(ranks == [1] for ranks in faults.values()), faults
    assert report.ranks == report.to_dict()["ranks"] == [1]
    verdict = "FAIL: first divergence at layers.0.attn_norm on rank 1"
    assert report.to_text().startswith(verdict)
    assert verdict in report.to_html()


def test_a_wrong_dispatch_and_an_operator_that_raises_name_their_worker(run, mixed, monkeypatch, tmp_path):
    """With real workers, in the environment that torchrun gives. This process is rank 0."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    for name, value in (
        job | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "planted"), prepend=os.pathsep)
    monkeypatch.setattr(torchrun, "_has_led", False)
    arguments = [
        "compare",
        mixed,
        "--token-ids=3,141,59,26,53",
        "--reference=reference",
        "--backend=reference",
    ]
    arguments += ["--dtype=bfloat16", "--tensor-parallel-size=2", "--enable-expert-parallel", "--json"]
    follower = subprocess.Popen(
        [sys.executable, "-m", "ascend_llm", *arguments, tmp_path / "follower.json"],
        env=os.environ | {"RANK": "1", "LOCAL_RANK": "1"},
        stdout=subprocess.PIPE,
    )
    try:
        code, out, errors = run(*arguments, tmp_path / "report.json")
        assert code == 1 and out.startswith("FAIL: first divergence at layers.1.moe.counts on rank 1"), errors
        assert (follower.communicate(timeout=60)[0], follower.returncode) == (b"", 0)
    finally:
        follower.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
    faults = [
        tap for tap in json.loads((tmp_path / "report.json").read_text())["taps"] if tap["verdict"] == "fault"
    ]
    assert {tap["name"]: tap["ranks"] for tap in faults} == {"layers.1.moe.counts": [1], "logits": [1]}
    assert faults[1]["cause"] == "The operator raised RuntimeError: no such kernel"


def test_a_trace_made_under_torchrun_agrees_with_one_rank(mixed, intact, tmp_path):
    command = [*local_torchrun(2), "-m", "ascend_llm", "trace", mixed, "--out", tmp_path / "split"]
    command += ["--token-ids", ",".join(map(str, TOKENS)), "--dtype=float32", "--tensor-parallel-size=2"]
    subprocess.run(list(map(str, command)), check=True, timeout=120)
    assert [path.name for path in tmp_path.iterdir()] == ["split"]
    report = compare(tmp_path / "split", reference=intact)
    assert report.passed and "2 ranks" in report.to_dict()["tested"]


def test_altered_slices_name_their_ranks(mixed, intact, in_threads, tmp_path):
    slices = {
        "model.layers.0.self_attn.k_proj": slice(64, 128),
        "model.layers.0.mlp.up_proj": slice(0, 40),
        "model.layers.1.mlp.experts.2.gate_proj": slice(23, 47),
        "model.layers.1.self_attn.o_proj": (slice(None), slice(128, 256)),
        "model.layers.1.mlp.experts.3.down_proj": (slice(None), slice(0, 23)),
        "lm_head": slice(0, 100),
    }
    report = compare(with_scaled_slices(mixed, tmp_path, slices), reference=intact, **TWO_RANKS)
    assert blamed(report) == {
        "layers.0.attn.k": [1],
        "layers.0.mlp.gate_up": [0],
        "layers.1.moe.gate_up": [1],
        "layers.1.attn.out": [1],
        "layers.1.moe.down": [0],
        "logits": [0],
    }


def test_a_parallel_trace_shows_the_rank_of_an_altered_expert(mixed, intact, in_threads, tmp_path):
    changed = with_scaled_slices(mixed, tmp_path, {"model.layers.1.mlp.experts.4.down_proj": slice(None)})
    recorded = trace(changed, tmp_path / "trace", enable_expert_parallel=True, **TWO_RANKS)
    assert blamed(compare(recorded, reference=intact)) == {"layers.1.moe.down": [1]}
    compare(changed, reference=recorded, dtype="bfloat16").assert_passed()


def test_sound_ranks_with_one_kv_head_pass(model, in_threads):
    report = compare(model, reference="reference", backend="reference", **TWO_RANKS).to_dict()
    assert report["passed"] and report["tested"].endswith("bfloat16, 2 ranks, tensor parallel")
    assert max(tap["tolerance_used"] for tap in report["taps"] if tap["isolated"]) < 0.6


@pytest.mark.parametrize(("size", "message"), [(0, "tensor_parallel_size"), (3, r"Use one of \[1, 2, 4\]")])
def test_an_impossible_split_is_refused(mixed, tmp_path, size, message):
    with pytest.raises(InvalidInputError, match=message):
        compare(mixed, token_ids=TOKENS, tensor_parallel_size=size)
    with pytest.raises(InvalidInputError, match=message):
        trace(mixed, tmp_path / "trace", token_ids=TOKENS, tensor_parallel_size=size)
