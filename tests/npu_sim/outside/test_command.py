"""scripts/check-vllm-ascend, in a child, since its stubs stay in the interpreter."""

import os
import subprocess
from pathlib import Path

import pytest

COMMAND = Path(__file__).parents[3] / "scripts" / "check-vllm-ascend"


def check(*arguments, **settings):
    environment = os.environ | settings
    return subprocess.run([COMMAND, *arguments], env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend310P3"])
def test_vllm_ascends_layers_match_float64_and_notice_planted_faults(chip):
    result = check(NPU_SIM_SOC=chip)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "npu_moe_token_unpermute from device/device_op.py" in result.stdout


def test_a_wrong_value_or_a_refusal_fails_the_command():
    result = check("linear", NPU_SIM_FAULTS="no_integer_bias,raises:npu_dynamic_quant")
    assert result.returncode == 1, result.stdout + result.stderr
    assert "FAILED bfloat16: error" in result.stdout and "FAILED bfloat16: RuntimeError" in result.stdout
