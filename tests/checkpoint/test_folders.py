"""Folders as people have them load, and what cannot run rightly is refused before any weights are read."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_llm import LLM, CheckpointError
from ascend_llm.models.stored import StoredModel
from tests.checkpoint.conftest import answer
from tests.tiny import edit_json, write_tiny

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
NORM = "model.layers.1.input_layernorm.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3\n"


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded[0], tmp_path / "我的 模型 [v1]")


@pytest.fixture
def refused(monkeypatch):
    monkeypatch.setattr(StoredModel, "load", lambda *_: pytest.fail("weights were loaded before the refusal"))

    def refused(model, *parts):
        with pytest.raises(CheckpointError) as caught:
            LLM(model, backend="cpu")
        assert "\n" not in str(caught.value)
        for part in parts:
            assert part in str(caught.value)

    return refused


def change_tensor(folder, name, tensor):
    """None removes it. Returns its file's name."""
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    file_name = index.setdefault(name, SHARD)
    tensors = load_file(folder / file_name) | {name: tensor}
    if tensor is None:
        del tensors[name], index[name]
    save_file(tensors, folder / "draft")
    (folder / "draft").replace(folder / file_name)
    edit_json(folder / INDEX, weight_map=index)
    return file_name


def as_hub_cache(folder):
    entry = folder.parent / "models--owner--name"
    snapshot = entry / "snapshots" / ("a" * 40)
    for part in (snapshot, entry / "blobs", entry / "refs"):
        part.mkdir(parents=True)
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(entry / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    (entry / "refs/main").write_text(snapshot.name)
    return entry, snapshot


def test_a_path_with_spaces_and_chinese_and_a_home_folder(folder, sharded, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert answer(folder) == answer(f"~/{folder.name}/") == sharded[1]


def test_a_hub_cache_by_its_snapshot_or_its_entry(folder, sharded):
    entry, snapshot = as_hub_cache(folder)
    assert answer(snapshot) == answer(entry) == sharded[1]


def test_a_modelscope_download_whose_code_and_pickles_stay_unread(folder, sharded):
    trap = folder / "ran"
    pickle = f"cbuiltins\nopen\n(V{trap}\nVw\ntR.".encode("raw_unicode_escape")
    for name in (".msc", ".mdl", "pytorch_model.bin", "training_args.bin"):
        (folder / name).write_bytes(pickle)
    (folder / "._____temp").mkdir()
    (folder / "configuration.json").write_text('{"framework": "pytorch", "task": "text-generation"}')
    (folder / "modeling.py").write_text(f"open({str(trap)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert answer(folder) == sharded[1]
    assert not trap.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_windows_saves_them(folder, sharded, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8") + "\n\n", encoding, newline="\r\n")
    assert answer(folder) == sharded[1]


def test_whole_numbers_may_have_a_point(folder, sharded):
    edit_json(folder / "config.json", hidden_size=96.0, eos_token_id=[256.0])
    assert answer(folder) == sharded[1]


def test_stored_rope_buffers_do_no_harm(folder, sharded):
    change_tensor(folder, "model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(32))
    assert answer(folder) == sharded[1]


def test_a_tied_head_may_be_stored_too_but_must_then_be_equal(tmp_path):
    write_tiny(tmp_path, "qwen3", tie_word_embeddings=True)
    expected, path = answer(tmp_path), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    head = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, path)
    assert answer(tmp_path) == expected
    save_file({name: tensor for name, tensor in tensors.items() if "embed" not in name}, path)
    assert answer(tmp_path) == expected
    head[-1, -1] += 1
    save_file(tensors, path)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight in .*model\.safetensors differs"):
        answer(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "qwen2_moe"}, "'qwen2_moe' is not supported"),
        ({"model_type": None}, "'model_type' is missing"),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "Qwen3MoeForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq quantisation"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8 without a weight_block_size"),
        ({"use_sliding_window": True, "sliding_window": 64}, "sliding-window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 10}}}, "one set for all layers"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_scaling": {"factor": 4.0}}, "a factor but no type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"hidden_size": "96"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be an integer, at least 1"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_experts_per_tok": 17}, "exceeds the number of experts"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob must be true or false"),
        ({"eos_token_id": ["<|end|>"]}, "eos_token_id must be an integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_is_wrong_or_not_implemented(folder, refused, change, named):
    edit_json(folder / "config.json", **change)
    refused(folder, str(folder / "config.json"), named)


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        (SHARD, lambda path: path.unlink(), "is missing. Download it again"),
        (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated or damaged"),
        (SHARD, lambda path: path.write_bytes(b""), "truncated or damaged"),
        (SHARD, lambda path: path.write_text("<html>Not found</html>"), "truncated or damaged"),
        (SHARD, lambda path: path.write_text(POINTER), "git lfs pull"),
        (SHARD, lambda path: save_file({"other": torch.ones(1)}, path), "which the index places there"),
        (INDEX, lambda path: path.unlink(), "Shards need their index"),
        (INDEX, lambda path: path.write_text("{}"), "lists no tensors"),
        ("tokenizer.json", lambda path: path.write_text(POINTER), "git lfs pull"),
        ("tokenizer.json", lambda path: path.write_bytes(path.read_bytes()[:900]), "not a usable tokenizer"),
        ("tokenizer.json", lambda path: path.unlink(), "skip_tokenizer_init"),
        ("config.json", lambda path: path.write_text('{\n"a": 1,\n}'), "line 3"),
        ("config.json", lambda path: path.write_text("[]"), "must hold a JSON object"),
        ("config.json", lambda path: path.write_bytes('{"a": "模型"}'.encode("gbk")), "Save it as UTF-8"),
        ("generation_config.json", lambda path: path.write_text(""), "not valid JSON"),
    ],
)
def test_a_damaged_file(folder, refused, name, damage, named):
    assert (folder / name).exists()
    damage(folder / name)
    refused(folder, name, named)


def test_a_shard_that_vanishes_as_it_is_opened(folder, refused, files_vanish_when_mapped):
    refused(folder, "Cannot map", ".safetensors", "No such file")


def test_a_hub_cache_copied_without_its_blobs(folder, refused):
    _, snapshot = as_hub_cache(folder)
    (snapshot / SHARD).resolve().unlink()
    refused(snapshot, SHARD, "cp -rL")


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        (NORM, torch.ones(95), "has shape [95], but config.json implies [96]"),
        (NORM, torch.ones(96, dtype=torch.int8), "stored as I8"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(256), "does not use"),
        ("model.layers.0.mlp.shared_expert.up_proj.weight", torch.ones(2, 96), "does not use"),
        ("model.layers.2.input_layernorm.weight", torch.ones(96), "does not use"),
    ],
)
def test_a_misshapen_or_unused_tensor(folder, refused, name, tensor, named):
    refused(folder, change_tensor(folder, name, tensor), name, named)


@pytest.mark.parametrize("name", [NORM, "lm_head.weight", "model.layers.1.mlp.experts.15.down_proj.weight"])
def test_a_missing_tensor(folder, refused, name):
    change_tensor(folder, name, None)
    refused(folder, INDEX, name, "download the model again")


@pytest.mark.parametrize("form", ["../{name}", "sub/../../{name}", "{parent}/{name}"])
def test_an_index_may_not_reach_outside_the_folder(folder, refused, form):
    shutil.copy(folder / SHARD, folder.parent)
    outside = form.format(name=SHARD, parent=folder.parent)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARD, outside))
    refused(folder, INDEX, "outside the model's folder")


def test_pickled_weights(folder, refused):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model-00001-of-00002.bin").write_bytes(b"\x80\x02")
    refused(folder, "pytorch_model-00001-of-00002.bin", "Convert to safetensors")


def test_a_path_that_is_not_a_models_folder(folder, refused):
    refused(folder.parent, f"Did you mean {folder}?")
    refused(folder / SHARD, "is a file")
    refused(folder / "nowhere", "There is no folder")
    refused("", "must be a folder or a hub name")
    (folder / "config.json").rename(folder / "adapter_config.json")
    refused(folder, "merge that into its base model")
