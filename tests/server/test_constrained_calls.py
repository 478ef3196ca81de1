"""Each format's grammar against its parser, through the openai client. The model is random."""

import json

import jsonschema
import openai
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from ascend_llm import LLM, LookaheadConfig
from ascend_llm.checkpoint.text.calls.formats import FORMATS
from ascend_llm.engine.constraints.grammar import answer_grammar
from tests.server.harness import CHAT, HELLO, client_of, running
from tests.tiny import END
from tests.tool_templates import TEMPLATES, copy_with_tools, value_end

PARAMETERS = {
    "$defs": {"unit": {"enum": ["C", "F"]}},
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "maxItems": 2},
        "hourly": {"type": "boolean"},
        "unit": {"$ref": "#/$defs/unit"},
    },
    "required": ["city", "zip", "unit"],
    "additionalProperties": False,
}
FUNCTIONS = {
    "weather": {"name": "weather", "parameters": PARAMETERS, "strict": True},
    "now": {"name": "now", "strict": True},
}
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS.values()]
ANSWER = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}
NUDGES = {'"': 4, "}": 2, "</parameter>": 4, "</think>": 4, "<|end|>": 1}


@pytest.fixture(scope="module", params=TEMPLATES)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def llm(form, tiny_moe, tmp_path_factory):
    folder = copy_with_tools(tiny_moe[0], tmp_path_factory.mktemp("tools") / "model", form)
    with LLM(folder, backend="cpu", threads=1, lookahead=LookaheadConfig(1, 9, 1)) as llm:
        yield llm


@pytest.fixture(scope="module")
def remote(llm):
    with running(llm) as remote:
        yield remote


@pytest.fixture(scope="module")
def client(remote):
    with client_of(remote) as client:
        yield client


@pytest.fixture
def biases_of(llm, form):
    def biases_of(nudges):
        spelled = {value_end(form) if text == "</parameter>" else text: bias for text, bias in nudges.items()}
        return {llm.get_tokenizer().encode(text)[0]: bias for text, bias in spelled.items()}

    return biases_of


@pytest.fixture
def ask(biases_of, remote):
    def ask(nudges=None, **fields):
        biases = biases_of(NUDGES | (nudges or {}))
        body = {
            "messages": HELLO,
            "tools": TOOLS,
            "n": 8,
            "temperature": 1,
            "seed": 0,
            "logit_bias": biases,
        } | fields
        choices = remote.ok(CHAT, body)["choices"]
        return [choice["message"] for choice in choices if choice["finish_reason"] != "length"]

    return ask


def checked_calls(messages):
    """The names that each message calls."""
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        schema = FUNCTIONS[call["name"]].get("parameters", {"const": {}})
        jsonschema.validate(json.loads(call["arguments"]), schema)
    return [[call["function"]["name"] for call in message.get("tool_calls", ())] for message in messages]


def test_a_required_call_is_made_and_fits_its_schema(ask, form):
    messages = ask({"\n": 1, ",": 1, "<|end|>": 0}, tool_choice="required", n=32, reasoning_effort="none")
    names = checked_calls(messages)
    assert len(messages) > 8 and all(names) and not any(message["content"] for message in messages)
    assert {name for own in names for name in own} == set(FUNCTIONS)
    assert (max(map(len, names)) > 1) == (form != "llama3_json")


def test_a_named_tool_is_called_once_after_the_reasoning(ask):
    messages = ask(tool_choice={"type": "function", "function": {"name": "weather"}}, reasoning_effort="high")
    assert checked_calls(messages) == [["weather"]] * 8
    assert all(message.get("reasoning") == message.get("reasoning_content") for message in messages)
    assert any(message.get("reasoning") for message in messages)


def test_a_strict_tool_may_be_left_alone_but_not_called_wrongly(ask, form):
    opener = FORMATS[form].openers[-1]
    messages = ask({opener: 6, "<|end|>": 4, "<think>": 4}, n=32, parallel_tool_calls=False)
    assert {len(names) for names in checked_calls(messages)} == {0, 1}
    assert form == "llama3_json" or not any(opener in (message["content"] or "") for message in messages)


def test_with_tools_and_a_format_the_answer_is_a_call_or_has_that_format(ask):
    messages = ask({"<think>": 1, "o": 2}, response_format=FORMAT, n=24)
    for message, names in zip(messages, checked_calls(messages), strict=True):
        assert (
            not message["content"]
            if names
            else jsonschema.Draft7Validator(ANSWER).is_valid(json.loads(message["content"]))
        )
    assert {bool(message["content"]) for message in messages} == {True, False}
    assert {"reasoning" in message for message in messages} == {True, False}  # which the model opened itself


def test_the_model_may_think_of_a_call_without_making_it(form):
    tools = {"format": form, "functions": FUNCTIONS, "is_required": False, "is_parallel": True}
    matcher = LLMatcher(LLTokenizer("byte"), answer_grammar(None, tools, "optional"))
    assert matcher.consume_tokens(list(b"<think><tool_call>? No.</think>\n\nHi")) and matcher.is_accepting()


def test_only_a_strict_tool_is_refused_for_its_schema(remote, ask):
    function = {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    strict = remote.call(
        CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": function | {"strict": True}}]}
    )
    assert (strict.status, strict.data["error"]["param"]) == (400, "tools")
    assert "'f'" in strict.data["error"]["message"] and "uniqueItems" in strict.data["error"]["message"]
    messages = ask(
        {">": 4, "/": 3, "}": 6},
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    assert messages and all(
        isinstance(json.loads(each["tool_calls"][0]["function"]["arguments"]), dict) for each in messages
    )


def test_a_response_is_the_same_streamed_and_whole_and_can_be_sent_back(llm, client, biases_of, monkeypatch):
    biases = biases_of(NUDGES)
    options = {
        "model": "tiny",
        "input": "Hi",
        "instructions": "Be brief.",
        "reasoning": {"effort": "low"},
        "temperature": 1,
    }
    options |= {
        "tools": [{"type": "function", **FUNCTIONS["weather"]}],
        "extra_body": {"seed": 1, "logit_bias": biases},
    }
    forced = options | {"tool_choice": {"type": "function", "name": "weather"}}
    whole = client.responses.create(**forced)
    with client.responses.stream(**forced) as stream:
        events, streamed = list(stream), stream.get_final_response()
    for response in (whole, streamed):
        reasoning, call = response.output
        assert (response.status, reasoning.content, call.arguments) == (
            "completed",
            whole.output[0].content,
            whole.output[1].arguments,
        )
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert "".join(each.delta for each in events if each.type.endswith("arguments.delta")) == call.arguments
    jsonschema.validate(json.loads(call.arguments), PARAMETERS)

    prompts, chat_prompt = [], llm.chat_prompt
    monkeypatch.setattr(
        llm,
        "chat_prompt",
        lambda *given, **named: prompts.append(chat_prompt(*given, **named)) or prompts[-1],
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    later = client.responses.create(
        **options | {"input": [*HELLO, *whole.output, result]}, max_output_tokens=2
    )
    assert (later.status, later.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    roles = [turn.split()[0] for turn in prompts[0]["prompt"].split("<|start|>")[1:]]
    assert roles == ["system", "user", "assistant", "tool", "assistant"]
    assert (
        json.loads(call.arguments)["zip"] in prompts[0]["prompt"]
    )  # also where the template drops tool_calls


def test_every_event_fits_the_clients_own_types(remote):
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    body = {
        "input": "Hi",
        "tools": [{"type": "function", "name": "now", "parameters": None, "strict": True}],
        "stream": True,
    }
    body |= {
        "temperature": 1,
        "max_output_tokens": 300,
        "logit_bias": {259: 4, END: 3},
        "reasoning": {"effort": "low"},
    }
    kinds = set()
    for choice in ("required", "none"):
        events = remote.ok("/v1/responses", body | {"tool_choice": choice, "seed": 1, "min_tokens": 60})
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        kinds |= {type(adapter.validate_python(event)) for event in events}
    assert len(kinds) == 13
