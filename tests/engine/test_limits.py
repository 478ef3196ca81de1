"""What a request may cost, through the Python entrances."""

import json

import pytest
import tokenizers

from ascend_llm import LLM, InvalidInputError, SamplingParams
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from tests.engine.checks import assert_idle, greedy
from tests.tiny import END, random_prompt, write_tiny

HELLO = [{"role": "user", "content": "Hello"}]
SHOWS_ALL = "{{ messages | tojson }}{{ tools | tojson(indent=4) }}{{ notes }}"


@pytest.fixture
def small_host(monkeypatch, cpu_llm):
    """With 1 GiB free, so a call may take 512 MiB."""
    monkeypatch.setattr("ascend_llm.engine.inputs.host_memory", lambda: (1 << 30, 1 << 30))
    return cpu_llm()


@pytest.mark.parametrize("entrance", ["generate", "stream", "chat", "chat_prompt"])
def test_a_huge_text_is_refused_without_being_tokenised_whole(plain, monkeypatch, entrance):
    lengths, encode, text = [], Tokenizer.encode, "a b " * 2_500_000

    def counted(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    with pytest.raises(InvalidInputError, match=r"has 100000\d\d characters.* context of 1024"):
        getattr(plain, entrance)([{"role": "user", "content": text}] if "chat" in entrance else text)
    assert 0 < sum(lengths) < 200_000


def test_a_text_of_very_long_tokens_is_taken_if_it_fits(tmp_path):
    write_tiny(tmp_path, max_position_embeddings=4096)
    path = tmp_path / "tokenizer.json"
    stored = json.loads(path.read_text())
    for place, size in enumerate((1, 2, 4, 8, 16, 32, 64)):  # up to 128 spaces, as Qwen has
        stored["model"]["vocab"]["Ġ" * 2 * size] = END + 2 + place
        stored["model"]["merges"].append(["Ġ" * size] * 2)
    stored["model"]["vocab"] |= {"<|end|>": END, "<|start|>": END + 1}
    path.write_text(json.dumps(stored))
    text, llm = "a" + " " * 128 * 4000, LLM(tmp_path, backend="cpu", threads=1, lookahead=None)
    expected = tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
    assert len(expected) == 4001
    assert llm.generate(text, greedy(1))[0].prompt_token_ids == expected
    assert llm.chat([{"role": "user", "content": text}], greedy(1))[0].outputs[0].token_ids


def tool(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def past_call(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"tools": tool({"enum": [1] * 4_000_000})},
        lambda: {"messages": HELLO * 280_000},
        lambda: {"chat_template_kwargs": {"notes": [["a" * 10**6] * 1000] * 1000}},
        lambda: {"messages": past_call(json.dumps({"a": [[]] * 100_000}))},
    ],
    ids=["tools", "messages", "variables", "arguments"],
)
def test_a_huge_conversation_is_refused_before_its_template_runs(plain, options):
    with pytest.raises(InvalidInputError, match="too much in its messages"):
        plain.chat_prompt(**{"messages": HELLO, "chat_template": SHOWS_ALL} | options())


def test_a_tool_that_holds_itself_is_refused(plain):
    parameters = {}
    parameters["items"] = parameters
    with pytest.raises(InvalidInputError, match="nested over 64 deep"):
        plain.chat_prompt(HELLO, tools=tool(parameters), chat_template=SHOWS_ALL)


def test_a_conversation_somewhat_past_the_context_can_still_be_measured(plain):
    assert len(plain.chat_prompt([{"role": "user", "content": "a" * 50_000}])["prompt_token_ids"]) > 50_000


@pytest.mark.parametrize(
    ("prompts", "options", "named"),
    [
        (1, {"n": 1024, "logprobs": 200}, "n, logprobs"),
        (1, {"n": 1024, "output_logits": True, "max_tokens": 900}, "output_logits"),
        (1, {"n": 1024, "stop": list(map(str, range(4096)))}, "stop"),
        (200, {"prompt_logprobs": 200, "max_tokens": 1}, "prompt_logprobs"),
        (200, {"logprobs": 200, "max_tokens": 900, "ignore_eos": True}, "logprobs"),
    ],
)
def test_results_that_the_host_cannot_hold_are_refused_before_any_work(small_host, prompts, options, named):
    with pytest.raises(InvalidInputError, match=f"over the limit of 512.0 MiB.*{named}"):
        small_host.generate([random_prompt(100)] * prompts, SamplingParams(**options))
    if prompts == 1:
        with pytest.raises(InvalidInputError, match="over the limit"):
            small_host.stream(random_prompt(100), SamplingParams(**options))
    assert_idle(small_host)


def test_many_prompts_with_a_generous_max_tokens_are_taken(small_host):
    params = SamplingParams(logprobs=200, max_tokens=900, stop_token_ids=range(275))
    results = small_host.generate(["a"] * 200, params)
    assert [len(result.outputs[0].logprobs) for result in results] == [1] * 200


def test_the_largest_n_and_logprobs_still_work_at_a_sensible_size(small_host):
    (many,) = small_host.generate("a", SamplingParams(n=1024, max_tokens=1, logprobs=1))
    (wide,) = small_host.generate("a", SamplingParams(max_tokens=1, logprobs=1024))
    assert (len(many.outputs), len(wide.outputs[0].logprobs[0])) == (1024, 275)
