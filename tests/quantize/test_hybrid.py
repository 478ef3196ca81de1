"""Hybrid models have norms that add 1, several readers of one norm, and rows that are stored interleaved."""

import json

import pytest
import torch

from ascend_llm import LLM, LookaheadConfig
from ascend_llm.compare import compare
from ascend_llm.quantize import quantize
from tests.engine.checks import assert_same_bits, greedy, one_by_one
from tests.engine.test_lookahead import LOOPING, accepted
from tests.quantize.models import description_of, error_between, logits_of, rewrite, tensors_of, to_dtype
from tests.steady import write_steady
from tests.tiny import random_prompt, wrap_in_vision_model, write_tiny

LOUD = 32
ROUNDING = 0.1  # a product of two int8 operands is about 1% off, and the logits come after sixteen of them
READERS = ("in_proj", "q_proj.w", "k_proj.w", "v_proj.w", "gate_proj", "up_proj", "gate.weight")


def plant_outliers(tensors):
    """A channel of each layer's two inputs, and of the recurrence's output, grows. No result changes."""
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[20] = (tensor[20] + 1) * LOUD - 1
        elif name.endswith("linear_attn.norm.weight"):
            tensor[3] *= LOUD
        elif name.endswith("out_proj.weight"):
            tensor[:, 3::40] /= LOUD
        elif any(reader in name for reader in READERS):
            tensor[..., 20] /= LOUD


def write_published(folder):
    write_steady(folder, "qwen3_5_moe_text").save_pretrained(folder, save_original_format=False)
    wrap_in_vision_model(folder)


FAMILIES = {
    "dense": lambda folder: write_tiny(folder, "qwen3_5_text", attention_bias=True),
    "published moe": write_published,
    "next": lambda folder: write_steady(folder, "qwen3_next"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def quantized(request, tmp_path_factory, text):
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("out") / "model"
    FAMILIES[request.param](source)
    rewrite(source, plant_outliers)
    rewrite(source, to_dtype(torch.bfloat16))
    return source, out, quantize(source, out, calibration=text, threads=1, float_budget=0)


def test_the_model_survives_outliers(quantized):
    source, out, report = quantized
    assert 0 < error_between(logits_of(source), logits_of(out)) < ROUNDING
    assert all(group.type == "W8A8_DYNAMIC" and 0 < group.error < 0.03 for group in report.groups)
    assert all(group.smoothing > 0 for group in report.groups if "delta" in group.name)


def test_what_we_do_not_run_or_round_is_copied(quantized):
    source, out, _ = quantized
    before, after, types = tensors_of(source), tensors_of(out), description_of(out)
    for name in before:
        if any(part in name for part in ("visual", "mtp.", "conv1d", "A_log", "dt_bias")):
            assert torch.equal(before[name], after[name]) and types[name] == "FLOAT"
    config = json.loads((out / "config.json").read_text())
    assert config.get("text_config", config)["dtype"] == "bfloat16"


def test_it_has_the_same_bits_with_drafts_and_prefixes_and_passes_compare(quantized):
    llm = LLM(quantized[1], backend="cpu", threads=1, lookahead=LookaheadConfig(3, 4, 3))
    prompts, params = [random_prompt(40), random_prompt(50), random_prompt(3)], greedy(30, **LOOPING)
    expected, results = one_by_one(llm, prompts, params), llm.generate(prompts, params)
    assert accepted(results) and results[0].num_cached_tokens == 32
    assert_same_bits(results, expected)
    report = compare(quantized[1], backend="cpu", token_ids=list(range(20)), float_model=quantized[0])
    report.assert_passed()
    loss = report.to_dict()["loss"]
    assert loss["relation"] == "same" and all(0 < layer["isolated"] < ROUNDING for layer in loss["layers"])
