"""Batch jobs with OpenAI's rows, and our own rows with constraints."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.cli.test_job import Files
from tests.tool_templates import copy_with_tools

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
YES = {"type": "json_schema", "json_schema": {"schema": {"const": "yes"}}}


def row(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}


ROWS = [
    row("chat", "/v1/chat/completions", messages=HELLO, logprobs=True),
    row("bad", "/v1/chat/completions", messages=HELLO, temperature=-1),
    row("text", "/v1/completions", prompt=["Hi", "Ho"], max_tokens=9, response_format=YES),
    row("response", "/v1/responses", input="Hi"),
    row("lost", "/v1/embeddings", input="Hi"),
    row("stream", "/v1/completions", prompt="Hi", stream=True),
    {"custom_id": "empty", "url": "/v1/completions"},
]


def results_of(files):
    return [json.loads(line) for line in files.output.read_text().splitlines()]


@pytest.mark.parametrize("as_array", [False, True])
def test_openai_rows_are_answered_in_that_format_and_resumed(cli, model, expected, tmp_path, as_array):
    files = Files(cli, model, tmp_path)
    files.input.write_text(json.dumps(ROWS)) if as_array else files.write(ROWS)
    code, _, err = files.run()
    results = {result["custom_id"]: result for result in results_of(files)}
    assert code == 1 and "7 rows, 4 failed; 20 new tokens" in err and "warning" not in err
    assert [each["response"]["status_code"] for each in results.values()] == [
        200,
        400,
        200,
        200,
        404,
        400,
        400,
    ]
    assert results["chat"]["error"] is None and "temperature" in results["bad"]["error"]["message"]
    chat, text, response = (
        kind.model_validate(results[name]["response"]["body"])
        for name, kind in (("chat", ChatCompletion), ("text", Completion), ("response", Response))
    )
    assert chat.choices[0].message.content == response.output_text == expected("Hi").text
    assert (
        len(chat.choices[0].logprobs.content) == 4 and [each.text for each in text.choices] == ['"yes"'] * 2
    )

    kept = files.output.read_text().splitlines(keepends=True)[:3]
    files.output.write_text("".join(kept))
    assert "7 rows, 4 failed" in files.run().err and files.output.read_text().startswith("".join(kept))


def test_our_own_rows_take_the_new_fields(cli, model, tmp_path):
    files = Files(cli, copy_with_tools(model, tmp_path / "model", "qwen3_coder"), tmp_path)
    quiet = {"prompt": "Hi", "reasoning_effort": "none", "max_tokens": 99}
    files.write(
        [
            quiet | {"response_format": YES, "return_token_ids": True},
            quiet | {"sampling_params": {"structured_outputs": {"choice": ["no"], "regex": None}}},
            quiet
            | {"logit_bias": {"97": 100}, "stop": "aa", "min_tokens": 1, "include_stop_str_in_output": True},
            quiet | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            quiet | {"structured_outputs": {"json": {"not": {}}}},
        ]
    )
    assert "warning" not in files.run().err
    yes, no, biased, call, refused = results_of(files)
    assert (yes["text"], no["text"], biased["text"]) == ('"yes"', "no", "aaa")
    assert len(yes["prompt_token_ids"]) == yes["prompt_tokens"]
    assert call["tool_calls"] == [{"name": "f", "arguments": "{}"}] and '"not"' in refused["error"]
