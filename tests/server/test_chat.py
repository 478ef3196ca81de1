import pytest

from ascend_llm import SamplingParams
from tests.server.harness import CHAT, HELLO

SAMPLING = {"temperature": 0.9, "seed": 3, "n": 2}


def test_whole_and_streamed_answers_are_the_librarys(client, library):
    (result,) = library.chat(HELLO, SamplingParams(max_tokens=12, logprobs=3, **SAMPLING))
    options = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 12, **SAMPLING}
    options |= {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (whole, streamed):
        assert reply.usage.prompt_tokens == len(result.prompt_token_ids)
        for choice, output in zip(reply.choices, result.outputs, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", output.text)
            assert choice.finish_reason == output.finish_reason
            for given, token, entry in zip(
                choice.logprobs.content, output.token_ids, output.logprobs, strict=True
            ):
                assert given.logprob == entry[token].logprob
                assert token > 255 or given.bytes == [token]
                likeliest = sorted((each.logprob for each in entry.values()), reverse=True)[:3]
                assert [top.logprob for top in given.top_logprobs] == likeliest


def test_text_parts_and_the_developer_role_make_the_plain_prompt(remote, library):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "cache_control": {}}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "A"},
    ]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]
    reply = remote.ok(CHAT, {"messages": messages, "max_tokens": 1, "prompt_logprobs": 0})
    tokens = [int(token) for entry in reply["prompt_logprobs"][1:] for token in entry]
    assert tokens == library.chat_prompt(plain)["prompt_token_ids"][1:]


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 10**6}])
def test_an_answer_may_fill_the_context(remote, llm, limit):
    messages = [{"role": "user", "content": "x" * 960}]
    reply = remote.ok(CHAT, {"messages": messages, "ignore_eos": True, **limit})
    assert reply["usage"]["total_tokens"] == llm.max_model_len
    assert reply["choices"][0]["finish_reason"] == "length"


def test_fields_that_ask_for_nothing_change_nothing(remote):
    body = {"messages": HELLO, "max_tokens": 6}
    harmless = {
        "user": "me",
        "metadata": {"a": "b"},
        "store": False,
        "logit_bias": {},
        "best_of": 1,
        "n": 1,
        "response_format": {"type": "text"},
        "tools": [],
        "tool_choice": "auto",
        "stop": "",
        "min_tokens": 0,
        **dict.fromkeys(("audio", "seed", "stream", "stream_options", "top_logprobs", "not_yet_invented")),
    }
    assert remote.ok(CHAT, body | harmless)["choices"] == remote.ok(CHAT, body)["choices"]


def test_the_model_is_listed(client, llm):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len) == ("tiny", llm.max_model_len)
    assert client.models.retrieve("tiny") == card
