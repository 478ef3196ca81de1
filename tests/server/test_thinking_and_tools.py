"""The model's tokens are dictated, and all around them is real."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from ascend_llm import LLM
from tests.insides import loop_of
from tests.server.harness import CHAT, HELLO, client_of, running
from tests.tiny import END, edit_json

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    '{% if tools %}{{ tools | tojson }} Call with <tool_call>\n{"name": ...}</tool_call>{% endif %}'
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.reasoning_content }}|{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|end|>"
    "{% endfor %}<|start|>assistant "
    "{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' if enable_thinking is false }}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("北京", "Oslo")
)


@pytest.fixture(scope="module", params=["bytes", "add_tokens", "add_special_tokens"])
def llm(request, tiny_moe, tmp_path_factory):
    folder = shutil.copytree(tiny_moe[0], tmp_path_factory.mktemp("tools") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    if request.param != "bytes":
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        getattr(tokenizer, request.param)(TAGS)
        tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder, backend="cpu", threads=1, lookahead=None) as llm:
        yield llm


@pytest.fixture(scope="module")
def remote(llm):
    with running(llm, template_variables={"enable_thinking": True}) as remote:
        yield remote


@pytest.fixture
def dictate(llm, monkeypatch):
    """Returns the list that gets each request's prompt."""

    def start(text):
        tokens, prompts = [*llm.get_tokenizer().encode(text), END], []

        def emit(completion, sampled, row):
            if not completion.generated:
                prompts.append(completion.request.prompt)
            return completion.append(tokens[completion.generated])

        monkeypatch.setattr(loop_of(llm), "_emit", emit)
        return prompts

    return start


@pytest.mark.parametrize(
    ("variables", "text", "reasoning"),
    [
        ({}, "Hm.\n</think>\n\nYes<|start|>.", "Hm."),
        ({"enable_thinking": None}, "<think>\nHm.\n</think>\n\nYes.", "Hm."),
        ({"enable_thinking": False}, "Yes.", ""),
    ],
    ids=["opened by the template", "opened by the model", "off"],
)
def test_thinking_goes_to_reasoning_content(remote, dictate, variables, text, reasoning):
    dictate(text)
    body = {"messages": HELLO, "chat_template_kwargs": variables}
    deltas = [chunk["choices"][0]["delta"] for chunk in remote.ok(CHAT, body | {"stream": True})]
    for parts in (deltas, [remote.ok(CHAT, body)["choices"][0]["message"]]):
        assert "".join(part.get("reasoning_content", "") for part in parts) == reasoning
        assert "".join(part.get("content", "") for part in parts) == "Yes."


def test_tool_calls_make_a_round_trip(remote, dictate):
    prompts = dictate(f"Ask.\n</think>\n\n{CALLS}")
    with client_of(remote) as client:
        options = {"model": "tiny", "messages": HELLO, "tools": TOOLS}
        with client.chat.completions.stream(**options) as stream:
            replies = [stream.get_final_completion(), client.chat.completions.create(**options)]
        for (choice,) in (reply.choices for reply in replies):
            message, calls = choice.message, choice.message.tool_calls
            assert choice.finish_reason == "tool_calls" and not message.content
            assert [json.loads(call.function.arguments)["city"] for call in calls] == ["北京", "Oslo"]
            assert calls[0].id != calls[1].id

            result = {"role": "tool", "tool_call_id": calls[0].id, "content": "Rain"}
            for sent_back in (message, message.model_dump()):
                client.chat.completions.create(
                    **options | {"messages": [*HELLO, sent_back, result]}, max_tokens=1
                )
                turns = 'Ask.|weather{"city": "北京"}weather{"city": "Oslo"}<|end|><|start|>tool |Rain'
                assert turns in prompts[-1] and prompts[-1].startswith(json.dumps(TOOLS))


def test_the_client_limits_the_calls(remote, dictate):
    prompts = dictate(f"</think>{CALLS}")

    def answer(**options):
        return remote.ok(CHAT, {"messages": HELLO, "tools": TOOLS, **options})["choices"][0]

    single = answer(parallel_tool_calls=False)["message"]
    assert len(single["tool_calls"]) == 1 and single["content"] == CALLS.partition("</tool_call>\n")[2]
    none = answer(tool_choice="none")
    assert none["finish_reason"] == "stop" and "tool_calls" not in none["message"]
    assert "weather" not in prompts[-1] and none["message"]["content"] == CALLS


def test_a_call_ends_reasoning_that_was_not_closed_unless_the_limit_cut_it(llm, remote, dictate):
    dictate(text := f"Ask.\n{CALLS}")
    body = {"messages": HELLO, "tools": TOOLS}
    streamed = [chunk["choices"][0] for chunk in remote.ok(CHAT, body | {"stream": True})]
    (whole,) = remote.ok(CHAT, body)["choices"]
    for choice, message in ((whole, whole["message"]), (streamed[-1], streamed[-1]["delta"])):
        assert (choice["finish_reason"], len(message["tool_calls"])) == ("tool_calls", 2)
    assert whole["message"]["reasoning_content"] == "Ask."
    (cut,) = remote.ok(CHAT, body | {"max_tokens": len(llm.get_tokenizer().encode(text))})["choices"]
    assert cut["message"] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": text,
        "reasoning": text,
    }


def test_the_library_keeps_the_tags_of_a_chat(llm, dictate):
    dictate(text := f"<think>Ask.</think>{CALLS}")
    assert llm.chat(HELLO, tools=TOOLS)[0].outputs[0].text == text


def test_a_malformed_call_comes_back_as_content(remote, dictate):
    dictate("</think>" + (text := '<tool_call>{"name": weather}</tool_call>'))
    (choice,) = remote.ok(CHAT, {"messages": HELLO, "tools": TOOLS})["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": text}, "stop")
