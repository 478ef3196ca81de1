import json
import statistics

import pytest

from tests.quantized import write_quantized
from tests.tiny import wrap_in_vision_model, write_tiny

QUICK = ["--prompt-length", 8, "--output-length", 4, "--rounds", 1]


@pytest.fixture
def bench(cli, tmp_path):
    def run(model, *arguments):
        outcome = cli("bench", model, *QUICK, *arguments, "--json", tmp_path / "report.json")
        assert outcome.code == 0, outcome.err
        return json.loads((tmp_path / "report.json").read_text()), outcome.out

    return run


def test_every_mix_of_sizes_is_reported(bench, tiny_moe, target):
    hardware = ["--backend", target.name, "--device", target.device, "--dtype", target.dtype]
    report, text = bench(
        tiny_moe[0], *hardware, "--batch-size", "1,3", "--output-length", "1,4", "--rounds", 3
    )
    assert (report["version"], report["prompts"], report["hardware"]["backend"]) == (1, "text", target.name)
    assert (report["options"]["lookahead"], report["options"]["enable_prefix_caching"]) == (None, False)
    assert [tuple(case["case"].values()) for case in report["cases"]] == [
        (1, 8, 1),
        (1, 8, 4),
        (3, 8, 1),
        (3, 8, 4),
    ]
    assert report["cases"][0]["decode_tokens_per_second"] is None
    bandwidth, case = report["bandwidth"], report["cases"][-1]
    assert bandwidth["bytes_per_second"] == max(bandwidth["methods"].values())
    seconds = case["decode_step_seconds"]["samples"]
    assert len(seconds) == 3
    share = case["step_bytes"] / statistics.median(seconds) / bandwidth["bytes_per_second"]
    assert case["bandwidth_share"] == pytest.approx(share)
    assert f"{share:.0%}, reading" in text


def test_random_weights_need_only_a_config_file(bench, tiny_moe, tmp_path):
    (tmp_path / "some-model.json").write_bytes((tiny_moe[0] / "config.json").read_bytes())
    report, text = bench(tmp_path / "some-model.json", "--random-weights", "--layers", 1, "--profile")
    assert (report["layers"], report["prompts"]) == (1, "random tokens")
    operators = report["cases"][0]["profile"]["decode"]["operators"]
    assert [operator["calls"] for operator in operators if operator["name"] == "attention"] == [1]
    assert "in Python outside the kernels" in text


def test_a_hybrid_model_is_cut_inside_its_wrapper_and_profiled(bench, tmp_path):
    write_tiny(tmp_path / "model", "qwen3_5_moe_text")
    wrap_in_vision_model(tmp_path / "model")
    report, _ = bench(tmp_path / "model", "--random-weights", "--layers", 1, "--batch-size", 2, "--profile")
    calls = {each["name"]: each["calls"] for each in report["cases"][0]["profile"]["decode"]["operators"]}
    assert calls["delta_rule"] == calls["convolve"] == 1 and "attention" not in calls


def test_a_w8a8_model_reads_fewer_bytes_and_as_many_with_random_weights(bench, tmp_path):
    write_tiny(tmp_path / "float", "llama")
    write_quantized(folder := tmp_path / "int8", family="llama", biases=True, old=True)
    whole, real = (bench(each)[0]["cases"][0]["step_bytes"] for each in (tmp_path / "float", folder))
    (folder / "quant_model_weight_w8a8.safetensors").unlink()
    assert bench(folder, "--random-weights")[0]["cases"][0]["step_bytes"] == real
    assert 0.25 < real / whole < 0.4  # the head and the KV cache stay float32
    assert bench(folder, "--random-weights", "--layers", 1)[0]["cases"][0]["step_bytes"] < 0.7 * real


def test_drafts_on_an_moe_claim_no_share_of_the_bandwidth(bench, tiny_moe):
    report, text = bench(tiny_moe[0], "--lookahead", "3,3,3", "--output-length", 8)
    assert report["options"]["lookahead"] == {"window": 3, "ngram": 3, "guesses": 3}
    assert report["cases"][0]["bandwidth_share"] is None
    assert "share of bandwidth" not in text


def test_the_trace_holds_the_models_operators(bench, tiny_moe, tmp_path):
    bench(tiny_moe[0], "--backend", "reference", "--trace", tmp_path / "trace")
    (file,) = (tmp_path / "trace").iterdir()
    assert "aten::silu" in {event["name"] for event in json.loads(file.read_text())["traceEvents"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-size", "1,x"], "--batch-size must be positive integers"),
        (["--prompt-length", "0"], "--prompt-length must be positive integers"),
        (["--prompt-length", "1024"], "needs a context of 1028 tokens, but the limit is 1024"),
        (["--batch-size", "4", "--max-num-seqs", "2"], "A batch of 4 cannot run at once"),
        (["--rounds", "0"], "--rounds must be"),
        (["--layers", "1"], "Add --random-weights"),
        (["--layers", "3", "--random-weights"], "at most 2"),
        (["--profile", "--enable-prefix-caching"], "cannot be used with prefix caching"),
        (["--json", "missing/report.json"], "there is no folder"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, tiny_moe, arguments, message):
    outcome = cli("bench", tiny_moe[0], *QUICK, *arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


def test_several_ranks_give_rates_but_no_figures_of_one_device(bench, tiny_moe):
    report, text = bench(tiny_moe[0], "--tensor-parallel-size", 2)
    (case,) = report["cases"]
    assert (report["bandwidth"], case["peak_memory_bytes"], case["bandwidth_share"]) == (None, None, None)
    assert len(case["decode_tokens_per_second"]["samples"]) == 1
    assert "decode, tokens/s" in text
