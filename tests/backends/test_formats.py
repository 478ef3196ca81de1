"""A weight format that the package does not know, defined here: 4-bit codes with a step for each output."""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ascend_llm import LLM, CheckpointError
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.interface import FormatKernels
from ascend_llm.backends.reference.backend import ReferenceBackend, SeparateExperts
from ascend_llm.backends.weights import QuantizedWeight
from ascend_llm.checkpoint.formats import QUANT_METHODS
from ascend_llm.checkpoint.formats.base import QuantConfig, Scales, WeightFormat
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.compare import compare
from tests.cli.conftest import cli  # noqa: F401
from tests.engine.checks import greedy
from tests.steady import write_steady
from tests.tiny import edit_json, random_prompt, reference_logits


@dataclass(frozen=True)
class NibbleWeight(QuantizedWeight):
    codes: Tensor  # uint8 [out, in / 2], the even input in the low half
    step: Tensor  # float32 [out]
    format = "nibbles"

    @property
    def shape(self):
        return torch.Size([len(self.codes), 2 * self.codes.shape[1]])

    def dequantized(self):
        values = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
        return (values.float() - 8) * self.step[:, None]


class Nibbles(WeightFormat):
    name, scheme = "nibbles", "W4A16"

    def tensors(self, piece):
        module, (outputs, inputs) = piece.name.removesuffix(".weight"), piece.shape
        rows, columns = (*piece.index, slice(None))[:2]
        start, stop, _ = columns.indices(inputs)
        index = (rows, slice(start // 2, stop // 2))
        return [
            Piece(f"{module}.codes", (outputs, inputs // 2), index, stored_as=("U8",)),
            Scales(f"{module}.step", (outputs,), (rows,), typical=0.01),
        ]

    def read(self, shards, piece):
        return NibbleWeight(*map(shards.read, self.tensors(piece)))

    def nbytes(self, outputs, inputs):
        return outputs * (inputs // 2 + 4)


class NibbleConfig(QuantConfig):
    def __init__(self, section):
        self.ending = section.text("modules")

    def format_of(self, module):
        return Nibbles() if module.endswith(self.ending) else None


class NibbleLinear:
    """A kernel for the reference backend, which keeps the codes packed."""

    calls = 0

    def __init__(self, backend, parts, bias):
        codes, step = torch.cat([part.codes for part in parts]), torch.cat([part.step for part in parts])
        self.weight = NibbleWeight(codes, step)

    def __call__(self, x):
        NibbleLinear.calls += 1
        return self.weight.product(x).to(x.dtype)


NIBBLE_KERNELS = FormatKernels(NibbleLinear, SeparateExperts)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The checkpoint's folder, and transformers' model with the weights that the codes stand for."""
    folder, rounded_folder = tmp_path_factory.mktemp("packed"), tmp_path_factory.mktemp("rounded")
    model = write_steady(folder)
    rounded, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in rounded.items():
        if not name.endswith("_proj.weight"):
            stored[name] = weight
            continue
        step = weight.abs().amax(1).clamp(min=1e-8) / 7
        values = (weight / step[:, None]).round()
        rounded[name], codes = values * step[:, None], (values + 8).to(torch.uint8)
        module = name.removesuffix(".weight")
        stored |= {f"{module}.codes": codes[:, ::2] + 16 * codes[:, 1::2], f"{module}.step": step}
    model.config.save_pretrained(rounded_folder)
    save_file(rounded, rounded_folder / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "nibbles", "modules": "_proj"})
    return folder, type(model).from_pretrained(rounded_folder, dtype=torch.float32)


@pytest.fixture
def known(monkeypatch):
    monkeypatch.setitem(QUANT_METHODS, "nibbles", NibbleConfig)


def test_until_it_is_listed_it_is_refused_by_name(packed):
    with pytest.raises(CheckpointError, match="nibbles quantisation is not supported"):
        LLM(packed[0])


def test_a_backend_without_a_kernel_widens_it(target, packed, known):
    (result,) = target.llm(packed[0]).generate(random_prompt(20), greedy(6))
    target.assert_logits_close(result.outputs[0].logits, reference_logits(packed[1], result))


def test_a_backend_with_a_kernel_uses_it(packed, known, monkeypatch):
    monkeypatch.setitem(ReferenceBackend.formats, "nibbles", NIBBLE_KERNELS)
    llm = LLM(packed[0], backend="reference", lookahead=None)
    monkeypatch.setattr(NibbleLinear, "calls", 0)
    (result,) = llm.generate(random_prompt(1), greedy(3))
    assert (result.outputs[0].logits - reference_logits(packed[1], result)).abs().max() < 1e-4
    config = packed[1].config  # each step has two products in attention, and two for each chosen expert
    assert NibbleLinear.calls == 3 * config.num_hidden_layers * (2 + 2 * config.num_experts_per_tok)


def test_plan_counts_it_as_the_backend_would_hold_it(packed, known, cli, tmp_path, monkeypatch):  # noqa: F811
    def planned_bytes():
        options = [
            "--device",
            "cpu",
            "--dtype",
            "float32",
            "--bandwidth-gb-s",
            1,
            "--json",
            tmp_path / "plan.json",
        ]
        assert cli("plan", packed[0], *options)[0] == 0
        report = json.loads((tmp_path / "plan.json").read_text())
        assert report["quantization"] == "W4A16"
        return report["splits"][0]["weight_bytes"]

    assert planned_bytes() == 4 * packed[1].num_parameters()
    monkeypatch.setitem(CpuBackend.formats, "nibbles", NIBBLE_KERNELS)
    assert planned_bytes() == sum(each.nbytes for each in load_file(packed[0] / "model.safetensors").values())


def test_compare_passes_it_and_finds_a_fault_in_its_kernel(packed, known, monkeypatch):
    options = {"token_ids": list(range(20)), "dtype": "float32"}
    compare(packed[0], backend="cpu", **options).assert_passed()

    def swapped_nibbles(backend, parts, bias):
        swapped = [NibbleWeight(part.codes >> 4 | part.codes << 4, part.step) for part in parts]
        return NibbleLinear(backend, swapped, bias)

    monkeypatch.setitem(ReferenceBackend.formats, "nibbles", FormatKernels(swapped_nibbles, SeparateExperts))
    assert compare(packed[0], backend="reference", **options).first_divergence == "layers.0.attn.q"
