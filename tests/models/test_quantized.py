import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_llm import LLM, CheckpointError, LookaheadConfig
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.checkpoint.formats.base import read_weight
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from tests.engine.checks import assert_same_bits, greedy, one_by_one
from tests.engine.test_lookahead import accepted
from tests.quantized import DYNAMIC, FLOAT, MIX, STATIC, everywhere, usual, write_quantized
from tests.tiny import edit_json, random_prompt, reference_logits

DESCRIPTION, WEIGHTS = "quant_model_description.json", "quant_model_weights.safetensors"
QUERY, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.3.up_proj"
EXPORTS = Path(__file__).parents[2] / "data/modelslim"
PROMPTS = [random_prompt(3, seed) for seed in range(8)]


def each_its_own(name):
    kinds = {"q_proj": STATIC, "k_proj": FLOAT, "v_proj": MIX, "gate_proj": DYNAMIC, "lm_head": DYNAMIC}
    return kinds.get(name.rpartition(".")[2], STATIC)


CASES = {
    "as deployed, with biases": {"biases": True},
    "static experts, old export": {"kind_of": everywhere(STATIC), "biases": True, "old": True},
    "mix": {"kind_of": everywhere(MIX), "family": "qwen2"},
    "each its own, tied": {"kind_of": each_its_own, "family": "qwen2", "tie_word_embeddings": True},
}


def errors_against(model, results):
    """The largest for each request."""
    return torch.stack([(r.outputs[0].logits - reference_logits(model, r)).abs().max() for r in results])


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_the_simulated_quantisation(tmp_path, target, case):
    model = write_quantized(tmp_path, **CASES[case])
    errors = errors_against(
        model, target.llm(tmp_path, self_check="off", lookahead=None).generate(PROMPTS, greedy(3))
    )
    # The last bit of a float can round an activation the other way. Then errors are the size of int8's own.
    assert errors.max() < 0.25
    if target.dtype == "float32":
        assert errors.median() < target.tolerance


def rewrite(path, changes):
    tensors = load_file(path) | changes
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, path)


def assert_the_exporters_logits(folder, **options):
    expected = load_file(folder / "expected.safetensors")
    llm = LLM(folder, skip_tokenizer_init=True, **options)
    errors = (llm.forward(expected["tokens"]).cpu() - expected["logits"]).abs().amax(-1)
    # The exporter simulates a float bias but stores an integer one, so some activations round the other way.
    # The other positions agree to float32's error, which a misread tensor would leave to none.
    assert errors.quantile(0.2) < 1e-5 and errors.max() < 0.25
    assert (expected["logits"] - expected["unquantized"]).abs().amax(-1).median() > 0.01


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("export", ["moe-shifted", "old-per-tensor"])
def test_real_exports_give_the_exporters_own_logits(export, backend):
    assert_the_exporters_logits(EXPORTS / export, backend=backend)


@pytest.mark.parametrize("export", ["w4a8", "w8a16", "old-w4a8", "old-w4a16", "old-w4a16-unpacked"])
def test_real_exports_in_other_widths_give_the_exporters_own_logits(export, target):
    expected = load_file(EXPORTS / export / "expected.safetensors")
    llm = target.llm(EXPORTS / export, skip_tokenizer_init=True, self_check="off")
    errors = (llm.forward(expected["tokens"]).cpu() - expected["logits"]).abs().amax(-1)
    if export == "w8a16":
        assert errors.max() < target.tolerance
    else:  # its simulation rounds W4A8's inputs, and is closed source and slightly off for the old W4A16
        assert errors.median() < 0.12 * (expected["logits"] - expected["unquantized"]).abs().amax(-1).median()


def test_what_else_published_folders_hold_changes_nothing(tmp_path):
    folder = shutil.copytree(EXPORTS / "old-per-tensor", tmp_path / "model")
    buffer, rotation = "model.layers.0.self_attn.rotary_emb.inv_freq", {"global_rotation": "optional/quarot"}
    rewrite(folder / "quant_model_weight_w8a8.safetensors", {buffer: torch.ones(8)})
    settings = {"kv_quant_type": None, "fa_quant_type": None, "group_size": 0, "fraction": 0.01, "w_bit": 8}
    offline = {"optional": {"quarot": {"rotation_map": rotation}}}
    edit_json(folder / "quant_model_description_w8a8.json", **settings, **offline, **{buffer: FLOAT})
    edit_json(folder / "config.json", quantize="w8a8", quantization_config=settings)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone"}}')
    assert_the_exporters_logits(folder)


def test_norm_biases_of_zeros_are_not_added():
    stored = StoredModel(ModelSource(EXPORTS / "old-per-tensor"))
    pieces = stored.layout.layer(0)
    weights = stored.load(pieces, ReferenceBackend(torch.float32, torch.device("cpu")))
    assert pieces.vectors.keys() - weights.keys() == {"query_norm_bias", "key_norm_bias"}


def test_of_two_copies_of_a_norm_float_projections_get_the_one_from_before_smoothing(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 4}
    model = write_quantized(tmp_path, lambda name: FLOAT if "self_attn" in name else usual(name), **sizes)
    tensors, smoothed = load_file(tmp_path / WEIGHTS), {}
    for norm in ("model.norm", "model.layers.0.input_layernorm"):
        smoothed[f"{norm}.module.weight"] = 3 * tensors[f"{norm}.weight"]
        smoothed[f"{norm}.module.bias"] = torch.ones(96)
    shared = "model.layers.0.post_attention_layernorm"  # by the float router and the int8 experts
    rewrite(tmp_path / WEIGHTS, smoothed | {f"{shared}.module.weight": tensors[f"{shared}.weight"]})
    assert errors_against(model, LLM(tmp_path).generate(PROMPTS, greedy(3))).median() < 1e-4

    rewrite(tmp_path / WEIGHTS, {f"{shared}.module.weight": torch.ones(96)})
    with pytest.raises(CheckpointError, match=rf"{shared}.weight in .* differs from {shared}.module.weight"):
        LLM(tmp_path)


def test_without_a_declared_dtype_that_of_the_embedding_is_used(tmp_path):
    folder = shutil.copytree(EXPORTS / "old-per-tensor", tmp_path / "model")
    name = "model.embed_tokens.weight"
    rewrite(folder / "quant_model_weight_w8a8.safetensors", {name: torch.ones(64, 32).half()})
    assert StoredModel(ModelSource(folder)).dtype() == torch.float32
    edit_json(folder / "config.json", dtype=None)
    assert StoredModel(ModelSource(folder)).dtype() == torch.float16


def test_the_same_bits_alone_in_a_batch_with_lookahead_and_on_any_threads(tmp_path):
    write_quantized(tmp_path, biases=True)
    prompts = [{"prompt_token_ids": random_prompt(4 + i, i)["prompt_token_ids"] * 5} for i in range(4)]
    busy = LLM(
        tmp_path, backend="cpu", threads=3, max_num_batched_tokens=24, lookahead=LookaheadConfig(2, 3, 2)
    )
    results = busy.generate(prompts, greedy(40))
    plain = LLM(tmp_path, backend="cpu", threads=1, enforce_eager=True)
    assert_same_bits(results, one_by_one(plain, prompts, greedy(40)))
    assert accepted(results) > 0


def test_two_ranks_agree_with_one_on_a_static_checkpoint_with_biases(tmp_path):
    model = write_quantized(tmp_path, everywhere(STATIC), biases=True, mlp_only_layers=[1])
    with LLM(tmp_path, backend="cpu", tensor_parallel_size=2) as llm:
        results = llm.generate(PROMPTS, greedy(3))
    for ours, alone in zip(results, LLM(tmp_path, backend="cpu").generate(PROMPTS, greedy(3)), strict=True):
        assert ours.outputs[0].token_ids == alone.outputs[0].token_ids
    assert errors_against(model, results).median() < 1e-4


def test_each_rank_takes_off_the_offset_of_its_own_columns(tmp_path):
    write_quantized(tmp_path, everywhere(STATIC), "llama")
    name = "model.layers.0.mlp.down_proj"
    assert load_file(tmp_path / WEIGHTS)[f"{name}.input_offset"].abs() > 5
    for index in range(2):
        stored = StoredModel(ModelSource(tmp_path), Rank(index, 2))
        part = read_weight(stored.shards, stored.layout.layer(0).matrices["down"].parts[0])
        assert not part.product(torch.zeros(1, 40)).any()


def test_experts_that_differ_in_type_run_in_float(tmp_path, caplog):
    model = write_quantized(tmp_path, lambda name: FLOAT if name == EXPERT else usual(name))
    assert errors_against(model, LLM(tmp_path).generate(PROMPTS, greedy(3))).max() < 0.25
    assert "differ in type" in caplog.text


def test_the_counted_bytes_are_those_of_the_tensors_in_use(tmp_path):
    write_quantized(tmp_path, lambda name: FLOAT if "layers.1.mlp" in name else usual(name), biases=True)
    unread = ("weight_offset", "input_scale", "input_offset", "proj.bias")
    tensors = load_file(tmp_path / WEIGHTS)
    expected = sum(tensor.nbytes for name, tensor in tensors.items() if not name.endswith(unread))
    (tmp_path / WEIGHTS).unlink()
    assert StoredModel(ModelSource(tmp_path)).own_bytes(4).total == expected


@pytest.mark.parametrize("stem", ["quant_model_weights", "quant_model_weight_w8a8_dynamic"])
def test_shards_a_bom_and_a_repeated_description_read_as_the_plain_export(tmp_path, stem):
    write_quantized(tmp_path)
    expected = LLM(tmp_path).generate(PROMPTS[0], greedy(2))
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    (tmp_path / WEIGHTS).unlink()
    files = {name: f"{stem}-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    description = json.loads((tmp_path / DESCRIPTION).read_text())
    (tmp_path / DESCRIPTION).write_text(json.dumps(description, indent=1), "utf-8-sig", newline="\r\n")
    edit_json(tmp_path / "config.json", quantization_config=description)
    assert_same_bits(LLM(tmp_path).generate(PROMPTS[0], greedy(2)), expected)


@pytest.mark.parametrize(
    ("types", "tensors", "message"),
    [
        ({f"{QUERY}.weight": "W4A4_DYNAMIC"}, {}, "q_proj.weight has the type W4A4_DYNAMIC"),
        ({f"{QUERY}.weight": "W8A8S"}, {}, "the type W8A8S"),
        ({"kv_cache_type": "C8"}, {}, "kv_cache_type is C8"),
        ({"model.layers.0.self_attn.quant_type": "FP8_DYNAMIC"}, {}, "quant_type has the type FP8_DYNAMIC"),
        ({"reduce_quant_type": "per_channel"}, {}, "reduce_quant_type is per_channel"),
        ({f"{QUERY}.div.mul_scale": FLOAT}, {}, "mul_scale smooths an input at run time"),
        ({"group_size": 64}, {}, "group_size is 64"),
        ({"metadata": {"quarot": {"max_tp_size": 4}}}, {}, "QuaRot"),
        ({f"{QUERY}.weight": FLOAT}, {}, "q_proj.deq_scale .* does not use"),
        ({}, {f"{QUERY}.weight": torch.ones(256, 96)}, "stored as F32, not as I8"),
        ({}, {f"{QUERY}.quant_bias": None}, "lacks the tensor .*quant_bias"),
        ({}, {f"{QUERY}.input_scale": torch.zeros(1)}, "input_scale in .* is 0.0"),
        ({}, {f"{EXPERT}.weight_scale": torch.ones(48, 2)}, r"has shape \[48, 2\]"),
        ({}, {f"{EXPERT}.weight_scale": torch.full((48, 1), torch.nan)}, "not finite"),
        ({}, {f"{EXPERT}.weight_offset": torch.ones(48, 1)}, "weight_offset in .* is not zero"),
        ({}, {f"{EXPERT}.bias": torch.ones(48)}, "up_proj.bias, which .* does not use"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tmp_path, types, tensors, message):
    write_quantized(tmp_path, num_hidden_layers=1, num_experts=4)
    edit_json(tmp_path / DESCRIPTION, **types)
    rewrite(tmp_path / WEIGHTS, tensors)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)


def test_weights_without_their_description_say_so(tmp_path):
    write_quantized(tmp_path, family="llama")
    (tmp_path / DESCRIPTION).unlink()
    with pytest.raises(CheckpointError, match=f"need their {DESCRIPTION}"):
        LLM(tmp_path)
