"""Planted faults, and the settings that a new interpreter takes from its environment."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torch_npu
from npu_sim import is_active, planted


def child(program, **settings):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)


def swiglu():
    return torch_npu.npu_swiglu(torch.tensor([[50.0, 2]]).npu()).item()


def test_an_operator_can_be_missing_raise_or_be_wrong():
    with planted("missing:npu_swiglu"):
        assert not hasattr(torch_npu, "npu_swiglu") and not hasattr(torch.ops.npu, "npu_swiglu")
    with planted("raises:npu_swiglu"), pytest.raises(RuntimeError, match="561103"):
        swiglu()
    with planted("wrong:npu_swiglu"):
        assert swiglu() != 100
    assert swiglu() == 100


@pytest.mark.parametrize(
    "fault", ["raise:npu_swiglu", "raises:npu_swigloo", "slot_major:npu_swiglu", "hangs"]
)
def test_a_misspelt_fault_is_an_error(fault):
    with pytest.raises(ValueError, match="NPU_SIM_FAULTS"), planted(fault):
        pass


def test_a_child_that_does_not_use_torch_does_not_load_it():
    assert is_active()
    assert (
        child("import sys, npu_sim; print(npu_sim.is_active(), 'torch' in sys.modules)").stdout
        == "True False\n"
    )


def test_a_child_inherits_the_device_and_the_faults():
    program = """
import os, threading, torch, torch_npu
x = torch.ones(2, 64).npu()
hung = threading.Thread(target=torch_npu.npu_rms_norm, args=(x, x[0]))
hung.start()
hung.join(0.2)
print(torch.npu.get_device_name(), torch.npu.mem_get_info()[1] >> 30, (x + 1).sum().item(), hung.is_alive())
print(os.environ["TASK_QUEUE_ENABLE"], flush=True)
torch_npu.npu_swiglu(x)
"""
    settings = {"TASK_QUEUE_ENABLE": "1", "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
    with planted("kills:npu_swiglu", "hangs:npu_rms_norm"):
        result = child(program, NPU_SIM_SOC="Ascend910_9391", NPU_SIM_MEMORY_GIB="2", **settings)
    assert (result.stdout, result.returncode) == ("Ascend910_9391 2 256.0 True\n1\n", -signal.SIGKILL), (
        result.stderr
    )


def test_a_310p_has_plain_pytorch_but_few_fused_operators():
    program = """
import torch, torch_npu
x = torch.ones(2, 32).half().npu()
print((x @ x.T).softmax(-1).sum().item(), torch_npu.npu_rms_norm(x, x[0])[0].sum().item())
for forbidden in (lambda: torch_npu.npu_dynamic_quant(x), lambda: x.bfloat16() + 1):
    try:
        forbidden()
    except RuntimeError as error:
        print(str(error).rpartition(": ")[2])
"""
    result = child(program, NPU_SIM_SOC="Ascend310P3")
    lines = ["2.0 64.0", "it is not documented for Ascend310P3", "Ascend310P3 has no bfloat16"]
    assert result.stdout.splitlines() == lines, result.stderr


def test_a_310p_has_the_limits_that_vllm_ascend_works_around():
    program = """
import torch, torch_npu
x = torch.ones(1025, 48).half().npu()
print(*(torch_npu.npu_moe_gating_top_k_softmax(rows, k=2)[0].cpu().isfinite().all() for rows in (x[1:], x)))
torch_npu.npu_swiglu(x)
"""
    result = child(program, NPU_SIM_SOC="Ascend310P3")
    assert result.stdout.startswith("tensor(True) tensor(False)\n") and "a multiple of 32" in result.stderr


def test_an_unusable_device_is_present_but_does_not_open():
    result = child(
        "import torch; print(torch.npu.is_available()); torch.npu.set_device(0)", NPU_SIM_UNUSABLE="1"
    )
    assert result.stdout.startswith("True") and result.returncode == 1 and "507033" in result.stderr
