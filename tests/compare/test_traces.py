import json

import pytest
import torch
from safetensors.torch import load_file

from ascend_llm import DeviceError, InvalidInputError
from ascend_llm.compare import compare, trace
from tests.compare.models import TOKENS, compare_on, copy, edit_tensor, edit_weight, faults_of, taps_of
from tests.compare.test_faults import FAULTS, plant_named
from tests.tiny import edit_json, write_tiny


def test_a_trace_holds_the_models_values_and_says_what_it_is(tiny_moe, tmp_path):
    folder, hugging_face = tiny_moe
    out = trace(folder, tmp_path / "new" / "trace", token_ids=TOKENS, backend="cpu")
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["version"], manifest["token_ids"], manifest["dtype"]) == (1, TOKENS, "float32")
    assert manifest["model"] == str(folder) and manifest["versions"]["torch"] == torch.__version__
    logits, extra = load_file(out / "head.safetensors")["logits"], manifest["extra_token_ids"]
    # The prompt, the decoded token, the tree's second branch, and the tokens that continue it.
    path = [0, 1, 3, 5, 8, 9]
    with torch.no_grad():
        expected = hugging_face(torch.tensor([TOKENS + [extra[i] for i in path]])).logits[0]
    rows = [*range(len(TOKENS)), *(len(TOKENS) + i for i in path)]
    torch.testing.assert_close(logits[rows], expected, atol=1e-4, rtol=0)


def test_a_trace_is_the_reference_of_another_backend(target, model, recorded):
    compare_on(target, model, reference=recorded, token_ids=None).assert_passed()


def test_one_layer_of_a_whole_trace_can_be_compared(model, recorded):
    report = compare(model, reference=recorded, layer=1)
    assert report.passed and {tap["layer"] for tap in taps_of(report).values()} == {1}


def test_two_traces_need_no_model(target, model, recorded, tmp_path):
    model = copy(model, tmp_path)
    other = trace(
        model,
        tmp_path / "other",
        token_ids=TOKENS,
        backend=target.name,
        device=target.device,
        dtype="float16",
    )
    model.rename(tmp_path / "gone")
    report = compare(other, reference=recorded)
    report.assert_passed()
    assert (
        taps_of(report)["logits"]["accumulated"]["relative_l2"] > 0
        and not taps_of(report)["logits"]["isolated"]
    )


def test_a_trace_of_one_layer_is_a_reference_for_that_layer_only(model, recorded, tmp_path):
    one = trace(model, tmp_path / "one", token_ids=TOKENS, layer=1)
    assert sorted(path.name for path in one.iterdir()) == ["layers.1.safetensors", "manifest.json"]
    assert compare(model, reference=one).passed and compare(one, reference=one).passed
    with pytest.raises(InvalidInputError, match="holds only layer 1"):
        compare(model, reference=one, layer=0)
    with pytest.raises(InvalidInputError, match="same --layer"):
        compare(one, reference=recorded)


def test_other_weights_in_the_same_shapes_are_located(model, recorded, tmp_path):
    other = copy(model, tmp_path)
    edit_weight(other, "model.layers.1.self_attn.v_proj.weight", lambda weight: weight.flip(0))
    report = compare(other, reference=recorded)
    assert faults_of(report) == ["layers.1.attn.v"] and "other weights" in report.cause
    between = compare(trace(other, tmp_path / "other", token_ids=TOKENS), reference=recorded)
    assert faults_of(between) == ["layers.1.attn.v"]


@pytest.mark.parametrize("name", ["slot-major index", "no renormalising", "one NaN", "leaking tree mask"])
def test_a_fault_recorded_on_one_machine_is_located_on_another(
    model, recorded, tmp_path, plant, monkeypatch, name
):
    plant_named(plant, name)
    faulty = trace(model, tmp_path / "faulty", token_ids=TOKENS, backend="reference")
    monkeypatch.undo()
    assert compare(faulty, reference=recorded).first_divergence == f"layers.1.{FAULTS[name][2]}"
    assert compare(model, reference=faulty).first_divergence == f"layers.1.{FAULTS[name][2]}"


def test_near_ties_between_two_traces_are_no_fault(model, tmp_path):
    model = copy(model, tmp_path)
    edit_weight(model, "model.layers.0.mlp.gate.weight", lambda router: router[:1] + router / 50)
    narrow, wide = (
        trace(model, tmp_path / dtype, token_ids=TOKENS, backend="reference", dtype=dtype)
        for dtype in ("bfloat16", "float32")
    )
    for layer in (None, 1):
        report = compare(narrow, reference=wide, layer=layer)
        report.assert_passed()
        assert "took other experts" in str(report)


def test_a_trace_of_other_shapes_is_refused_with_the_file_and_both_shapes(recorded, tiny_moe, tmp_path):
    message = r"embed\.safetensors has shape \[23, 128\], but .* has \[23, 96\]"
    with pytest.raises(InvalidInputError, match=message):
        compare(tiny_moe[0], reference=recorded)
    with pytest.raises(InvalidInputError, match=message):
        compare(trace(tiny_moe[0], tmp_path / "small", token_ids=TOKENS), reference=recorded)
    write_tiny(tmp_path / "deep", num_hidden_layers=3)
    with pytest.raises(InvalidInputError, match="num_layers 2, not 3"):
        compare(tmp_path / "deep", reference=tmp_path / "small")


def edit_manifest(**changes):
    return lambda folder: edit_json(folder / "manifest.json", **changes)


def edit_tap(name, change):
    return lambda folder: edit_tensor(folder / "layers.1.safetensors", name, change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(version=2), "has version 2"),
        (edit_manifest(format="other"), "not a trace's manifest"),
        (edit_manifest(token_ids=[]), "token_ids cannot be"),
        (edit_manifest(dtype="int8"), "dtype cannot be"),
        (edit_manifest(sizes={}), "is missing"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "manifest.json").unlink(), "nothing to compare"),
        (lambda folder: (folder / "head.safetensors").unlink(), "head.safetensors is missing"),
        (lambda folder: (folder / "head.safetensors").write_bytes(b"\x80\x04."), "damaged"),
        (lambda folder: (folder / "embed.safetensors").replace(folder / "head.safetensors"), "missing"),
        (edit_tap("layers.1.moe.out", lambda x: x[:, :64]), r"layers.1.safetensors is BF16 \[23, 64\]"),
        (edit_tap("layers.1.moe.topk_idx", lambda ids: ids + 99), "ids from 0 to 15"),
    ],
)
def test_a_damaged_trace_is_refused(model, recorded, tmp_path, damage, message):
    damaged = copy(recorded, tmp_path)
    damage(damaged)
    for tested in (model, recorded):
        with pytest.raises(InvalidInputError, match=message):
            compare(tested, reference=damaged)


def test_a_trace_that_vanishes_as_it_is_opened(recorded, tmp_path, files_vanish_when_mapped):
    with pytest.raises(InvalidInputError, match=r"safetensors is unreadable .*No such file"):
        compare(recorded, reference=copy(recorded, tmp_path))


def test_a_manifest_must_fit_its_tensors(model, recorded, tmp_path):
    damaged = copy(recorded, tmp_path)
    edit_manifest(token_ids=[1, 2])(damaged)
    with pytest.raises(InvalidInputError, match=r"is BF16 \[23, 128\], but manifest.json .* \[12, 128\]"):
        compare(model, reference=damaged)


def test_a_trace_cannot_grant_itself_an_endless_tolerance(recorded, tmp_path):
    damaged = copy(recorded, tmp_path)
    edit_tap("rounding.layers.1.moe.out", lambda errors: errors * torch.inf)(damaged)
    with pytest.raises(InvalidInputError, match="rounding errors"):
        compare(damaged, reference=recorded)


def test_a_trace_is_bound_to_its_tokens(model, recorded, tmp_path):
    with pytest.raises(InvalidInputError, match="other tokens"):
        compare(model, token_ids=[1, 2], reference=recorded)
    with pytest.raises(InvalidInputError, match="other tokens"):
        compare(trace(model, tmp_path / "short", token_ids=[1, 2]), reference=recorded)


def test_a_trace_appears_whole_or_not_at_all(model, tmp_path, plant):
    plant_named(plant, "an operator raises")
    with pytest.raises(DeviceError, match=r"layers\.1\.moe\.act raised"):
        trace(model, tmp_path / "trace", token_ids=TOKENS)
    assert not list(tmp_path.iterdir())


def test_a_trace_replaces_nothing(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt" / "inside"):
        with pytest.raises(InvalidInputError, match=r"not an empty folder|Cannot write"):
            trace(model, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
