import json
import random
import re

import pytest

from ascend_llm.server.answer_parser import AnswerParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
F = ("f", '{"x": "é"}')


def parse(chunks, thinking=False, tools=True, parallel=True, truncated=False, prefix=""):
    parser = AnswerParser("<think>" if thinking else prefix, tools=tools, parallel_calls=parallel)
    parts = [parser.feed(chunk, final=False) for chunk in chunks[:-1]]
    parts.append(parser.feed(chunks[-1], final=True, truncated=truncated))
    calls = [call for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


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
        output = " ".join([reasoning, content, *(call.arguments for call in calls)])
        assert sorted(re.findall(r"w\d+w", output)) == sorted(words) and "ww" not in output


def test_content_is_held_back_only_while_it_may_be_a_tag():
    parser = AnswerParser("", tools=True)
    chunks = ["<th", "e end", " <tool", "box"]
    assert [parser.feed(chunk, final=False).content for chunk in chunks] == ["", "<the end", "", " <toolbox"]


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
        assert all(json.loads(call.arguments) == {"x": "é"} for call in whole[2])
        if not any(whole[::2]) and "think>" not in text and not options["thinking"]:
            assert whole[1] == text
        seen.add(tuple(map(bool, whole)))
    assert len(seen) == 8  # each part came with and without each other
