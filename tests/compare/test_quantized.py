"""Whether a backend computes a W8A8 model rightly."""

import dataclasses

import pytest
import torch

from ascend_llm import InvalidInputError
from ascend_llm.backends import w8a8 as quantized
from ascend_llm.backends.w8a8 import Int8Weight, StaticInput
from ascend_llm.compare import compare, trace
from ascend_llm.compare.run import w8a8 as of_the_reference
from tests.compare.models import CPU, REFERENCE, TOKENS, blamed, compare_on, faults_of, taps_of
from tests.compare.test_faults import swap_experts
from tests.quantized import DYNAMIC, FLOAT, STATIC, everywhere, usual, write_quantized
from tests.tiny import write_tiny


def mixed(name):
    """Unlike q, k and v, experts that must be widened, static ones, and an int8 head."""
    kinds = {"k_proj": FLOAT, "v_proj": DYNAMIC, "experts.3.up_proj": FLOAT, "lm_head": DYNAMIC}
    return next((kind for end, kind in kinds.items() if name.endswith(end)), everywhere(STATIC)(name))


KINDS = {"deployed": usual, "dynamic": everywhere(DYNAMIC), "mixed": mixed}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One layer each, with biases."""
    folders = {name: tmp_path_factory.mktemp(name) for name in KINDS}
    for name, folder in folders.items():
        write_quantized(folder, KINDS[name], biases=True, num_hidden_layers=1, num_experts=6)
    return folders


@pytest.mark.parametrize(
    ("kind", "dtype"), [("deployed", "float16"), ("dynamic", "bfloat16"), ("mixed", "bfloat16")]
)
def test_a_sound_backend_raises_no_alarm(target, models, kind, dtype):
    report = compare_on(target, models[kind], reference="auto", dtype=dtype)
    report.assert_passed()
    (moe,) = report.to_dict()["moe"]
    assert moe["plain_expert_error"] < 0.03
    assert [stack["bit_mismatches"] for stack in moe["stacks"].values()] == [0, 0]
    assert moe["stacks"]["moe.down"]["stored_bytes"] == 6 * 48 * 96


def test_transformers_is_refused_as_the_reference(models):
    with pytest.raises(InvalidInputError, match=r"cannot run quantised.*--reference reference"):
        compare(models["dynamic"], reference="transformers")


def test_ties_that_round_the_other_way_are_no_fault_even_in_float32(models, monkeypatch):
    """Inputs on a coarse grid make ties common, and the tested side's quotient is a last bit smaller."""
    right, flips = quantized.quantize_rows, []

    def coarse(x):
        step = x.abs().amax(-1, keepdim=True).log2().ceil().exp2() / 8
        return (x / step).round() * step

    def a_bit_smaller(x, static=None):
        values, scale = right(coarse(x), static)
        other = (coarse(x) / scale * (1 - 2**-22)).round()
        flips.append(int((other != values).sum()))
        return other, scale

    unrounded = of_the_reference.unrounded
    monkeypatch.setattr(of_the_reference, "quantize_rows", lambda x, static: right(coarse(x), static))
    monkeypatch.setattr(of_the_reference, "unrounded", lambda x, *others: unrounded(coarse(x), *others))
    monkeypatch.setattr(quantized, "quantize_rows", a_bit_smaller)
    report = compare_on(REFERENCE, models["dynamic"], dtype="float32", layer=0)
    query = taps_of(report)["layers.0.attn.q"]
    assert sum(flips) > 0 and query["isolated"]["relative_l2"] > 1e-3 and query["verdict"] == "ok"


def changed(parts, change):
    return [dataclasses.replace(p, **change(p)) if isinstance(p, Int8Weight) else p for p in parts]


def in_output(change):
    """The attention's output projection alone has 256 inputs."""

    def fault(load, parts, bias=None):
        return load(changed(parts, change) if parts[0].shape[1] == 256 else parts, bias)

    return fault


def doubled_bias(load, parts, bias=None):
    return load(parts, None if bias is None else 2 * bias)


def swapped_scales(load, count, experts):
    experts = [list(parts) for parts in experts]
    if count > 1 and len(experts[0]) == 1:  # the down stack
        (first,), (second,) = experts[1], experts[4]
        experts[1] = [dataclasses.replace(first, scale=second.scale)]
        experts[4] = [dataclasses.replace(second, scale=first.scale)]
    return load(count, experts)


# name: the model, the operation, its fault, the stage to be named, and words of the likely cause
FAULTS = {
    "no scales": (
        "dynamic",
        "load_matrix",
        in_output(lambda part: {"scale": torch.ones_like(part.scale)}),
        "attn.out",
        "scales are not applied",
    ),
    "scales 3% too large": (
        "deployed",
        "load_matrix",
        in_output(lambda part: {"scale": 1.03 * part.scale}),
        "attn.out",
        "1.03 times",
    ),
    "scales out of order": (
        "deployed",
        "load_matrix",
        in_output(lambda part: {"scale": torch.cat([part.scale[:6], part.scale[6:].flip(0)])}),
        "attn.out",
        "a factor of its own",
    ),
    "no offset": (
        "deployed",
        "load_matrix",
        in_output(lambda part: {"static": StaticInput(part.static.scale, 0)}),
        "attn.out",
        "offset is ignored",
    ),
    "integer bias twice": (
        "deployed",
        "load_matrix",
        in_output(lambda part: {"integer_bias": 2 * part.integer_bias}),
        "attn.out",
        "(quant_bias) is added twice",
    ),
    "bias twice": ("dynamic", "load_matrix", doubled_bias, "attn.q", "q_proj.weight is added twice"),
    "no norm bias": (
        "dynamic",
        "rms_norm",
        lambda f, *arguments: f(*arguments[:3]),
        "attn_norm",
        "layernorm.bias is not added",
    ),
    "swapped scales": ("dynamic", "load_experts", swapped_scales, "moe.down", "scales of experts 1 and 4"),
    "swapped static scales": ("mixed", "load_experts", swapped_scales, "moe.down", "of experts 1 and 4"),
    "swapped experts": ("dynamic", "load_experts", swap_experts(2, 5), "moe.gate_up", "Experts 2 and 5"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_located_and_explained(models, plant, name):
    kind, operation, fault, stage, words = FAULTS[name]
    plant(operation, fault, layer=0)
    report = compare_on(CPU, models[kind], layer=0)
    assert report.first_divergence == f"layers.0.{stage}"
    assert words in report.cause


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_truncation_is_told_from_rounding(models, monkeypatch, dtype):
    def truncating(x, static=None):
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return (x.float() / scale).trunc(), scale

    monkeypatch.setattr(quantized, "quantize_rows", truncating)
    report = compare_on(REFERENCE, models["dynamic"], dtype=dtype)
    assert report.first_divergence == "layers.0.attn.q" and "truncated" in report.cause
    assert "truncated" in taps_of(report)["layers.0.moe.down"]["cause"]


def test_ranks_with_their_own_scales_raise_no_alarm(models, in_threads, tmp_path):
    model, options = models["dynamic"], {"token_ids": TOKENS, "dtype": "float32"}
    whole = trace(model, tmp_path / "whole", **options)
    split = trace(model, tmp_path / "split", tensor_parallel_size=2, **options)
    for report, is_split_alike in (
        (compare(model, tensor_parallel_size=2, **options), True),
        (compare(model, reference=whole, tensor_parallel_size=2, **options), False),
        (compare(model, reference=split, **options), False),
        (compare(split, reference=whole), False),
    ):
        report.assert_passed()
        summed = taps_of(report)["layers.0.attn.out"]
        assert ((summed["isolated"] or summed["accumulated"])["relative_l2"] < 1e-3) == is_split_alike


@pytest.mark.parametrize(("kind", "experts"), [("dynamic", True), ("mixed", False)])
def test_a_wrong_scale_names_its_rank(models, in_threads, kind, experts):
    def plant(backend):
        load, fault = backend.load_matrix, lambda part: {"scale": 1.1 * part.scale}
        backend.load_matrix = lambda parts, bias: load(
            changed(parts, fault) if parts[0].shape[1] == 128 else parts, bias
        )

    in_threads(plant)
    report = compare_on(CPU, models[kind], layer=0, tensor_parallel_size=2, enable_expert_parallel=experts)
    assert blamed(report) == {"layers.0.attn.out": [1]}


def test_a_float_trace_as_the_reference_points_to_the_loss_report(models, tmp_path):
    write_tiny(tmp_path / "float", num_hidden_layers=1, num_experts=6)
    recorded = trace(tmp_path / "float", tmp_path / "trace", token_ids=TOKENS, layer=0)
    report = compare(models["dynamic"], reference=recorded)
    assert faults_of(report) and "--float" in str(report)
