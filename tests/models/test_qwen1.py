"""Qwen-1 against Alibaba's code, with a training length of 16."""

import json
import math

import pytest
import torch

from ascend_llm import CheckpointError, KVCache, SamplingParams
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.stored import StoredModel
from tests.models.alibaba import OCTOBER_CONFIG, write_qwen1
from tests.tiny import random_prompt

# Each bracket's last length and the next one's first; 12, 30 and 62 cross an edge while they decode.
LENGTHS = [1, 12, 16, 17, 30, 32, 33, 62, 64, 65, 128, 129]
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, output_logits=True)


@pytest.fixture(scope="module")
def qwen1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen1")
    return folder, write_qwen1(folder)


def assert_matches(model, results, tolerance):
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        expected = model.logits(prompt, output.token_ids[:-1])[len(prompt) - 1 :]
        error = (output.logits - expected).abs().max().item()
        assert error < tolerance, f"a prompt of {len(prompt)} tokens"


@pytest.mark.parametrize(
    "options",
    [{}, {"max_num_batched_tokens": 24}, {"lookahead": None, "enable_prefix_caching": False}],
    ids=["whole", "chunked", "plain"],
)
def test_short_and_long_requests_in_one_batch_match_alibabas_code(target, qwen1, options):
    folder, model = qwen1
    llm = target.llm(folder, self_check="off", max_num_seqs=16, **options)
    # Prefixes of one text: a prefix cached under another alpha would be found here.
    text = random_prompt(max(LENGTHS))["prompt_token_ids"]
    prompts = [{"prompt_token_ids": text[:length]} for length in LENGTHS]
    assert_matches(model, llm.generate(prompts, PARAMS), target.tolerance)
    assert_matches(model, llm.generate(prompts[::-3], PARAMS), target.tolerance)


def test_the_brackets_differ_by_far_more_than_the_tolerance(qwen1):
    tokens = random_prompt(17)["prompt_token_ids"]
    assert (qwen1[1].logits(tokens) - qwen1[1].logits(tokens[:16], tokens[16:])).abs().max() > 0.1


def test_a_request_gives_the_same_bits_alone_and_in_a_batch(qwen1):
    from tests.conftest import TARGETS

    llm = TARGETS["cpu"][0].llm(qwen1[0], enable_prefix_caching=False)
    prompts = [random_prompt(length, length) for length in (65, 5, 17, 16)]
    for prompt, together in zip(prompts, llm.generate(prompts, PARAMS), strict=True):
        assert torch.equal(llm.generate(prompt, PARAMS)[0].outputs[0].logits, together.outputs[0].logits)


def test_a_preempted_request_keeps_its_first_alpha(target, qwen1):
    folder, model = qwen1
    page = target.backend().page_size
    bytes_per_token = 2 * 2 * 128 * getattr(torch, target.dtype).itemsize
    tokens = max(96, 3 * page)  # two requests start, and cannot both finish
    llm = target.llm(folder, self_check="off", lookahead=None, kv_cache_memory_bytes=tokens * bytes_per_token)
    params = SamplingParams(temperature=0, max_tokens=max(60, page + 10), ignore_eos=True, output_logits=True)
    results = llm.generate([random_prompt(14, seed) for seed in range(3)], params)
    preempted = [result for result in results if result.metrics.preemptions]
    assert preempted
    assert_matches(model, preempted, target.tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        {"august": True},
        {"use_dynamic_ntk": False},
        {"use_logn_attn": False},
        {"no_bias": False, "rotary_emb_base": 1000000, "layer_norm_epsilon": 1e-3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_config_setting_is_followed(target, tmp_path, settings):
    model = write_qwen1(tmp_path, **settings)
    results = target.llm(tmp_path, self_check="off", lookahead=None).generate(
        [random_prompt(40), random_prompt(9)], PARAMS
    )
    assert_matches(model, results, target.tolerance)


def test_forward_takes_alpha_from_each_rows_own_length(target, qwen1):
    folder, model = qwen1
    llm = target.llm(folder, self_check="off", lookahead=None)
    rows = [random_prompt(length, length)["prompt_token_ids"] for length in (16, 40, 17)]
    ids = torch.tensor([[256] * (40 - len(row)) + row for row in rows])
    caches = [KVCache() for _ in rows]
    prefill = llm.forward(ids, ids != 256, caches=caches).cpu()
    decode = llm.forward(torch.tensor([[7]] * 3), caches=caches).cpu()
    for row, first, second in zip(rows, prefill, decode, strict=True):
        assert (
            torch.cat([first[-len(row) :], second]) - model.logits(row, [7])
        ).abs().max() < target.tolerance

    cache = KVCache(prompt_length=40)
    halves = [llm.forward([half], caches=cache)[0].cpu() for half in (rows[1][:10], rows[1][10:])]
    assert (torch.cat(halves) - model.logits(rows[1])).abs().max() < target.tolerance


def stored_with(folder, **changes):
    (folder / "config.json").write_text(json.dumps(OCTOBER_CONFIG | changes))
    return StoredModel(ModelSource.find(folder))


@pytest.mark.parametrize(
    ("training_length", "length", "base", "last_frequency", "log_n"),
    [
        (2048, 1, 10000.0, 1.154782e-4, 1),
        (2048, 2048, 10000.0, 1.154782e-4, 1),
        (2048, 2049, 30527.737, 3.849273e-5, 1.0000640),
        (2048, 4096, 30527.737, 3.849273e-5, 1.0909091),
        (2048, 4097, 72195.860, 1.649689e-5, 1.0909411),
        (2048, 8192, 72195.860, 1.649689e-5, 1.1818182),
        (2048, 8193, 156588.323, 7.698547e-6, 1.1818342),
        (8192, 8192, 10000.0, 1.154782e-4, 1),
        (8192, 8193, 30527.737, 3.849273e-5, 1.0000135),
        (8192, 16385, 72195.860, 1.649689e-5, 1.0769299),
    ],
)
def test_ntk_and_log_n_at_real_lengths(tmp_path, training_length, length, base, last_frequency, log_n):
    sizes = {"hidden_size": 256, "kv_channels": 128, "max_position_embeddings": 8192}
    config = stored_with(tmp_path, seq_length=training_length, **sizes).config
    rope = config.rope_for(length)
    assert float(rope.frequencies[32]) ** -2 == pytest.approx(base, rel=1e-6)
    assert rope.frequencies[63] == pytest.approx(last_frequency, rel=1e-6)
    assert rope.query_scale([length - 1])[0] == pytest.approx(log_n, rel=1e-6)
    assert config.rope_for(length) is rope  # the prefix cache tells RoPEs apart by identity


def test_log_n_grows_while_alpha_stays(tmp_path):
    config = stored_with(tmp_path, seq_length=2048, max_position_embeddings=8192).config
    assert config.rope_for(2040) is config.rope_for(1)
    assert config.rope_for(2040).query_scale([4095])[0] == pytest.approx(12 / 11, rel=1e-6)


def test_every_prompt_length_gets_the_official_alpha(tmp_path):
    config = stored_with(tmp_path).config
    for length in range(1, config.max_positions + 1):
        alpha = max(2 ** math.ceil(math.log(length / 16, 2) + 1) - 1, 1)
        base = float(config.rope_for(length).frequencies[16]) ** -2
        assert base == pytest.approx(10000 * alpha ** (64 / 62), rel=1e-6)


def test_qwen_7b_has_as_many_parameters_as_its_index_says(tmp_path):
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "kv_channels": 128}
    stored = stored_with(tmp_path, intermediate_size=22016, vocab_size=151936, **sizes)
    assert 2 * stored.parameter_count() == 15442649088


@pytest.mark.parametrize(
    "change",
    [{"rotary_pct": 0.5}, {"visual": {"layers": 48}}, {"pos_emb": "learned"}, {"kv_channels": 32}],
    ids=lambda change: next(iter(change)),
)
def test_variants_that_are_not_implemented_are_refused(tmp_path, change):
    with pytest.raises(CheckpointError, match=rf"config\.json: {next(iter(change))}"):
        stored_with(tmp_path, **change)
