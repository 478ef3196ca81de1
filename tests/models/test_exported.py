"""AWQ, GPTQ, compressed-tensors and FP8, on files from their own exporters."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ascend_llm import LLM, CheckpointError, LookaheadConfig
from ascend_llm.checkpoint.formats.base import read_weight
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.compare import compare
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from tests.cli.conftest import cli  # noqa: F401
from tests.compare.models import compare_on
from tests.engine.checks import assert_same_bits, greedy, one_by_one
from tests.engine.test_lookahead import accepted
from tests.exporters import W8A8, WEIGHT_ONLY, write_exported
from tests.models.test_quantized import PROMPTS, errors_against, rewrite
from tests.tiny import edit_json, random_prompt

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def write(kind, family="qwen3_moe"):
        folder = tmp_path_factory.mktemp("exported")
        return folder, write_exported(folder, kind, family)

    return write


@pytest.mark.parametrize(
    ("kind", "family"),
    [*((kind, "qwen3_moe") for kind in WEIGHT_ONLY), ("awq", "qwen2"), ("gptq desc_act", "qwen3_5_moe_text")],
)
def test_logits_are_those_of_the_exporters_weights(exported, target, kind, family):
    folder, model = exported(kind, family)
    results = target.llm(folder, self_check="off", lookahead=None).generate(PROMPTS[:2], greedy(3))
    assert errors_against(model, results).max() < target.tolerance


@pytest.mark.parametrize("kind", W8A8)
def test_w8a8_gives_the_logits_of_the_exporters_simulation(exported, target, kind):
    folder, model = exported(kind)
    errors = errors_against(
        model, target.llm(folder, self_check="off", lookahead=None).generate(PROMPTS, greedy(1))
    )
    assert errors.max() < 0.25
    if "static" in kind and target.dtype == "float32":  # its dynamic scale divides by 127.5, and ours by 127
        assert errors.median() < target.tolerance


@pytest.mark.parametrize("kind", WEIGHT_ONLY)
def test_ranks_get_the_exporters_weights_where_groups_straddle_them(exported, kind):
    folder, model = exported(kind)
    mlp = model.model.layers[1].mlp
    for index in range(4):
        stored = StoredModel(ModelSource(folder), Rank(index, 4))
        matrices = stored.layout.layer(1).matrices
        down, up = (read_weight(stored.shards, matrices[role].parts[-1]) for role in ("down", "gate_up"))
        torch.testing.assert_close(down.dequantized(), mlp.down_proj.weight.chunk(4, 1)[index])
        torch.testing.assert_close(up.dequantized(), mlp.up_proj.weight.chunk(4)[index])


def test_two_ranks_run_scattered_groups(exported):
    folder, model = exported("gptq desc_act")
    with LLM(folder, backend="cpu", tensor_parallel_size=2) as llm:
        assert errors_against(model, llm.generate(PROMPTS, greedy(3))).max() < 1e-4


@pytest.mark.parametrize(("kind", "family"), [("awq", "qwen3_moe"), ("gptq desc_act", "qwen3_5_moe_text")])
def test_the_same_bits_alone_in_a_batch_with_drafts_and_from_a_cached_prefix(exported, kind, family):
    folder, options = exported(kind, family)[0], {"backend": "cpu", "dtype": "bfloat16"}
    prompts = [{"prompt_token_ids": random_prompt(14 + i, i)["prompt_token_ids"] * 10} for i in range(3)]
    params = greedy(30, repetition_penalty=0.3)
    busy = LLM(folder, threads=3, max_num_batched_tokens=48, lookahead=LookaheadConfig(2, 3, 2), **options)
    plain = LLM(folder, threads=1, enforce_eager=True, enable_prefix_caching=False, **options)
    expected = one_by_one(plain, prompts, params)
    for _ in range(2):
        assert_same_bits(results := busy.generate(prompts, params), expected)
    assert accepted(results) > 0 and any(result.num_cached_tokens for result in results)


@pytest.mark.parametrize("kind", ["awq", "gptq desc_act", "fp8"])
def test_compare_raises_no_alarm(exported, target, kind):
    compare_on(target, exported(kind)[0], reference="auto", dtype="bfloat16").assert_passed()


def test_compare_finds_a_kernel_that_ignores_the_zeros(exported, monkeypatch):
    from dataclasses import replace

    monkeypatch.setattr(
        "ascend_llm.backends.cpu.packing._in_four_bits", lambda each: replace(each, zero=None)
    )
    report = compare(exported("awq")[0], backend="cpu", dtype="bfloat16", token_ids=list(range(20)))
    assert report.first_divergence == "layers.0.attn.q"


def test_plan_and_bench_count_packed_weights_from_the_config_alone(exported, cli, tmp_path):  # noqa: F811
    folder, report = exported("compressed int4")[0], tmp_path / "report.json"
    shutil.copy(folder / "config.json", tmp_path)
    assert cli("plan", tmp_path, "--device", "cpu", "--bandwidth-gb-s", 1, "--json", report)[0] == 0
    stored_bytes = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    planned = json.loads(report.read_text())
    assert planned["quantization"] == "W4A16"
    assert planned["splits"][0]["weight_bytes"] == pytest.approx(stored_bytes, rel=0.06)  # float32 scales
    llm = LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    assert llm.generate(PROMPTS[0], greedy(2))[0].outputs[0].logits.isfinite().all()


FLOAT_GROUP = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4}}}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes quantisation is not supported"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ with version gemv"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down": {"bits": 8}}}, "other settings for"),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "bad pattern"),
        ({"quant_method": "fp8"}, "FP8 without a weight_block_size"),
        ({"quant_method": "compressed-tensors", "config_groups": FLOAT_GROUP}, "weights with type float"),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
    ],
)
def test_other_variants_are_refused_by_name_before_any_weights(exported, tmp_path, declared, message):
    shutil.copy(exported("awq")[0] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=declared)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("kind", "tensor", "value", "message"),
    [
        ("gptq", "qzeros", -0x77777778, 'Check "sym" and "checkpoint_format"'),
        ("gptq desc_act", "g_idx", 2, "names a group outside"),
        ("awq", "scales", torch.nan, "not finite"),
        ("fp8", "weight_scale_inv", torch.inf, "not finite"),
    ],
)
def test_tensors_that_would_run_wrongly_are_refused(exported, tmp_path, kind, tensor, value, message):
    path, name = (
        shutil.copytree(exported(kind)[0], tmp_path / "model") / "model.safetensors",
        f"{QUERY}.{tensor}",
    )
    rewrite(path, {name: torch.full_like(load_file(path)[name], value)})
    with pytest.raises(CheckpointError, match=message):
        LLM(path.parent)
