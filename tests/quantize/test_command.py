"""The command: its report, its refusals, and that its folder appears whole or not at all."""

import errno
import json
import shutil
import signal
import weakref
from types import SimpleNamespace

import pytest
import torch

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.models.decoder import Layer
from ascend_llm.quantize import checks, writer
from ascend_llm.quantize.calibration_text import read_clean, take_sample
from tests.quantize.models import rewrite
from tests.tiny import edit_json


@pytest.fixture
def quantize(cli, dense, text, tmp_path, monkeypatch):
    """Runs in an empty folder, and writes `out`."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(*options, model=dense):
        return cli("quantize", model, "--out", "out", "--calibration", text, "--threads", 1, *options)

    return run


@pytest.fixture
def refused(quantize, tmp_path):
    def check(message, *options, **model):
        before = sorted((tmp_path / "work").rglob("*"))
        code, out, err = quantize(*options, **model)
        assert (code, out, err.count("error: ")) == (2, "", 1)
        assert message in err
        assert sorted((tmp_path / "work").rglob("*")) == before
        return err

    return check


def test_it_reports_its_progress_and_its_cost(cli, dense, tmp_path):
    out, report_file = tmp_path / "new" / "out", tmp_path / "report.json"
    options = ["--calibration-tokens", 512, "--keep-float", "layers.0.down", "--threads", 1]
    code, text, err = cli("quantize", dense, "--out", out, "--json", report_file, *options)
    report = json.loads(report_file.read_text())
    assert code == 0
    assert report == json.loads((out / "quantization_report.json").read_text())
    assert (report["version"], report["recipe"]["calibration"]) == (1, "built-in")
    assert (report["recipe"]["calibration_tokens"], report["quality"]["tokens"]) == (384, 127)
    assert f"{report['quality']['kl_divergence']:.5f}" in text
    assert "1 of 8 groups: layers.0.down" in text
    assert "Writing layer 2 of 2." in err
    assert cli("generate", out, "Hello", "--max-tokens", 2).code == 0
    again = cli("quantize", out, "--out", tmp_path / "again")
    assert (again.code, "already quantised" in again.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--float-budget", 5], "float_budget must be"),
        (["--float-budget", "nan"], "float_budget must be"),
        (["--calibration-tokens", 100], "at least 512"),
        (["--threads", 0], "threads must be"),
        (["--keep-float", "layers.2.down"], "matches nothing"),
        (["--calibration", "absent.txt"], "no file absent.txt"),
        (["--calibration", "."], "Is a directory"),
        (["--json", "absent/report.json"], "no folder"),
        (["--json", "out"], "the same"),
        (["--out", ""], "a folder's name"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(refused, options, message):
    assert refused(message, *options).count("\n") == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has 0 tokens"), (b"Short.\n" * 50, "at least 512"), (b"caf\xe9 au lait", "not UTF-8")],
)
def test_a_bad_text_is_refused(refused, tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    refused(message, "--calibration", tmp_path / "bad.txt")


def test_a_folder_with_files_is_left_alone(refused, tmp_path):
    (tmp_path / "work" / "out").mkdir()
    (tmp_path / "work" / "out" / "notes.txt").write_text("mine")
    refused("not an empty folder")


def test_unusable_models_are_refused(refused, dense, tmp_path):
    model = shutil.copytree(dense, tmp_path / "model")
    rewrite(model, lambda tensors: tensors | {"model.layers.1.input_layernorm.weight": torch.ones(96) / 0})
    refused("not finite in layers.1", model=model)
    (model / "tokenizer.json").unlink()
    refused("calibration needs", model=model)
    edit_json(model / "config.json", quantization_config={"quant_method": "awq"})
    refused("already quantised", model=model)


def test_too_little_disk_or_memory_is_found_before_the_work(quantize, refused, monkeypatch, tmp_path):
    assert quantize("--out", tmp_path / "whole").code == 0
    size = sum(path.stat().st_size for path in (tmp_path / "whole").glob("*.safetensors"))
    monkeypatch.setattr(checks, "host_memory", lambda: (1000, 1000))
    assert "Measuring" not in refused("of memory")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
    assert "Measuring" not in refused("Make room")


def after_the_first_shard(monkeypatch, action):
    save = writer.save_file

    def save_or_act(tensors, path, metadata):
        if "00002" in path.name:
            action()
        save(tensors, path, metadata)

    monkeypatch.setattr(writer, "save_file", save_or_act)


def test_a_disk_that_fills_leaves_nothing(refused, monkeypatch):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    after_the_first_shard(monkeypatch, fill)
    refused("Cannot write out: No space left")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(quantize, monkeypatch, tmp_path, number):
    handler = signal.getsignal(number)
    after_the_first_shard(monkeypatch, lambda: signal.raise_signal(number))
    assert quantize().code == 128 + number
    assert not list((tmp_path / "work").iterdir())
    assert signal.getsignal(number) == handler


def test_only_one_layer_is_ever_loaded(quantize, monkeypatch):
    alive, others, load = weakref.WeakSet(), [], Layer.__init__

    def counted(layer, *arguments):
        others.append(len(alive))
        alive.add(layer)
        load(layer, *arguments)

    monkeypatch.setattr(Layer, "__init__", counted)
    assert quantize().code == 0
    assert others == [0] * 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_marks_line_ends_and_blank_lines_change_nothing(tmp_path, encoding):
    (tmp_path / "text").write_bytes("\r\n一 two \r\n\r\n \t\r\n    three\r\n\r\n".encode(encoding))
    assert read_clean(tmp_path / "text") == "一 two\n    three"


def test_a_long_text_is_sampled_from_end_to_end(dense):
    text = "".join(letter * 100_000 for letter in "abcdefgh")
    config = SimpleNamespace(vocab_size=256, max_positions=1024)
    sample = take_sample(text, "text", Tokenizer(dense), config, 4096)
    assert (len(sample.calibration), len(sample.held_out)) == (12, 4)
    assert {token for tokens in sample.calibration + sample.held_out for token in tokens} == set(b"abcdefgh")
