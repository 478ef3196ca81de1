"""Trained drafts beside the engine's other features."""

import json
import logging
import shutil
import weakref

import pytest
from typer.testing import CliRunner

from ascend_llm import LLM, CheckpointError, InvalidInputError, StructuredOutputsParams
from ascend_llm.cli import app
from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.quantize import quantize
from tests.drafts.watching import assert_like_oracle, make_drafts_cheap, watch_guesses
from tests.engine.checks import assert_idle, assert_same_bits, greedy, one_by_one
from tests.engine.test_graphs import graphed  # noqa: F401
from tests.engine.test_lookahead import LOOPING, accepted
from tests.insides import executor_of, loop_of, set_costs, watch_plans
from tests.server.harness import running
from tests.tiny import edit_json, random_prompt, write_tiny

PROMPTS = [random_prompt(length, seed=length) for length in (1, 15, 70)]


def tokens_read(plans):
    return sum(len(segment.tokens) for plan in plans if plan.passes for segment in plan.segments)


def test_batches_chunks_and_preemption_keep_the_bits_of_plain_decoding(pair, guesses):
    folder, config, _ = pair
    plain = LLM(folder, backend="cpu", lookahead=None)
    prompts = [*PROMPTS, PROMPTS[1]]
    params = [
        greedy(60, **LOOPING),
        greedy(50, temperature=0.7, seed=3, n=2),
        greedy(40),
        greedy(30, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="(ab|c[0-9]xyz){8}")),
    ]
    each = executor_of(LLM(folder, backend="cpu", speculative_config=config)).traits.cache_bytes
    size = 14 * 16 * each.token + each.of_states(8, 16)
    limits = {"max_num_batched_tokens": 32, "max_model_len": 120, "kv_cache_memory_bytes": size}
    llm = LLM(folder, backend="cpu", speculative_config=config, **limits)
    results = llm.generate(prompts, params)
    assert_same_bits(results, one_by_one(plain, prompts, params))
    assert guesses and accepted(results) and (each.state or any(r.metrics.preemptions for r in results))
    assert_idle(llm)


def test_guesses_stay_right_after_chunks_trees_and_a_cached_prefix(pair, guesses, monkeypatch):
    folder, config, oracle = pair
    llm = LLM(folder, backend="cpu", speculative_config=config, max_num_batched_tokens=48)
    plans = watch_plans(monkeypatch, llm)
    llm.generate(PROMPTS[1:], greedy(14, **LOOPING))
    assert any(plan.passes and not len(plan.passes.draws) for plan in plans)  # it caught up in chunks
    plans.clear()
    (again,) = llm.generate({"prompt_token_ids": [*PROMPTS[2]["prompt_token_ids"], 5]}, greedy(4))
    assert again.num_cached_tokens == 64
    assert (tokens_read(plans) > 64) == executor_of(llm).traits.draft_has_states
    assert_like_oracle(guesses, oracle)


def test_padded_passes_follow_each_other_without_the_host(pair, guesses, graphed, monkeypatch):  # noqa: F811
    folder, config, oracle = pair
    llm = graphed(folder=folder, lookahead="auto", speculative_config=config)
    plans = watch_plans(monkeypatch, llm)
    results = llm.generate(PROMPTS, greedy(10, **LOOPING))
    expected = LLM(folder, backend="cpu", lookahead=None).generate(PROMPTS, greedy(10, **LOOPING))
    assert [each.outputs[0].token_ids for each in results] == [each.outputs[0].token_ids for each in expected]
    assert any(plan.passes and len(plan.passes.draws) == 3 for plan in plans)
    assert executor_of(llm).runners["engine"].drafts._recorded
    assert_like_oracle(guesses, oracle)


@pytest.mark.parametrize("name", ["mtp of a hybrid", "eagle3", "itself"])
def test_ranks_guess_as_one_does(pairs, guesses, name):
    folder, config, oracle = pairs[name]
    config = config | {"num_speculative_tokens": 3}
    with LLM(folder, backend="cpu", speculative_config=config, tensor_parallel_size=2) as llm:
        results = llm.generate(PROMPTS[:2], greedy(8))
        assert_same_bits(results, one_by_one(llm, PROMPTS[:2], greedy(8)))
    assert_like_oracle(guesses, oracle)


@pytest.mark.parametrize("temperature", [0, 0.2])
def test_a_perfect_drafter_is_believed_up_to_its_limit(pairs, monkeypatch, temperature):
    folder, config, _ = pairs["itself"]
    make_drafts_cheap(monkeypatch, stubborn=False)
    llm = LLM(folder, backend="cpu", speculative_config=config | {"num_speculative_tokens": 2})
    metrics = llm.generate(PROMPTS[1], greedy(120, temperature=temperature, seed=1))[0].metrics
    counts = metrics.drafts["draft_model"]
    assert metrics.tokens_per_step > (1.8 if temperature else 2.6) and len(counts.verified) == 2
    assert sum(sum(each.verified) for each in metrics.drafts.values()) == metrics.draft_tokens
    assert sum(sum(each.accepted) for each in metrics.drafts.values()) == 119 - metrics.steps


def test_a_useless_drafter_and_a_large_batch_get_few_passes(pairs, monkeypatch):
    folder, config, _ = pairs["eagle3"]
    guesses, llm = watch_guesses(monkeypatch), LLM(folder, backend="cpu", speculative_config=config)
    set_costs(llm, StepCosts([1, 4, 16], [90, 100, 250]))
    loop_of(llm).trained.costs = StepCosts([1, 16], [9, 16])
    llm.generate([random_prompt(5, seed) for seed in range(16)], greedy(20))
    assert not guesses
    llm.generate(PROMPTS[1], greedy(300))
    assert 0 < len(guesses) < 75 and sum(len(guess.text) > 165 for guess in guesses) < 20


def test_auto_takes_a_whole_mtp_head_that_leaves_room_for_the_context(pairs, tmp_path, caplog):
    def method(folder, **options):
        return executor_of(LLM(folder, backend="cpu", **options)).traits.draft_method

    folder, _, head = pairs["mtp with an indexer"]
    caplog.set_level(logging.INFO, "ascend_llm")
    assert (method(folder), method(folder, lookahead=None)) == ("mtp", "")
    enough = 1024 * executor_of(LLM(folder, backend="cpu", lookahead=None)).traits.kv_bytes_per_token
    assert method(folder, kv_cache_memory_bytes=enough, max_model_len=1024) == ""
    assert "the context needs its room" in caplog.text
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    head.save(damaged, lambda tensors: tensors.pop("model.layers.3.hnorm.weight"))
    assert method(damaged) == ""
    with pytest.raises(CheckpointError, match=r"layers\.3\.hnorm"):
        method(damaged, speculative_config={"method": "deepseek_mtp"})


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_quantised_model_keeps_its_head_and_can_draft(pairs, tmp_path, guesses, scheme):
    folder, _, _ = pairs["mtp of a hybrid"]
    quantize(
        folder,
        tmp_path / "small",
        scheme=scheme,
        group_size=32 if "4" in scheme else None,
        calibration_tokens=512,
    )
    assert executor_of(LLM(tmp_path / "small", backend="cpu")).traits.draft_method == "mtp"
    llm = LLM(folder, backend="cpu", speculative_config={"model": tmp_path / "small"})
    assert accepted(llm.generate(PROMPTS[1], greedy(40))) > 5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("mtp", "must be a dict"),
        ({"method": "medusa"}, "mtp.*eagle3.*draft_model"),
        ({"method": "eagle3"}, 'eagle3 needs "model"'),
        ({"method": "mtp", "model": "x"}, 'drop "model"'),
        ({"method": "mtp", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "mtp", "enforce_eager": True}, "does not support 'enforce_eager'"),
        ({"method": "mtp"}, "qwen3_moe model has no MTP head"),
    ],
)
def test_a_bad_config_is_refused(pairs, config, message):
    with pytest.raises((InvalidInputError, CheckpointError), match=message):
        LLM(pairs["itself"][0], backend="cpu", speculative_config=config)


def test_a_drafter_that_does_not_fit_is_refused_with_the_reason(pairs, tmp_path):
    def refused(target, message, **config):
        with pytest.raises(CheckpointError, match=message):
            LLM(target, backend="cpu", speculative_config=config)

    target, head = pairs["eagle3"][0], pairs["eagle3"][1]["model"]
    write_tiny(tmp_path / "wide", "llama", hidden_size=128)
    refused(tmp_path / "wide", "hidden size of 96 .* target has 128", model=head)
    write_tiny(tmp_path / "short", "llama", num_hidden_layers=1)
    refused(tmp_path / "short", r"reads layers \[2, 1, 0\], but the target has 1", model=head)
    refused(target, "Use the method eagle3", method="draft_model", model=head)
    refused(target, "not an EAGLE-3 head", method="eagle3", model=target)
    write_tiny(tmp_path / "tuned", "qwen3_next")
    refused(tmp_path / "tuned", "has no MTP head: it lacks mtp.fc", method="mtp")
    path = tmp_path / "short/tokenizer.json"
    model = json.loads(path.read_text())["model"]
    edit_json(path, model=model | {"vocab": {text: 255 - token for text, token in model["vocab"].items()}})
    refused(target, "its token 255 is .* same tokenizer", model=tmp_path / "short")
    with pytest.raises(InvalidInputError, match='needs lookahead="auto"'):
        LLM(target, speculative_config={"model": target}, lookahead=None)


def test_a_drafter_with_less_padding_in_its_vocabulary_works(pairs, tmp_path, guesses):
    write_tiny(tmp_path, "llama", vocab_size=260)
    for target, draft in ((pairs["itself"][0], tmp_path), (tmp_path, pairs["itself"][0])):
        llm = LLM(target, backend="cpu", speculative_config={"model": draft})
        assert_same_bits(llm.generate(PROMPTS[1], greedy(60)), one_by_one(llm, PROMPTS[1:2], greedy(60)))
    assert guesses


def test_plan_counts_the_bytes_that_the_drafter_takes(pair, tmp_path):
    folder, config, _ = pair
    flag = json.dumps(config, default=str)
    arguments = ["plan", str(folder), "-tp", "1", "--dtype", "float32", "--json", str(tmp_path / "plan.json")]
    assert CliRunner().invoke(app, [*arguments, "--speculative-config", flag]).exit_code == 0
    (split,) = json.loads((tmp_path / "plan.json").read_text())["splits"]
    traits = executor_of(LLM(folder, backend="cpu", speculative_config=config)).traits
    without = executor_of(LLM(folder, backend="cpu", lookahead=None)).traits
    assert split["kv_bytes_per_token"] == traits.kv_bytes_per_token > without.kv_bytes_per_token
    assert split["weight_bytes"] == traits.weight_bytes + traits.draft_weight_bytes > without.weight_bytes


def test_the_server_counts_guesses_by_proposer_and_position(pairs, monkeypatch):
    folder, config, _ = pairs["itself"]
    make_drafts_cheap(monkeypatch, stubborn=False)
    llm = LLM(folder, backend="cpu", speculative_config=config)
    request = {"prompt": "abc", "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    expected = llm.generate("abc", greedy(30, lookahead=None))[0].outputs[0].text
    with running(llm) as remote:
        assert remote.ok("/v1/completions", request)["choices"][0]["text"] == expected
        remote.wait_until_idle()
        verified, right = (
            remote.metric(f'spec_decode_num_{kind}_tokens_total{{position="0",proposer="draft_model"}}')
            for kind in ("draft", "accepted")
        )
    assert verified > right > 3


@pytest.mark.parametrize("command", [["generate", "abc", "--max-tokens", "5"], ["bench", "--rounds", "1"]])
def test_commands_take_the_config(pairs, guesses, command):
    folder, config, _ = pairs["itself"]
    sizes = ["--prompt-length", "8", "--output-length", "6"] if "bench" in command else ["--ignore-eos"]
    flags = ["--backend", "cpu", "--speculative-config", json.dumps(config, default=str)]
    assert CliRunner().invoke(app, [command[0], str(folder), *command[1:], *sizes, *flags]).exit_code == 0
    assert guesses


def test_a_closed_engine_frees_its_drafter_at_once(pairs, guesses):
    folder, config, _ = pairs["eagle3"]
    llm = LLM(folder, backend="cpu", speculative_config=config)
    llm.generate(PROMPTS[1], greedy(5))
    drafter = weakref.ref(executor_of(llm).drafter)
    llm.close()
    assert guesses and drafter() is None
