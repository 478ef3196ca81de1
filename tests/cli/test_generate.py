"""`ascend-llm generate` with one prompt, and its exit codes."""

import io
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from ascend_llm.cli.terminal import note, show
from tests.tiny import TEMPLATE, edit_json


@pytest.mark.parametrize(
    ("arguments", "prompt", "sampling"),
    [
        ([], "你好", {}),
        (["--raw"], "你好", {"raw": True}),
        (
            ["--system", "Be brief."],
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好"}],
            {},
        ),
        (["--top-k", 20, "--seed", 3], "你好", {"temperature": 1, "top_k": 20, "seed": 3}),
        (["--top-p", 1], "你好", {}),
        (["--lookahead", "3,3,3", "--repetition-penalty", 1.5], "你好", {"repetition_penalty": 1.5}),
    ],
)
def test_the_answer_goes_to_stdout_and_the_summary_to_stderr(
    cli, model, expected, arguments, prompt, sampling
):
    code, out, err = cli("generate", model, "你好", "--max-tokens", 12, *arguments)
    output = expected(prompt, max_tokens=12, **sampling)
    assert (code, out) == (0, output.text + "\n")
    assert f" {len(output.token_ids)} new tokens" in err
    assert ("cut at the token limit" in err) == (output.finish_reason == "length")


def test_template_variables_reach_the_template(cli, model, expected, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template="{% if not think %}!{% endif %}" + TEMPLATE)
    for think, start in (("true", ""), ("false", "!")):
        out = cli(
            "generate", folder, "Hi", "--max-tokens", 12, "--chat-template-kwargs", f'{{"think": {think}}}'
        ).out
        text = f"{start}<|start|>user\nHi<|end|><|start|>assistant\n"
        assert out == expected(text, raw=True, max_tokens=12).text + "\n"


def test_a_model_without_a_template_continues_the_text_but_cannot_chat(cli, model, expected, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert cli("generate", folder, "Hi", "--max-tokens", 4).out == expected("Hi", raw=True).text + "\n"
    for arguments in (["chat", folder], ["generate", folder, "Hi", "--system", "Be brief."]):
        code, _, err = cli(*arguments)
        assert code == 2 and "no chat template" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a PROMPT or --input"),
        (["Hi", "--input", "prompts.txt"], "either a PROMPT or --input"),
        (["Hi", "--output", "out.jsonl"], "go with --input"),
        ([""], "prompt is empty"),
        (["\udcff"], "not valid Unicode"),
        (["x" * 2000], "leaves no room"),
        (["Hi", "--raw", "--system", "s"], "cannot go with --raw"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--max-tokens", 0], "max_tokens must be"),
        (["Hi", "--dtype", "int8"], "dtype must be one of"),
        (["Hi", "--backend", "tpu"], "backend must be one of"),
        (["Hi", "--lookahead", "5"], "three numbers"),
        (["Hi", "--max-model-len", 5000], "1024 positions"),
        (["Hi", "--chat-template-kwargs", "think=false"], "must be a JSON object"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(cli, model, arguments, message):
    code, out, err = cli("generate", model, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err


def test_a_missing_model_is_exit_2_and_its_name_cannot_control_the_terminal(cli, tmp_path):
    code, _, err = cli("generate", tmp_path / "\x1b[2Jgone", "Hi")
    assert code == 2 and r"\x1b[2Jgone" in err


def test_a_request_that_fails_is_exit_1(cli, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * float("nan")
    save_file(tensors, folder / "model.safetensors")
    code, _, err = cli("generate", folder, "Hi")
    assert (code, err.count("not finite")) == (1, 1)
    code, out, _ = cli("generate", folder, "--input", "-", stdin=b"a\nb\n")
    assert (code, out.count("not finite")) == (1, 2)


@pytest.mark.parametrize(
    ("is_terminal", "shown"), [(True, "\\x1b[2J\\x9b[b]\\u4f60\n"), (False, "\x1b[2J\\x9b[b]\\u4f60\n")]
)
def test_model_output_is_escaped_for_a_terminal_and_for_a_narrow_encoding(
    monkeypatch, capsys, is_terminal, shown
):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    stdout.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", stdout)
    show("\x1b[2J\x9b[b]你\n")
    note("a\x07\rb")
    assert (stdout.buffer.getvalue().decode(), capsys.readouterr().err) == (shown, "a\\x07b\n")
