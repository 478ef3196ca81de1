"""The headerless folder, written here from transformers' own modules, as a C++ test's author would."""

import pytest
import torch
import transformers

from ascend_llm import InvalidInputError
from ascend_llm.compare import compare, trace
from tests.compare.models import TOKENS, compare_on, taps_of, with_near_ties
from tests.compare.test_faults import plant_named

OUTPUTS = {
    "xn": "ffn_norm",
    "topk_w": "moe.topk_w",
    "topk_idx": "moe.topk_idx",
    "out_flat": "moe.out",
    "final_out": "output",
}


@torch.no_grad()
def layer_arrays(model, x):
    layer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).model.layers[0]
    xn = layer.post_attention_layernorm(x)
    _, weights, ids = layer.mlp.gate(xn)
    out = layer.mlp(xn[None])[0]
    return {
        "x_in": x,
        "xn": xn,
        "topk_w": weights,
        "topk_idx": ids.int(),
        "out_flat": out,
        "final_out": x + out,
    }


@pytest.fixture(scope="module")
def arrays(model):
    return layer_arrays(model, torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).bfloat16())


def write(folder, arrays, names=OUTPUTS):
    folder.mkdir(exist_ok=True)
    for name in ("x_in", *names):
        arrays[name].view(torch.uint8).numpy().tofile(folder / f"{name}.bin")
    return folder


def test_a_whole_folder_passes_and_gives_its_length(target, model, arrays, tmp_path):
    report = compare_on(target, model, reference=write(tmp_path, arrays), token_ids=None)
    report.assert_passed()
    assert report.to_dict()["phases"] == {"prefill": 5}
    assert {f"layers.0.{stage}" for stage in OUTPUTS.values()} <= taps_of(report).keys()


@pytest.mark.parametrize("name", OUTPUTS)
def test_any_one_output_is_enough_and_is_really_compared(model, arrays, tmp_path, name):
    compare(model, reference=write(tmp_path, arrays, [name])).assert_passed()
    wrong = (arrays[name] + 1) % 16 if name == "topk_idx" else arrays[name].clone()
    if name != "topk_idx":
        wrong[3] *= 1.2
    report = compare(model, reference=write(tmp_path, arrays | {name: wrong}, [name]))
    assert report.first_divergence == f"layers.0.{OUTPUTS[name]}"


def test_experts_are_compared_as_sets(model, arrays, tmp_path):
    reordered = arrays | {name: arrays[name].flip(1) for name in ("topk_idx", "topk_w")}
    report = compare(model, reference=write(tmp_path, reordered))
    assert report.passed and report.to_dict()["routing"][0]["slot_mismatches"] == 10


def test_a_near_tie_is_recognised_without_the_ids(model, tmp_path):
    model = with_near_ties(model, tmp_path)
    folder = write(tmp_path / "raw", layer_arrays(model, torch.randn(24, 128).bfloat16()), ["final_out"])
    report = compare(model, reference=folder, dtype="float32")
    assert report.passed and report.to_dict()["routing"][0]["near_ties"] > 3


def test_a_large_residual_does_not_hide_the_branch(model, arrays, tmp_path, plant):
    folder = write(tmp_path, layer_arrays(model, 100 * arrays["x_in"]))
    plant_named(plant, "3% too large", layer=0)
    report = compare(model, reference=folder)
    assert report.first_divergence == "layers.0.moe.out"
    assert taps_of(report)["layers.0.output"]["accumulated"]["relative_l2"] < 5e-3


def test_a_written_folder_holds_what_transformers_computes(model, tmp_path):
    out = trace(model, tmp_path / "raw", token_ids=TOKENS, format="raw", backend="reference")

    def read(name):
        data = bytearray((out / f"{name}.bin").read_bytes())
        return torch.frombuffer(data, dtype=torch.int32 if name == "topk_idx" else torch.bfloat16)

    for name, expected in layer_arrays(model, read("x_in").view(len(TOKENS), 128)).items():
        # A few roundings of bfloat16, on values up to about 3.
        torch.testing.assert_close(read(name), expected.flatten(), atol=0.03, rtol=0.01)
    assert compare(model, reference=out).passed


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("x_in", 1000, r"x_in.bin has 1000 bytes.*\[S, 128\]"),
        ("x_in", 0, "x_in.bin has 0 bytes"),
        ("out_flat", 1024, r"out_flat.bin has 1024 bytes, which is bfloat16 \[4, 128\].*\[5, 128\]"),
        ("topk_idx", 120, r"topk_idx.bin has 120 bytes, which is int32 \[10, 3\].*\[5, 3\]"),
        ("topk_idx", 60, "distinct int32 ids"),
    ],
)
def test_a_wrong_file_is_refused(model, arrays, tmp_path, name, size, message):
    (write(tmp_path, arrays) / f"{name}.bin").write_bytes(bytes(size))
    with pytest.raises(InvalidInputError, match=message):
        compare(model, reference=tmp_path)


def test_comparing_nothing_is_refused(model, arrays, tmp_path):
    with pytest.raises(InvalidInputError, match="nothing to compare"):
        compare(model, reference=tmp_path)
    with pytest.raises(InvalidInputError, match="nothing to compare"):
        compare(model, reference=write(tmp_path, arrays, []))
    (write(tmp_path, arrays) / "x_in.bin").unlink()
    with pytest.raises(InvalidInputError, match="nothing to compare"):
        compare(model, reference=tmp_path)
