"""GLM, DeepSeek and Kimi against transformers, and with the engine's other features."""

import base64
import functools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_llm import LLM, CheckpointError, LookaheadConfig
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.compare import compare
from ascend_llm.quantize import quantize
from tests.engine.checks import assert_same_bits, greedy, one_by_one
from tests.engine.test_lookahead import LOOPING, accepted
from tests.exporters import write_exported
from tests.insides import executor_of
from tests.models.test_quantized import errors_against
from tests.quantize.conftest import text  # noqa: F401
from tests.quantize.models import description_of, error_between, logits_of, rewrite
from tests.quantized import DYNAMIC, FLOAT, STATIC, write_quantized
from tests.steady import write_steady
from tests.tiny import LATENT_FAMILIES, edit_json, random_prompt, reference_logits, write_tiny

CONFIGS = Path(__file__).parents[2] / "data/configs"
VARIANTS = {
    **{family: (family, {}) for family in ("glm4_moe", *LATENT_FAMILIES)},
    "glm 4.5 air": ("glm4_moe", {"use_qk_norm": False, "n_shared_experts": 2, "norm_topk_prob": False}),
    "no query rank": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "fused experts": ("glm_moe_dsa", {"save": {"save_original_format": False}}),
}
PROMPTS = [random_prompt(length, seed=length) for length in (50, 3, 21)]  # index_topk is 8
TREES = LookaheadConfig(3, 4, 3)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def write(variant):
        folder, (family, options) = tmp_path_factory.mktemp("latent"), VARIANTS[variant]
        return folder, write_tiny(folder, family, **options)

    return write


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_prompts_decoding_and_trees_agree_with_transformers(tiny, variant, backend):
    folder, model = tiny(variant)
    llm = LLM(folder, backend=backend, lookahead=TREES, max_num_batched_tokens=64)
    results = llm.generate(PROMPTS, greedy(24, **LOOPING))
    assert accepted(results)
    for result in results:
        ours, theirs = result.outputs[0].logits.log_softmax(1), reference_logits(model, result).log_softmax(1)
        assert (ours - theirs).abs().max() < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["glm4_moe", *LATENT_FAMILIES])
def test_batches_chunks_prefixes_preemption_and_drafts_change_no_bit(tiny, family, dtype):
    params, options = greedy(40, temperature=0.5, seed=1, **LOOPING), {"backend": "cpu", "dtype": dtype}
    plain = LLM(tiny(family)[0], lookahead=None, enable_prefix_caching=False, enforce_eager=True, **options)
    room = 112 * executor_of(plain).traits.kv_bytes_per_token
    llm = LLM(
        tiny(family)[0],
        lookahead=TREES,
        max_model_len=96,
        kv_cache_memory_bytes=room,
        max_num_batched_tokens=40,
        **options,
    )
    prompts = [PROMPTS[0], *PROMPTS]
    results = llm.generate(prompts, params)
    assert_same_bits(results, one_by_one(plain, prompts, params))
    assert accepted(results) and any(each.num_cached_tokens for each in results)
    assert any(each.metrics.preemptions for each in results)


def test_layers_on_two_backends_share_a_choice_of_keys(tiny, monkeypatch):
    folder, model = tiny("glm_moe_dsa")
    places = [("cpu", torch.device("cpu"))] * 2 + [("reference", torch.device("cpu"))]
    monkeypatch.setattr("ascend_llm.runtime.loading.LoadSettings.places", lambda _, layers: places[:layers])
    assert errors_against(model, LLM(folder, lookahead=None).generate(PROMPTS, greedy(4))).max() < 1e-4


def test_kimi_has_deepseeks_architecture_and_its_mtp_layer_is_left_alone(tmp_path):
    model = write_tiny(tmp_path, "deepseek_v3")
    edit_json(tmp_path / "config.json", model_type="kimi_k2", num_nextn_predict_layers=1)
    tensors = load_file(tmp_path / "model.safetensors") | {"model.layers.3.enorm.weight": torch.ones(96)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert errors_against(model, LLM(tmp_path, backend="cpu").generate(PROMPTS, greedy(2))).max() < 1e-4
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(CheckpointError, match=r"layers\.3\.enorm"):
        LLM(tmp_path, backend="cpu")


def test_kimis_vocabulary_parts_han_from_other_letters_and_shows_tags_that_are_not_special(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"12", b"123", b"1234", b"a\xe5"]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {"261": {"content": "[EOS]", "special": True}, "263": {"content": "<think>", "special": False}}
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": added, "eos_token": "[EOS]"})
    )
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode("<think>a好1234[EOS]")
    assert tokens == [263, 97, *"好".encode(), 257, 52, 261] and tokenizer.end_token_id == 261
    assert tokenizer.decode(tokens) == "<think>a好1234"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_group": 5}, "equal groups"),
        ({"indexer_types": ["shared"] * 3}, "for the first"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_config_that_we_would_compute_wrongly_is_refused(tiny, changes, words):
    with pytest.raises(CheckpointError, match=words):
        LLM(tiny("glm_moe_dsa")[0], backend="cpu", hf_overrides=changes)


def test_block_fp8_loads_as_transformers_writes_it(tmp_path):
    model = write_exported(tmp_path, "fp8", "deepseek_v32")
    assert "model.layers.0.self_attn.kv_b_proj.weight_scale_inv" in load_file(tmp_path / "model.safetensors")
    llm = LLM(tmp_path, backend="cpu", dtype="float32")
    assert errors_against(model, llm.generate(PROMPTS, greedy(3))).max() < 1e-4


def test_modelslims_mix_of_types_loads(tmp_path):
    def kind_of(name):
        if name.endswith(("lm_head", "kv_b_proj", "wk", "weights_proj")):
            return FLOAT
        return STATIC if "self_attn" in name else DYNAMIC

    model = write_quantized(tmp_path, kind_of, "glm_moe_dsa")
    errors = errors_against(model, LLM(tmp_path, backend="cpu", dtype="float32").generate(PROMPTS, greedy(1)))
    assert errors.median() < 1e-4  # an activation near a tie may round either way


def plant_outliers(tensors):
    """A channel of the normed query and of each head's values grows. No result changes."""
    for name, tensor in tensors.items():
        if name.endswith("q_a_layernorm.weight"):
            tensor[5] *= 32
        elif name.endswith(("q_b_proj.weight", "wq_b.weight")):
            tensor[:, 5] /= 32
        elif name.endswith("kv_b_proj.weight"):
            tensor[24 + 3 :: 24 + 32] *= 32
        elif name.endswith("o_proj.weight"):
            tensor[:, 3::32] /= 32


@pytest.mark.parametrize(("scheme", "limit"), [("w8a8", 0.08), ("w4a8", 0.2), ("w4a16", 0.5)])
def test_quantize_smooths_through_the_inner_norms(tmp_path, text, scheme, limit):  # noqa: F811
    source, out = tmp_path / "source", tmp_path / "out"
    write_steady(source, "glm_moe_dsa", index_topk=512)
    rewrite(source, plant_outliers)
    quantize(
        source,
        out,
        scheme=scheme,
        calibration=text,
        threads=1,
        float_budget=0,
        keep_float=["layers.0.index_query"],
    )
    assert 0 < error_between(logits_of(source), logits_of(out)) < limit
    if scheme != "w4a16":
        types = description_of(out)
        assert [types[f"model.layers.1.self_attn.{name}.weight"] for name in ("kv_b_proj", "q_b_proj")] == [
            FLOAT,
            DYNAMIC,
        ]
    report = compare(out, backend="cpu", token_ids=list(range(20)), float_model=source)
    report.assert_passed()


@pytest.mark.real_model
def test_a_layer_at_real_dimensions_agrees_with_transformers_past_its_2048_keys(tmp_path):
    """It has the 16 heads of one of 8 ranks, which keeps this quick."""
    published = json.loads((CONFIGS / "DeepSeek-V3.1.json").read_text())
    sizes = {key: published[key] for key in published if key.endswith(("_rank", "head_dim", "hidden_size"))}
    sizes |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "max_position_embeddings": 4096}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16)
    model = write_tiny(tmp_path, "deepseek_v32", num_hidden_layers=1, **sizes, **heads)
    (result,) = LLM(tmp_path, backend="cpu", lookahead=None).generate(random_prompt(2200), greedy(4))
    ours, theirs = result.outputs[0].logits.log_softmax(1), reference_logits(model, result).log_softmax(1)
    assert (ours - theirs).abs().max() < 1e-4
