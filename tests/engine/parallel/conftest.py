import pytest
import torch

from tests.npu_sim import is_active


@pytest.fixture
def two_npus(monkeypatch):
    if is_active():  # the workers are new interpreters, which read this; here only the count is asked for
        monkeypatch.setenv("NPU_SIM_DEVICES", "2")
        monkeypatch.setattr(torch.npu, "device_count", lambda: 2)
    elif torch.npu.device_count() < 2:
        pytest.skip("needs two NPUs")
