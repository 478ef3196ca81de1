import json
from pathlib import Path

import pytest
import torch
import transformers

from ascend_llm import LLM, LookaheadConfig, SamplingParams
from tests.conftest import GRANITE, SMOLLM
from tests.engine.checks import assert_same_bits, greedy
from tests.tiny import reference_logits

pytestmark = pytest.mark.real_model

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
EDIT = json.loads((Path(__file__).parents[1] / "data/decode.jsonl").read_text().splitlines()[0])["messages"]


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE], ids=["SmolLM2", "granite"])
def real(request):
    with LLM(request.param, backend="cpu") as llm:
        yield request.param, llm


def test_our_error_is_no_larger_than_that_of_transformers_in_bfloat16(real, record_property):
    name, llm = real
    (result,) = llm.chat(QUESTION, greedy(40))
    assert "scatter" in result.outputs[0].text
    exact, rounded = (
        reference_logits(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), result)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours, theirs = (float((x - exact).norm() / exact.norm()) for x in (result.outputs[0].logits, rounded))
    record_property("relative_errors", f"{ours:.2e} against {theirs:.2e}")
    assert ours <= theirs


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_lookahead_and_batching_change_no_bit(real, temperature):
    _, llm = real
    settings = (None, "auto", LookaheadConfig(2, 4, 2))
    params = [greedy(40, temperature=temperature, seed=1, lookahead=setting) for setting in settings]
    plain, auto, fixed = (llm.chat(EDIT, own)[0] for own in params)
    assert_same_bits([auto, fixed], [plain] * 2)
    assert fixed.metrics.steps < plain.metrics.steps
    assert_same_bits(llm.chat([EDIT, QUESTION, EDIT], params)[::2], [plain] * 2)


@pytest.mark.npu
@pytest.mark.parametrize("name", [SMOLLM, GRANITE], ids=["SmolLM2", "granite"])
def test_a_real_model_answers_on_the_npu_with_nothing_replaced(name, caplog):
    # A small step keeps the trial of the largest one quick on the simulator.
    with LLM(name, self_check="strict", lookahead=None, max_model_len=256, max_num_batched_tokens=64) as llm:
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "What is the capital of France?"},
        ]
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=9, stop="."))
        assert llm.backend == "ascend" and "Paris" in result.outputs[0].text
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
