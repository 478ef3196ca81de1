import gc
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ascend_llm import LLM, DeviceError
from ascend_llm.backends.ascend import environment
from ascend_llm.backends.ascend.doctor import diagnosis
from tests.backends.ascend.checks import run_cli
from tests.engine.checks import greedy

ROOT = Path(__file__).parents[3]
without_torch_npu = pytest.mark.skipif(
    bool(environment.package_version("torch_npu")), reason="this host has torch_npu"
)


@pytest.mark.parametrize("sign", ["dev/davinci3", "sys/bus/pci/devices/0000:c1:00.0"])
def test_auto_never_drops_to_the_cpu_on_a_host_with_an_npu(tiny_moe, tmp_path, monkeypatch, sign):
    (tmp_path / sign).mkdir(parents=True)
    (tmp_path / sign / "vendor").write_text("0x19e5\n")
    (tmp_path / sign / "class").write_text("0x120000\n")
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(DeviceError, match=r"has an NPU .* torch_npu is not installed.*--backend cpu"):
        LLM(tiny_moe[0])
    assert LLM(tiny_moe[0], backend="cpu", lookahead=None).backend == "cpu"


def test_a_huawei_network_card_is_no_npu(tmp_path, monkeypatch):
    (card := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x19e5\n")
    (card / "class").write_text("0x020000\n")
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    assert environment.hardware_sign() is None


def test_fast_defaults_are_logged_and_spare_the_users_own(monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {"CPU_AFFINITY_CONF": "0"})
    with caplog.at_level("INFO"):
        environment.apply_fast_defaults()
    assert (os.environ["CPU_AFFINITY_CONF"], os.environ["TASK_QUEUE_ENABLE"]) == ("0", "1")
    assert "TASK_QUEUE_ENABLE=1" in caplog.text and "CPU_AFFINITY_CONF" not in caplog.text


@pytest.mark.simulator
def test_the_wheel_starts_beside_the_users_own_allocator_variable(moe_128):
    arguments = "generate", moe_128[0], "hello", "--max-tokens", 1, "--self-check", "off"
    own = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:128"}
    run = run_cli(*arguments, **own, PYTORCH_NPU_ALLOC_CONF=None)
    assert run.returncode == 0, run.stderr
    run = run_cli(*arguments, **own, PYTORCH_NPU_ALLOC_CONF="expandable_segments:True")
    assert run.returncode == 1 and "Unset PYTORCH_NPU_ALLOC_CONF or" in run.stderr


@pytest.mark.parametrize(
    ("chip", "nodes", "settings", "dcmi_error", "expected"),
    [
        ("0xd802", [0, 1], {}, 0, "1,npu_affine:1"),
        ("0xd803", [0, 1], {}, 0, "1"),
        ("0xd802", [1], {}, 0, "1"),
        ("0xd802", [0, 1], {"ASCEND_RT_VISIBLE_DEVICES": "1"}, 0, "1"),
        ("0xd802", [0, 1], {}, -8005, "1"),
    ],
    ids=["a whole A2 host", "A3", "a container with one card", "renumbered", "DCMI fails"],
)
def test_cores_follow_the_topology_only_where_torch_npu_reads_it_rightly(
    tmp_path, monkeypatch, chip, nodes, settings, dcmi_error, expected
):
    for bus in ("81", "c1"):
        (card := tmp_path / f"sys/bus/pci/devices/0000:{bus}:00.0").mkdir(parents=True)
        for name, text in (("vendor", "0x19e5"), ("class", "0x120000"), ("device", chip)):
            (card / name).write_text(text + "\n")
    for node in ("_manager", *nodes):
        (tmp_path / f"dev/davinci{node}").mkdir(parents=True)
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setattr(
        environment.ctypes, "CDLL", lambda name: SimpleNamespace(dcmi_init=lambda: dcmi_error)
    )
    monkeypatch.setattr(os, "environ", dict(settings))
    environment.apply_fast_defaults()
    assert os.environ["CPU_AFFINITY_CONF"] == expected


def test_which_chips_have_bfloat16():
    chips = ["Ascend910B3", "Ascend910B2C", "Ascend910_9391", "Ascend310P3", "Ascend910B", "Ascend910ProA"]
    assert [environment.has_bfloat16(chip) for chip in chips] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("versions", "passed", "fix"),
    [
        (("2.9.0+cpu", "2.9.0", "8.5.0", "2.1"), True, None),
        (("2.10.0", "2.9.0", "8.5.0", "2.1"), False, "torch==2.9.0"),
        (("2.9.0", "2.9.0", "8.3.RC1", "2.1"), True, "CANN 8.5, or one of torch-npu 2.8.0, 2.7.1"),
        (("2.6.0", "2.6.0", "8.2.RC1", "2.1"), False, "numpy<2"),
    ],
)
def test_pairing(versions, passed, fix):
    report = diagnosis.Diagnosis(
        versions=dict(zip(("torch", "torch_npu", "cann", "numpy"), versions, strict=True))
    )
    diagnosis.check_pairing(report)
    assert (report.passed, report.pairing) == (passed, "they do not pair" if fix else "they pair")
    assert fix in report.problems[-1].fix if fix else not report.problems


@without_torch_npu
def test_doctor_works_where_torch_npu_breaks_importing_torch(tiny_moe, tmp_path):
    """The real wheel, without the simulator's libraries, is a host without CANN."""
    build = [sys.executable, ROOT / "tests/npu_sim/build.py"]
    wheel = subprocess.run(build, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    run = run_cli("doctor", "--json", tmp_path / "report.json", PYTHONPATH=wheel)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (run.returncode, report["passed"], report["versions"]["torch_npu"]) == (1, False, "2.13.0")
    assert "Importing torch" in report["problems"][0]["what"] and "set_env.sh" in run.stdout
    run = run_cli("generate", tiny_moe[0], "hello", PYTHONPATH=wheel)
    assert run.returncode == 1 and "ascend-llm doctor" in run.stderr and "Traceback" not in run.stderr


@without_torch_npu
def test_the_simulator_names_the_torch_that_it_needs(tmp_path):
    (listed := tmp_path / "torch-2.7.1.dist-info").mkdir()
    (listed / "METADATA").write_text("Name: torch\nVersion: 2.7.1\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "ASCEND_LLM_PYTHON": sys.executable}
    run = subprocess.run([ROOT / "scripts/npu-sim", "-V"], env=environment, capture_output=True, text=True)
    assert run.returncode == 2 and "needs torch 2.13.0" in run.stderr and "has 2.7.1" in run.stderr


@without_torch_npu
def test_doctor_passes_on_a_cpu_host_and_names_slow_settings(tmp_path):
    run = run_cli("doctor", "--json", tmp_path / "report.json", ASCEND_LAUNCH_BLOCKING="1")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (run.returncode, report["format_version"], report["devices"]) == (0, 1, [])
    assert report["cpu"]["instruction_set"] in run.stdout and "unset ASCEND_LAUNCH_BLOCKING" in run.stdout


@without_torch_npu
def test_the_device_suite_fails_without_a_device():
    command = [sys.executable, "-m", "pytest", "--device", "npu", "tests/test_ops.py"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1 and "no usable NPU" in run.stdout + run.stderr


@pytest.mark.simulator
def test_doctor_reports_devices_and_each_operator(moe_128, tmp_path, fresh_verdicts):
    settings = {"NPU_SIM_DEVICES": "2", "NPU_SIM_FAULTS": "wrong:npu_swiglu"}
    run = run_cli("doctor", "--model", moe_128[0], "--json", tmp_path / "report.json", **settings)
    report = json.loads((tmp_path / "report.json").read_text())
    assert [device["chip"] for device in report["devices"]] == ["Ascend910B3"] * 2
    assert len(report["self_check"]["operators"]) == 14 and report["versions"]["cann"] == "9.1.0"
    (problem,) = report["problems"]
    assert run.returncode == 0 and "npu_swiglu disagrees" in problem["what"] and "REPLACED" in run.stdout


@pytest.mark.simulator
def test_an_unusable_npu_is_an_error_with_its_cause(moe_128):
    run = run_cli("generate", moe_128[0], "hello", NPU_SIM_UNUSABLE="507033")
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "present but cannot be used" in run.stderr and "holds the NPU" in run.stderr
    assert "numbered from 0" in environment.likely_cause("error code is 207004")


@pytest.mark.npu
def test_an_llm_keeps_to_its_share_of_a_shared_card_and_gives_it_back(npu_llm):
    gc.collect()
    torch.npu.empty_cache()
    neighbour = torch.empty(512 << 20, dtype=torch.uint8, device="npu")
    free, total = torch.npu.mem_get_info()
    with npu_llm(gpu_memory_utilization=neighbour.nbytes / 2 / total, max_num_seqs=4096) as llm:
        llm.generate([{"prompt_token_ids": [i] * 500} for i in range(2)], greedy(4))
        torch.npu.empty_cache()
        assert 128 << 20 < free - torch.npu.mem_get_info()[0] < (256 + 64) << 20  # the allocator rounds up
    assert free - torch.npu.mem_get_info()[0] < 64 << 20
