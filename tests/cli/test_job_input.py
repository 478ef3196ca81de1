"""Reading a batch job's rows from files as editors and other programs save them."""

import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_llm import InvalidInputError
from ascend_llm.cli.jobs import scanner
from ascend_llm.cli.jobs.input import TOO_LONG, JobInput

PROMPTS = ["你好，世界", "  a\u2028b\x0cc, [d] {e}", "1 + 1 ="]
OBJECTS = [{"prompt": prompt} for prompt in PROMPTS]
LINES = [json.dumps(row, ensure_ascii=False) for row in OBJECTS]
CONVERSATION = [{"role": "user", "content": "Hi"}]


def read(data, name="rows", input_format="auto", encoding=None):
    data = data.encode() if isinstance(data, str) else data
    return list(JobInput(name, io.BytesIO(data), input_format, encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "values", "lines"),
    [
        pytest.param("\n" + " \n \t\n".join(PROMPTS), PROMPTS, [2, 4, 6], id="text"),
        pytest.param("\n" + "\n \t\n".join(LINES) + "\n\n", OBJECTS, [2, 4, 6], id="jsonl"),
        pytest.param(json.dumps(OBJECTS, indent=1, ensure_ascii=False), OBJECTS, [2, 5, 8], id="array"),
    ],
)
def test_each_format_in_each_encoding_and_line_ending(text, values, lines, newline, encoding):
    rows = read(text.replace("\n", newline).encode(encoding))
    assert [(row.value, row.line, row.error) for row in rows] == list(
        zip(values, lines, [None] * 3, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("a.json", "\n".join(LINES), OBJECTS),
        ("a.jsonl", json.dumps(OBJECTS), OBJECTS),
        ("a.jsonl.txt", "\n".join(LINES), OBJECTS),
        ("a.json", json.dumps(PROMPTS), PROMPTS),
        ("a.jsonl", "\n".join(map(json.dumps, PROMPTS)), PROMPTS),
        ("a.json", "[" + ",".join(LINES) + ",]", OBJECTS),
        ("a.jsonl", ",\n".join(LINES), OBJECTS),
        ("a.jsonl", "\n\ufeff".join(LINES) + "\n\x1a", OBJECTS),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in OBJECTS), OBJECTS),
        ("a.jsonl", f"{json.dumps(CONVERSATION)}\n" * 2, [CONVERSATION] * 2),
        ("a.json", json.dumps([CONVERSATION] * 2), [CONVERSATION] * 2),
        ("a.json", json.dumps(CONVERSATION, indent=2), [CONVERSATION]),
        ("a.jsonl", '{"prompt": "a\tb", "seed": NaN}', [{"prompt": "a\tb", "seed": None}]),
        ("a.txt", '[INST] Hi\n{name}\n"quoted"\n12', ["[INST] Hi", "{name}", '"quoted"', "12"]),
    ],
)
def test_the_format_is_told_from_the_content(name, text, values):
    assert [row.value for row in read(text, name)] == values


@pytest.mark.parametrize("input_format", ["auto", "json", "jsonl"])
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "rows",
    [
        [{"content": "doc 1", "prompt": "a"}, {"content": "doc 2", "prompt": "b"}],
        [{"role": "editor", "content": "x" * 100_000, "messages": CONVERSATION}],
        [{"role": "editor", "content": "doc 1"}, {"role": "editor", "prompt_token_ids": [1]}],
        [{"content": "doc 1"}, {"content": "doc 2"}],
    ],
    ids=["content first", "a late prompt key", "a later row's prompt", "no role"],
)
def test_objects_with_a_messages_keys_are_still_rows(rows, indent, input_format):
    assert [row.value for row in read(json.dumps(rows, indent=indent), "a.json", input_format)] == rows


def test_a_conversation_is_told_whatever_the_order_of_its_keys():
    messages = [{"name": "Ann", "content": "Hi", "role": "user", "prompt": None}]
    assert [row.value for row in read(f"{json.dumps(messages)}\n" * 2)] == [messages] * 2


def test_the_format_and_the_encoding_can_be_stated():
    assert [row.value for row in read("\n".join(LINES), "a.csv", "text")] == LINES
    assert [row.value for row in read("你好\n".encode("gbk"), encoding="gbk")] == ["你好"]
    assert [row.value for row in read("你好\n".encode("utf-8-sig"), encoding="utf-8")] == ["你好"]


def test_a_bad_line_does_not_hide_its_neighbours():
    data = b"\n".join(
        [LINES[0].encode(), b'{"prompt": "cut', LINES[0].encode("gbk"), b"[" * 100_000, b'"ok"']
    )
    rows = read(data)
    assert [row.error is None for row in rows] == [True, False, False, False, True]
    assert "Unterminated string starting at column 12" in rows[1].error
    assert "--encoding gbk" in rows[2].error


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        ('[\n"a",\n"b"\n"c"]', "a.json", r"a\.json, line 4: .*Expecting ','"),
        ('[\n"a",\n{"prompt":\n}]', "a.json", r"a\.json, line 4: .*Expecting value"),
        ('[\n"a",\n', "a.json", r"a\.json, line 3"),
        ('[\n"a",\n{"prompt": "b},\n"c"]', "a.json", "line 3: .*never closed"),
        ('["a"]\n["b"]', "a.json", "line 2: .*more after the array"),
        ('// rows\n[\n"a"\n]', "a.json", "line 2: a JSON array begins here"),
        ("prompt,id\nHi,1", "a.CSV", "--input-format text"),
        ("ab".encode("utf-16")[:-1] + b"\xd8a", "a.txt", "Save it as UTF-8"),
    ],
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused(data, name, message):
    with pytest.raises(InvalidInputError, match=message):
        read(data, name)


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner), max_leaves=8
)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(VALUES, max_size=5), st.integers(1, 50), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_its_chunks_end(values, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanner, "CHUNK", chunk)
        assert [row.value for row in read(json.dumps(values, indent=indent), "a.json")] == values


@pytest.mark.parametrize("pattern", ["[{0}{0}]", "{0}{0}"], ids=["array on one line", "lines"])
def test_a_large_file_is_never_held_whole(pattern):
    row = json.dumps({"prompt": "x" * 4000}) + ("," if "[" in pattern else "\n")
    source = JobInput("rows", io.BytesIO(pattern.format(row * 1000).encode()), "auto", None)
    tracemalloc.start()
    try:
        assert sum(1 for _ in source) == 2000
        assert tracemalloc.get_traced_memory()[1] < 1 << 20  # an eighth of the file
    finally:
        tracemalloc.stop()


LAYOUTS = {
    "text": (str, "\n".join),
    "lines": (lambda text: {"prompt": text}, lambda rows: "\n".join(map(json.dumps, rows))),
    "array": (lambda text: {"content": "", "prompt": text}, json.dumps),
    "array of strings": (str, json.dumps),
    "indented": (lambda text: {"prompt": text}, lambda rows: "".join(json.dumps(r, indent=1) for r in rows)),
    "conversations": (
        lambda text: [{"role": "user", "content": text}],
        lambda rows: "\n".join(map(json.dumps, rows)),
    ),
}


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_that_is_too_long_is_one_error_and_is_never_held(monkeypatch, layout, place):
    monkeypatch.setattr(scanner, "MAX_ROW_SIZE", 10_000)
    make_row, write = LAYOUTS[layout]
    values = [make_row("a"), make_row("b")]
    long_row = make_row(("x" * 200 + '"]}\\') * 20_000)
    source = JobInput(
        "rows", io.BytesIO(write([*values[:place], long_row, *values[place:]]).encode()), "auto", None
    )
    tracemalloc.start()
    try:
        rows = list(source)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20  # a quarter of the row
    finally:
        tracemalloc.stop()
    assert rows.pop(place).error == TOO_LONG
    assert [row.value for row in rows] == values
