"""The scripts that run us beside peers, at tiny sizes. llama.cpp is left out: its build takes minutes."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    threads = torch.get_num_threads()

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--json", str(tmp_path / "out.json")])
        assert not importlib.import_module(name).main()
        return json.loads((tmp_path / "out.json").read_text())

    yield run
    torch.set_num_threads(threads)


def test_peers_run_the_same_model_unless_skipped(script, steady_moe):
    cases = ["--cases", "decode", "prefill-512", "--skip", "transformers:prefill-512"]
    report = script(
        "benchmark_peers",
        "--models",
        steady_moe[0],
        "--peers",
        "transformers",
        *cases,
        "--rounds",
        1,
        "--threads",
        1,
    )
    decode, prefill = report["models"][str(steady_moe[0])].values()
    ours, theirs = (rate["median"] for rate in decode["tokens_per_second"].values())
    assert decode["ratios"] == {"transformers": ours / theirs}
    assert decode["leading_tokens_in_common"]["transformers"] >= 2
    assert list(prefill["tokens_per_second"]) == ["ascend-llm"]


def test_the_chart_shows_the_measured_rates(script, steady_moe, tmp_path):
    chart = tmp_path / "chart.svg"
    report = script(
        "benchmark_peers",
        "--models",
        steady_moe[0],
        "--peers",
        "--cases",
        "decode",
        "--threads",
        1,
        "--chart",
        chart,
    )
    rate = report["models"][str(steady_moe[0])]["decode"]["tokens_per_second"]["ascend-llm"]["median"]
    assert f">{rate:,.{int(rate < 100)}f}<" in chart.read_text()


def test_the_device_script_runs_every_part_on_the_host(script, tiny_moe):
    sizes = ["--layers", 1, "--long-length", 520, "--output-length", 12, "--rounds", 1]
    report = script("benchmark_device", "--device", "cpu", "--config", tiny_moe[0], "--skip-tests", *sizes)
    replay, eager, _ = report["parts"].values()
    assert (replay["replays"], eager["replays"]) == (True, False)
    assert replay["step_bytes"] == eager["step_bytes"]
    single, *trees = (
        row["tokens_in_step"] for row in replay["drafts"]["steps"] if row["cached_tokens"] == 520
    )
    assert single == 1 < trees[0] < trees[-1]
