import logging

import openai
import pytest

from tests.server.harness import CHAT, COMPLETIONS, HELLO, refusal

TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *(
            (COMPLETIONS, {name: value}, name)
            for name, value in [
                *[("prompt", bad) for bad in (None, "", [], [[]], 3, [1, "a"], [True], [1.0], [-1], [275])],
                ("prompt", ["fine", "\ud800"]),
                ("max_tokens", -1),
                ("max_tokens", "5"),
                ("temperature", -1),
                ("temperature", 10**400),
                ("top_p", 0),
                ("n", 0),
                ("n", 129),
                ("logprobs", 21),
                ("logprobs", True),
                ("stop", ["a"] * 65),
                ("stop_token_ids", [999]),
                ("stop_token_ids", [-1]),
                ("best_of", 2),
                ("suffix", "end"),
                ("logit_bias", {"5": 101}),
                ("logit_bias", {"999": 1}),
                ("allowed_token_ids", []),
                ("bad_words", [""]),
                ("structured_outputs", {"regex": "a(?=b)"}),
                ("structured_outputs", {"regex": "a", "json_object": True}),
                ("min_tokens", 17),
                ("guided_regex", "a+"),
                ("temprature", 0),
            ]
        ),
        (COMPLETIONS, {"stop": "a" * 257}, "stop[0]"),
        (COMPLETIONS, {"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        (COMPLETIONS, {"stream_options": {"other": 1}}, "stream_options.other"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "n"),
        *(
            (CHAT, {name: value}, name)
            for name, value in [
                ("messages", []),
                ("messages", "Hello"),
                ("messages", [{"role": "user"}]),
                ("messages", [{"role": "assistant", "tool_calls": [TOOL]}]),
                ("max_completion_tokens", 0),
                ("top_logprobs", 2),
                ("response_format", {"type": "json_schema"}),
                ("response_format", {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}),
                ("reasoning_effort", "some"),
                ("echo", True),
                ("chat_template", "{{ 1 }}"),
                ("tool_choice", "required"),
                ("tool_choice", TOOL),
                ("tools", [TOOL]),  # this model's template would drop it
            ]
        ),
        (CHAT, {"messages": ["Hello"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        (CHAT, {"messages": [HELLO[0] | {"prefix": True}]}, "messages[0].prefix"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        *(
            ("/v1/responses", {name: value}, param or name)
            for name, value, param in [
                ("previous_response_id", "resp_1", None),
                ("input", [], None),
                ("input", [{"type": "item_reference", "id": "a"}], "input[0].type"),
                ("input", [{"role": "user", "content": [{"type": "input_image"}]}], None),
                ("input", [{"role": "robot", "content": "a"}], None),
                ("tools", [{"type": "web_search"}], "tools[0]"),
                ("text", {"format": {"type": "json_schema", "schema": {"not": {}}}}, None),
                ("reasoning", {"effort": "some"}, None),
                ("temperature", -1, None),
            ]
        ),
        ("/tokenize", {"messages": HELLO}, "prompt"),
        ("/detokenize", {"tokens": [275]}, "tokens"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_field_is_refused_by_name(remote, path, fields, param):
    valid = {CHAT: {"messages": HELLO}, "/v1/responses": {"input": "Hi"}, "/detokenize": {}}.get(
        path, {"prompt": "Hi"}
    )
    assert refusal(remote.call(path, valid | fields)) == (400, param)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"null",
        b'{"messages": ',
        b"\xff{}",
        b"[" * 100_000,
        b'{"temperature": NaN}',
        b'{"seed": ' + b"9" * 5000 + b"}",
        b'{"messages": [{"role": "user", "content": "\\udc00"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "stop": "\\udc00"}',
        b'{"messages": [{"role": "user", "content": "a"}], "\\udc00": 1}',
    ],
    ids=lambda body: ascii(body[-20:]),
)
def test_a_body_that_is_no_request_gets_400(remote, body):
    assert refusal(remote.call(CHAT, body))[0] == 400


@pytest.mark.parametrize(("length", "size"), [(1024, "1024 tokens"), (10**6, "1000000 characters")])
def test_a_long_prompt_is_told_the_limit(client, length, size):
    with pytest.raises(
        openai.BadRequestError, match=rf"context length is 1024 tokens\. The prompt has {size}"
    ) as error:
        client.completions.create(model="tiny", prompt="a" * length, stream=True)
    assert error.value.code == "context_length_exceeded"


def test_other_models_and_routes_are_not_found(remote):
    assert refusal(remote.call(CHAT, {"model": "gpt", "messages": HELLO})) == (404, "model")
    assert refusal(remote.call("/v1/models/org/other")) == (404, "model")
    assert refusal(remote.call("/v1/embeddings", {})) == (404, None)
    assert refusal(wrong_method := remote.call(CHAT)) == (405, None)
    assert wrong_method.headers["allow"] == "POST"


def test_the_log_has_no_prompt_and_no_control_characters(remote, caplog):
    with caplog.at_level(logging.INFO, "ascend_llm"):
        remote.ok(COMPLETIONS, {"prompt": "secret"})
        remote.call(COMPLETIONS, {"prompt": "secret", "a\nb\x1b[2J%s": 1})
        remote.wait_until_idle()
    answered, refused = caplog.messages[-2:]
    assert " 200 " in answered and "secret" not in caplog.text
    assert refused.endswith(r"unsupported_parameter in 'a\nb\x1b[2J%s'")
