"""Other engines' models: transformers through hooks, real msprobe dumps, and plain files of taps."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from ascend_llm import InvalidInputError
from ascend_llm.compare import compare, compare_dump, compare_module, trace
from tests.compare.models import TOKENS, copy, edit_weight, faults_of, taps_of, with_near_ties
from tests.compare.test_faults import plant_named
from tests.tiny import edit_json, write_tiny
from tests.vendor import installed

MSPROBE = (
    "mindstudio-probe==26.2.0",
    "tensorboard",
    "protobuf",
    "absl-py",
    "einops",
    "openpyxl",
    "et_xmlfile",
    "pandas",
    "pytz",
)
DUMPING = """
import sys, torch, transformers
from msprobe.pytorch import PrecisionDebugger

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
debugger = PrecisionDebugger(task="tensor", dump_path=sys.argv[2], level="L0")
for factor in (1, 1.05):
    model.model.layers[1].self_attn.v_proj.weight.data *= factor
    debugger.start(model=model)
    ids = torch.tensor([[3, 141, 59, 26, 53, 58]])
    model.generate(ids, min_new_tokens=3, max_new_tokens=3, do_sample=False)
    debugger.stop()
    debugger.step()
"""


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_tiny(folder, "llama").bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3_moe", "granitemoe", "qwen3_5_moe_text", "qwen3_next"]
)
def test_transformers_passes_in_prefill_and_from_its_cache(tmp_path, family, dtype):
    write_tiny(tmp_path, family)
    module = load(tmp_path, dtype=dtype)
    report = compare_module(tmp_path, module, token_ids=TOKENS)
    assert report.passed and not report.to_dict()["notes"], report
    assert {"embed", "layers.1.ffn_norm", "layers.1.output", "logits"} <= taps_of(report).keys()
    assert report.to_dict()["phases"] == {"prefill": 11, "decode": 2}
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


def scale(module):
    module.model.layers[1].self_attn.k_proj.weight.data *= 1.03


def transpose(module):
    weight = module.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T.contiguous()


def other_theta(module):
    rotary = module.model.rotary_emb
    rotary.inv_freq = 500.0 ** -(torch.arange(len(rotary.inv_freq)) / len(rotary.inv_freq))


def other_epsilon(module):
    module.model.layers[1].post_attention_layernorm.variance_epsilon = 0.2


def not_renormalised(module):
    module.model.layers[1].mlp.gate.norm_topk_prob = False


def wrong_in_decode(module):
    attention = module.model.layers[1].self_attn
    attention.o_proj.register_forward_hook(lambda _, x, out: out * (2 if out.shape[1] == 1 else 1))


@pytest.mark.parametrize(
    ("spoil", "tap", "words"),
    [
        (scale, "layers.1.attn.k", "is 1.03 times what it should be"),
        (transpose, "layers.0.attn.out", "o_proj.weight is transposed"),
        (other_theta, "layers.0.attn.context", "rope_theta, is about 500,"),
        (other_epsilon, "layers.1.ffn_norm", "epsilon is about 2.0e-01"),
        (not_renormalised, "layers.1.moe.topk_w", "not renormalised"),
        (wrong_in_decode, "layers.1.attn.out", "wrong in decode;"),
    ],
)
def test_a_wrong_module_is_named_with_its_cause(model, spoil, tap, words):
    spoil(module := load(model))
    report = compare_module(model, module, token_ids=TOKENS)
    assert report.first_divergence == tap and words in str(report), report
    assert {name.split(".", 2)[2] for name in faults_of(report)} == {tap.split(".", 2)[2]}


@pytest.mark.npu
def test_a_module_on_an_npu_is_recorded(llama):
    module = load(llama, dtype=torch.float16, attn_implementation="eager").npu()
    compare_module(llama, module, token_ids=TOKENS).assert_passed()


class Fused(nn.Module):
    """As vLLM builds a layer: joined projections, and norms that add the stream in place."""

    class Norm(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.call = inner.forward

        def forward(self, x, residual=None):
            return self.call(x) if residual is None else (x.copy_(self.call(residual.add_(x))), residual)

    class Joined(nn.Module):
        def __init__(self, *parts):
            super().__init__()
            self.weight = nn.Parameter(torch.cat([part.weight for part in parts]))

        def forward(self, x):
            return nn.functional.linear(x, self.weight), None

    def __init__(self, layer):
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.input_layernorm = self.Norm(layer.input_layernorm)
        self.post_attention_layernorm = self.Norm(layer.post_attention_layernorm)
        self.self_attn = nn.ModuleDict(
            {"qkv_proj": self.Joined(attention.q_proj, attention.k_proj, attention.v_proj)}
        )
        self.mlp = nn.ModuleDict({"gate_up_proj": self.Joined(mlp.gate_proj, mlp.up_proj)})
        self.attend, self.down = attention.forward, mlp.down_proj.forward

    def forward(self, x, residual, angles):
        x, residual = (
            (self.input_layernorm(x), x.clone()) if residual is None else self.input_layernorm(x, residual)
        )
        self.self_attn.qkv_proj(x)
        x, residual = self.post_attention_layernorm(self.attend(x[None], angles, None)[0][0], residual)
        gate, up = self.mlp.gate_up_proj(x)[0].chunk(2, -1)
        return self.down(nn.functional.silu(gate) * up), residual


def test_fused_modules_other_names_and_a_run_of_ones_own(llama):
    inner = load(llama).model
    module = nn.ModuleDict({"table": inner.embed_tokens, "layers": nn.ModuleList(map(Fused, inner.layers))})

    def run(ids):
        x, residual = module.table(ids[0]), None
        angles = inner.rotary_emb(x, torch.arange(len(x))[None])
        for layer in module.layers:
            x, residual = layer(x, residual, angles)

    options = {"token_ids": TOKENS, "run": run, "names": {"table": "embed"}}
    report = compare_module(llama, module, **options)
    assert report.passed and {"embed", "layers.1.input", "layers.1.attn.v"} <= taps_of(report).keys(), report
    module.layers[1].mlp.gate_up_proj.weight.data = module.layers[1].mlp.gate_up_proj.weight.flip(0)
    assert compare_module(llama, module, **options).first_divergence == "layers.1.mlp.gate_up"
    assert compare_module(llama, module, layer=0, **options).passed
    with pytest.raises(InvalidInputError, match=r"Use one of .*attn\.q"):
        compare_module(llama, module, names={"layers.*.wq": "query"})
    with pytest.raises(InvalidInputError, match="No submodule with a known name"):
        compare_module(llama, nn.Identity())


@pytest.fixture(scope="module")
def dumped(model, tmp_path_factory):
    """Step 0 is right, and step 1 has a projection that is 5% too large."""
    folder = tmp_path_factory.mktemp("dump") / "dump"
    environment = os.environ | {"PYTHONPATH": str(installed(*MSPROBE, importable=False))}
    subprocess.run(
        [sys.executable, "-c", DUMPING, model, folder], env=environment, check=True, cwd=folder.parent
    )
    return folder


def test_msprobe_dumps_are_judged(model, dumped, run):
    code, out, _ = run("compare", model, "--dump", dumped)
    assert code == 0 and "6 prefill, 2 decode" in out and "first 3 forward passes" in out, out
    report = compare_dump(model, dumped / "step1")
    assert faults_of(report) == ["layers.1.attn.v"] and "1.05" in report.cause
    with pytest.raises(InvalidInputError, match="has other tokens"):
        compare_dump(model, dumped, token_ids=[1])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_msprobe_files_are_never_unpickled_freely(model, dumped, tmp_path, run):
    folder = copy(dumped / "step0", tmp_path)
    file = next(folder.glob("*/dump_tensor_data/*0.self_attn.q_proj.*.0.output.0.pt"))
    torch.save(Trap(tmp_path / "ran"), file)
    code, _, errors = run("compare", model, "--dump", folder)
    assert code == 2 and "does not hold a plain tensor" in errors and not (tmp_path / "ran").exists()
    file.unlink()
    assert "is missing" in run("compare", model, "--dump", folder)[2]
    next(folder.glob("*/dump.json")).write_text('{"task": "statistics", "data": {}}')
    assert 'task "tensor"' in run("compare", model, "--dump", folder)[2]


def saved(tmp_path, **tensors):
    save_file(
        {name: tensor.detach().clone() for name, tensor in tensors.items()}, tmp_path / "taps.safetensors"
    )
    return tmp_path


@pytest.mark.parametrize("rows", [slice(None), slice(-1, None)], ids=["all", "last"])
def test_logits_alone_are_enough_even_with_near_ties(model, tmp_path, rows):
    tied, ids = with_near_ties(model, tmp_path), torch.tensor([TOKENS])
    module = load(tied)
    report = compare_dump(tied, saved(tmp_path, logits=module(ids).logits[:, rows].float(), input_ids=ids))
    assert report.passed and "bfloat16" in report.to_dict()["tested"] and "record more taps" in str(report)
    module.model.norm.weight.data *= -1
    file = saved(tmp_path, logits=module(ids).logits[:, rows]) / "taps.safetensors"
    assert compare_dump(tied, file, token_ids=TOKENS).first_divergence == "logits"


def test_a_few_taps_bracket_the_fault(llama, tmp_path):
    module = load(llama)
    module.model.layers[1].mlp.down_proj.weight.data *= 1.2
    output = module(torch.tensor([TOKENS]), output_hidden_states=True)
    taps = {
        "layers.0.output": output.hidden_states[1],
        "final_norm": output.hidden_states[-1],
        "mine": torch.ones(1),
    }
    report = compare_dump(llama, saved(tmp_path, logits=output.logits, **taps), token_ids=TOKENS)
    assert faults_of(report) == ["final_norm"] and "['mine']" in str(report), report


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"logits": torch.ones(3, 275)}, "has no token_ids"),
        ({"hidden": torch.ones(3)}, "no safetensors with taps"),
        ({"embed": torch.ones(128, 3), "token_ids": torch.ones(3)}, r"must be floats \[3, 128\]"),
        ({"logits": torch.ones(275), "token_ids": torch.tensor([999])}, "outside the vocabulary"),
    ],
)
def test_a_bad_file_of_taps_is_refused(model, tmp_path, tensors, words):
    with pytest.raises(InvalidInputError, match=words):
        compare_dump(model, saved(tmp_path, **tensors))


def test_a_pass_between_traces_names_the_command_that_sees_what_it_missed(
    model, recorded, tmp_path, plant, monkeypatch
):
    plant("linear", lambda right, x, matrix: right(x, matrix) * (1.012 if x.shape[1] == 128 else 1))
    suspect = trace(model, tmp_path / "suspect", token_ids=TOKENS, backend="reference")
    monkeypatch.undo()
    passed = compare(suspect, reference=recorded)
    assert passed and passed.to_dict()["sensitivity"]["worst"] > 0.012, passed
    assert f"`ascend-llm compare {model} --dump {suspect}`" in str(passed)
    assert compare_dump(model, suspect).first_divergence == "layers.1.attn.q"
    assert compare_dump(model, recorded).passed


def test_an_error_of_the_size_that_a_pass_states_is_found(model, plant):
    options = {"token_ids": TOKENS, "reference": "reference", "backend": "reference", "dtype": "bfloat16"}
    passed = compare(model, **options)
    assert "--dtype float32" in str(passed) and "--engine" in str(passed)
    plant(
        "finalize", lambda right, *given: right(*given) * (1 + 1.2 * passed.to_dict()["sensitivity"]["worst"])
    )
    assert compare(model, **options).first_divergence == "layers.1.moe.out"


Q = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda at: edit_weight(at, Q, lambda w: w * 1.25), f"The tested {Q} is 1.25 times the reference's"),
        (
            lambda at: edit_weight(at, Q, lambda w: w.T.reshape(w.shape)),
            f"{Q} is the reference's, transposed",
        ),
        (lambda at: edit_weight(at, Q, lambda w: w.reshape(w.shape[::-1]).T), "the reference's, transposed"),
        (lambda at: edit_weight(at, Q, lambda w: w.flip(0)), f"They differ in {Q}"),
        (
            lambda at: edit_json(at / "config.json", rope_parameters={"rope_theta": 300}),
            "The tested rope_theta is 300, and the reference's about 10,000",
        ),
    ],
)
def test_another_checkpoint_is_told_from_the_reference_without_blame(model, recorded, tmp_path, spoil, words):
    spoil(other := copy(model, tmp_path))
    cause = compare(other, reference=recorded).cause
    assert words in cause and "fault" not in cause


def test_the_values_that_are_shown_differ(model, plant):
    plant_named(plant, "rope pairing")
    report = compare(model, token_ids=TOKENS, reference="reference", backend="reference")
    token, got, expected = re.search(r"from index \[(\d+).*?: (.*), expected (.*)", str(report)).groups()
    assert got != expected and int(token) == taps_of(report)["layers.1.attn.q_rope"]["token"] > 0


@pytest.mark.npu
def test_the_vendors_operator_is_named(model, plant):
    plant_named(plant, "swiglu swapped")
    report = compare(model, token_ids=TOKENS, reference="reference", backend="ascend", dtype="float16")
    assert report.first_divergence == "layers.1.moe.act" and "computed by npu_swiglu" in str(report)
