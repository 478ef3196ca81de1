"""Grouped weights on the vendor's operators."""

import dataclasses

import pytest
import torch

from ascend_llm import LLM
from ascend_llm.backends.ascend import kernels
from tests.backends.ascend.checks import problem_of, warnings
from tests.backends.ascend.test_int8 import SHAPES, SMALL, error_of
from tests.exporters import write_exported
from tests.insides import executor_of
from tests.npu_sim import planted, record

TOLERANCE = 0.01  # of a mean logit in float16


@pytest.fixture(scope="module")
def awq_moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq_moe")
    return folder, write_exported(folder, "awq", head_dim=128)


@pytest.mark.npu
def test_checked_and_replayed_with_trees_the_logits_are_right(awq_moe, caplog):
    llm = LLM(awq_moe[0], dtype="float16", self_check="strict", **SMALL)
    assert error_of(llm, awq_moe[1]) < TOLERANCE
    assert executor_of(llm).runners["engine"]._graphs and not warnings(caplog)


@pytest.mark.simulator
@pytest.mark.usefixtures("fresh_verdicts")
@pytest.mark.parametrize(
    ("fault", "for_experts"),
    [("offsets_ignored", kernels.OFFSETS_APART), ("nibbles_reversed", kernels.PLAIN)],
)
def test_a_faulty_operator_is_replaced_and_the_output_stays_right(awq_moe, fault, for_experts):
    with planted(fault), record() as seen:
        unchecked = LLM(awq_moe[0], dtype="float16", self_check="off", enforce_eager=True, **SMALL)
        assert error_of(unchecked, awq_moe[1]) > 10 * TOLERANCE
        llm = LLM(awq_moe[0], dtype="float16", **SMALL)
        assert error_of(llm, awq_moe[1]) < TOLERANCE
    chosen = executor_of(llm).backend.kernels
    assert (chosen["w4a16_matmul"], chosen["asymmetric_grouped_matmul"]) == (kernels.PLAIN, for_experts)
    assert not seen.cpu_fallbacks


@pytest.mark.npu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", [*kernels.GROUPED_KERNELS["w4a8_grouped_matmul"], kernels.PLAIN])
def test_every_form_of_w4a8_experts_agrees_with_the_cpu(target, kernel, dtype):
    shapes = dataclasses.replace(SHAPES, hidden_size=512, expert_size=256, group_sizes=(256,))
    assert problem_of(target.backend(dtype), shapes, "w4a8_grouped_matmul", kernel) is None
