"""Prompts and tokens against transformers' apply_chat_template."""

import json
import shutil
from datetime import datetime
from types import SimpleNamespace

import pytest
import transformers

from ascend_llm import LLM, CheckpointError, InvalidInputError
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.generation import GenerationDefaults
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from tests.conftest import GRANITE, SMOLLM
from tests.tiny import edit_json

# Written to use what Qwen3's template uses: namespaces, reversed slices, string methods, tojson, a switch.
THINKING_TEMPLATE = r"""
{%- if tools %}
    {{- '<|start|>system\n<tools>' }}
    {%- for tool in tools %}{{- '\n' + (tool | tojson) }}{%- endfor %}
    {{- '\n</tools>' + eos_token + '\n' }}
{%- endif %}
{%- set found = namespace(last_query=0) %}
{%- for message in messages[::-1] %}
    {%- if message.role == 'user' %}{%- set found.last_query = loop.revindex0 %}{%- break %}{%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role == 'villain' %}{{ raise_exception('No villains.') }}{%- endif %}
    {%- set content = message.content %}
    {%- if loop.index0 < found.last_query %}
        {%- set content = content.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
<|start|>{{ message.role }}
    {% generation %}{{ content }}{% endgeneration %}
    {%- for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson(indent=1) }}</tool_call>
    {%- endfor %}
<|end|>
{% endfor %}
{%- if add_generation_prompt %}
    {{- '<|start|>assistant\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}{{- '<think></think>' }}{%- endif %}
{%- endif %}
"""
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "天气 <b> & 'x'", "parameters": {}}}
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "北京"}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 🦜"},
    {"role": "assistant", "content": "<think>hm</think>\nHello"},
    {"role": "user", "content": "Weather?\r\n"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"c": 3}'},
]


@pytest.fixture
def folder(tiny_moe, tmp_path):
    return shutil.copytree(tiny_moe[0], tmp_path / "model")


def assert_same_prompt(ours, reference, messages, **options):
    assert ours["prompt"] == reference.apply_chat_template(messages, tokenize=False, **options)
    assert ours["prompt_token_ids"] == reference.apply_chat_template(messages, **options)["input_ids"]


def in_the_config(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=THINKING_TEMPLATE)


def in_its_own_file(folder):
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)  # outranks the config's


def by_name(folder):
    named = {"default": THINKING_TEMPLATE, "tool_use": "T" + THINKING_TEMPLATE}
    edit_json(
        folder / "tokenizer_config.json", chat_template=[{"name": n, "template": t} for n, t in named.items()]
    )


def in_several_files(folder):
    in_its_own_file(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("T" + THINKING_TEMPLATE)


@pytest.mark.parametrize("store", [in_the_config, in_its_own_file, by_name, in_several_files])
def test_prompts_equal_apply_chat_templates(folder, store):
    store(folder)
    llm, reference = LLM(folder, backend="cpu"), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    texts = set()
    for tools, variables, opens in [
        (None, {}, True),
        (None, {}, False),
        (TOOLS, {}, True),
        (None, {"enable_thinking": False}, True),
    ]:
        ours = llm.chat_prompt(
            MESSAGES, tools=tools, chat_template_kwargs=variables, add_generation_prompt=opens
        )
        assert_same_prompt(ours, reference, MESSAGES, tools=tools, add_generation_prompt=opens, **variables)
        texts.add(ours["prompt"])
    assert len(texts) == 4


@pytest.mark.real_model
@pytest.mark.parametrize("name", [GRANITE, SMOLLM])
def test_published_templates_give_the_same_prompts(name, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime(2025, 1, 2))  # granite's template writes the date
    for module in ("ascend_llm.checkpoint.text.chat", "transformers.utils.chat_template_utils"):
        monkeypatch.setattr(f"{module}.datetime", clock)
    folder = ModelSource.find(name).folder
    prompt_builder = PromptBuilder(
        folder, GenerationDefaults.read(folder, Fields({}, "")), None, with_tokenizer=True
    )
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    with_tools = [(MESSAGES, TOOLS)] if name == GRANITE else []
    for messages, tools in [(MESSAGES[1:2], None), (MESSAGES[:4], None), *with_tools]:
        ours = prompt_builder.chat_prompt(messages, tools=tools)
        if tools:  # Granite's template drops tool_calls, so we write them as the model did
            call = f"<|tool_call|>{json.dumps([CALL['function']], ensure_ascii=False)}"
            messages = [*messages[:4], {"role": "assistant", "content": call}, messages[5]]
        assert_same_prompt(ours, reference, messages, tools=tools, add_generation_prompt=True)
    if name == SMOLLM:
        with pytest.raises(InvalidInputError, match="no place for tools"):
            prompt_builder.chat_prompt(MESSAGES[1:2], tools=TOOLS)


def test_a_template_saved_on_windows_gives_the_same_prompt(folder):
    in_its_own_file(folder)
    expected = LLM(folder, backend="cpu").chat_prompt(MESSAGES)
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE, "utf-8-sig", newline="\r\n")
    assert LLM(folder, backend="cpu").chat_prompt(MESSAGES) == expected


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "non-empty list"),
        (["Hi"], {}, "Message 0 must be a dict"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "must be text"),
        ([{"role": "user", "content": "\ud800"}], {}, "not valid Unicode"),
        ([{"role": "villain", "content": ""}], {"chat_template": THINKING_TEMPLATE}, "No villains"),
        (MESSAGES, {"chat_template": "{% if %}"}, "broken at line 1"),
        (MESSAGES, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        (MESSAGES, {"chat_template": "template.jinja"}, r"text or one of \['default'\]"),
        (MESSAGES, {"tools": [print]}, "JSON schemas"),
        (MESSAGES, {"chat_template_kwargs": "enable_thinking"}, "must be a dict"),
    ],
)
def test_bad_conversations_and_options_are_refused(tiny_moe, messages, options, message):
    with pytest.raises(InvalidInputError, match=message):
        LLM(tiny_moe[0], backend="cpu").chat_prompt(messages, **options)


def test_a_qwen2_tokenizer_saved_without_tokenizer_json(folder):
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"] | {"Ġa": 256, "12": 257}
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n1 2\n", "utf-8")
    added = {
        "258": {"content": "<|endoftext|>", "special": True},
        "259": {"content": "<tool_call>", "special": False},
    }
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|endoftext|>",
        "added_tokens_decoder": added,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ours, reference = Tokenizer(folder), transformers.Qwen2Tokenizer.from_pretrained(folder)
    text = "12 a e\u0301 你好<tool_call> a<|endoftext|>"
    tokens = ours.encode(text)
    assert tokens == reference.encode(text)
    assert {256, 258, 259} <= set(tokens) and 257 not in tokens  # digits are split before merging
    assert ours.decode(tokens) == reference.decode(tokens, skip_special_tokens=True)


def test_tokens_listed_only_in_the_config_are_added_or_refused(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"258": {"content": "<tool_call>"}})
    assert Tokenizer(folder).encode("a<tool_call>") == [97, 258]
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"270": {"content": "<tool_call>"}})
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json: it gives '<tool_call>' the id 270"):
        Tokenizer(folder)
