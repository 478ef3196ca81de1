"""The benchmarks of quantised models, at tiny sizes and without llama.cpp."""

import pytest

from ascend_llm.quantize import quantize
from tests.bench.test_scripts import script  # noqa: F401


@pytest.fixture(scope="module")
def quantized(dense, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    return folder, quantize(dense, folder, calibration=text, threads=1)


def test_quality_is_measured_against_the_float_model(script, dense, quantized, text):  # noqa: F811
    options = ["--text", text, "--windows", 2, "--length", 64, "--threads", 1, "--no-peer"]
    report = script("benchmark_quality", dense, "--quantized", quantized[0], *options)
    (result,) = report["results"].values()
    assert result["tokens"] == 2 * 63
    assert result["kl_divergence"] == pytest.approx(quantized[1].quality.kl_divergence, rel=0.5)


def test_speed_is_set_against_the_bytes_read(script, dense, quantized):  # noqa: F811
    options = ["--model", dense, "--rounds", 1, "--threads", 1, "--no-peer"]
    report = script("benchmark_quantized", quantized[0], *options)
    ours, exact = (rate["median"] for rate in report["tokens_per_second"]["decode"].values())
    assert report["share_of_bytes_ratio"] == pytest.approx(ours / exact / report["bytes_ratio"])
    assert 1.3 < report["bytes_ratio"] < 2
    assert 0.5 < report["weight_bytes"]["W8A8"] / report["weight_bytes"]["bf16"] < 0.7
