"""A config.json means what it means to transformers, which reads the same edited file here."""

import json
import shutil

import pytest
import torch
import transformers

from ascend_llm import LLM, InvalidInputError
from tests.tiny import edit_json, random_prompt, write_tiny

GONE = object()
TRAINED = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 0}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for family in ("llama", "qwen2", "qwen3", "qwen3_moe"):
        write_tiny(root / family, family, max_position_embeddings=64)
    return root


@pytest.fixture
def edited(originals, tmp_path):
    def edit(family, changes):
        folder = shutil.copytree(originals / family, tmp_path / family, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        config |= {"rope_parameters": GONE, "layer_types": GONE} | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not GONE}))
        return folder

    return edit


def load(folder, **options):
    return LLM(folder, backend="cpu", lookahead=None, **options)


@torch.no_grad()
def assert_same_logits(llm, folder, length):
    tokens = random_prompt(length)["prompt_token_ids"]
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]
    assert (llm.forward([tokens])[0] - expected).abs().max() < 1e-4


SCALED = {
    "linear": ({"rope_scaling": {"type": "linear", "factor": 4}}, 256),
    "linear as saved today": ({"rope_parameters": {"rope_type": "linear", "factor": 2.5}}, 160),
    "linear, already counted": ({"rope_scaling": {"type": "linear", "factor": 4, TRAINED: 16}}, 64),
    "llama3 with the length it reaches": ({"rope_scaling": LLAMA3 | {TRAINED: 32}}, 64),
    "llama3 added by hand": ({"rope_scaling": LLAMA3}, 256),
    "yarn": ({"rope_scaling": YARN | {TRAINED: 32}}, 128),
    "yarn without the trained length": ({"rope_scaling": YARN}, 256),
    "yarn with the trained length outside": ({"rope_scaling": YARN, TRAINED: 32}, 128),
    "yarn without a factor": ({"rope_scaling": YARN | {"factor": None, TRAINED: 16}}, 64),
    "yarn with zeros": ({"rope_scaling": YARN | {"beta_fast": 0, "beta_slow": None, "mscale": 0}}, 256),
    "dynamic": ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 64),
}


@pytest.mark.parametrize("name", SCALED)
def test_scaling_sets_the_context_and_is_never_advised_again(edited, name):
    changes, context = SCALED[name]
    folder = edited("llama", changes)
    assert load(folder).max_model_len == context
    assert_same_logits(load(folder, max_model_len=context), folder, context)
    with pytest.raises(InvalidInputError, match=f"has {context} positions") as refusal:
        load(folder, max_model_len=context + 1)
    assert "add" not in str(refusal.value)


WITHOUT_EFFECT = {
    "a stray factor": ("llama", {"rope_scaling": {"rope_type": "default", "factor": 4.0}}),
    "null sections": ("llama", {"rope_scaling": None, "quantization_config": None}),
    "empty scaling": ("llama", {"rope_scaling": {}}),
    "scaling switched off": ("llama", {"rope_scaling": False}),
    "a whole head rotated": ("llama", {"partial_rotary_factor": 1.0}),
    "an outranked share": (
        "llama",
        {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 1}},
    ),
    "no end token": ("llama", {"eos_token_id": -1}),
    "a window past the last layer": ("qwen2", WINDOW | {"max_window_layers": 2}),
    "a window from the default layer": ("qwen3", WINDOW | {"max_window_layers": GONE}),
    "a null window": ("qwen3_moe", WINDOW | {"sliding_window": None}),
    "the default window": ("qwen2", WINDOW | {"sliding_window": GONE}),
    "a window as long as the context": ("qwen3_moe", WINDOW | {"sliding_window": 64}),
    "a window that no layer has": ("qwen3", WINDOW | {"layer_types": ["full_attention"] * 2}),
}


@pytest.mark.parametrize("name", WITHOUT_EFFECT)
def test_a_key_without_effect_is_no_obstacle(edited, name):
    folder = edited(*WITHOUT_EFFECT[name])
    assert_same_logits(load(folder), folder, 64)
    with pytest.raises(InvalidInputError, match="add the model's RoPE scaling"):
        load(folder, max_model_len=65)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"max_window_layers": 1}),
        ("qwen3", {"max_window_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3_moe", {"max_window_layers": 2}),
    ],
)
def test_a_sliding_window_serves_only_a_context_within_it(edited, family, changes):
    folder = edited(family, WINDOW | changes)
    assert_same_logits(load(folder, max_model_len=16), folder, 16)
    for too_long in (None, 17):
        with pytest.raises(InvalidInputError, match=r"sliding-window.*max_model_len to 16"):
            load(folder, max_model_len=too_long)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_missing_length_is_the_familys_default(edited, family):
    folder = edited(family, {"max_position_embeddings": GONE})
    assert (
        load(folder).max_model_len == transformers.AutoConfig.from_pretrained(folder).max_position_embeddings
    )


def test_an_empty_quantization_config_is_none(edited):
    llm = load(edited("llama", {"quantization_config": {}}))
    assert_same_logits(llm, edited("llama", {}), 64)


def test_rope_settings_by_layer_type_are_those_of_the_layers(edited):
    settings = YARN | {"rope_theta": 500.0}
    by_type = {"full_attention": settings, "sliding_attention": {"rope_theta": 10.0}}
    llm = load(edited("qwen3", {"rope_parameters": by_type}))
    assert_same_logits(llm, edited("qwen3", {"rope_parameters": settings}), 256)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_p": 0},
        {"do_sample": 1, "top_p": 1.5, "top_k": 1},
        {"do_sample": 0, "temperature": 0, "top_p": 0, "eos_token_id": [-1]},
        {"do_sample": None, "temperature": None, "max_new_tokens": None, "repetition_penalty": None},
    ],
)
def test_odd_generation_settings_give_the_tokens_of_transformers(edited, settings):
    folder, prompt = edited("llama", {}), random_prompt(5)
    edit_json(folder / "generation_config.json", **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([prompt["prompt_token_ids"]]), max_new_tokens=8)[0, 5:]
    llm = load(folder)
    assert llm.generate(prompt)[0].outputs[0].token_ids[:8] == expected.tolist()
