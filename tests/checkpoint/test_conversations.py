"""A conversation means the same at every entrance, and what it means to transformers."""

import copy
import dataclasses
import json
import shutil
from typing import Literal

import numpy as np
import pytest
import transformers
from openai.types.chat import ChatCompletionMessage

from ascend_llm import LLM, InvalidInputError, SamplingParams
from ascend_llm.engine.inputs import InputProcessor
from tests.cli.conftest import cli  # noqa: F401  a fixture
from tests.server.harness import CHAT, running
from tests.tiny import TEMPLATE as PLAIN_TEMPLATE
from tests.tiny import edit_json
from tests.vocabularies import dictate

# Like Qwen's, it passes over a role that it does not know, and asks for calls in tags.
TEMPLATE = """
{%- if tools %}{{ tools | tojson }} <tool_call>{"name": ...}</tool_call>{% endif %}
{%- for m in messages if m.role in ("system", "user", "assistant", "tool") %}<|start|>{{ m.role }}:
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
    {%- if "tool_calls" in m %}{{ m.tool_calls | map(attribute="function") | list | tojson }}{% endif -%}
    <|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant:{{ "<think>\n" if enable_thinking }}{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
HI = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"city": "北京"}}}
SENT_CALL = CALL | {"index": 0, "function": {"arguments": '{"city":"\\u5317\\u4eac"}', "name": "f"}}


def say(role, content, **others):
    return {"role": role, "content": content, **others}


@pytest.fixture(scope="module")
def folder(tiny_moe, tmp_path_factory):
    folder = shutil.copytree(tiny_moe[0], tmp_path_factory.mktemp("conversations") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="cpu", threads=1, lookahead=None) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module")
def remote(folder):
    with LLM(folder, backend="cpu", threads=1, lookahead=None) as llm, running(llm) as remote:
        yield remote


@pytest.fixture
def run_row(cli, folder):  # noqa: F811
    def run(row, *options):
        arguments = ("generate", folder, "--input", "-", "--lookahead", "off", "--threads", 1, *options)
        return json.loads(cli(*arguments, stdin=json.dumps(row).encode()).out)

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches an engine."""
    seen, prepare = [], InputProcessor.prepare

    def noting(self, prompt, *arguments, **options):
        seen.append(prompt["prompt"])
        return prepare(self, prompt, *arguments, **options)

    monkeypatch.setattr(InputProcessor, "prepare", noting)
    return seen


@pytest.mark.parametrize(
    ("sent", "meant", "options"),
    [
        ([say("developer", "Be brief."), HI], [say("system", "Be brief."), HI], {}),
        ([say("user", [{"type": "text", "text": text} for text in "ab"])], [say("user", "a\nb")], {}),
        (
            [HI, say("assistant", None, tool_calls=[SENT_CALL]), say("tool", {"c": 3}, tool_call_id="1")],
            [HI, say("assistant", "", tool_calls=[CALL]), say("tool", '{"c": 3}')],
            {"tools": TOOLS},
        ),
        (
            [HI, say("assistant", None, refusal="No.", tool_calls=[], reasoning="Hm.", audio=None), HI],
            [HI, say("assistant", "No.", reasoning_content="Hm."), HI],
            {},
        ),
        (
            [HI, say("tool", [{"text": "a", "score": 1}]), say("tool", [{"type": "text", "text": "b"}])],
            [HI, say("tool", '[{"text": "a", "score": 1}]'), say("tool", "b")],
            {},
        ),
        ([HI, say("assistant", "It is ")], None, {"continue_final_message": True}),
        ([HI, say("assistant", "", reasoning="So")], None, {"continue_final_message": "reasoning"}),
        ([HI], None, {"add_generation_prompt": False}),
    ],
    ids=["developer", "parts", "calls", "nulls", "results", "continued", "continued reasoning", "not opened"],
)
def test_every_entrance_makes_transformers_prompt(
    llm, remote, run_row, reference, prompts, sent, meant, options
):
    before, params = copy.deepcopy(sent), SamplingParams(max_tokens=1)
    llm.chat(sent, params, **options)
    list(llm.stream(sent, params, **options))
    remote.ok(CHAT, {"messages": sent, "max_tokens": 1, **options})
    run_row({"messages": sent, "max_tokens": 1, **options})
    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    assert prompts == 4 * [reference.apply_chat_template(meant or sent, tokenize=False, **options)]
    assert sent == before


def test_the_system_option_yields_to_a_developer_message(run_row, prompts):
    run_row({"messages": [say("developer", "Mine."), HI], "max_tokens": 1}, "--system", "Default.")
    assert "system:Mine." in prompts[0] and "Default." not in prompts[0]


def test_a_template_that_knows_the_developer_role_gets_it(llm):
    template = TEMPLATE.replace('"system",', '"system", "developer",')
    assert "developer:a" in llm.chat_prompt([say("developer", "a"), HI], chat_template=template)["prompt"]


def test_messages_may_be_objects(llm):
    expected = llm.chat_prompt([HI, say("assistant", "", tool_calls=[CALL])])
    received = ChatCompletionMessage.model_validate(say("assistant", None, tool_calls=[SENT_CALL]))
    as_dataclass = dataclasses.make_dataclass("Message", ["role", "content"])("user", np.str_("Hi"))
    for messages in (
        [HI, received],
        [HI, received.model_dump()],
        (as_dataclass, say("assistant", None, tool_calls=received.tool_calls)),
        np.array([HI, say("assistant", None, function_call=SENT_CALL["function"])]),
    ):
        assert llm.chat_prompt(messages) == expected


def test_a_template_that_adds_arguments_to_a_string_gets_a_string(llm):
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    template += "{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
    prompt = llm.chat_prompt([HI, say("assistant", None, tool_calls=[SENT_CALL])], chat_template=template)
    assert prompt["prompt"] == 'Hif{"city": "北京"}'


def test_a_continued_message_is_trimmed_if_the_template_trims(llm, reference):
    messages = [HI, say("assistant", "It is \n")]
    options = {
        "chat_template": TEMPLATE.replace("m.content", "m.content | trim"),
        "continue_final_message": True,
    }
    prompt = llm.chat_prompt(messages, **options)["prompt"]
    assert prompt == reference.apply_chat_template(messages, tokenize=False, **options)
    assert prompt.endswith("It is")


def forecast(
    city: str, days: list[int], unit: str, kind: Literal["b", "a"], at: str | int, low: float | None = None
) -> bool:
    """Tells whether it will rain.

    It is often wrong.

    Args:
        city: Where, by its name
            in English.
        days (list): Which.
        unit: The unit (choices: ["C", "F"])
        kind: The kind.
        at: When.
        low: The least that counts.

    Returns:
        True for rain.
    """


def test_a_function_is_described_as_transformers_describes_it(llm, reference):
    expected = reference.apply_chat_template([HI], [forecast], tokenize=False, add_generation_prompt=True)
    assert llm.chat_prompt([HI], tools=[forecast])["prompt"] == expected


FIRST_SYSTEM_ONLY = "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
FIRST_SYSTEM_ONLY += "{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([HI], {"tools": TOOLS, "chat_template": PLAIN_TEMPLATE}, "no place for tools"),
        ([HI], {"chat_template_kwargs": {"tools": TOOLS}, "chat_template": PLAIN_TEMPLATE}, "for tools"),
        ([HI], {"documents": [{"text": "a"}]}, "no place for documents"),
        ([HI, say("critic", "No.")], {}, "no place for message 1, whose role is 'critic'"),
        ([say("system", "a"), HI, say("system", "a")], {"chat_template": FIRST_SYSTEM_ONLY}, "message 2"),
        ([HI, say("assistant", "", tool_calls=[CALL])], {"chat_template": PLAIN_TEMPLATE}, "tool_calls of"),
        ([HI, say("assistant", "", tool_calls=["f"])], {}, r"messages\[1\].tool_calls\[0\] must be"),
        ([HI, say("tool", [{"type": "image_url"}])], {}, "message 1 must be text"),
        ([HI, say("tool", object())], {}, "message 1 must be text"),
        ([HI], {"tools": [say]}, "The tool say needs"),
        ([HI], {"continue_final_message": True, "add_generation_prompt": True}, "only one of them"),
        ([HI], {"continue_final_message": "reasoning"}, "no text under that key"),
        ([HI | {"name": "A"}], {"continue_final_message": "name"}, "does not show the text"),
        ([HI], {"enable_thinking": False, "top_k": 2}, "enable_thinking, top_k.*chat_template_kwargs"),
    ],
)
def test_what_would_be_lost_is_refused(llm, messages, options, message):
    for entrance in (llm.chat, llm.chat_prompt, llm.stream):
        with pytest.raises(InvalidInputError, match=message):
            entrance(messages, **options)


def test_what_a_template_leaves_out_on_purpose_is_announced_once(folder, caplog):
    llm, messages = (
        LLM(folder, backend="cpu"),
        [HI, say("assistant", "", tool_calls=[CALL]), say("tool", "a")],
    )
    for _ in range(2):
        llm.chat_prompt(messages, tools=TOOLS, chat_template="{{ tools }}" + PLAIN_TEMPLATE)
        llm.chat_prompt([HI, say("assistant", "a"), HI], chat_template="{{ messages[-1].content }}")
    first, second = (message for message in caplog.messages if "leaves out" in message)
    assert "tool_calls" in first and "the text of some messages" in second


@pytest.mark.parametrize(
    ("last", "options", "start", "reasoning"),
    [
        ([], {}, "<think>\nA\n\nB\n</think>\n\n", "A\n\nB"),
        ([], {"chat_template_kwargs": {"enable_thinking": True}}, "A\n\nB\n</think>\n\n", "A\n\nB"),
        ([say("assistant", "<think>So")], {"continue_final_message": True}, " A\n\nB</think>", " A\n\nB"),
        (
            [say("assistant", "", reasoning="So")],
            {"continue_final_message": "reasoning"},
            "\n\nB</think>",
            "\n\nB",
        ),
        ([], {}, "", None),
    ],
    ids=["opened by the model", "opened by the prompt", "continued", "continued reasoning", "none"],
)
def test_stop_strings_apply_to_the_answer(llm, remote, run_row, monkeypatch, last, options, start, reasoning):
    dictate(monkeypatch, f"{start}Yes.\n\nMore".encode())
    messages, sampling = [HI, *last], {"stop": ["\n\n"], "max_tokens": 99}
    params, body = SamplingParams(**sampling), {"messages": messages, **sampling, **options}
    output = llm.chat(messages, params, **options)[0].outputs[0]
    streamed = "".join(delta.text for delta in llm.stream(messages, params, **options))
    assert output.text == streamed == run_row(body)["text"] == f"{start}Yes."
    assert output.stop_reason == "\n\n"
    deltas = [chunk["choices"][0]["delta"] for chunk in remote.ok(CHAT, body | {"stream": True})]
    for parts in (deltas, [remote.ok(CHAT, body)["choices"][0]["message"]]):
        assert "".join(part.get("reasoning_content", "") for part in parts) == (reasoning or "")
        assert "".join(part.get("content", "") for part in parts) == "Yes."


def test_the_reasoning_is_cut_in_a_raw_completion_or_by_its_own_tag(llm, monkeypatch):
    dictate(monkeypatch, b"<think>A\n\nB</think>Yes.")
    assert llm.generate("Hi", SamplingParams(stop="\n\n"))[0].outputs[0].text == "<think>A"
    output = llm.chat([HI], SamplingParams(stop="</think>", max_tokens=99))[0].outputs[0]
    assert output.text == "<think>A\n\nB"
