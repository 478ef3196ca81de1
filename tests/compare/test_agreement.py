"""Sound backends pass, against every kind of reference."""

import sys

import pytest
import torch

from ascend_llm import InvalidInputError
from ascend_llm.compare import compare, trace
from ascend_llm.compare.run import hugging_face
from ascend_llm.models.rope import Rope
from tests.compare.models import (
    CPU,
    REFERENCE,
    TOKENS,
    compare_on,
    copy,
    edit_weight,
    shard_map,
    taps_of,
    with_near_ties,
)
from tests.conftest import SMOLLM
from tests.models.alibaba import write_qwen1
from tests.tiny import random_prompt, write_tiny


@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 1), ("bfloat16", 140), ("float16", 20)])
def test_rounding_raises_no_alarm(target, model, dtype, length):
    tokens = random_prompt(length)["prompt_token_ids"]
    report = compare_on(target, model, token_ids=tokens, dtype=dtype)
    report.assert_passed()
    assert report.to_dict()["phases"] == {"prefill": length, "decode": 1, "tree": 7, "accepted": 2}
    assert taps_of(report)["logits"]["accumulated"]["relative_l2"] > 0


@pytest.mark.parametrize(
    ("family", "overrides", "taps"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}, 45),
        ("granitemoe", {}, 48),
        ("llama", {"mlp_bias": True, "attention_bias": True}, 34),
        ("qwen2", {}, 34),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, 38),
        ("qwen3_5_text", {}, 75),
        ("qwen3_next", {"mlp_only_layers": [0]}, 99),
    ],
)
def test_every_tap_agrees_with_transformers(tmp_path, family, overrides, taps):
    write_tiny(tmp_path, family, **overrides)
    report = compare_on(CPU, tmp_path, reference="transformers", dtype="float32")
    report.assert_passed()
    assert [tap["verdict"] for tap in taps_of(report).values()] == ["ok"] * taps


def test_a_routers_outputs_may_come_in_reverse(tmp_path, monkeypatch):
    """Hooks lie between `forward` and `__call__`, so they alone see the other order."""
    router = type(write_tiny(tmp_path, "granitemoe").model.layers[0].block_sparse_moe.router)
    for name in ("forward", "__call__"):
        right = getattr(router, name)
        monkeypatch.setattr(router, name, lambda *arguments, right=right: right(*arguments)[::-1])
    report = compare_on(CPU, tmp_path, reference="transformers", dtype="float32")
    assert [tap["verdict"] for tap in taps_of(report).values()] == ["ok"] * 48


def test_qwen1_falls_back_to_our_reference_and_agrees_past_its_training_length(tmp_path):
    write_qwen1(tmp_path)  # trained on 16 positions
    report = compare(tmp_path, token_ids=random_prompt(40)["prompt_token_ids"], dtype="bfloat16")
    report.assert_passed()
    assert "transformers has no code of its own for qwen" in str(report)


def test_transformers_finds_a_mistake_that_our_backends_share(model, monkeypatch):
    cos_sin = Rope.cos_sin
    monkeypatch.setattr(Rope, "cos_sin", lambda rope, positions: cos_sin(rope, [2 * p for p in positions]))
    assert compare(model, token_ids=TOKENS, reference="reference", layer=1).passed
    report = compare(model, token_ids=TOKENS, reference="transformers", layer=1)
    assert report.first_divergence == "layers.1.attn.q_rope"


def test_tolerances_follow_the_dtype(model):
    def rounding(dtype):
        report = compare(model, token_ids=TOKENS, layer=0, dtype=dtype)
        return taps_of(report)["layers.0.attn.out"]["isolated_rounding"]

    # float16 has three more bits than bfloat16.
    assert rounding("bfloat16") / rounding("float16") == pytest.approx(8, rel=0.2)
    assert rounding("float32") < 1e-5


def test_near_ties_are_counted_and_replayed(model, tmp_path):
    model = with_near_ties(model, tmp_path)
    report = compare_on(REFERENCE, model)
    report.assert_passed()
    assert report.to_dict()["routing"][0]["near_ties"] > 3
    assert taps_of(report)["layers.1.output"]["accumulated"]["relative_l2"] < 0.02  # a flip would give 0.2


def test_logit_metrics_equal_those_of_the_two_models(tmp_path):
    first, second = (write_tiny(tmp_path / str(seed), "llama", seed=seed) for seed in (0, 1))
    recorded = trace(tmp_path / "1", tmp_path / "trace", token_ids=TOKENS)
    report = compare(tmp_path / "0", reference=recorded).to_dict()
    with torch.no_grad():
        got, expected = (model(torch.tensor([TOKENS])).logits[0] for model in (first, second))
    logits, tap = report["logits"], report["taps"][-1]["accumulated"]
    assert tap["by_phase"]["prefill"] == pytest.approx(
        float((got - expected).norm() / expected.norm()), rel=1e-4
    )
    assert logits["first_differing_token"] == 0
    assert (logits["predicted"], logits["expected"]) == (got[0].argmax(), expected[0].argmax())


def test_one_layer_needs_only_its_own_shards(model, tmp_path):
    whole = taps_of(compare(model, token_ids=TOKENS, reference="reference"))["layers.1.attn.q"]
    alone = taps_of(compare(model, token_ids=TOKENS, layer=1))["layers.1.attn.q"]
    assert alone["isolated"]["first_expected"] == pytest.approx(whole["isolated"]["first_expected"], abs=1e-5)

    model = copy(model, tmp_path)
    files = shard_map(model)
    others = set(files.values()) - {file for name, file in files.items() if ".layers.1." in name}
    for spoil in (lambda path: path.write_bytes(b"cut short"), lambda path: path.unlink()):
        for name in others:
            spoil(model / name)
        report = compare(model, token_ids=TOKENS, layer=1)
        report.assert_passed()
        assert {tap["layer"] for tap in taps_of(report).values()} == {1}
        assert "seeded noise" in str(report)
    with pytest.raises(InvalidInputError, match="is missing"):
        compare(model, token_ids=TOKENS, layer=0)


def test_without_transformers_our_reference_is_the_default(model, monkeypatch):
    monkeypatch.setattr(hugging_face, "_version", lambda: None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    report = compare(model, "Hi")
    assert report.passed and report.to_dict()["reference"] == "our reference backend, float32"
    with pytest.raises(InvalidInputError, match=r"not installed.*--reference reference"):
        compare(model, "Hi", reference="transformers")


@pytest.mark.parametrize(
    ("family", "too_old", "oldest"), [("qwen3_moe", "5.5.4", "5.6"), ("granitemoe", "5.8.0", "5.13")]
)
def test_a_release_with_another_router_is_not_the_reference(tmp_path, monkeypatch, family, too_old, oldest):
    write_tiny(tmp_path, family)
    monkeypatch.setattr(hugging_face, "_version", lambda: too_old)
    with pytest.raises(InvalidInputError, match=f"transformers {oldest} or later is not installed"):
        compare(tmp_path, "Hi", reference="transformers")
    monkeypatch.setattr(hugging_face, "_version", lambda: f"{oldest}.0.dev0")
    assert compare(tmp_path, "Hi").to_dict()["reference"] == f"transformers {oldest}.0.dev0, float32"


def test_a_float16_overflow_is_named(model, tmp_path):
    model = copy(model, tmp_path)
    edit_weight(model, "model.layers.0.self_attn.o_proj.weight", lambda weight: weight * 1e5)
    report = compare(model, token_ids=TOKENS, reference="reference", backend="reference", dtype="float16")
    assert report.first_divergence == "layers.0.attn.out"
    assert "use bfloat16" in report.cause


@pytest.mark.real_model
def test_a_real_model_raises_no_alarm_in_bfloat16():
    """scripts/benchmark_compare.py --false-alarms runs 20 prompts on both real models."""
    report = compare(
        SMOLLM, "the the the 昇腾", reference="transformers", backend="reference", dtype="bfloat16"
    )
    report.assert_passed()
    assert len(taps_of(report)) == 30 * 15 + 4
