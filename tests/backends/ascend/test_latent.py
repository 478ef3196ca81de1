"""Latent attention, the indexer and sigmoid routing on the Ascend backend, at the vendor's sizes."""

import dataclasses
import functools

import pytest
import torch

from ascend_llm import LLM, LookaheadConfig
from ascend_llm.backends.ascend.kernels import INDEXER, LATENT_STORE, ON_LATENTS, PLAIN, QWEN3_30B, SPARSE
from ascend_llm.compare import compare
from tests.backends.ascend.checks import one_decode_step, problem_of, warnings
from tests.backends.ascend.test_one_replay import ATTENTION, PROMPTS, SAMPLING, record_each_step
from tests.engine.checks import greedy
from tests.engine.test_lookahead import LOOPING, accepted
from tests.insides import executor_of
from tests.npu_sim import newest_schema_problems, planted, record
from tests.steady import write_steady
from tests.tiny import random_prompt, reference_logits

pytestmark = pytest.mark.simulator
GATING = "npu_moe_gating_top_k"
SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "n_group": 1, "topk_group": 1}
SPARSE_SIZES = {"index_head_dim": 128, "index_topk": 128}
SHAPES = dataclasses.replace(
    QWEN3_30B,
    heads=8,
    kv_heads=8,
    head_size=64,
    latent_size=512,
    indexer=(32, 128, 2048),
    sigmoid_routing=(8, 4, 2.5),
)


@pytest.fixture(scope="module")
def real_sizes(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp("real_sizes")
        return folder, write_steady(
            folder, family, **SIZES, **({} if family == "deepseek_v3" else SPARSE_SIZES)
        )

    return write


def open_llm(folder, **options):
    defaults = {
        "dtype": "float16",
        "lookahead": LookaheadConfig(2, 3, 2),
        "max_num_seqs": 4,
        "max_num_batched_tokens": 128,
    }
    return LLM(folder, **(defaults | options))


def assert_right(llm, model):
    """Past index_topk, rounding may choose another key at a near-tie, so a few tokens may be further off."""
    prompts = [random_prompt(170), random_prompt(7)]
    results = llm.generate(prompts, greedy(10, **LOOPING)) + llm.generate(prompts, greedy(4, lookahead=None))
    errors = torch.cat(
        [(each.outputs[0].logits - reference_logits(model, each)).abs().amax(1) for each in results]
    )
    assert errors.quantile(0.75) < 3e-2 and errors.max() < (
        0.5 if hasattr(model.config, "index_topk") else 3e-2
    )
    assert accepted(results) and results[2].num_cached_tokens == 128


@pytest.mark.parametrize(
    ("family", "operators"), [("deepseek_v3", {ATTENTION}), ("glm_moe_dsa", {INDEXER, SPARSE})]
)
def test_the_vendors_operators_give_transformers_logits(real_sizes, caplog, family, operators):
    folder, model = real_sizes(family)
    llm = open_llm(folder, self_check="strict")
    with record() as seen:
        assert_right(llm, model)
    called = " ".join(call.name for call in seen.calls)
    assert all(name in called for name in {GATING, LATENT_STORE, *operators} - {ATTENTION})
    assert any("query_rope" in call.kwargs for call in seen.calls)
    assert not seen.cpu_fallbacks and not warnings(caplog) and not newest_schema_problems(seen.calls)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
def test_a_step_is_one_replay(real_sizes, monkeypatch, family):
    llm, params = open_llm(real_sizes(family)[0]), dataclasses.replace(SAMPLING, max_tokens=12)
    for setting in (params, dataclasses.replace(params, lookahead=None)):
        llm.generate(PROMPTS[:2], setting)  # captures the graphs
        with monkeypatch.context() as patch:
            steps = record_each_step(patch, llm)
            llm.generate(PROMPTS[:2], setting)
        for _, seen in steps[1:]:
            assert [name for name in seen.aclnn if ATTENTION not in name] == []
        assert sum(seen.replays for _, seen in steps) == len(steps) - 1 > 0


def test_without_any_of_those_operators_the_results_are_right(real_sizes, fresh_verdicts):
    folder, model = real_sizes("glm_moe_dsa")
    with planted(*(f"raises:{name}" for name in (INDEXER, SPARSE, LATENT_STORE, GATING))):
        llm = open_llm(folder)
        assert_right(llm, model)
    kernels = executor_of(llm).backend.kernels
    assert {kernels[name] for name in ("indexer", "sparse_attention", "latent_store", "sigmoid_gating")} == {
        PLAIN
    }


@pytest.mark.parametrize(
    ("operator", "kernel", "fault"),
    [
        ("latent_attention", ON_LATENTS, "key_rope_ignored"),
        ("sparse_attention", SPARSE, "key_rope_ignored"),
        ("latent_store", LATENT_STORE, "store_pairs_halves"),
        ("indexer", INDEXER, "indexer_without_relu"),
        ("sigmoid_gating", GATING, "bias_in_weights"),
    ],
)
def test_the_self_check_finds_a_fault_at_the_published_sizes(target, operator, kernel, fault):
    backend = target.backend(torch.bfloat16)
    assert problem_of(backend, SHAPES, operator, kernel) is None
    with planted(fault):
        assert "disagrees" in problem_of(backend, SHAPES, operator, kernel)


def test_compare_names_a_faulty_vendor_operator(real_sizes):
    options = {"token_ids": list(range(140)), "dtype": "bfloat16", "reference": "reference", "layer": 0}
    compare(real_sizes("glm_moe_dsa")[0], **options).assert_passed()
    with planted("indexer_without_relu"):
        report = compare(real_sizes("glm_moe_dsa")[0], **options)
    assert report.first_divergence == "layers.0.mla.selected" and INDEXER in str(report)


@pytest.mark.parametrize(("family", "launches"), [("deepseek_v3", 28), ("deepseek_v32", 40)])
def test_the_launches_of_an_eager_layer_are_those_that_the_docs_give(tmp_path, family, launches):
    counts = []
    for layers in (2, 3):
        heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 32)
        sparse = SPARSE_SIZES if family == "deepseek_v32" else {}
        write_steady(tmp_path / str(layers), family, num_hidden_layers=layers, **SIZES, **heads, **sparse)
        llm = open_llm(tmp_path / str(layers), lookahead=None, enforce_eager=True, self_check="off")
        counts.append(len(one_decode_step(llm, 4).aclnn))
    assert counts[1] - counts[0] == launches
