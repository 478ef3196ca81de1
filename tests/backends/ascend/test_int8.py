"""W8A8 on the vendor's operators."""

import dataclasses
import json

import pytest
import torch

from ascend_llm import LLM, LookaheadConfig
from ascend_llm.backends.ascend import kernels
from ascend_llm.backends.group import ALONE
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.w8a8 import Int8Weight, StaticInput
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.decoder import Layer
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.taps import untapped
from tests.backends.ascend.checks import one_decode_step, problem_of, warnings
from tests.cli.conftest import cli  # noqa: F401
from tests.engine.checks import greedy
from tests.engine.test_lookahead import LOOPING
from tests.insides import executor_of
from tests.npu_sim import planted, record
from tests.quantized import DYNAMIC, FLOAT, STATIC, everywhere, usual, write_quantized
from tests.tiny import random_prompt, reference_logits

SMALL = {"lookahead": LookaheadConfig(2, 3, 2), "max_num_seqs": 4, "max_num_batched_tokens": 64}
SHAPES = kernels.with_all_formats(OperatorShapes(64, 2, 1, 32, experts=8, top_k=2, expert_size=32))
# Rounding to 16 bits tips some activations to the next int8 value, so errors are about int8's own, 0.02.
TOLERANCE = 0.04
INT8_OPERATORS = set(kernels.QUANTIZED_KERNELS)


def of_every_kind(name):
    """The second layer has the types that the first lacks."""
    if "layers.1" in name:
        return {STATIC: DYNAMIC, DYNAMIC: STATIC, FLOAT: FLOAT}[usual(name)]
    return DYNAMIC if name == "lm_head" else usual(name)


@pytest.fixture(scope="module")
def int8_moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8_moe")
    return folder, write_quantized(folder, of_every_kind, biases=True, head_dim=128, num_hidden_layers=2)


def error_of(llm, model):
    """In a mean logit, over prefill, decode and verification. Logits are about 1 in size."""
    results = llm.generate([random_prompt(20), random_prompt(7)], greedy(6, **LOOPING))
    return max((each.outputs[0].logits - reference_logits(model, each)).abs().mean() for each in results)


@pytest.mark.npu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_checked_and_replayed_with_trees_the_logits_are_right(int8_moe, caplog, dtype):
    llm = LLM(int8_moe[0], dtype=dtype, self_check="strict", **SMALL)
    assert error_of(llm, int8_moe[1]) < TOLERANCE
    executor = executor_of(llm)
    assert executor.backend.kernels.keys() > INT8_OPERATORS and not warnings(caplog)
    assert any(bucket.queries > 1 for bucket in executor.runners["engine"]._graphs)


@pytest.mark.simulator
@pytest.mark.usefixtures("fresh_verdicts")
@pytest.mark.parametrize(
    ("faults", "replaced", "replays"),
    [
        (["quantizers_truncate"], {"dynamic_quant", "static_quant", "quantized_routing"}, True),
        (
            ["missing:npu_quant_matmul", "no_integer_bias", "unsorted_scales"],
            {"dynamic_matmul", "static_matmul", "static_grouped_matmul", "quantized_routing"},
            False,
        ),
    ],
    ids=["quantisers", "products"],
)
def test_only_what_is_faulty_is_replaced_and_the_output_stays_right(
    int8_moe, caplog, faults, replaced, replays
):
    with planted(*faults), record() as seen:
        llm = LLM(int8_moe[0], dtype="float16", **SMALL)
        assert error_of(llm, int8_moe[1]) < TOLERANCE
    assert sorted(message.partition(":")[0] for message in warnings(caplog)) == sorted(replaced)
    assert executor_of(llm).traits.replays == replays and not seen.cpu_fallbacks


@pytest.mark.simulator
def test_unchecked_a_faulty_product_garbles_the_output(int8_moe):
    with planted("no_integer_bias"):
        llm = LLM(int8_moe[0], dtype="float16", self_check="off", enforce_eager=True, **SMALL)
        assert error_of(llm, int8_moe[1]) > 5 * TOLERANCE


@pytest.mark.simulator
@pytest.mark.parametrize("operator", sorted(INT8_OPERATORS))
def test_each_probe_notices_wrong_values_even_in_bfloat16(target, operator):
    kernel = kernels.VENDOR_KERNELS[operator][0]
    with planted(f"wrong:{kernel.split()[0]}"):
        assert "disagrees" in problem_of(target.backend(torch.bfloat16), SHAPES, operator, kernel)


@pytest.mark.simulator
@pytest.mark.parametrize("operator", ["dynamic_quant", "static_quant", "quantized_routing"])
def test_a_quantiser_that_truncates_is_noticed_even_in_bfloat16(target, operator):
    backend, shapes = target.backend(torch.bfloat16), dataclasses.replace(SHAPES, hidden_size=512)
    with planted("quantizers_truncate"):
        assert "disagrees" in problem_of(backend, shapes, operator, kernels.VENDOR_KERNELS[operator][0])


def test_only_the_operators_that_a_model_uses_are_tried():
    def extra(dtype="float16", **formats):
        candidates = kernels.candidates_for(OperatorShapes(64, 2, 1, 32, experts=8, **formats), dtype)
        return {operator: candidates[operator] for operator in INT8_OPERATORS & candidates.keys()}

    assert not extra()
    assert extra(linear_formats=("w8a8_static",)).keys() == {"static_quant", "static_matmul"}
    assert extra(expert_formats=("w8a8_dynamic",)).keys() == {
        "dynamic_quant",
        "dynamic_grouped_matmul",
        "quantized_routing",
    }
    assert list(extra("float32", linear_formats=("w8a8_dynamic",)).values()) == [[kernels.PLAIN]] * 2


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("kind_of", "dtype", "most"),
    [(everywhere(DYNAMIC), "bfloat16", 22), (usual, "float16", 24)],
    ids=["dynamic", "static"],
)
def test_the_calls_of_a_layer_and_one_read_back(tmp_path, kind_of, dtype, most, record_property):
    calls = []
    for layers in (1, 2):
        write_quantized(folder := tmp_path / str(layers), kind_of, head_dim=128, num_hidden_layers=layers)
        llm = LLM(folder, dtype=dtype, enforce_eager=True, self_check="off", **SMALL | {"lookahead": None})
        seen = one_decode_step(llm, 3)
        assert seen.read_backs == 1 and not seen.cpu_fallbacks
        calls.append(len(seen.aclnn))
    record_property("aclnn_calls_a_layer", calls[1] - calls[0])
    assert 10 < calls[1] - calls[0] <= most
    assert {call.kwargs["quant_mode"] for call in seen.calls if "routing" in call.name} == {1}


@pytest.mark.npu
@pytest.mark.parametrize("layer", [0, 1], ids=["dynamic", "static"])
def test_ranges_of_experts_add_up_to_the_whole_fused_or_observed(target, int8_moe, layer):
    def block(rank):
        stored, backend = StoredModel(ModelSource(int8_moe[0]), rank), target.backend()
        backend.choose_kernels(stored.operator_shapes(), "off")
        return Layer(stored, layer, backend, ALONE).feed_forward

    whole = block(Rank())
    x = torch.randn(9, StoredModel(ModelSource(int8_moe[0])).config.hidden_size).half().npu()
    taps = {}
    observed = whole(x, lambda name, tensor: taps.setdefault(name, tensor)).cpu()
    assert taps["moe.expanded_x"].dtype == torch.float16
    parts = [block(Rank(index, 2, True))(x, untapped).cpu() for index in range(2)]
    assert all(part.any() for part in parts)
    for out in (whole(x, untapped).cpu(), sum(parts)):
        assert (out - observed).norm() < 5e-3 * observed.norm()  # a few roundings of float16


@pytest.mark.npu
@pytest.mark.parametrize("static", [None, StaticInput(0.5, 3)], ids=["dynamic", "static"])
def test_a_head_as_wide_as_qwens_vocabulary_with_a_bias(target, static):
    values = torch.randint(-3, 4, (151936, 16), dtype=torch.int8)
    hidden = torch.tensor([[1.0] * 16, [2.0, -2] * 8])
    bias = torch.arange(len(values)) % 5.0
    offset = static and -3 * values.sum(1, dtype=torch.int32)
    backend = target.backend()
    head = backend.load_matrix(
        [Int8Weight(values, torch.full_like(bias, 0.5 if static else 1), static, offset)], bias
    )
    logits = backend.logits(hidden.half().npu(), torch.tensor([1, 0]).int().npu(), head, 1)
    torch.testing.assert_close(logits.cpu(), hidden.flip(0) @ values.float().T + bias, atol=1e-3, rtol=1e-3)


@pytest.mark.simulator
def test_doctor_tries_a_quantised_models_operators(int8_moe, cli, tmp_path, monkeypatch):  # noqa: F811
    def survey(report):
        report.devices.append(
            {"index": 0, "chip": "Ascend910B3", "free_bytes": 1, "total_bytes": 1, "error": None}
        )
        return {}

    monkeypatch.setattr("ascend_llm.backends.ascend.doctor.diagnosis._survey_devices", survey)
    with planted("unsorted_scales"):
        code, out, _ = cli("doctor", "--model", int8_moe[0], "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert code == 0 and report["self_check"]["operators"].keys() > INT8_OPERATORS
    assert report["self_check"]["shapes"]["static_experts"] is True
    (problem,) = report["problems"]
    assert problem["what"].startswith("quantized_routing:") and f"REPLACED: {kernels.UNFUSED}" in out
