"""Writes fixtures/. It runs only in a checkout of the released commit: see README.md."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from ascend_llm.server import schema
from tests.released import surface, uses
from tests.tiny import write_tiny

# Only ASCII, so that all that a model writes is whole characters.
CHARACTERS = ["\n", *map(chr, range(32, 127))]
TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }}: "
    '<tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"head_dim": 16, "max_position_embeddings": 256}
SIZES |= {"vocab_size": len(CHARACTERS) + 1, "eos_token_id": len(CHARACTERS)}
ROWS = [
    {"id": "first", "prompt": "Hello"},
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    {"prompt": "A bad row", "temperature": -1},
    {"prompt_token_ids": [5, 60, 33], "n": 2, "logprobs": 1},
    {"custom_id": "last", "prompt": "Goodbye", "mine": [1, 2]},
]
FINISHED_ROWS = 3

SAMPLING = {"model": "dense", "n": 2, "best_of": 2, "max_tokens": 4, "seed": 1}
SAMPLING |= {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01}
SAMPLING |= {"stop": ["zz"], "stop_token_ids": [3], "ignore_eos": True, "skip_special_tokens": False}
SAMPLING |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}
SAMPLING |= {"repetition_penalty": 1.2, "repetition_window": 4}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
HELLO = [{"role": "user", "content": "Hi"}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CONVERSATION = [
    {"role": "developer", "content": "Be brief.", "name": "me"},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "a", "reasoning": "a"},
    {"role": "tool", "content": "1", "tool_call_id": "call_1"},
]
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]}
TOOLS |= {"tool_choice": "auto", "parallel_tool_calls": False}


def harmless_fields(body):
    """Those that are ignored, or accepted with a value that asks for nothing."""
    return dict.fromkeys(body.IGNORED, "x") | {name: values[0] for name, values in body.NEUTRAL.items()}


def requests():
    completions, chat = "POST /v1/completions", "POST /v1/chat/completions"
    short, short_chat = {"prompt": "Hi", "max_tokens": 1}, {"messages": HELLO, "max_completion_tokens": 1}
    found = {
        "models": ("GET /v1/models", None),
        "model": ("GET /v1/models/dense", None),
        "health": ("GET /health", None),
        "health's headers": ("HEAD /health", None),
        "completion": (completions, {"prompt": "Hi", "add_special_tokens": False} | SAMPLING),
        "default length": (completions, {"prompt": [[5, 60], [33]]}),
        "scores": (completions, short | {"echo": True, "logprobs": 2, "prompt_logprobs": 1}),
        "streamed completion": (completions, short | STREAM),
        "harmless completion fields": (completions, short | harmless_fields(schema.CompletionBody)),
        "chat": (chat, {"messages": HELLO, "chat_template_kwargs": {"a": 1}} | SAMPLING),
        "chat scores": (chat, short_chat | {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 0}),
        "streamed chat": (chat, short_chat | STREAM | {"add_generation_prompt": False}),
        "tools": (chat, {"messages": CONVERSATION, "max_tokens": 3} | TOOLS),
        "harmless chat fields": (chat, short_chat | harmless_fields(schema.ChatBody)),
        "harmless message fields": (
            chat,
            short_chat | {"messages": [HELLO[0] | harmless_fields(schema.Message)]},
        ),
        "another model": (completions, short | {"model": "another"}),
        "a bad value": (completions, short | {"top_p": 2}),
        "a long prompt": (completions, {"prompt": "a" * 300}),
    }
    for route, body in ((completions, schema.CompletionBody), (chat, schema.ChatBody)):
        sent = {field for own_route, fields in found.values() if own_route == route for field in fields}
        assert body.model_fields.keys() <= sent, body.model_fields.keys() - sent
    return found


def write_model(name, model_type, **sizes):
    folder = Path(name)
    write_tiny(folder, model_type, **SIZES, **sizes).to(torch.bfloat16).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(CHARACTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|end|>", "chat_template": TEMPLATE})


def write_json(path, value, indent=None):
    Path(path).write_text(json.dumps(value, indent=indent) + "\n")


def write_surface():
    pages = [
        surface.ROOT / "README.md",
        *surface.ROOT.glob("docs/*.md"),
        *surface.ROOT.glob(".github/*/*.yml"),
    ]
    text = "\n".join(page.read_text() for page in pages)
    scripts = {}
    for path in sorted(set(re.findall(r"\bscripts/[\w.-]*\w", text))):
        has_help = "argparse" in (surface.ROOT / path).read_text()
        scripts[path] = surface.script_flags(path) if has_help else []
    names = surface.python_names()
    del names["ascend_llm.compare.Report"]["__init__"]  # only `compare` can make one
    described = {"python": names, "commands": surface.commands(), "scripts": scripts}
    write_json("surface.json", described | {"environment": surface.environment_variables()}, indent=1)


def write_exchanges():
    with uses.server() as request:
        exchanges = {}
        for name, (route, body) in requests().items():
            status, answer = request(route, body)
            exchanges[name] = {"route": route, "body": body, "status": status, "answer": answer}
        metrics = uses.metric_types(request("GET /metrics")[1])
    write_json("server.json", {"exchanges": exchanges, "metrics": metrics})


def write_job(scratch):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    uses.run_job(scratch, "job-finished.jsonl")
    lines = Path("job-finished.jsonl").read_text().splitlines(keepends=True)
    Path("job-killed.jsonl").write_text("".join(lines[:FINISHED_ROWS]) + lines[FINISHED_ROWS][:40])


def main(scratch):
    shutil.rmtree(uses.FIXTURES, ignore_errors=True)
    uses.FIXTURES.mkdir()
    os.chdir(uses.FIXTURES)
    write_surface()
    write_model("dense", "qwen2")
    write_model("moe", "qwen3_moe", num_experts=4, moe_intermediate_size=16)
    Path("calibration.txt").write_text(" ".join(f"{n} times {n} is {n * n}." for n in range(64)) + "\n")
    uses.quantize("moe-w8a8")
    for model in ("dense", "moe", "moe-w8a8"):
        save_file(uses.outputs(model), f"{model}-outputs.safetensors")
    for model in ("dense", "moe"):
        uses.command("trace", model, "--out", f"{model}-trace", *uses.TOKEN_IDS, *uses.EXACT)
    uses.command(
        "trace", "moe", "--out", "moe-raw", "--format", "raw", "--layer", 0, *uses.TOKEN_IDS, *uses.EXACT
    )
    for report in (uses.failed_comparison, uses.loss_comparison, uses.doctor, uses.plan, uses.bench):
        write_json(f"{report.__name__}.json", report(scratch))
    write_job(scratch)
    write_exchanges()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
