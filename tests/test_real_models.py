import json
from pathlib import Path

import pytest
import torch
import transformers

from ascend_llm import LLM, LookaheadConfig, SamplingParams
from tests.conftest import GRANITE, SMOLLM
from tests.engine.checks import assert_same_bits, greedy

pytestmark = pytest.mark.real_model

# Without a system message, granite's template writes today's date into the prompt.
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
QUESTION = [SYSTEM, {"role": "user", "content": "Why is the sky blue?"}]
EDIT = json.loads((Path(__file__).parents[1] / "data/decode.jsonl").read_text().splitlines()[0])["messages"]
EDIT = [SYSTEM, *EDIT]
OPENINGS = [
    "Why is the sky blue?",
    "def reverse(text):",
    "Il était une fois",
    "Three uses of copper are",
    "Hamlet is a play about",
    "To boil an egg,",
    "SELECT name FROM",
    "北京是中国的",
    "Dear customer,",
    "Photosynthesis turns",
    "A prime number is",
    "My favourite song",
    "La capital de España",
    "Symptoms of flu include",
    "Inflation rises when",
    "git rebase is used",
]


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE], ids=["SmolLM2", "granite"])
def real(request):
    with LLM(request.param, backend="cpu") as llm:
        yield request.param, llm


def test_a_real_model_answers_a_question(real):
    _, llm = real
    assert "scatter" in llm.chat(QUESTION, greedy(40))[0].outputs[0].text


@torch.no_grad()
def logits_of_transformers(name, dtype, results):
    """[texts, output tokens, vocab_size], from one pass. No real token sees the padding on the right."""
    texts = [torch.tensor(r.prompt_token_ids + r.outputs[0].token_ids[:-1]) for r in results]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    logits = model(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)).logits
    spans = [slice(len(r.prompt_token_ids) - 1, len(text)) for r, text in zip(results, texts, strict=True)]
    return torch.stack([rows[span] for rows, span in zip(logits, spans, strict=True)]).float()


def test_our_error_is_no_larger_than_that_of_transformers_in_bfloat16(real, record_property):
    """Most of granite's error, ours and theirs, comes from experts that rounding swaps at a near-tie. That
    is luck, and it lasts for the rest of a text, so many short texts are judged together."""
    name, llm = real
    results = llm.generate(OPENINGS, greedy(8))
    logits = torch.stack([result.outputs[0].logits for result in results])
    exact, rounded = (
        logits_of_transformers(name, dtype, results) for dtype in (torch.float32, torch.bfloat16)
    )
    ours, theirs = (float(((x - exact).norm(dim=-1) / exact.norm(dim=-1)).mean()) for x in (logits, rounded))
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
