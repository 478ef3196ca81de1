import dataclasses
import inspect
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ascend_llm import LLM
from ascend_llm.api.plan import PlanSettings
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.bench import bandwidth
from ascend_llm.checkpoint import hubs
from ascend_llm.quantize import quantize
from tests.quantized import DYNAMIC, STATIC
from tests.tiny import write_tiny

GIB = 1 << 30
SMALL_FILES = ["config.json", "quant_model_description*.json"]
QWEN = Path(__file__).parents[2] / "data/configs/Qwen3-235B-A22B.json"


@pytest.fixture
def plan(cli, tmp_path):
    def run(*arguments):
        outcome = cli("plan", *arguments, "--json", tmp_path / "plan.json")
        return outcome, json.loads((tmp_path / "plan.json").read_text())

    return run


def test_a_hybrid_models_states_are_counted(plan):
    config, card = QWEN.with_name("Qwen3.6-27B.json"), ("--tensor-parallel-size", 2, "--max-model-len", 4096)
    outcome, report = plan(config, *card, "--max-num-seqs", 1000)
    (split,) = report["splits"]
    assert round(report["parameters"] / 1e9) == 27 and "running" in outcome.out
    assert 2 * split["kv_bytes_per_token"] == 64 << 10
    assert 2 * split["state_bytes"] == (144 << 20) + 48 * 3 * 10240 * 4  # with the convolution's windows
    each, saved = split["state_bytes"] + 4096 * split["kv_bytes_per_token"], split["saved_states"]
    assert 0.9 < (split["batch"] * each + saved * split["state_bytes"]) / split["kv_cache_bytes"] <= 1
    narrow = plan(config, *card, "--max-num-seqs", 1000, "--mamba-ssm-cache-dtype", "bfloat16")[1]["splits"][
        0
    ]
    assert saved > 0 and split["batch"] < narrow["batch"] <= narrow["running_states"] < 1000


def test_the_235b_model_needs_eight_cards(plan):
    outcome, report = plan(QWEN)
    assert (outcome.code, report["format_version"]) == (0, 1)
    splits = {(s["tensor_parallel_size"], s["enable_expert_parallel"]): s for s in report["splits"]}
    assert set(splits) == {(1, False), *((2**n, experts) for n in range(1, 7) for experts in (False, True))}
    assert all(split["fits"] == (size >= 8) for (size, _), split in splits.items())

    assert round(splits[1, False]["weight_bytes"] / 8 / GIB, 1) == 54.7
    # Every rank has the routers and the norms, and each KV head is on two ranks.
    on_all = 94 * (128 * 4096 + 2 * 4096 + 2 * 128) + 4096
    copies = 7 * on_all + 94 * 2 * 4 * 128 * 4096
    for eight in (splits[8, False], splits[8, True]):
        assert eight["weight_bytes"] == 2 * (report["parameters"] + copies) // 8
        assert eight["kv_bytes_per_token"] == 94 * 2 * 128 * 2
        assert (eight["context"], eight["batch"]) == (40960, 1)
        # About 22 billion parameters are active.
        assert eight["estimated_tokens_per_second_limit"] == pytest.approx(8 * 1.6e12 / 44e9, rel=0.03)
    assert "It fits with --tensor-parallel-size 8, and" in outcome.out and "estimate" in outcome.out


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ("4", 1, "Use more ranks"),
        ("8 --dtype float32", 1, "does not fit"),
        ("8 --gpu-memory-utilization 0.9", 1, "does not fit"),
        ("8 --max-num-batched-tokens 32768", 1, "does not fit"),
        ("8 --memory-gib 60", 0, "(of 40960)"),
        ("8 --memory-gib 60 --max-model-len 40960", 1, "Lower --max-model-len to"),
        ("16 --enable-expert-parallel --bandwidth-gb-s 800", 0, "800 GB/s (given)"),
    ],
)
def test_one_split_is_a_check(plan, options, code, words):
    outcome, report = plan(QWEN, "--tensor-parallel-size", *options.split())
    assert outcome.code == code and words in outcome.out
    assert [split["fits"] for split in report["splits"]] == [code == 0]


def test_the_longest_context_is_the_one_that_llm_accepts(plan, model, monkeypatch):
    def planned(memory, *options):
        host = ("--device", "cpu", "--bandwidth-gb-s", 10, "--memory-gib", memory / GIB)
        return plan(model, *host, "--tensor-parallel-size", 1, "--max-num-batched-tokens", 8, *options)

    (roomy,) = planned(GIB)[1]["splits"]
    memory = roomy["weight_bytes"] + roomy["workspace_bytes"] + 80 * roomy["kv_bytes_per_token"]
    assert planned(memory)[1]["splits"][0]["context"] == 64  # nine tenths of 80, in pages of 16
    assert [planned(memory, "--max-model-len", length)[0].code for length in (64, 80)] == [0, 1]

    monkeypatch.setattr(CpuBackend, "memory", lambda self: (memory, memory))
    options = {"backend": "cpu", "max_num_batched_tokens": 8, "lookahead": None}
    assert LLM(model, max_model_len=64, **options).max_model_len == 64
    with pytest.raises(ValueError, match="ascend-llm plan"):
        LLM(model, max_model_len=80, **options)


def test_ranks_on_a_host_share_its_memory_and_its_measured_bandwidth(plan, monkeypatch):
    monkeypatch.setattr(bandwidth, "measure_bandwidth", lambda _: SimpleNamespace(bytes_per_second=44e9))
    outcome, report = plan(QWEN, "--device", "cpu", "--memory-gib", 400, "--tensor-parallel-size", 2)
    assert (outcome.code, report["bandwidth_source"]) == (1, "measured")
    assert report["splits"][0]["estimated_tokens_per_second_limit"] == pytest.approx(1, rel=0.03)


def test_a_shared_system_prompt_makes_room_for_48_requests(plan):
    options = ("--tensor-parallel-size", 8, "--max-model-len", 8500, "--max-num-seqs", 256)
    assert plan(QWEN, *options)[1]["splits"][0]["batch"] == 5
    (split,) = plan(QWEN, *options, "--shared-prefix-tokens", 8000)[1]["splits"]
    # 62 whole pages of 128 tokens are shared, and each request has 5 of its own.
    assert split["batch"] == (split["kv_cache_tokens"] // 128 - 62) // 5 >= 48


def test_the_defaults_are_those_of_llm():
    parameters = inspect.signature(LLM).parameters
    defaults = dataclasses.asdict(PlanSettings(512))
    del defaults["max_num_batched_tokens"], defaults["shared_prefix_tokens"]  # LLM has no default for these
    assert defaults == {name: parameters[name].default for name in defaults}


def test_of_a_hub_model_no_weights_are_fetched(plan, tmp_path, monkeypatch):
    shutil.copy(QWEN, tmp_path / "config.json")
    asked = []
    monkeypatch.setattr(hubs.Repository, "open", lambda self, names: asked.extend(names) or tmp_path)
    outcome, report = plan("owner/large", "--tensor-parallel-size", 8)
    assert (outcome.code, report["model"], asked) == (0, "owner/large", SMALL_FILES)
    assert report["quantization"] is None


def test_a_folder_is_said_to_be_w8a8(plan):
    outcome, report = plan(QWEN.parents[1] / "modelslim/old-per-tensor", "--tensor-parallel-size", 1)
    assert (outcome.code, report["quantization"]) == (0, "W8A8") and "W8A8 with bfloat16" in outcome.out


def test_in_w8a8_the_235b_model_takes_half_and_fits_on_four_cards(plan, tmp_path, monkeypatch):
    shutil.copy(QWEN, tmp_path / "config.json")
    layer = {f"self_attn.{name}_proj": STATIC for name in "qkvo"}
    layer |= {f"mlp.experts.{e}.{name}_proj": DYNAMIC for e in range(128) for name in ("gate", "up", "down")}
    types = {f"model.layers.{i}.{name}.weight": kind for i in range(94) for name, kind in layer.items()}
    (tmp_path / "quant_model_description_w8a8.json").write_text(json.dumps(types))
    monkeypatch.setattr(hubs.Repository, "open", lambda self, names: tmp_path)
    outcome, report = plan("owner/large", "--tensor-parallel-size", 4)
    assert (outcome.code, report["quantization"]) == (0, "W8A8")
    assert "parameters, W8A8 with bfloat16" in outcome.out

    # A byte a weight and four for each scale or integer bias. Each rank has every output of o and down.
    attention = 4096 * (2 * 2048 + 2 * 128) + 8 * (2048 + 2 * 128 + 4096)
    experts = 128 * (3 * 384 * 4096 + 4 * (2 * 384 + 4096))
    floats = 94 * (128 * 4096 + 2 * 4096 + 2 * 128) + 4096 + 2 * 151936 * 4096 // 4
    assert report["splits"][0]["weight_bytes"] == 94 * (attention + experts) + 2 * floats
    assert report["splits"][0]["weight_bytes"] == pytest.approx(report["parameters"] / 4, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((QWEN, "--tensor-parallel-size", 3), "Use one of [1, 2, 4, 8, 16, 32, 64]"),
        ((QWEN, "--tensor-parallel-size", 0), "at least 1"),
        ((QWEN, "--max-model-len", 50000), "40960 positions"),
        ((QWEN, "--max-num-batched-tokens", 0), "at least 1"),
        ((QWEN, "--memory-gib", "nan"), "--memory-gib"),
        ((QWEN, "--bandwidth-gb-s", 0), "--bandwidth-gb-s"),
        ((QWEN, "--gpu-memory-utilization", 2), "at most 1"),
        ((QWEN, "--dtype", "int8"), "dtype must be"),
        ((QWEN, "--device", "tpu"), "npu, cpu"),
        ((QWEN, "--json", QWEN.parent), "is a folder"),
        ((QWEN.parent,), "has no config.json"),
        ((QWEN.parent / "absent.json",), "absent.json"),
        ((__file__,), "not valid JSON"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, arguments, words):
    code, out, err = cli("plan", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and words in err


@pytest.mark.parametrize(
    ("name", "billions", "kibibytes"), [("DeepSeek-V3.1", 671, 68.625), ("GLM-5.1", 744, 107.25)]
)
def test_a_latent_cache_is_repeated_on_every_rank(plan, name, billions, kibibytes):
    outcome, report = plan(QWEN.with_name(f"{name}.json"), "--quantization", "w4a8")
    assert round(report["parameters"] / 1e9) == billions and "every rank keeps the whole" in outcome.out
    assert {split["kv_bytes_per_token"] for split in report["splits"]} == {kibibytes * 1024}
    assert report["quantization"] == "W4A8+W8A8"
    assert {8, 16, 32} <= {split["tensor_parallel_size"] for split in report["splits"] if split["fits"]}


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "w4a16"])
def test_a_planned_scheme_takes_what_quantize_then_writes(plan, tmp_path, scheme):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "intermediate_size": 64, "n_routed_experts": 4}
    write_tiny(tmp_path / "float", "glm_moe_dsa", **sizes)
    quantize(
        tmp_path / "float", tmp_path / "out", scheme=scheme, float_budget=0, calibration_tokens=512, threads=1
    )
    planned, written = (
        plan(*arguments)[1]["splits"][0]
        for arguments in ((tmp_path / "float", "--quantization", scheme), (tmp_path / "out",))
    )
    assert planned["weight_bytes"] == written["weight_bytes"]
