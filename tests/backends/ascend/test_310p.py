"""The 310P, where vllm-ascend shows operators at work that the vendor does not document for it."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.simulator

GATING = """
import torch
from ascend_llm import ops
from npu_sim import record

for tokens in (1024, 1025):
    torch.manual_seed(0)
    logits = (torch.rand(tokens, 8).argsort(-1) / 4).half()
    with record() as seen:
        weights, ids = ops.moe_gating_top_k_softmax(logits.npu(), 2)
    best, best_ids = logits.double().softmax(-1).topk(2)
    torch.testing.assert_close((weights.cpu(), ids.cpu()), (best.half(), best_ids.int()))
    print(len(seen.calls))
"""


def test_gating_is_right_beyond_the_tokens_that_the_vendors_operator_can_take():
    environment = os.environ | {"NPU_SIM_SOC": "Ascend310P3"}
    run = subprocess.run([sys.executable, "-c", GATING], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == ["1", "0"], run.stderr
