"""The report's forms, the commands and the example scripts."""

import json

import pytest

from ascend_llm import InvalidInputError
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.compare import Report, compare
from ascend_llm.compare.run import prompts
from tests.compare.models import TOKENS, Page, copy, edit_tensor
from tests.compare.test_faults import plant_named
from tests.tiny import edit_json

IDS = ",".join(map(str, TOKENS))


def test_trace_then_compare_exits_0(run, model, tmp_path):
    assert run("trace", model, "--token-ids", IDS, "--out", tmp_path / "trace")[0] == 0
    code, out, _ = run("compare", model, "--reference", tmp_path / "trace", "--json", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (code, report["version"], report["passed"], report["first_divergence"]) == (0, 1, True, None)
    assert out.startswith("PASS: 52 taps")


def test_a_fault_exits_1_with_strict_json_and_a_page(run, model, tmp_path, plant):
    plant_named(plant, "one NaN")
    files = ("--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    code, out, _ = run("compare", model, "--token-ids", IDS, "--reference", "reference", *files)
    assert code == 1 and out.startswith("FAIL: first divergence at layers.1.moe.act\n")
    report = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (report["passed"], report["first_divergence"]) == (False, "layers.1.moe.act")
    page = Page((tmp_path / "r.html").read_text())
    assert page.tags.count("svg") == 3 and "has 1 NaN" in page.text
    assert all(f"tap: {tap['name']}\n" in page.text for tap in report["taps"])
    assert not page.attributes & {"src", "href"} and "script" not in page.tags


def test_a_traces_text_stays_text(run, recorded, tmp_path):
    hostile = copy(recorded, tmp_path)
    edit_json(hostile / "manifest.json", model="<script>alert(1)</script>\x1b[2J[bold]")
    code, out, _ = run("compare", hostile, "--reference", recorded, "--html", tmp_path / "r.html")
    assert code == 0 and "\x1b" not in out and "[bold]" in out
    page = Page((tmp_path / "r.html").read_text())
    assert "script" not in page.tags and "<script>alert(1)</script>" in page.text


def test_a_report_is_an_assertion(recorded, tmp_path):
    other = copy(recorded, tmp_path)
    edit_tensor(other / "layers.0.safetensors", "layers.0.attn.out", lambda x: x * 2)
    assert compare(recorded, reference=recorded)
    report = compare(other, reference=recorded)
    assert not report and "layers.0.attn.out" in repr(report)
    with pytest.raises(AssertionError, match=r"(?s)layers\.0\.attn\.out.*2 times what it should be"):
        report.assert_passed()


def test_a_report_with_no_judged_values_is_no_pass(recorded):
    findings = compare(recorded, reference=recorded)._findings
    for tap in findings.taps:
        tap.verdict = "skipped" if tap.accumulated else "ok"
    report = Report(findings)
    assert not report.passed and str(report).startswith("FAIL: no tap could be compared")


def test_the_moe_diagnosis_shows_how_finalize_reads_the_index(model, plant):
    plant_named(plant, "finalize slot-major", layer=0)
    report = compare(model, token_ids=TOKENS, layer=0, dtype="float32")
    (moe,) = report.to_dict()["moe"]
    assert moe["index_is_permutation"] and moe["index_convention"] == "gather, token-major"
    assert (moe["counts_sum"], moe["counts_form"], moe["missing_pairs"]) == (13 * 3, "counts", [])
    assert sorted(moe["row_tokens"]) == sorted(3 * list(range(13)))
    assert moe["plain_expert_error"] < 1e-5 and moe["manual_finalize_error"] < 1e-5 < moe["finalize_error"]
    assert [name for name, error in moe["finalize_error_by_reading"].items() if error < 1e-5] == [
        "gather, slot-major"
    ]
    assert moe["stacks"]["moe.down"]["stored_bytes"] == 16 * 48 * 128 * 2
    assert moe["stacks"]["moe.down"]["bit_mismatches"] == 0
    assert "MoE diagnosis of layer 0" in str(report) and "MoE diagnosis of layer 0" in report.to_html()


def test_the_moe_diagnosis_shows_a_wrong_stack(model, plant):
    plant_named(plant, "gate and up swapped", layer=0)
    (moe,) = compare(model, token_ids=TOKENS, layer=0).to_dict()["moe"]
    stack = moe["stacks"]["moe.gate_up"]
    assert stack["wrong_experts"] == list(range(16)) and stack["corner"] != stack["corner_on_disk"]
    assert moe["plain_expert_error"] > 0.3 and not moe["stacks"]["moe.down"]["wrong_experts"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layer", "2"], "at most 1"),
        (["--layer", "-1"], "at least 0"),
        (["--token-ids", "1,x"], "such as 1,2,3"),
        (["--token-ids", ""], "such as 1,2,3"),
        (["--token-ids", "275"], "ids below 275"),
        (["--token-ids", "1", "--prompt", "a"], "not both"),
        (["--prompt", ""], "empty"),
        (["--prompt", "a" * 1020], "1024 positions"),
        (["--tolerance", "nan"], "finite"),
        (["--tolerance", "0"], "above 0"),
        (["--reference", "no-such-folder"], "no folder"),
        (["--reference", ""], "must be transformers"),
        (["--dtype", "int8"], "dtype must be"),
        (["--self-check", "maybe"], "self_check must be"),
        (["--json", "no-such-folder/r.json"], "no folder"),
        (["--json", "r", "--html", "./r"], "its own file"),
    ],
)
def test_bad_input_exits_2_with_one_message(run, model, arguments, message):
    code, out, errors = run("compare", model, *arguments)
    assert (code, out) == (2, "")
    assert message in errors and errors.count("\n") == 1


def test_a_trace_takes_only_a_trace_as_its_reference(recorded):
    with pytest.raises(InvalidInputError, match="another trace"):
        compare(recorded)
    assert "options are not used" in str(compare(recorded, reference=recorded, dtype="float16"))


def test_too_little_memory_is_refused_before_loading(model, monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory", lambda backend: (1000, 1000))
    with pytest.raises(InvalidInputError, match="One layer takes"):
        compare(model, layer=0, backend="cpu")
    monkeypatch.setattr(prompts, "host_memory", lambda: (1000, 1000))
    with pytest.raises(InvalidInputError, match="Use fewer tokens"):
        compare(model, layer=0)


def test_ids_need_no_tokenizer(model, tmp_path):
    model = copy(model, tmp_path)
    (model / "tokenizer.json").unlink()
    assert compare(model, layer=0).passed
    with pytest.raises(InvalidInputError, match="--token-ids"):
        compare(model, "text")


@pytest.mark.parametrize(
    ("script", "words"),
    [("compare_layers.py", "layer   1: error"), ("compare_moe_layer.py", "for each expert")],
)
def test_an_example_script_reports_and_exits(run, model, plant, script, words):
    code, out, _ = run(model, script=script)
    assert code == 0 and words in out
    plant_named(plant, "one NaN", layer=0)
    code, out, _ = run(model, script=script)
    assert code == 1 and words in out and "layers.0.moe.act" in out
    assert run(model / "missing", script=script)[0] == 2
