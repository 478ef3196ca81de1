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
INT8_OPERATORS = kernels.QUANTIZED_KERNELS.keys() - kernels.GROUPED_KERNELS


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
        (["quantizers_truncate"], {"dynamic_quant", "static_quant", *kernels.FUSED_KERNELS}, True),
        (["cast_keeps_nd", "norms_drop_beta"], {"quantized_swiglu", "dynamic_norm", "static_norm"}, True),
        (["missing:npu_grouped_matmul_swiglu_quant_v2"], set(), True),
        (
            ["missing:npu_quant_matmul", "no_integer_bias", "unsorted_scales"],
            {"dynamic_matmul", "static_matmul", "static_grouped_matmul", "quantized_routing"},
            False,
        ),
    ],
    ids=["quantisers", "fused operators", "an older release", "products"],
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
@pytest.mark.parametrize(
    "fault", ["no_integer_bias", "cast_keeps_nd", "wrong:npu_add_rms_norm_dynamic_quant"]
)
def test_unchecked_a_faulty_operator_garbles_the_output(int8_moe, fault):
    with planted(fault):
        llm = LLM(int8_moe[0], dtype="float16", self_check="off", enforce_eager=True, **SMALL)
        assert error_of(llm, int8_moe[1]) > 5 * TOLERANCE


@pytest.mark.simulator
@pytest.mark.parametrize("operator", kernels.QUANTIZED_KERNELS)
def test_each_probe_notices_wrong_values_even_in_bfloat16(target, operator):
    kernel = kernels.VENDOR_KERNELS[operator][0]
    with planted(f"wrong:{kernel.split()[0]}"):
        assert "disagrees" in problem_of(target.backend(torch.bfloat16), SHAPES, operator, kernel)


@pytest.mark.simulator
@pytest.mark.parametrize("operator", ["dynamic_quant", "static_quant", *kernels.FUSED_KERNELS])
def test_a_quantiser_that_truncates_is_noticed_even_in_bfloat16(target, operator):
    backend, shapes = target.backend(torch.bfloat16), dataclasses.replace(SHAPES, hidden_size=512)
    with planted("quantizers_truncate"):
        assert "disagrees" in problem_of(backend, shapes, operator, kernels.VENDOR_KERNELS[operator][0])


def test_only_the_operators_that_a_model_uses_are_tried():
    def extra(dtype="float16", **formats):
        candidates = kernels.candidates_for(OperatorShapes(64, 2, 1, 32, experts=8, **formats), dtype)
        return {operator: candidates[operator] for operator in INT8_OPERATORS & candidates.keys()}

    assert not extra()
    assert extra(linear_formats=("w8a8_static",)).keys() == {"static_quant", "static_matmul", "static_norm"}
    assert extra(expert_formats=("w8a8_dynamic",)).keys() == {
        "dynamic_quant",
        "dynamic_grouped_matmul",
        "quantized_routing",
        "quantized_swiglu",
    }
    in_float32 = extra("float32", linear_formats=("w8a8_dynamic",))
    assert sorted(in_float32.values()) == [[kernels.PLAIN], [kernels.PLAIN], [kernels.UNFUSED]]


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("family", "kind_of", "dtype", "fused", "unfused"),
    [
        ("qwen3_moe", everywhere(DYNAMIC), "bfloat16", 19, 22),
        ("qwen3_moe", usual, "float16", 20, 24),
        ("qwen3", everywhere(DYNAMIC), "bfloat16", 15, 17),
        ("qwen3", everywhere(STATIC), "bfloat16", 17, 21),
    ],
    ids=["dynamic", "static attention", "dense dynamic", "dense static"],
)
def test_the_calls_of_a_layer_and_one_read_back(
    tmp_path, family, kind_of, dtype, fused, unfused, record_property
):
    calls = {}
    for layers in (1, 2):
        folder = tmp_path / str(layers)
        write_quantized(folder, kind_of, family=family, head_dim=128, num_hidden_layers=layers)
        llm = LLM(folder, dtype=dtype, enforce_eager=True, self_check="strict", **SMALL | {"lookahead": None})
        chosen = executor_of(llm).backend.kernels
        for is_fused in (True, False):
            seen = one_decode_step(llm, 3)
            assert seen.read_backs == 1 and not seen.cpu_fallbacks
            calls[is_fused] = len(seen.aclnn) - calls.get(is_fused, 0)  # what the second layer adds
            chosen |= dict.fromkeys(("quantized_swiglu", "dynamic_norm", "static_norm"), kernels.UNFUSED)
    record_property("aclnn_calls_a_layer", calls[True])
    assert (calls[True], calls[False]) == (fused, unfused)


@pytest.mark.npu
@pytest.mark.parametrize(("gate_up", "down"), [(DYNAMIC, FLOAT), (FLOAT, DYNAMIC), (DYNAMIC, STATIC)])
def test_experts_whose_projections_differ_in_type_still_run(tmp_path, gate_up, down):
    """`quantize` once wrote the first two."""

    def kind_of(name):
        return FLOAT if ".experts." not in name else down if name.endswith("down_proj") else gate_up

    model = write_quantized(tmp_path, kind_of, head_dim=128, num_hidden_layers=1)
    assert error_of(LLM(tmp_path, dtype="float16", enforce_eager=True, **SMALL), model) < TOLERANCE


@pytest.mark.npu
@pytest.mark.parametrize("kernel", ["npu_quant_matmul", kernels.PLAIN])
def test_a_static_scale_that_bfloat16_cannot_hold_does_not_bias_a_fused_norms_product(target, kernel):
    torch.manual_seed(0)
    backend, static = target.backend(torch.bfloat16), StaticInput((1 + 2**-8) / 32, 0)  # rounds by 0.4%
    backend.kernels["static_matmul"] = kernel
    values = torch.randint(-127, 128, (64, 256), dtype=torch.int8)
    weight = Int8Weight(values, torch.rand(64) / 1000, static, torch.zeros(64, dtype=torch.int32))
    matrix, x = backend.load_matrix([weight]), torch.randn(64, 256).bfloat16().npu()
    normed, _ = backend.add_rms_norm_for(matrix, x, x, 1.0, torch.ones(256).bfloat16().npu(), 1e-6)
    out = backend.linear(normed, matrix).cpu().float()
    expected = torch.nn.functional.rms_norm(x.cpu().float(), [256]) @ weight.dequantized().T
    assert normed.values.dtype == torch.int8
    assert (out * expected).sum() / expected.square().sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.npu
@pytest.mark.parametrize("layer", [0, 1], ids=["dynamic", "static"])
def test_ranges_of_experts_add_up_to_the_whole_fused_or_observed(target, int8_moe, layer):
    def block(rank):
        stored, backend = StoredModel(ModelSource(int8_moe[0]), rank), target.backend()
        backend.choose_kernels(stored.operator_shapes(), "off")
        loaded = Layer(stored, layer, backend, ALONE)
        return lambda x, tap: loaded.blocks[1].forward(x, loaded.loaded, tap)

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
