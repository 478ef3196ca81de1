"""What a published template writes for a call, our parser must read and our grammar must allow.

The templates are the copies in llama.cpp's source, which the first run downloads.
"""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from ascend_llm import LLM
from ascend_llm.checkpoint.text.calls.answer_parser import Answer, AnswerParser
from ascend_llm.checkpoint.text.calls.formats import FORMATS
from ascend_llm.engine.constraints.grammar import answer_grammar
from benchmarks.peers.llama_cpp import fetch_source
from tests.server.test_constrained_calls import TOOLS
from tests.tiny import edit_json, write_tiny

ARGUMENTS = [{"city": 'Å "b"\nc', "days": [1, 2], "hourly": True, "unit": "C"}, {}]
CALLS = [
    {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    for name, arguments in zip(("weather", "now"), ARGUMENTS, strict=True)
]
QUESTION = [{"role": "user", "content": "Rain?"}]
ENDS = ("<｜end▁of▁sentence｜>", "<|im_end|>")
published = pytest.mark.real_model


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    write_tiny(folder, "deepseek_v32", max_position_embeddings=8192)
    edit_json(folder / "tokenizer_config.json", chat_template=None, bos_token="<|start|>")
    return LLM(folder, backend="cpu", lookahead=None)


def template_of(name):
    return name and (fetch_source() / f"models/templates/{name}.jinja").read_text()


@pytest.mark.parametrize(
    ("name", "form", "can_reason"),
    [
        (None, "deepseek_v32", True),  # ours, for a checkpoint without one
        pytest.param("GLM-4.6", "glm45", False, marks=published),  # it opens its reasoning itself
        pytest.param("GLM-4.7-Flash", "glm47", True, marks=published),
        pytest.param("deepseek-ai-DeepSeek-V3.1", "deepseek_v31", True, marks=published),
        pytest.param("deepseek-ai-DeepSeek-V3.2", "deepseek_v32", True, marks=published),
        pytest.param("moonshotai-Kimi-K2", "kimi_k2", False, marks=published),
    ],
)
def test_a_templates_own_calls_are_parsed_and_allowed(llm, name, form, can_reason):
    tools = json.loads(json.dumps(TOOLS))
    tools[0]["function"]["parameters"]["required"].remove("zip")
    options = {"tools": tools, "chat_template": template_of(name)}
    prompt = llm.chat_prompt(QUESTION, reasoning_effort="none", **options)
    assert prompt["tool_use"]["format"] == form and "hourly" in prompt["prompt"]
    assert bool(llm.chat_prompt(QUESTION, reasoning_effort="high", **options)["answer_prefix"]) == can_reason

    turn = {"role": "assistant", "content": "", "tool_calls": CALLS}
    whole = llm.chat_prompt(
        [*QUESTION, turn], add_generation_prompt=False, reasoning_effort="none", **options
    )
    written = whole["prompt"].rpartition("Rain?")[2]
    written = (
        written[written.index(FORMATS[form].openers[0]) :]
        .removesuffix(ENDS[0])
        .removesuffix(ENDS[1])
        .rstrip()
    )
    parser = AnswerParser.after(prompt)
    answer = Answer.of(
        [part for letter in written for part in parser.feed(letter, final=False)]
        + parser.feed("", final=True)
    )
    assert [(call.name, json.loads(call.arguments)) for call in answer.calls] == [
        ("weather", ARGUMENTS[0]),
        ("now", {}),
    ]
    assert not answer.content
    matcher = LLMatcher(
        LLTokenizer("byte"), answer_grammar(None, prompt["tool_use"] | {"is_required": True}, "none")
    )
    assert matcher.consume_tokens(list(written.encode())) and matcher.is_accepting()

    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Drizzle"} for call in CALLS]
    later = llm.chat_prompt([*QUESTION, turn, *results], **options)["prompt"]
    assert later.count("Drizzle") == 2 and ("Return of functions.now:1" in later) == (form == "kimi_k2")


@published
@pytest.mark.parametrize("effort", ["none", "high"])
def test_our_template_for_deepseek_v32_writes_turns_as_the_converted_one_does(llm, effort):
    turn = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm", "tool_calls": CALLS}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Drizzle"} for call in CALLS]
    messages = [
        {"role": "system", "content": "S"},
        *QUESTION,
        {"role": "assistant", "content": "No"},
        *QUESTION,
        turn,
        *results,
    ]
    ours, theirs = (
        llm.chat_prompt(messages, chat_template=template_of(name), reasoning_effort=effort)["prompt"]
        for name in (None, "deepseek-ai-DeepSeek-V3.2")
    )
    assert ours == theirs.replace("<think></think>", "</think>")
