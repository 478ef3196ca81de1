import re
from pathlib import Path

import pytest

from ascend_llm import LLM
from benchmarks.cases import clients
from tests.conftest import GRANITE, SMOLLM
from tests.server.harness import running

pytestmark = pytest.mark.real_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def remote():
    with LLM(SMOLLM, backend="cpu", lookahead=None) as llm, running(llm, served_model_name=SMOLLM) as remote:
        yield remote


def test_the_openai_client_chats_streaming_and_not(client):
    options = {"model": SMOLLM, "messages": QUESTION, "max_tokens": 24, "logprobs": True}
    whole = client.chat.completions.create(**options)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    spelled = b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode()
    assert spelled == choice.message.content + "<|im_end|>"

    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_the_openai_client_completes_with_offsets_into_the_text(client):
    prompt = "Café 🙂. The capital of France is"
    (choice,) = client.completions.create(
        model=SMOLLM, prompt=prompt, max_tokens=2, echo=True, logprobs=1
    ).choices
    assert choice.text.startswith(f"{prompt} Paris")
    assert choice.logprobs.text_offset[choice.logprobs.tokens.index(" Paris")] == len(prompt)


def test_the_example_of_the_manual_runs(remote, capsys):
    page = (Path(__file__).parents[2] / "docs/serve.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace(":8000", f":{remote.port}"), {})
    answer, typed = capsys.readouterr().out.splitlines()
    assert "Paris" in answer and typed.startswith("city=")


def test_granite_finishes_a_tool_round_trip_and_a_typed_answer_on_both_routes():
    with (
        LLM(GRANITE, backend="cpu", lookahead=None) as llm,
        running(llm, served_model_name=clients.NAME) as remote,
    ):
        for client in (clients.openai_chat, clients.openai_responses):
            assert clients.problem_of(client, f"http://127.0.0.1:{remote.port}/v1") is None
