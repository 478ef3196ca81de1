"""What the quantiser writes computes what the float model does."""

import json
import math
import shutil

import pytest
import torch

from ascend_llm import LLM
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize import quantize, smoothing
from ascend_llm.quantize.sensitivity import Sensitivity, choose_float
from ascend_llm.quantize.smoothing import Smoothing, nudged_for_norm
from tests.models.alibaba import write_qwen1
from tests.quantize.models import (
    description_of,
    error_between,
    in_float32,
    logits_of,
    plant_outliers,
    rewrite,
    tensors_of,
    to_dtype,
)
from tests.tiny import edit_json, write_tiny

# A product of two int8 operands is about 1% off, and the logits come after eight of them.
ROUNDING = 0.08
FAMILIES = {
    "llama": (lambda f: write_tiny(f, "llama", mlp_bias=True, attention_bias=True), torch.float16),
    "qwen1": (write_qwen1, torch.bfloat16),
    "qwen2": (lambda f: write_tiny(f, "qwen2", tie_word_embeddings=True), torch.bfloat16),
    "qwen3": (lambda f: write_tiny(f, "qwen3"), torch.float32),
    "qwen3_moe": (lambda f: write_tiny(f, "qwen3_moe", mlp_only_layers=[0], num_experts=4), torch.float32),
    "granite": (lambda f: write_tiny(f, "granitemoe"), torch.bfloat16),
}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def run(text, tmp_path):
    def quantized(model, name="out", **options):
        return tmp_path / name, quantize(model, tmp_path / name, calibration=text, threads=1, **options)

    return quantized


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_survives_outliers_in_all_its_inputs(family, source, run):
    write, dtype = FAMILIES[family]
    write(source)
    plant_outliers(source)
    rewrite(source, to_dtype(dtype))  # the config goes on saying float32
    out, report = run(source, float_budget=0)
    assert 0 < error_between(logits_of(source), logits_of(out)) < ROUNDING
    assert all(group.type == "W8A8_DYNAMIC" and group.smoothing > 0 for group in report.groups)
    assert all(0 < group.error < 0.02 for group in report.groups)
    assert StoredModel(ModelSource(out)).dtype() == dtype


def test_those_outliers_ruin_a_model_that_is_not_smoothed(source, run, monkeypatch):
    write_tiny(source, "qwen2")
    plant_outliers(source)
    monkeypatch.setattr(smoothing, "STRENGTHS", (0.0,))
    out, report = run(source, float_budget=0)
    assert error_between(logits_of(source), logits_of(out)) > 5 * ROUNDING
    assert report.quality.top1_agreement < 0.5


def test_smoothing_folds_into_float_neighbours(source, run):
    write_tiny(source, "llama", mlp_bias=True, attention_bias=True)
    plant_outliers(source)
    out, _ = run(source, keep_float=["*.qkv", "*.gate_up"])
    assert error_between(logits_of(source), logits_of(out)) < ROUNDING
    value = "model.layers.0.self_attn.v_proj.weight"
    assert description_of(out)[value] == "FLOAT"
    assert tensors_of(out)[value].abs().max() < tensors_of(source)[value].abs().max() / 8


def test_a_model_kept_wholly_in_float_is_unchanged(source, run):
    write_tiny(source, "granitemoe")
    out, report = run(source, keep_float=["*"])
    assert torch.equal(logits_of(out), logits_of(source))
    assert (report.quality.kl_divergence, report.quality.top1_agreement) == (0, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_divided_norm_needs_no_rounding(dtype):
    norm = torch.cat([torch.randn(500), torch.tensor([0, 1e-7])]).to(dtype)
    divisors = nudged_for_norm(1 + 30 * torch.rand(1, 502), norm)
    written = (norm.float() / divisors).to(dtype)
    torch.testing.assert_close(written.float() * divisors, norm.float()[None], rtol=1e-6, atol=0)


def test_a_group_that_smoothing_cannot_help_stays_float_within_the_budget(source, run):
    def plant(tensors):
        """Two equal loud channels, whose large weights cancel: loud on both sides."""
        gate, up, down = (
            tensors[f"model.layers.1.mlp.{name}_proj.weight"] for name in ("gate", "up", "down")
        )
        gate[1], up[:2] = gate[0], 100 * up[0]
        down[:, 0], down[:, 1] = 100 * down[:, 0], -100 * down[:, 0]

    write_tiny(source, "qwen3")
    rewrite(source, plant)
    exact = logits_of(source)
    out, report = run(source, float_budget=0.2)
    assert report.recipe["kept_float"] == ["layers.1.down"]
    tight, _ = run(source, "tight", float_budget=0.03)  # the group is 4% of the layers
    assert description_of(tight)["model.layers.1.mlp.down_proj.weight"] == "W8A8_DYNAMIC"
    assert error_between(exact, logits_of(tight)) > 3 * error_between(exact, logits_of(out))


def test_float_goes_first_to_what_a_token_reads_least_of():
    none = Smoothing(0, torch.ones(1, 1))
    findings = [Sensitivity(f"usual {index}", 100, 100, none, 1) for index in range(8)]
    findings += [Sensitivity("attention", 100, 100, none, 50), Sensitivity("experts", 100, 25, none, 20)]
    assert choose_float(findings, 0.15, ()) == {"experts"}
    assert choose_float(findings, 1, ["usual 0"]) == {"experts", "attention", "usual 0"}


def test_the_budget_must_hold_both_products_of_the_experts():
    none = Smoothing(0, torch.ones(1, 1))
    findings = [Sensitivity(f"usual {index}", 100, 100, none, 1) for index in range(7)]
    findings += [Sensitivity("gate_up", 200, 20, none, 0, "0"), Sensitivity("down", 100, 10, none, 50, "0")]
    assert choose_float(findings, 0.2, ()) == set()
    assert choose_float(findings, 0.31, ()) == {"gate_up", "down"}


def test_an_experts_three_projections_have_one_type(source, run):
    write_tiny(source, "qwen3_moe", num_hidden_layers=2)
    out, report = run(source, keep_float=["layers.1.down"], float_budget=0)
    assert report.recipe["kept_float"] == ["layers.1.gate_up", "layers.1.down"]
    types = {
        (name.split(".")[2], kind)
        for name, kind in description_of(out).items()
        if ".experts." in name and name.endswith(".weight")
    }
    assert types == {("0", "W8A8_DYNAMIC"), ("1", "FLOAT")}


def test_experts_that_calibration_never_reached_are_quantised_soundly(source, run):
    write_tiny(source, "qwen3_moe", num_hidden_layers=1)
    # With equal logits, every token takes the same two of the sixteen.
    rewrite(source, lambda tensors: tensors.update({"model.layers.0.mlp.gate.weight": torch.zeros(16, 96)}))
    out, _ = run(source, float_budget=0)
    before, after, x = tensors_of(source), tensors_of(out), torch.randn(20, 96)

    def expert(tensors, read, index):
        normed = x * tensors["model.layers.0.post_attention_layernorm.weight"]
        gate, up, down = (
            read(f"model.layers.0.mlp.experts.{index}.{n}_proj") for n in ("gate", "up", "down")
        )
        return (torch.nn.functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T

    for index in range(16):
        exact = expert(before, lambda module: before[f"{module}.weight"], index)
        assert error_between(exact, expert(after, lambda module: in_float32(after, module), index)) < 0.02


def test_an_int8_head_lies_beside_a_tied_embedding(source, run):
    def plant(tensors):
        tensors["model.norm.weight"][3] *= 256
        tensors["model.embed_tokens.weight"][:, 3] /= 256
        tensors["model.embed_tokens.weight"][-1] = 0  # as padding rows are
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    write_tiny(source, "qwen2", tie_word_embeddings=True)
    rewrite(source, plant)
    out, _ = run(source, quantize_head=True)
    tensors = tensors_of(out)
    assert tensors["lm_head.weight"].dtype == torch.int8
    assert torch.equal(tensors["model.embed_tokens.weight"], tensors_of(source)["lm_head.weight"])
    assert error_between(logits_of(source), logits_of(out)) < ROUNDING


def test_the_report_is_of_the_written_model_on_text_that_chose_nothing(dense, run, text, tmp_path):
    out, report = run(dense)
    data = text.read_bytes()
    tokens = torch.tensor(list(data[768:1024]))  # the fourth sequence
    exact, ours = (LLM(f, threads=1).forward(tokens[None])[0, :-1].log_softmax(1) for f in (dense, out))
    losses = [torch.nn.functional.nll_loss(side, tokens[1:]).item() for side in (exact, ours)]
    divergence = torch.nn.functional.kl_div(ours, exact, log_target=True, reduction="batchmean").item()
    quality = report.quality
    assert [quality.float_perplexity, quality.perplexity] == pytest.approx(list(map(math.exp, losses)), 1e-5)
    assert quality.kl_divergence == pytest.approx(divergence, rel=1e-3)
    assert quality.top1_agreement == (exact.argmax(1) == ours.argmax(1)).double().mean().item()

    (tmp_path / "other.txt").write_bytes(data[:768] + data[768:1024].swapcase() + data[1024:])
    other = quantize(dense, tmp_path / "other", calibration=tmp_path / "other.txt", threads=1)
    assert other.quality != quality
    assert all(path.read_bytes() == (tmp_path / "other" / path.name).read_bytes() for path in out.glob("*s"))


def test_the_folder_is_in_modelslims_format(dense, source, run):
    shutil.copytree(dense, source, dirs_exist_ok=True)
    for name in ("LICENSE", "chat_template.jinja", "modeling_qwen.py", "pytorch_model.bin"):
        (source / name).write_text("text")
    edit_json(source / "generation_config.json", top_k=7)
    out, report = run(source)
    shards = [f"quant_model_weights-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    copied = ["LICENSE", "chat_template.jinja", "generation_config.json", "tokenizer.json"]
    copied += ["tokenizer_config.json"]
    listings = ["quant_model_description.json", "quant_model_weights.safetensors.index.json"]
    names = {*shards, *copied, *listings, "config.json", "quantization_report.json"}
    assert {path.name for path in out.iterdir()} == names
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in copied)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1

    tensors, description = tensors_of(out), description_of(out)
    index = json.loads((out / listings[1]).read_text())
    assert index["weight_map"].keys() == tensors.keys() == {name for name in description if "." in name}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert {key: value for key, value in description.items() if "." not in key} == {
        "version": "1.0.0",
        "model_quant_type": "W8A8_DYNAMIC",
        "group_size": 0,
        "metadata": {"ascend_llm": report.recipe},
        "optional": {},
    }
    key = "model.layers.1.self_attn.k_proj."
    own = {n.removeprefix(key): (description[n], t.dtype, t.shape) for n, t in tensors.items() if key in n}
    assert own == {
        "weight": ("W8A8_DYNAMIC", torch.int8, (128, 96)),
        "weight_scale": ("W8A8_DYNAMIC", torch.float32, (128, 1)),
        "weight_offset": ("W8A8_DYNAMIC", torch.float32, (128, 1)),
        "bias": ("FLOAT", torch.float32, (128,)),
    }
    assert {description[f"{name}.weight"] for name in ("lm_head", "model.norm")} == {"FLOAT"}
