"""Small chat templates that ask for each format of tool call, with the words by which the real ones do."""

import shutil

from tokenizers import Tokenizer

from ascend_llm.checkpoint.text.calls.formats import FORMATS
from tests.tiny import edit_json

TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}CALLS<|end|>{% endfor %}<|start|>assistant "
    "{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' if enable_thinking is false }}"
)
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
ASKS = {
    "hermes": '<tool_call>\n{"name": ...}</tool_call>',
    "granite": "<|tool_call|> and a list",
    "llama3_json": '{"name": function name, "parameters": dictionary of arguments}',
    "qwen3_coder": "<tool_call>\n<function=name>",
    "glm45": "<tool_call>name\n<arg_key>key</arg_key>\n<arg_value>",
    "glm47": "<tool_call>name<arg_key>key</arg_key><arg_value>",
    "deepseek_v32": "<｜DSML｜function_calls>",
    "deepseek_v3": "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    "deepseek_v31": "<｜tool▁call▁begin｜>name<｜tool▁sep｜>",
    "kimi_k2": "<|tool_calls_section_begin|>",
}
TEMPLATES = {
    form: "{% if tools %}{{ tools | length }} tools: "
    + ask
    + "{% endif %}"
    + TURNS.replace("CALLS", "" if form == "granite" else CALLS)
    for form, ask in ASKS.items()
}


def value_end(form):
    return getattr(FORMATS[form].call, "end_parameter", "</parameter>").strip()


def copy_with_tools(model, folder, form):
    """Its reasoning tags are ordinary added tokens, and the tags of calls special ones."""
    shutil.copytree(model, folder)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[form])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", value_end(form)])
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"])
    tokenizer.add_special_tokens(sorted(FORMATS[form].tags - {value_end(form)}))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
