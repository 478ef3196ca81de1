"""Fetches vllm-ascend's published wheel, and unpacks its Python files under `.npu-sim/`."""

from __future__ import annotations

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from npu_sim import build

# This release pairs with torch-npu 2.13, as the simulator does. On A2, release 0.23.0 routes tokens and
# writes the cache with operators that our backend does not call.
RELEASE = "0.35.0rc1"
# Only Python files are unpacked, so this one wheel serves every host.
_WHEEL_TAGS = ("--platform", "manylinux_2_34_x86_64", "--python-version", "3.11")
_SHA256 = "8682f77534d8c70dc3afa47dd687da49f10e908906c25113dc060d5cfcf6f5d4"


def _unpack(folder: Path) -> None:
    print(f"Fetching vllm-ascend {RELEASE}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as downloads:
        # A wheel has no setup code to run, whereas a source archive does.
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        command += ["--no-deps", "--only-binary", ":all:", *_WHEEL_TAGS, "--dest", downloads]
        if subprocess.run([*command, f"vllm-ascend=={RELEASE}"]).returncode:
            raise OSError(f"pip could not download vllm-ascend {RELEASE}. Check that it reaches PyPI.")
        (wheel,) = Path(downloads).iterdir()
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != _SHA256:
            raise OSError(f"{wheel.name} does not have the SHA-256 {_SHA256}. Check pip's index.")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if name.endswith(".py")])


def installed() -> Path:
    """The folder that holds the `vllm_ascend` package."""
    return build.cached(f"vllm-ascend-{RELEASE}", _unpack)
