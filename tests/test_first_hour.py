import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_on_a_broken_host_every_step_is_tried_and_the_one_file_tells_why(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts", symlinks=True)
    (tmp_path / "torch.py").write_text("raise ImportError('libhccl.so is missing')")
    paths = os.pathsep.join([str(tmp_path), str(ROOT)])
    environment = os.environ | {"ASCEND_LLM_PYTHON": sys.executable, "PYTHONPATH": paths}
    run = subprocess.run([tmp_path / "scripts/first-hour"], env=environment, capture_output=True, text=True)
    assert run.returncode == 1 and "reports/first-hour.tar.gz" in run.stdout.splitlines()[-1]
    with tarfile.open(tmp_path / "reports/first-hour.tar.gz") as archive:
        files = {Path(m.name).name: archive.extractfile(m).read().decode() for m in archive if m.isfile()}
    assert files["summary.txt"] == "setup: passed\ndoctor: FAILED\ntests: FAILED\nbenchmark: FAILED\n"
    assert "libhccl.so is missing" in files["doctor.json"]
