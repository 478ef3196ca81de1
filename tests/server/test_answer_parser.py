import json
import random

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
        pytest.param("[" * 5000, id="deep"),
    ],
)
@pytest.mark.parametrize("ending", ["</tool_call> after", ""])
def test_a_malformed_call_stays_content(inside, ending):
    text = f"before\n<tool_call>{inside}{ending}"
    assert parse([text]) == ("", text, [])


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
