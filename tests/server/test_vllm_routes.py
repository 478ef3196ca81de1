"""Routes, fields and options that vLLM's clients use."""

import http.client
import json

import pydantic
import pytest

from ascend_llm import SamplingParams
from ascend_llm.server.lifecycle import Server
from tests.server.harness import CHAT, COMPLETIONS, HELLO, Remote, finish, running
from tests.tiny import END
from tests.tool_templates import TEMPLATES

ORIGIN = "https://app.example"


class Light(pydantic.BaseModel):
    is_on: bool


def test_the_openai_client_parses_typed_answers(client):
    chat = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Light)
    response = client.responses.parse(model="tiny", input=HELLO, text_format=Light)
    assert (
        isinstance(response.output_parsed, Light) and response.output_parsed == chat.choices[0].message.parsed
    )


def test_text_is_tokenized_as_generation_does_and_comes_back(remote, library):
    plain = remote.ok("/tokenize", {"model": "tiny", "prompt": "Hé<|end|>", "return_token_strs": True})
    assert (plain["tokens"], plain["count"], plain["max_model_len"]) == ([*"Hé".encode(), END], 4, 1024)
    assert plain["token_strs"][::3] == ["H", "<|end|>"]
    assert remote.ok("/detokenize", {"tokens": plain["tokens"]}) == {"prompt": "Hé<|end|>"}
    assert (
        remote.ok("/tokenize", {"messages": HELLO})["tokens"]
        == library.chat_prompt(HELLO)["prompt_token_ids"]
    )
    remote.wait_until_idle()


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hello"})]
)
def test_token_ids_are_returned_whole_and_streamed(remote, library, path, fields):
    sampling = {
        "max_tokens": 9,
        "min_tokens": 9,
        "logit_bias": {END: 50},
        "allowed_token_ids": [END, 200, 97],
        "temperature": 0,
    }
    prompt = library.chat_prompt(HELLO) if path == CHAT else "Hello"
    (result,) = library.generate(prompt, SamplingParams(**sampling))
    body = fields | sampling | {"return_token_ids": True}
    for chunks in ([remote.ok(path, body)], remote.ok(path, body | {"stream": True})):
        choices = [chunk["choices"][0] for chunk in chunks]
        assert (chunks if path == CHAT else choices)[0]["prompt_token_ids"] == result.prompt_token_ids
        assert [token for choice in choices for token in choice.get("token_ids", ())] == result.outputs[
            0
        ].token_ids


def preflight(remote, origin):
    connection = http.client.HTTPConnection("127.0.0.1", remote.port, timeout=60)
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    connection.request("OPTIONS", CHAT, headers={"Origin": origin, **asked})
    return finish(connection).headers["access-control-allow-origin"]


def test_only_listed_origins_get_cors_headers(remote, library):
    assert preflight(remote, ORIGIN) is None
    with running(library, allowed_origins=(ORIGIN,), api_key="key") as open_to_one:
        assert (preflight(open_to_one, ORIGIN), preflight(open_to_one, "https://other.example")) == (
            ORIGIN,
            None,
        )
        streamed = open_to_one.call(COMPLETIONS, {"prompt": "a", "stream": True}, {"Origin": ORIGIN})
        assert (streamed.status, streamed.headers["access-control-allow-origin"]) == (200, ORIGIN)
        assert Remote(open_to_one.port).call(COMPLETIONS, {"prompt": "a"}, {"Origin": ORIGIN}).status == 401


def test_serve_takes_the_flags_of_vllm_ascends_tutorials(cli, tiny_moe, tmp_path, monkeypatch):
    servers, template = [], tmp_path / "template.jinja"
    template.write_text(TEMPLATES["hermes"], "utf-8-sig")
    monkeypatch.setattr(Server, "run", lambda server, _: servers.append(server))
    flags = (
        "-tp 1 --trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_xml "
        "--reasoning-parser qwen3 --seed 1024 --max_model_len 99 --no-enable-prefix-caching "
        "--disable-log-stats --lookahead off --port 0"
    )
    others = (
        "--chat-template",
        template,
        "--allowed-origins",
        json.dumps([ORIGIN]),
        "--hf-overrides",
        '{"rope_theta": 99}',
    )
    assert cli("serve", tiny_moe[0], *flags.split(), *others).code == 0
    settings, config = servers[0]._settings, servers[0].engine.engine.config
    assert (settings.chat_template, settings.allowed_origins) == (TEMPLATES["hermes"], (ORIGIN,))
    assert (settings.tool_call_parser, config.seed, config.max_model_len) == ("qwen3_xml", 1024, 99)


def test_the_servers_template_and_parser_replace_the_models(library):
    tools = [{"type": "function", "function": {"name": "f"}}]
    with running(library, chat_template=TEMPLATES["hermes"], tool_call_parser="granite") as remote:
        body = {
            "messages": HELLO,
            "tools": tools,
            "tool_choice": tools[0],
            "return_token_ids": True,
            "reasoning_effort": "none",
        }
        reply = remote.ok(CHAT, body)
    (choice,), decode = reply["choices"], library.get_tokenizer().decode
    assert decode(reply["prompt_token_ids"]).startswith("1 tools") and decode(choice["token_ids"]).endswith(
        "{}}]"
    )
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data-parallel-size 2", "--data-parallel-size is not supported. Start one process"),
        ("-dp 2", "Start one process"),
        ("--pipeline_parallel_size=2", "Use --tensor-parallel-size"),
        ("--max-model-length 9", "Did you mean --max-model-len?"),
        ("--tool-call-parser mistral", "hermes"),
        ("--reasoning-parser granite", "qwen3"),
        ("--allowed-origins https://app.example/", "without a path"),
        ("--chat-template {%", "broken at line 1"),
        ("--chat-template /no/such.jinja", "/no/such.jinja"),
    ],
)
def test_any_other_flag_is_told_what_to_do_before_the_model_loads(cli, flags, words):
    code, _, err = cli("serve", "/no/such/model", "--port", 0, *flags.split())
    assert code == 2 and words in err
