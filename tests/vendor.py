"""Installs other people's packages once into `.vendor_cache/`, without their dependencies."""

import fcntl
import functools
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(__file__).resolve().parents[1] / ".vendor_cache"


@functools.cache
def installed(*packages, importable=True):
    """Returns their folder."""
    folder, partial = CACHE / "_".join(packages).replace("==", "-"), CACHE / "partial"
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*install, "--target", str(partial), *packages], check=True)
            partial.rename(folder)
    if importable:
        sys.path.append(str(folder))
    return folder
