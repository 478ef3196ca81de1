"""A family with a block and a cache of its own works everywhere, with no change to the package."""

import json

import pytest
import torch
from typer.testing import CliRunner

from ascend_llm import LLM, KVCache, LookaheadConfig
from ascend_llm.cli import app
from ascend_llm.compare import compare, trace
from ascend_llm.models.families import FAMILIES
from tests.engine.checks import assert_same_bits, greedy, one_by_one
from tests.engine.test_lookahead import LOOPING
from tests.tiny import SIZES, random_prompt, reference_logits
from tests.toy_family import WIDTH, RowCache, register_toy, write_toy

PROMPTS = [random_prompt(length, seed=length) for length in (3, 20, 45)]
PARAMS = greedy(40, **LOOPING)
BUSY = {"lookahead": LookaheadConfig(3, 4, 3), "max_num_batched_tokens": 64, "max_model_len": 128}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as patch:
        register_toy(patch)
        yield folder, write_toy(folder)


def largest_error(model, results):
    return max((result.outputs[0].logits - reference_logits(model, result)).abs().max() for result in results)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_it_generates_with_batches_chunks_drafts_and_cached_prefixes(toy, backend):
    folder, model = toy
    llm = LLM(folder, backend=backend, **BUSY)
    first, again = llm.generate(PROMPTS, PARAMS), llm.generate(PROMPTS, PARAMS)
    assert largest_error(model, first + again) < 1e-4
    assert again[2].num_cached_tokens == 32 and any(result.metrics.tokens_per_step > 1 for result in first)
    if backend == "cpu":
        assert_same_bits(first, one_by_one(llm, PROMPTS, PARAMS))


def test_drafts_go_wrong_if_its_cache_is_not_moved(toy, monkeypatch):
    monkeypatch.setattr(RowCache, "move", lambda *_: None)
    assert largest_error(toy[1], LLM(toy[0], backend="cpu", **BUSY).generate(PROMPTS, PARAMS)) > 1e-2


def test_forward_keeps_its_cache_between_calls(toy):
    folder, model = toy
    llm, cache = LLM(folder, backend="cpu", **BUSY), KVCache()
    tokens = torch.tensor([PROMPTS[2]["prompt_token_ids"]])
    logits = torch.cat([llm.forward(part, caches=cache) for part in tokens.split(17, 1)], 1)
    assert (logits - model(tokens).logits).abs().max() < 1e-4


def test_plan_counts_its_weights_and_its_cache(toy, tmp_path):
    folder, model = toy
    result = CliRunner().invoke(app, ["plan", str(folder), "--json", str(tmp_path / "plan.json")])
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "plan.json").read_text())
    splits = {split["tensor_parallel_size"]: split for split in report["splits"]}
    keys_and_values = 2 * SIZES["num_key_value_heads"] * SIZES["head_dim"]
    # The default card runs in 16 bits.
    assert splits[1]["weight_bytes"] == 2 * sum(parameter.numel() for parameter in model.parameters())
    assert splits[1]["kv_bytes_per_token"] == 2 * (2 * WIDTH + keys_and_values)
    assert splits[2]["kv_bytes_per_token"] == splits[1]["kv_bytes_per_token"] // 2


def test_trace_and_compare_see_its_taps_and_find_its_faults(toy, tmp_path, monkeypatch):
    folder, options = toy[0], {"token_ids": list(range(20)), "backend": "cpu"}
    good = trace(folder, tmp_path / "good", **options)
    report = compare(folder, **options)
    report.assert_passed()
    assert {"layers.0.pool.mean", "layers.1.attn.context"} <= {
        tap["name"] for tap in report.to_dict()["taps"]
    }

    monkeypatch.setattr(RowCache, "move", lambda *_: None)
    assert compare(folder, reference=good, **options).first_divergence == "layers.0.pool.mean"
    bad = trace(folder, tmp_path / "bad", **options)
    monkeypatch.delitem(FAMILIES, "toy")  # two traces need no family
    assert compare(bad, reference=good).first_divergence == "layers.0.pool.mean"
