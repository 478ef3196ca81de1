"""Latent attention, its indexer and sigmoid routing: no alarm for rounding, and a name for known mistakes."""

import functools
import sys

import pytest

from ascend_llm.compare import compare, compare_module, trace
from tests.compare.models import CPU, REFERENCE, blamed, compare_on
from tests.compare.test_hybrid import plant_everywhere  # noqa: F401
from tests.tiny import LATENT_FAMILIES, random_prompt, write_tiny

TOKENS = random_prompt(40)["prompt_token_ids"]  # index_topk is 8


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp("latent")
        return folder, write_tiny(folder, family)

    return write


@pytest.mark.parametrize("family", ["glm4_moe", *LATENT_FAMILIES])
@pytest.mark.parametrize(("dtype", "reference"), [("bfloat16", "reference"), ("float32", "transformers")])
def test_rounding_raises_no_alarm(target, tiny, family, dtype, reference):
    dtype = target.dtype if dtype == "float32" else dtype
    compare_on(target, tiny(family)[0], token_ids=TOKENS, dtype=dtype, reference=reference).assert_passed()


@pytest.mark.parametrize("seed", range(4))
def test_experts_that_tie_only_with_their_biases_raise_no_alarm(tiny, seed):
    tokens = random_prompt(120, seed)["prompt_token_ids"]
    report = compare_on(REFERENCE, tiny("deepseek_v3")[0], token_ids=tokens)
    report.assert_passed()
    assert any(layer["accumulated_flips"] for layer in report.to_dict()["routing"])


@pytest.mark.parametrize("reference", ["reference", "transformers"])
def test_a_layer_that_shares_its_keys_can_be_compared_alone(tiny, reference):
    compare_on(CPU, tiny("glm_moe_dsa")[0], token_ids=TOKENS, layer=2, reference=reference).assert_passed()


def other_pairing(backend, right, x, step, interleaved):
    return right(x, step, interleaved=interleaved != (x.shape[2] == 24))


def bias_in_weights(backend, right, logits, bias, *settings):
    _, ids = right(logits, bias, *settings)
    scores = (logits.sigmoid() + bias).gather(1, ids.long())
    return 1.5 * scores / scores.sum(1, keepdim=True), ids


def without_scale(backend, right, *arguments):
    return right(*arguments[:-1], arguments[-1]._replace(scale=1.0))


def without_groups(backend, right, *arguments):
    return right(*arguments[:-1], arguments[-1]._replace(top_groups=4))


# name: the family, the operation, its fault, the first tap to be named, and words of the likely cause
FAULTS = {
    "deepseek's indexer": (
        "deepseek_v32",
        "rotate",
        other_pairing,
        "0.mla.index_q_rope",
        "indexer's RoPE pairs neighbouring",
    ),
    "glm's indexer": (
        "glm_moe_dsa",
        "rotate",
        other_pairing,
        "0.mla.index_q_rope",
        "indexer's RoPE pairs the two halves",
    ),
    "bias": (
        "glm4_moe",
        "sigmoid_gating",
        bias_in_weights,
        "1.moe.topk_w",
        "routing bias is in the experts' weights",
    ),
    "scaling factor": (
        "deepseek_v3",
        "sigmoid_gating",
        without_scale,
        "1.moe.topk_w",
        "lack routed_scaling_factor, 1.5",
    ),
    "groups": ("deepseek_v3", "sigmoid_gating", without_groups, "1.moe.topk_idx", "no near-tie"),
    "yarn": (
        "deepseek_v3",
        "latent_attention",
        lambda _, f, *x: f(*x[:4], 32**-0.5, x[5]),
        "0.mla.context",
        "lack YaRN's scale",
    ),
    "dense": (
        "deepseek_v32",
        "latent_attention",
        lambda _, f, *x: f(*x[:5]),
        "0.mla.context",
        "ignores the indexer",
    ),
    "head weights": (
        "glm_moe_dsa",
        "select_keys",
        lambda _, f, q, w, *x: f(q, w.abs(), *x),
        "0.mla.selected",
        "lower scores",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_located_and_explained(tiny, plant_everywhere, name):  # noqa: F811
    family, operation, fault, tap, words = FAULTS[name]
    plant_everywhere(operation, fault)
    report = compare_on(CPU, tiny(family)[0], token_ids=TOKENS)
    assert report.first_divergence == f"layers.{tap}"
    assert words in report.cause


def test_traces_compare_although_near_ties_choose_other_keys(tiny, tmp_path):
    folder, options = tiny("deepseek_v32")[0], {"token_ids": TOKENS}
    exact = trace(folder, tmp_path / "exact", backend="reference", dtype="float32", **options)
    rounded = trace(folder, tmp_path / "rounded", backend="cpu", dtype="bfloat16", **options)
    compare(folder, reference=exact, backend="cpu", dtype="bfloat16").assert_passed()
    compare(rounded, reference=exact).assert_passed()


def test_the_rank_with_a_wrong_scale_is_named(tiny, in_threads):
    def without_yarn(backend):
        backend.latent_attention = functools.partial(FAULTS["yarn"][2], backend, backend.latent_attention)

    in_threads(without_yarn)
    report = compare_on(CPU, tiny("deepseek_v32")[0], token_ids=TOKENS, tensor_parallel_size=2)
    assert blamed(report) == {f"layers.{layer}.mla.context": [1] for layer in range(3)}


def test_mistakes_are_named_in_another_engines_modules_too(tiny, monkeypatch):
    folder, model = tiny("deepseek_v32")
    judge = functools.partial(compare_module, folder, model, token_ids=TOKENS)
    judge().assert_passed()
    with monkeypatch.context() as patch:
        patch.setattr(model.model.layers[1].self_attn, "scaling", 32**-0.5)
        assert "lack YaRN's scale" in judge().cause
    with monkeypatch.context() as patch:
        patch.setattr(model.model.layers[1].mlp.gate, "routed_scaling_factor", 1.0)
        assert "lack routed_scaling_factor" in judge().cause
    code = sys.modules[type(model).__module__]
    monkeypatch.setattr(code, "apply_rotary_pos_emb", code.apply_rotary_pos_emb_interleave)
    assert "indexer's RoPE pairs neighbouring" in judge().cause
