"""What a W8A8 model loses against its float one."""

import json

import pytest
import torch
from safetensors.torch import load, save_file

from ascend_llm import InvalidInputError
from ascend_llm.compare import compare
from tests.compare.models import TOKENS, Page, copy
from tests.quantized import DYNAMIC, FLOAT, STATIC, write_quantized
from tests.tiny import edit_json, write_tiny

WEIGHTS = "quant_model_weights.safetensors"
SIZES = {"num_hidden_layers": 3, "num_experts": 4, "mlp_only_layers": [0, 1]}


def kind_of(name):
    if name.endswith("mlp.gate") or "layers.2.self_attn" in name:
        return FLOAT
    return STATIC if name.endswith("q_proj") else DYNAMIC


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The quantised and the float folder, and the transformers model of each."""
    folders = tmp_path_factory.mktemp("quantized"), tmp_path_factory.mktemp("float")
    return (
        *folders,
        write_quantized(folders[0], kind_of, "qwen3_moe", **SIZES),
        write_tiny(folders[1], **SIZES),
    )


@pytest.fixture(scope="module")
def loss(pair):
    return loss_of(*pair[:2])


def loss_of(quantized, original, **options):
    report = compare(quantized, float_model=original, token_ids=TOKENS, **options)
    report.assert_passed()
    return report.to_dict()["loss"]


def edited(folder, tmp_path, change, file="model.safetensors"):
    folder = copy(folder, tmp_path)
    change(tensors := load((folder / file).read_bytes()))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file)
    return folder


def by_index(loss):
    return {layer["layer"]: layer for layer in loss["layers"]}


def typical_error(got, expected):
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).square().mean().sqrt())


@torch.no_grad()
def test_the_figures_are_those_of_the_two_models_in_transformers(pair, loss):
    got, expected = (model(torch.tensor([TOKENS]), output_hidden_states=True) for model in pair[2:])
    own, other = (output.logits[0].log_softmax(1) for output in (got, expected))
    # A last bit can flip an int8 value, which changes a little of the loss.
    assert loss["logits"]["mean_kl"] == pytest.approx(
        float((other.exp() * (other - own)).sum(1).mean()), rel=0.1
    )
    first, second, third = (by_index(loss)[index] for index in range(3))
    for layer, *streams in zip(
        (first, second), got.hidden_states[1:], expected.hidden_states[1:], strict=False
    ):
        assert layer["accumulated"] == pytest.approx(typical_error(*streams), rel=0.05)
    assert first["isolated"] == first["accumulated"] and second["isolated"] < 0.8 * second["accumulated"]
    errors = (got.hidden_states[1] - expected.hidden_states[1]).norm(dim=-1) / expected.hidden_states[1].norm(
        dim=-1
    )
    assert (first["worst_token"], first["worst_error"]) == (
        errors.argmax(),
        pytest.approx(float(errors.max()), rel=0.05),
    )
    assert 0 < loss["head"]["isolated"]["mean_kl"] < loss["logits"]["mean_kl"]

    assert first["blocks"][0]["projections"] == {
        "q": "static",
        "k": "dynamic",
        "v": "dynamic",
        "o": "dynamic",
    }
    attention, experts = third["blocks"]
    assert set(attention["projections"].values()) == {"float"}
    assert attention["isolated"] == 0 < attention["accumulated"]
    assert experts["projections"] == {
        "router": "float",
        "gate": "dynamic",
        "up": "dynamic",
        "down": "dynamic",
    }
    assert (loss["relation"], loss["notes"], loss["tokens"]) == ("same", [], len(TOKENS))


def test_a_lossy_block_comes_first_in_every_form_and_still_passes(run, pair, loss, tmp_path):
    def to_three_bits(tensors):
        name = "model.layers.1.mlp.down_proj.weight"
        tensors[name] = tensors[name] // 32 * 32 + 16

    lossy, hostile = edited(pair[0], tmp_path, to_three_bits, WEIGHTS), tmp_path / "<script>"
    hostile.symlink_to(pair[1])
    files = ("--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    code, out, _ = run(
        "compare", lossy, "--float", hostile, "--token-ids", ",".join(map(str, TOKENS)), *files
    )
    found = json.loads((tmp_path / "r.json").read_text())["loss"]
    worst, after = found["layers"][0], by_index(found)[2]
    assert code == 0 and out.startswith("PASS")
    assert worst["layer"] == 1 != loss["layers"][0]["layer"]
    assert worst["blocks"][1]["of_stream"] > 3 * worst["blocks"][0]["of_stream"]
    assert after["isolated"] == by_index(loss)[2]["isolated"]
    assert after["blocks"][0]["accumulated"] > 1.5 * by_index(loss)[2]["blocks"][0]["accumulated"]
    page = Page((tmp_path / "r.html").read_text())
    for text in (out, page.text):
        section = text.partition("Quantisation loss")[2]
        assert section.index("layers.1") < section.index("layers.0") and "q: static int8" in section
    assert "layer 1, feed_forward" in page.text and "<script>" in page.text and "script" not in page.tags


def test_smoothing_is_no_loss_and_one_layer_can_be_measured_alone(pair, loss, tmp_path):
    def smooth(tensors):
        for scaled, inverse in (
            (["input_layernorm"], ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            (["self_attn.v_proj"], ["self_attn.o_proj"]),
            (["post_attention_layernorm"], ["mlp.gate_proj", "mlp.up_proj"]),
            (["mlp.up_proj"], ["mlp.down_proj"]),
        ):
            for module in scaled + inverse:
                tensors[f"model.layers.1.{module}.weight"] *= 4 if module in scaled else 1 / 4

    found = loss_of(pair[0], edited(pair[1], tmp_path, smooth), layer=1)
    (alone,), whole = found["layers"], by_index(loss)[1]
    for own, other in zip([alone, *alone["blocks"]], [whole, *whole["blocks"]], strict=True):
        assert own["isolated"] == pytest.approx(other["isolated"], rel=0.05) and own["accumulated"] is None
    assert found["logits"] is None


def rotate(tensors):
    """As QuaRot does, which leaves the logits as they are."""
    turn = torch.linalg.qr(torch.randn(96, 96)).Q
    norms = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
    for name, weight in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] = turn.T @ weight
        elif weight.ndim == 2:
            words = name.split(".")
            norm = ".".join([*words[:3], norms[words[3]]]) if "layers" in words else "model.norm"
            tensors[name] = (weight if "embed" in name else weight * tensors[f"{norm}.weight"]) @ turn
    for name in (name for name in tensors if name.endswith(("layernorm.weight", "model.norm.weight"))):
        tensors[name] = torch.ones(96)


def test_a_rotated_stream_is_noticed_and_leaves_the_logits(pair, loss, tmp_path):
    found = loss_of(pair[0], edited(pair[1], tmp_path, rotate))
    assert (found["relation"], found["layers"]) == ("rotated", []) and "QuaRot" in found["notes"][0]
    assert found["logits"]["mean_kl"] == pytest.approx(loss["logits"]["mean_kl"], rel=0.01)


@pytest.mark.parametrize(
    ("names", "noise", "relation", "words"),
    [
        ("embed", 0.05, "altered", "fine-tune"),
        ("embed", 10, "unrelated", "embeddings are unrelated"),
        ("proj", 10, "unrelated", "outputs are unlike"),
    ],
)
def test_another_float_model_is_noticed(pair, tmp_path, names, noise, relation, words):
    def disturb(tensors):
        for weight in (weight for name, weight in tensors.items() if names in name):
            weight += noise * weight.std() * torch.randn_like(weight)

    other = edited(pair[1], tmp_path, disturb)
    edit_json(other / "config.json", rms_norm_eps=1e-5)
    found = loss_of(pair[0], other, layer=0)
    assert found["relation"] == relation and bool(found["layers"]) == ("embeddings" not in words)
    assert words in " ".join(found["notes"]) and "norm_epsilon" in " ".join(found["notes"])


def test_what_has_no_loss_to_rank_is_refused(pair, model, recorded):
    quantized, original = pair[:2]
    for tested, other, message in (
        (original, original, "is not quantised"),
        (quantized, quantized, "needs a float model"),
        (quantized, model, "hidden_size 128, not 96"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            compare(tested, float_model=other)
    with pytest.raises(InvalidInputError, match="is a trace"):
        compare(recorded, reference=recorded, float_model=original)
