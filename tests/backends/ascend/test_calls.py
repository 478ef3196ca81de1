"""What the engine asks of torch_npu, counted by the simulator."""

import dataclasses

import pytest
import torch

from ascend_llm import LLM, LookaheadConfig, ops
from ascend_llm.backends.ascend import kernels
from ascend_llm.backends.ascend.check.grouped_probes import GroupedProbes
from tests.backends.ascend.checks import assert_right_output, one_decode_step, warnings
from tests.insides import executor_of
from tests.npu_sim import newest_schema_problems, oldest_schema_problems, planted, record
from tests.tiny import write_tiny

pytestmark = pytest.mark.simulator
TREES = LookaheadConfig(2, 3, 2)
SMALL_SHAPES = dataclasses.replace(
    kernels.QWEN3_30B, uses_graphs=False, hidden_size=128, heads=4, kv_heads=2, experts=16, expert_size=64
)
MOE_CALLS = [
    "npu_moe_gating_top_k_softmax",
    "npu_moe_init_routing_v2",
    "npu_grouped_matmul",
    "npu_moe_token_unpermute",
]


@pytest.mark.parametrize("batch", [1, 5, 16])
def test_a_decode_step_makes_19_calls_a_layer_and_one_read_back(tmp_path, batch, record_property):
    calls = []
    for layers in (1, 3):
        write_tiny(tmp_path / str(layers), head_dim=128, num_hidden_layers=layers)
        llm = LLM(
            tmp_path / str(layers), enforce_eager=True, lookahead=None, self_check="off", max_num_seqs=16
        )
        seen = one_decode_step(llm, batch, temperature=0.8, top_p=0.9, top_k=20, repetition_penalty=1.1)
        assert seen.read_backs == 1 and not seen.cpu_fallbacks
        calls.append(len(seen.aclnn))
    record_property("aclnn_calls_a_layer", (calls[1] - calls[0]) / 2)
    assert (calls[1] - calls[0]) / 2 == (18 if batch == 1 else 19)  # one token's slices need fewer copies


@pytest.mark.parametrize("options", [{}, {"lookahead": TREES}, {"manual_finalize": True}], ids=str)
def test_a_replayed_step_launches_no_layer_and_reads_back_once(npu_llm, options):
    llm = npu_llm(self_check="off", **options)
    one_decode_step(llm, 3)  # captures and checks the buckets
    seen = one_decode_step(llm, 3)
    assert (seen.replays, seen.read_backs) == (1, 1)
    assert not seen.calls and not any("Matmul" in name or "Norm" in name for name in seen.aclnn)


def test_every_stage_runs_on_the_vendors_operator_with_no_fallback(npu_llm, moe_128, caplog):
    llm = npu_llm(self_check="strict", enforce_eager=True, lookahead=TREES)
    with record() as seen:
        assert_right_output(llm, moe_128[1])
    assert llm.backend == "ascend" and not seen.cpu_fallbacks and not warnings(caplog)
    assert {call.name for call in seen.calls} == {
        "npu_rms_norm",
        "npu_add_rms_norm",
        "npu_apply_rotary_pos_emb",
        "npu_scatter_pa_kv_cache",
        "npu_fused_infer_attention_score",
        "npu_swiglu",
        *MOE_CALLS,
    }
    attention = [call.kwargs for call in seen.calls if call.name == kernels.FUSED_ATTENTION]
    assert {call["input_layout"] for call in attention} == {"TND", "BSND"}  # prompts, and trees


def test_the_manual_finalize_needs_neither_the_combine_operator_nor_the_routing_index(
    npu_llm, moe_128, monkeypatch
):
    llm = npu_llm(self_check="off", manual_finalize=True, enforce_eager=True)
    backend = executor_of(llm).backend
    route = backend.init_routing

    def misroute(*arguments):
        rows, row_index, counts = route(*arguments)
        return rows, row_index.flip(0), counts

    monkeypatch.setattr(backend, "init_routing", misroute)
    with planted("raises:npu_moe_token_unpermute", "raises:npu_moe_finalize_routing"):
        assert_right_output(llm, moe_128[1])


def test_ops_compute_a_mixture_on_the_vendors_operators():
    x, stack = torch.randn(3, 64).half(), torch.randn(4, 64, 64).half()
    with record() as seen:
        weights, ids = ops.moe_gating_top_k_softmax(x[:, :4].npu(), 2)
        rows, row_index, counts = ops.moe_init_routing(x.npu(), ids, 4)
        out = ops.moe_finalize(ops.grouped_matmul(rows, stack.npu(), counts), row_index, weights).cpu()
    assert [call.name for call in seen.calls] == MOE_CALLS
    shares, chosen = x[:, :4].double().softmax(-1).topk(2)
    expected = torch.einsum("tk,ti,tkio->to", shares, x.double(), stack.double()[chosen])
    assert (out - expected).norm() < 2e-3 * expected.norm()  # a few roundings of float16


def calls_of_all_kernels(backend, without=()):
    calls = []
    for operator, candidates in kernels.candidates_for(SMALL_SHAPES, "float16").items():
        for kernel in (kernel for kernel in candidates[:-1] if kernel not in without):
            backend.kernels = kernels.Choices({operator: kernel})
            with record() as seen:
                GroupedProbes(backend, SMALL_SHAPES, torch.float16).run(operator)
            assert kernel.split()[0] in {call.name for call in seen.calls}  # or its probe would prove nothing
            calls += seen.calls
    return calls


def test_every_kernel_fits_the_newest_torch_npu(target):
    assert not newest_schema_problems(calls_of_all_kernels(target.backend()))


def test_the_oldest_torch_npu_passes_the_strict_check_and_fits_all_but_two_kernels(
    target, monkeypatch, fresh_verdicts, caplog
):
    from npu_sim.releases import _schemas

    (schema,) = _schemas()["npu_scatter_pa_kv_cache"]
    monkeypatch.setattr("ascend_llm.backends.ascend.ops.attention.kv_write_schema", lambda: schema)
    backend, absent = target.backend(), {"npu_moe_gating_top_k_softmax_v2", kernels.SWIGLU_BY_COUNTS}
    with planted("oldest_schemas"):
        backend.choose_kernels(SMALL_SHAPES, "strict")
        assert backend.kernels["quantized_swiglu"] == kernels.SWIGLU_BY_RUNNING_SUMS and not warnings(caplog)
        assert not oldest_schema_problems(calls_of_all_kernels(backend, without=absent))
