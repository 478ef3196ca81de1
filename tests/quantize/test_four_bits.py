"""The 4-bit schemes: what they write is read by others, and is nearer to the model than plain rounding."""

import json

import pytest
import torch
import transformers

from ascend_llm import InvalidInputError
from ascend_llm.backends.grouped import W4A16, GroupedWeight
from ascend_llm.quantize import quantize
from ascend_llm.quantize.four_bits import round_calibrated, round_to_nearest
from tests.exporters import EXPERTS, SIZES, compressed_tensors, with_named_experts
from tests.quantize.models import description_of, error_between, logits_of, plant_outliers, tensors_of
from tests.steady import write_steady
from tests.tiny import random_prompt, write_tiny

ROUNDING = 0.45  # a product with random 4-bit weights is about 10% off, and the logits come after eight


@pytest.fixture
def run(text, tmp_path):
    def quantized(family, scheme, sizes=SIZES, outliers=False, **options):
        source, out = tmp_path / "source", tmp_path / "out"
        (write_steady if "_moe" in family else write_tiny)(source, family, **sizes)
        if outliers:
            plant_outliers(source)
        report = quantize(source, out, scheme=scheme, calibration=text, threads=1, **options)
        assert 0.02 < error_between(logits_of(source), logits_of(out)) < ROUNDING
        return out, report

    return quantized


def test_calibration_beats_plain_rounding_on_inputs_that_it_has_not_seen():
    weight, mixing = torch.randn(32, 128), torch.randn(16, 128)
    seen, unseen = torch.randn(2, 512, 16) @ mixing + 0.3 * torch.randn(2, 512, 128)
    values, scales = round_calibrated(weight[None].clone(), [seen], "down", 64, torch.bfloat16)
    calibrated, plain = (
        GroupedWeight(W4A16, values[0], scales[0]),
        round_to_nearest(weight, "down", W4A16, 64),
    )
    errors = [(unseen @ (each.dequantized() - weight).T).norm() for each in (calibrated, plain)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("scheme", ["w4a16", "w4a8"])
@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
def test_outliers_are_survived(run, family, scheme):
    _, report = run(family, scheme, outliers=True, quantize_head=True)
    assert any(group.type.startswith(scheme.upper()) for group in report.groups)


def test_a_hybrid_model_with_sizes_that_groups_do_not_divide(run):
    _, report = run("qwen3_5_moe_text", "w4a16", {"num_experts": 4})
    assert {group.type for group in report.groups} == {"W4A16", "W8A8_DYNAMIC"}


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_compressed_tensors_reads_w4a16_as_we_do(run, family):
    sizes = SIZES | (EXPERTS if "moe" in family else {})
    out, _ = run(family, "w4a16", sizes, keep_float=["layers.0.qkv"], float_budget=0)
    library, config = compressed_tensors(), transformers.AutoConfig.from_pretrained(out)
    declared = library.QuantizationConfig.model_validate(vars(config).pop("quantization_config"))
    model = with_named_experts(transformers.AutoModelForCausalLM.from_config(config).eval())
    library.quantization.apply_quantization_config(model, declared, show_progress=False)
    compressor = library.ModelCompressor(declared)
    compressor.compress_model(model)
    model.load_state_dict(tensors_of(out))
    compressor.decompress_model(model)
    with torch.no_grad():
        theirs = model(torch.tensor([random_prompt(96)["prompt_token_ids"]])).logits[0]
    assert (theirs - logits_of(out)).abs().max() < 1e-4


def test_w4a8_gives_experts_modelslims_tensors_and_the_rest_int8(run):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4, "num_hidden_layers": 1}
    out, report = run("qwen3_moe", "w4a8", sizes)
    types, tensors, down = description_of(out), tensors_of(out), "model.layers.0.mlp.experts.1.down_proj"
    assert (types["group_size"], types[f"{down}.weight"]) == (256, "W4A8_DYNAMIC")
    assert types["model.layers.0.self_attn.q_proj.weight"] == "W8A8_DYNAMIC"
    packed = tensors[f"{down}.weight"]
    values = torch.stack([packed << 4 >> 4, packed >> 4], 1).flatten(0, 1)
    weight = values * tensors[f"{down}.weight_scale"] * tensors[f"{down}.weight_scale_second"]
    torch.testing.assert_close(tensors[f"{down}.scale_bias"], 8 * weight.view(256, 16, 16).sum(2))
    assert json.loads((out / "quantization_report.json").read_text())["recipe"]["scheme"] == "w4a8"
    assert report.quality.kl_divergence > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "w3a16"}, "scheme must be one of"),
        ({"group_size": 32}, "w8a8 has no groups"),
        ({"scheme": "w4a16", "group_size": 48}, "a multiple of 32"),
        ({"scheme": "w4a16", "group_size": 64}, "divide the hidden size, 96"),
    ],
)
def test_bad_options_leave_nothing(dense, tmp_path, options, message):
    with pytest.raises(InvalidInputError, match=message):
        quantize(dense, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
