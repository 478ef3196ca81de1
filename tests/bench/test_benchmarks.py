"""The cases in benchmarks/, at tiny sizes. llama.cpp is left out: its build takes minutes."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch

from ascend_llm import LLM, LookaheadConfig, SamplingParams
from ascend_llm.quantize import quantize
from ascend_llm.quantize.calibration_text import BUILT_IN
from benchmarks.__main__ import CASES, run_case
from benchmarks.cases import checkout, lookahead, quality
from benchmarks.measuring import ROOT, in_turn
from benchmarks.peers import chart
from benchmarks.peers.contest import Score, Timing, Workload
from tests.tiny import write_tiny

ROWS = [
    {"kind": "edit", "messages": [{"role": "user", "content": "one two one two one two"}], "max_tokens": 30},
    {"kind": "open", "messages": [{"role": "user", "content": "Why?"}], "max_tokens": 9},
]


@pytest.fixture
def benchmark(tmp_path):
    threads = torch.get_num_threads()

    def run(name, *arguments, status=0):
        assert run_case(name, [*map(str, arguments), "--json", str(tmp_path / "out.json")]) == status
        return json.loads((tmp_path / "out.json").read_text())

    yield run
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """A tiny Qwen2 as a transformers model, its folder, its W8A8 folder and a text."""
    folder = tmp_path_factory.mktemp("dense")
    model = write_tiny(folder / "float", "qwen2")
    (folder / "text.txt").write_text(BUILT_IN.read_text("utf-8")[:1300], "utf-8")
    quantize(folder / "float", folder / "w8a8", calibration=folder / "text.txt", float_budget=0, threads=1)
    return model, folder / "float", folder / "w8a8", folder / "text.txt"


def test_the_runner_lists_its_cases_and_a_link_runs_its_own(tmp_path):
    listed = subprocess.run(
        [sys.executable, "-m", "benchmarks", "typo"], cwd=ROOT, capture_output=True, text=True
    )
    assert listed.returncode == 2
    assert [line.split()[0] for line in listed.stdout.splitlines()[2:]] == list(CASES)
    linked = [sys.executable, ROOT / "scripts/benchmark_compare.py", "--experts", "0"]
    refused = subprocess.run(linked, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "--experts: must be at least 1, got 0" in refused.stderr


def test_bad_input_leaves_earlier_results_alone(benchmark, tmp_path, capsys):
    (tmp_path / "out.json").write_text('{"earlier": 1}')
    assert benchmark("checkout", tmp_path, status=2) == {"earlier": 1}
    assert "is not a checkout" in capsys.readouterr().err


def test_a_steady_drift_slows_both_sides_alike():
    order = [side for number in range(4) for side in in_turn("ab", number)]
    moments = [[moment for moment, who in enumerate(order) if who == side] for side in "ab"]
    assert sum(moments[0]) == sum(moments[1])


def test_a_score_sets_median_rates_against_ours():
    score = Score(Workload("Decode", batch=2, length=100, steps=3), ours="us")
    for ours, theirs in ((1.0, 4.0), (2.0, 3.0), (60.0, 6.0)):
        score.add("them", Timing(9.0, theirs, [1, 2, 0, 4]))
        score.add("us", Timing(9.0, ours, [1, 2, 3, 4]))
    assert score.rates()["us"].samples == [6, 3, 0.1]  # two requests, and three tokens after the first
    assert score.ratios() == {"them": 2}
    assert score.leading_tokens_in_common() == {"them": 2}
    assert Workload("Prefill", batch=2, length=100, steps=0).rate(Timing(4.0, 9.0, [1])) == 50


def test_peers_run_the_same_model_unless_skipped(benchmark, steady_moe, tmp_path):
    cases = ["--cases", "decode", "prefill-512", "--skip", "transformers:prefill-512"]
    options = ["--peers", "transformers", "--rounds", 2, "--threads", 1, "--chart", tmp_path / "chart.svg"]
    report = benchmark("peers", "--models", steady_moe[0], *cases, *options)
    decode, prefill = report["models"][str(steady_moe[0])].values()
    assert [len(rate["samples"]) for rate in decode["tokens_per_second"].values()] == [2, 2]
    assert decode["leading_tokens_in_common"]["transformers"] >= 2
    assert list(prefill["tokens_per_second"]) == ["ascend-llm"]
    assert ">Prefill of 512<" in (tmp_path / "chart.svg").read_text()


def test_the_chart_labels_each_bar_with_its_median(tmp_path):
    rates = {
        "ascend-llm": {"low": 1000, "median": 1234.6, "high": 1300},
        "llama.cpp": {"low": 20, "median": 28.64, "high": 30},
    }
    machine = {"rounds": 3, "cpu": "Some CPU", "instruction_set": "avx2", "threads": 2}
    results = {"owner/model": {"decode": {"title": "Decode", "tokens_per_second": rates}}}
    chart.draw(machine | {"models": results}, tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    assert ">1,235<" in text and ">28.6<" in text and "Some CPU, avx2, 2 threads" in text


def test_the_device_case_runs_every_part_on_the_host(benchmark, tiny_moe):
    sizes = ["--layers", 1, "--long-length", 520, "--output-length", 12, "--rounds", 1]
    report = benchmark("device", "--device", "cpu", "--config", tiny_moe[0], "--skip-tests", *sizes)
    replay, eager, _ = report["parts"].values()
    assert (replay["replays"], eager["replays"]) == (True, False)
    assert replay["step_bytes"] == eager["step_bytes"]
    steps = replay["drafts"]["steps"]
    single, *trees = (row["tokens_in_step"] for row in steps if row["cached_tokens"] == 520)
    assert single == 1 < trees[0] < trees[-1]


def test_a_failed_part_of_the_device_case_costs_no_other(benchmark, tiny_moe, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    sizes = ["--layers", 1, "--long-length", 40, "--output-length", 2, "--rounds", 1]
    report = benchmark("device", "--device", "cpu", "--config", tiny_moe[0], "--skip-tests", *sizes, status=1)
    assert report["failed_checks"] == ["transformers"]
    assert len(report["parts"]["eager"]["decode_tokens_per_second"]["samples"]) == 1


def test_windows_lie_at_even_distances_and_never_overlap():
    assert quality.windows(list(range(10)), 3, 2) == [[0, 1], [3, 4], [6, 7]]
    with pytest.raises(ValueError, match=r"The text has 10 tokens\. Give one of 12"):
        quality.windows(list(range(10)), 3, 4)


@torch.no_grad()
def test_quality_has_the_perplexity_that_transformers_gives_those_windows(benchmark, dense):
    model, folder, quantized, text = dense
    options = ["--text", text, "--windows", 2, "--length", 64, "--threads", 1, "--no-peer"]
    (result,) = benchmark("quality", folder, "--quantized", quantized, *options)["results"].values()
    tokens = list(text.read_bytes())
    windows = torch.tensor([tokens[:64], tokens[len(tokens) // 2 :][:64]])
    assert result["tokens"] == 2 * 63
    # The case runs in bfloat16.
    assert math.log(result["float_perplexity"]) == pytest.approx(
        model(windows, labels=windows).loss.item(), abs=5e-3
    )
    assert 0 < result["kl_divergence"] < 0.01


def test_w8a8_saves_a_byte_for_each_weight_of_a_projection(benchmark, dense):
    model, folder, quantized, _ = dense
    report = benchmark("quantized", quantized, "--model", folder, "--rounds", 1, "--threads", 1, "--no-peer")
    projections = sum(p.numel() for name, p in model.named_parameters() if name.endswith("proj.weight"))
    for sizes in (report["weight_bytes"], report["step_bytes"]):
        assert 0.9 * projections < sizes["bf16"] - sizes["W8A8"] < projections  # less the scales
    assert report["leading_tokens_in_common"]["bf16"] >= 1


def test_a_race_counts_what_generate_reports(tiny_moe):
    window = LookaheadConfig(3, 3, 3)
    llms = [LLM(tiny_moe[0], lookahead=window) for _ in range(2)]
    params = [SamplingParams(temperature=0, max_tokens=row["max_tokens"]) for row in ROWS]
    results = llms[0].chat([row["messages"] for row in ROWS], params)
    totals = lookahead.race(llms, [("both", ROWS)], lookahead.Setting(None), lookahead.Setting(window))
    plain, drafted = totals["both"]
    decoded = sum(len(result.outputs[0].token_ids) - 1 for result in results)
    assert (plain["tokens"], plain["steps"], plain["draft_tokens"]) == (decoded, decoded, 0)
    assert (drafted["tokens"], drafted["steps"]) == (decoded, sum(result.metrics.steps for result in results))
    assert drafted["draft_tokens"] == sum(result.metrics.draft_tokens for result in results) > 0


def test_lookahead_can_run_without_its_window_and_time_its_host_work(benchmark, tmp_path):
    write_tiny(tmp_path, "llama", max_position_embeddings=8192, num_hidden_layers=1, head_dim=16)
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    report = benchmark(
        "lookahead", tmp_path, "--prompts", tmp_path / "rows.jsonl", "--parts", "window", "host"
    )
    (parts,) = report["models"].values()
    without, with_window = parts["window"]["edit"]
    assert without["draft_tokens"] < with_window["draft_tokens"]
    assert [0 < each["share"] < 1 for each in parts["host"].values()] == [True, True]


def test_the_parallel_case_reaches_its_workers_and_sees_one_die(benchmark, tiny_moe):
    report = benchmark("parallel", tiny_moe[0])
    assert report["tensor"]["same_tokens"] and report["expert"]["same_tokens"]
    there = report["a step of 16 reaches the last worker, ms"]["samples"]
    back = report["all have answered a step of 16, ms"]["samples"]
    assert all(0 < one_way < both_ways for one_way, both_ways in zip(there, back, strict=True))


@pytest.mark.simulator
def test_a_decode_step_on_ascend_needs_no_launch_beside_its_replay(benchmark):
    report = benchmark("ascend_host", "--layers", 3, "--batches", 2)
    default, fallbacks = report["batch 2, default"], report["batch 2, fallbacks"]
    assert (default["launches"], default["updates"], default["read_backs"]) == (0, 3, 1)
    assert fallbacks["launches"] > 10


def test_a_stall_on_either_side_does_not_move_a_rounds_rates():
    ours, theirs, stalled = checkout.Turn(4, 0.5), checkout.Turn(4, 0.25), checkout.Turn(4, 9.0)
    assert checkout.rates([[ours, theirs]] * 8 + [[stalled, theirs], [ours, stalled]]) == [8, 16]


@pytest.mark.parametrize(("ratio", "verdict"), [(1.0, "as fast"), (0.975, "undecided"), (0.95, "slower")])
def test_a_verdict_needs_the_whole_interval(ratio, verdict):
    """The machine's speed doubles between rounds, and the ratio scatters by 1%."""
    noise = [-0.01, -0.01, 0, 0.01, 0.01]
    rounds = [[ratio * math.exp(error) * 2**n, 2**n] for n, error in enumerate(noise)]
    result = checkout.judge(rounds, margin=0.03)
    reach = 2.776 * 0.01 / math.sqrt(5)  # Student's t for 4 degrees of freedom, from a published table
    expected = [ratio * math.exp(-reach), ratio, ratio * math.exp(reach)]
    assert [result["low"], result["ratio"], result["high"]] == pytest.approx(expected, abs=1e-4)
    assert result["verdict"] == verdict


def test_another_checkout_is_caught_where_its_bits_differ(benchmark, tiny_moe, tmp_path):
    other_checkout = shutil.copytree(ROOT / "ascend_llm", tmp_path / "other/ascend_llm").parent
    with (other_checkout / "ascend_llm/__init__.py").open("a") as file:
        file.write(
            "from ascend_llm.api.llm import LLM\n"
            "def generate(llm, prompts, params, true_generate=LLM.generate):\n"
            "    results = true_generate(llm, prompts, params)\n"
            "    if len(results) == 16:\n"
            "        results[-1].outputs[0].logits = results[-1].outputs[0].logits * (1 + 2**-23)\n"
            "    return results\n"
            "LLM.generate = generate\n"
        )
    options = ["--models", tiny_moe[0], "--rounds", 2, "--seconds", 0, "--margin", 1, "--threads", 1]
    report = benchmark("checkout", other_checkout, *options, status=1)
    assert report["failed_checks"] == [f"bits of batch on {tiny_moe[0]}"]
    assert [len(each["rates"]) for each in report["models"][str(tiny_moe[0])].values()] == [2, 2, 2, 2]
