import json
import random
import re

import pytest

from ascend_llm.checkpoint.text.calls.answer_parser import Answer, AnswerParser
from ascend_llm.checkpoint.text.calls.reading import HELD_CHARACTERS
from ascend_llm.checkpoint.text.calls.tool_use import ToolUse

TYPED = {
    "$defs": {"Unit": {"enum": ["C", "F"]}},
    "properties": {
        "x": {"type": "string"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/Unit", "description": "of heat"},
        "zip": {"type": "string", "pattern": "^[0-9]+$"},
        **{kind: {"type": kind} for kind in ("integer", "boolean", "array", "object")},
    },
}
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
F = ("f", '{"x": "é"}')


def new_parser(form="hermes", prefix="", parallel=True):
    functions = {"f": {"parameters": TYPED}}
    return AnswerParser(
        prefix, form and ToolUse(format=form, functions=functions, is_required=False, is_parallel=parallel)
    )


def parse(chunks, thinking=False, tools=True, parallel=True, truncated=False, prefix="", form="hermes"):
    parser = new_parser(form if tools else None, "<think>" if thinking else prefix, parallel)
    parts = [part for chunk in chunks[:-1] for part in parser.feed(chunk, final=False)]
    answer = Answer.of(parts + parser.feed(chunks[-1], final=True, truncated=truncated))
    return answer.reasoning, answer.content, [(call.name, call.arguments) for call in answer.calls]


def tagged(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def spelled(form, *values):
    """Calls of f with those values of x, as a model of that format writes them."""
    key = "parameters" if form == "llama3_json" else "arguments"
    objects = [json.dumps({"name": "f", key: {"x": value}}, ensure_ascii=False) for value in values]
    bare = [json.dumps({"x": value}, ensure_ascii=False) for value in values]
    return {
        "hermes": "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects),
        "granite": f"<|tool_call|>[{', '.join(objects)}]",
        "llama3_json": "; ".join(objects),
        "qwen3_coder": "\n".join(tagged(x=value) for value in values),
        "glm45": "\n".join(
            f"<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>{x}</arg_value>\n</tool_call>" for x in values
        ),
        "glm47": "".join(
            f"<tool_call>f<arg_key>x</arg_key><arg_value>{x}</arg_value></tool_call>" for x in values
        ),
        "kimi_k2": "<|tool_calls_section_begin|>"
        + "".join(
            f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{x}<|tool_call_end|>" for x in bare
        )
        + "<|tool_calls_section_end|>",
    }[form]


FORMS = ["hermes", "granite", "llama3_json", "qwen3_coder", "glm45", "glm47", "kimi_k2"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("\n plain < text \n", {}, ("", "\n plain < text \n", [])),
        ("<think>\nhm\n\nso\n</think>\n\nYes.", {}, ("hm\n\nso", "Yes.", [])),
        ("hm\n</think>\n\nYes.", {"thinking": True}, ("hm", "Yes.", [])),
        ("<think>hm</think>Yes.", {"thinking": True}, ("hm", "Yes.", [])),
        ("<think>cut sho", {}, ("cut sho", "", [])),
        ("<thi", {}, ("", "<thi", [])),
        ("Write <think>x</think>", {}, ("", "Write <think>x</think>", [])),
        (f"<think>{CALL}</think>ok", {}, (CALL, "ok", [])),
        (f"<think>\n\n</think>\n\nLet me see.\n{CALL}\n{CALL}\n", {}, ("", "Let me see.", [F, F])),
        (CALL, {"tools": False}, ("", CALL, [])),
        (CALL.removesuffix("</tool_call>"), {}, ("", "", [F])),
        ('<tool_call>{"name": "f"}</tool_call>', {}, ("", "", [("f", "{}")])),
        ('<tool_call>{"name": "f", "arguments": "{\\"x\\": \\"é\\"}"}</tool_call>', {}, ("", "", [F])),
        (CALL.replace("é", "</tool_call>"), {}, ("", "", [("f", '{"x": "</tool_call>"}')])),
        (f"<tool_call>{{</tool_call>{CALL}", {}, ("", "<tool_call>{</tool_call>", [F])),
        (f"<think>I should ask.\n{CALL}", {}, ("I should ask.", "", [F])),
        (f"hm {CALL}\n{CALL}\nAsked.", {"thinking": True}, ("hm", "Asked.", [F, F])),
        (f"<think>maybe {CALL} or", {"truncated": True}, (f"maybe {CALL} or", "", [])),
        ("<think>a <tool_call> b", {}, ("a <tool_call> b", "", [])),
        (f"One.\n{CALL}\nTwo.", {}, ("", "One.\nTwo.", [F])),
        (f"One. {CALL}Two.{CALL}Three.", {}, ("", "One. Two.\nThree.", [F, F])),
        (f"{CALL}\n{CALL}", {"parallel": False}, ("", CALL, [F])),
        ("<think>hm</think>\n\n    return 1", {}, ("hm", "    return 1", [])),
        (" on</think>Yes.", {"prefix": "<think>and so"}, (" on", "Yes.", [])),
        (" <think> is a tag", {"prefix": "Now"}, ("", " <think> is a tag", [])),
    ],
)
def test_an_answer_is_split_into_its_parts(text, options, expected):
    assert parse([text], **options) == parse(list(text), **options) == expected


@pytest.mark.parametrize(
    "inside",
    [
        "",
        '{"name": "f", "arguments": {"x": 1}',
        '{"name": "f',
        '{"name": 3}',
        '{"arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '["name"]',
        '{"name": "f", "name": "g", "arguments": {}}',
        '{"name": "f", "arguments": {"x": 1}, "arguments": {"x": 2}}',
        '{"name": "f", "arguments": {"x": 1}, "parameters": {"y": 2}}',
        '{"name": "f", "city": "Oslo"}',
        '{"name": "f", "arguments": "[1]"}',
        '{"name": "f"} {"name": "g"}',
        pytest.param("[" * 5000, id="deep"),
    ],
)
@pytest.mark.parametrize("ending", ["</tool_call> after", ""])
def test_a_malformed_call_stays_content(inside, ending):
    text = f"before\n<tool_call>{inside}{ending}"
    assert parse([text]) == ("", text, [])


@pytest.mark.parametrize(
    "arguments",
    [
        '{"price":1.10,"x":1e2,"y":-0,"z":0.1234567890123456789012,"big":1e999}',
        '{"x": 1, "x": 2}',
        '{"x": "\\u00e9"}',
        pytest.param('{"x": ' + "9" * 5000 + "}", id="long integer"),
    ],
)
def test_arguments_are_passed_on_as_the_model_wrote_them(arguments):
    for written in (arguments, json.dumps(arguments)):
        text = f'<tool_call>{{"arguments": {written} , "name": "f"}}</tool_call>'
        assert parse([text]) == ("", "", [("f", arguments)])


def test_every_word_comes_out_once_and_apart_from_its_neighbours():
    """Each word is numbered. Only white space stands next to one, so two that touch have run together."""
    call = '<tool_call>{"name": "f", "arguments": {"x": "WORD"}}</tool_call>'
    broken = [call.replace('"f"', "f"), call[:-12], call[:-15], call.replace("arguments", "other")]
    pieces = ["<think>", "</think>", "<tool_call>", "</tool_call>", call, call, *broken, "\n", *4 * ["WORD"]]
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 8))).replace("DW", "D W")
        words = [f"w{number}w" for number in range(text.count("WORD"))]
        for word in words:
            text = text.replace("WORD", word, 1)
        options = {name: rng.random() < 0.6 for name in ("thinking", "tools", "parallel", "truncated")}
        reasoning, content, calls = whole = parse([text], **options)
        assert parse(list(text), **options) == whole
        output = " ".join([reasoning, content, *(arguments for _, arguments in calls)])
        assert sorted(re.findall(r"w\d+w", output)) == sorted(words) and "ww" not in output


def test_content_is_held_back_only_while_it_may_be_a_tag():
    parser = new_parser()
    chunks = ["<th", "e end", " <tool", "box"]
    assert [Answer.of(parser.feed(chunk, final=False)).content for chunk in chunks] == [
        "",
        "<the end",
        "",
        " <toolbox",
    ]


def test_any_split_into_chunks_gives_the_result_of_the_whole():
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    pieces = [
        *tags,
        *(tag[:5] for tag in tags),
        CALL,
        CALL[11:-12],
        "<",
        '"',
        "{",
        " ",
        "\n",
        "\n\n",
        "a",
        "天",
    ]
    rng, seen = random.Random(0), set()
    for _ in range(4000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 10)))
        options = {"thinking": rng.random() < 0.3, "tools": rng.random() < 0.8}
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, len(text) + 1)))
        whole = parse([text], **options)
        assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], **options) == whole
        assert all(json.loads(arguments) == {"x": "é"} for _, arguments in whole[2])
        if not any(whole[::2]) and "think>" not in text and not options["thinking"]:
            assert whole[1] == text
        seen.add(tuple(map(bool, whole)))
    assert len(seen) == 8  # each part came with and without each other


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("granite", '<tool_call>[{"arguments": {"x": "é"}, "name": "f"}]', "", [F]),
        ("granite", f"Well. {spelled('granite', 'é', 'é')} Done.", "Well. Done.", [F, F]),
        ("granite", spelled("granite", "é")[:-1] + ", {broken}]", "{broken}]", [F]),
        ("granite", "<|tool_call|>[] or <tool_call> text", "<|tool_call|>[] or <tool_call> text", []),
        ("llama3_json", f"<|python_tag|>{spelled('llama3_json', 'é', 'é')}", "", [F, F]),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {"x": "é"}}\n', "", [F]),
        *(
            ("llama3_json", text, text, [])
            for text in (' {"name": "Ann"}', '{"name": "f"} is one', 'Use {"name": "f"}')
        ),
        ("qwen3_coder", f"Let me see.\n\n{tagged(x='é')}\n{tagged()}", "Let me see.", [F, ("f", "{}")]),
        ("qwen3_coder", "<tool_call><function=f><parameter=x>é</parameter></function>", "", [F]),
        *(("qwen3_coder", text, text, []) for text in (tagged(x="é")[:-30], tagged(array='["a",]'), CALL)),
    ],
)
def test_each_format_is_read(form, text, content, calls):
    assert parse([text], form=form) == parse(list(text), form=form) == ("", content, calls)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(("x", text, text) for text in ("12", "null", '"a" \\ b', "\n  indented\n", "</tool_call>", "")),
        ("maybe", "None", None),
        ("maybe", "None of them", "None of them"),
        ("unit", "C", "C"),
        ("zip", "123", "123"),
        ("zip", '"123"', "123"),
        ("integer", " 12 ", 12),
        ("integer", "twelve", "twelve"),
        ("boolean", "True", True),
        ("array", '["</parameter>", 1]', ["</parameter>", 1]),
        ("object", "{'a': None}", {"a": None}),
        ("object", "__import__('os')", "__import__('os')"),
        ("undeclared", "[1.5]", [1.5]),
    ],
)
def test_a_tagged_argument_takes_its_type_from_the_schema(key, written, value):
    text = tagged(**{key: written})
    _, content, ((_, arguments),) = whole = parse([text], form="qwen3_coder")
    assert (content, json.loads(arguments)) == ("", {key: value})
    assert parse(list(text), form="qwen3_coder") == whole


@pytest.mark.parametrize("form", FORMS)
def test_long_arguments_are_sent_as_they_are_made(form):
    value, parser = 'a "line"\n' * 200, new_parser(form)
    text = spelled(form, value)
    (early,) = Answer.of(parser.feed(text[:1000], final=False)).calls
    (late,) = Answer.of(parser.feed(text[1000:], final=True)).calls
    assert (early.name, late.name) == ("f", None) and len(early.arguments) > 900
    assert json.loads(early.arguments + late.arguments) == {"x": value}
    # What was sent cannot be taken back, so a whole reply that is cut there has the same call.
    assert parse([text[:1000]], form=form, truncated=True)[2][0][1].startswith(early.arguments)


@pytest.mark.parametrize("form", FORMS)
def test_streamed_and_whole_replies_agree_wherever_the_text_is_cut(form):
    rng, kinds = random.Random(0), set()
    values = ["é", 'a"\\', "}]", "x" * (HELD_CHARACTERS - 9), "y" * HELD_CHARACTERS + '"\\']
    for _ in range(500):
        calls = [spelled(form, *rng.choices(values, k=rng.randint(1, 2))) for _ in range(2)]
        damaged = calls[0][: rng.randrange(len(calls[0]))] + calls[0][rng.randrange(len(calls[0])) :]
        pieces = [
            *calls,
            damaged,
            calls[0][: rng.randrange(len(calls[0]))],
            "<think>",
            "</think>",
            "\n",
            "a",
            "{",
        ]
        text = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 9, len(text)])))
        options = {"form": form, "parallel": rng.random() < 0.8, "truncated": rng.random() < 0.3}
        whole = parse([text], **options)
        assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], **options) == whole
        kinds.add(tuple(map(bool, whole[1:])))
    assert len(kinds) == 4
