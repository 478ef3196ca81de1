"""Files that the released code wrote still open, and what today's code writes has the same form."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ascend_llm.compare import compare
from tests.bench.conftest import _small_buffer  # noqa: F401
from tests.released import uses
from tests.released.holding import TOLERANCE, changes, keys, released


def tensors_in(folder):
    found = {}
    for file in Path(folder).glob("*.safetensors"):
        found |= {f"{file.stem}: {name}": tensor for name, tensor in load_file(file).items()}
    return found


def forms(tensors):
    return {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()}


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_a_model_gives_the_released_logits_and_seeded_sample(model):
    """Not bit for bit: torch computes the RoPE tables, with last bits that depend on the CPU."""
    old, new = load_file(f"{model}-outputs.safetensors"), uses.outputs(model)
    assert (new["logits"] - old["logits"]).abs().max() < TOLERANCE
    assert new["sample"].tolist() == old["sample"].tolist()


def test_a_quantised_checkpoint_gives_the_released_logits():
    """A last bit can round an activation to another integer, so only the typical token is held closely."""
    old, new = load_file("moe-w8a8-outputs.safetensors")["logits"], uses.outputs("moe-w8a8")["logits"]
    in_float = load_file("moe-outputs.safetensors")["logits"]
    error, loss = ((logits - old).abs().amax(-1).median() for logits in (new, in_float))
    assert error < loss / 10


def test_quantize_writes_the_released_format(tmp_path):
    uses.quantize(tmp_path / "new")
    assert forms(tensors_in(tmp_path / "new")) == forms(tensors_in("moe-w8a8"))
    for name in ("config", "quant_model_description", "quant_model_weights.safetensors.index"):
        new = json.loads((tmp_path / f"new/{name}.json").read_text())
        assert changes(released(f"moe-w8a8/{name}"), new) == []
    old = released("moe-w8a8/quantization_report")
    new = json.loads((tmp_path / "new/quantization_report.json").read_text())
    assert keys(old) <= keys(new)
    assert changes(old, new, varying={"release", "quality", "smoothing", "error"}) == []
    # Another CPU may choose another of two nearly equal smoothing strengths.
    assert new["quality"]["perplexity"] == pytest.approx(old["quality"]["perplexity"], rel=0.02)


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_a_released_trace_is_a_reference_for_every_tap(model):
    report = compare(model, reference=f"{model}-trace", backend="cpu", dtype="float32")
    report.assert_passed()
    stored = {name.partition(": ")[2] for name in tensors_in(f"{model}-trace")}
    taps = {name for name in stored if not name.startswith(("rounding.", "columns."))}
    assert len(taps) > 30
    assert taps <= {tap["name"] for tap in report.to_dict()["taps"] if tap["verdict"] == "ok"}


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_a_new_trace_has_the_released_taps_and_values(model, tmp_path):
    uses.command("trace", model, "--out", tmp_path / "new", *uses.TOKEN_IDS, *uses.EXACT)
    old, new = tensors_in(f"{model}-trace"), tensors_in(tmp_path / "new")
    assert changes(forms(old), forms(new)) == []
    # An expert that no token chose has NaN for its checksums.
    torch.testing.assert_close(
        {name: new[name] for name in old}, old, atol=TOLERANCE, rtol=TOLERANCE, equal_nan=True
    )
    manifest = json.loads((tmp_path / "new/manifest.json").read_text())
    varying = {"ascend_llm", "torch", "python", "chip", "instruction_set", "threads"}
    assert changes(released(f"{model}-trace/manifest"), manifest, varying) == []
    compare(tmp_path / "new", reference=f"{model}-trace").assert_passed()


def test_a_released_headerless_folder_is_a_reference():
    report = compare("moe", reference="moe-raw", layer=0, backend="cpu", dtype="float32")
    report.assert_passed()
    assert "layers.0.moe.out" in {tap["name"] for tap in report.to_dict()["taps"]}


def verdicts(report):
    """Not the errors of sound taps, which are rounding and depend on the CPU."""
    found = {key: report[key] for key in ("format", "version", "passed", "first_divergence", "token_ids")}
    return found | {tap["name"]: [tap["layer"], tap["stage"], tap["verdict"]] for tap in report["taps"]}


def test_a_failed_comparison_keeps_its_report(tmp_path):
    old, new = released("failed_comparison"), uses.failed_comparison(tmp_path)
    assert keys(old) <= keys(new)
    assert changes(verdicts(old), verdicts(new)) == []
    assert new["first_divergence"] == "layers.1.moe.down"
    assert "other weights" in new["cause"]
    assert changes(old["routing"], new["routing"]) == []


def test_a_comparison_with_the_float_model_keeps_its_report(tmp_path):
    old, new = released("loss_comparison"), uses.loss_comparison(tmp_path)
    assert keys(old) <= keys(new)
    assert changes(verdicts(old), verdicts(new)) == []
    old_loss, new_loss = ({row["layer"]: row["isolated"] for row in r["loss"]["layers"]} for r in (old, new))
    assert new_loss == pytest.approx(old_loss, rel=0.1)  # a few activations may round the other way


def test_a_job_that_was_killed_resumes(tmp_path):
    output = shutil.copy("job-killed.jsonl", tmp_path)
    done = uses.run_job(tmp_path, output)
    assert "already has 3 of 5 rows" in done.stderr
    assert done.returncode == 1  # for the bad row among those three
    assert changes(records("job-finished.jsonl"), records(output)) == []
    assert Path(output).read_bytes().startswith(Path("job-killed.jsonl").read_bytes())


def test_plan_keeps_its_json(tmp_path):
    estimates = {"workspace_bytes", "total_bytes", "kv_cache_bytes", "kv_cache_tokens"}
    found = changes(released("plan"), uses.plan(tmp_path), varying=estimates)
    assert found == ["/settings/max_num_batched_tokens was 512 and is 4096"]  # the default on a device


def test_doctor_keeps_its_json(tmp_path):
    new = uses.doctor(tmp_path)
    assert keys(released("doctor")) <= keys(new)
    assert new["format_version"] == 1


def test_bench_keeps_its_json(tmp_path):
    old, new = released("bench"), uses.bench(tmp_path)
    assert keys(old) <= keys(new)
    for key in ("version", "model", "layers", "prompts", "options"):
        assert new[key] == old[key]
    for key in ("case", "step_bytes"):
        assert new["cases"][0][key] == old["cases"][0][key]
