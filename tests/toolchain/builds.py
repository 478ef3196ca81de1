"""Runs setup.py with other compilers and flags, and the kernel tests on what it builds."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PATIENCE = 900  # seconds until a command counts as hung

on_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs an x86-64 Linux host"
)


def optimizing_only(pattern, level):
    """A prelude that saves compile time: sources that do not match the shell pattern get -O0."""
    return f'case "$*" in {pattern}) set -- "$@" {level};; *) set -- "$@" -O0;; esac\n'


def missing(reason):
    """CI must not turn green by skipping."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def tool(name, package):
    return shutil.which(name) or missing(f"{name} is not on PATH; install {package}")


def attempt(*command, cwd=None, env=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        command, cwd=cwd, env=environment | (env or {}), capture_output=True, text=True, timeout=PATIENCE
    )


def run(*command, **options):
    """Returns what the command printed, and fails the test unless it succeeds."""
    result = attempt(*command, **options)
    if result.returncode:
        output = f"{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
        pytest.fail(f"{shlex.join(map(str, command))} gave {result.returncode}:\n{output}", pytrace=False)
    return result.stdout


def compiler_settings(folder, compiler, flags=(), prelude=""):
    """Variables that make setuptools use a compiler. The flags come last, and so override those of setup.py.

    `prelude` is shell code that sees the compiler's arguments first.
    """
    wrapper = folder / "compiler"
    wrapper.write_text(f'#!/bin/sh\n{prelude}\nexec {shlex.quote(compiler)} "$@" {shlex.join(flags)}\n')
    wrapper.chmod(0o755)
    command = shlex.quote(str(wrapper))
    return {
        **dict.fromkeys(["CC", "CXX"], command),
        **dict.fromkeys(["LDSHARED", "LDCXXSHARED"], f"{command} -shared"),
        # Python's own flags suit only this host, and their -fwrapv would hide overflow from the sanitizer.
        **dict.fromkeys(["CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS"], ""),
        "ASCEND_LLM_WERROR": "1",
    }


def build(folder, compiler, flags=(), prelude="", machine=None):
    """Leaves the extension in folder/ascend_llm and its objects in folder/objects."""
    setup = f"""
import platform, runpy
platform.machine = lambda: {machine or platform.machine()!r}
runpy.run_path("setup.py", run_name="__main__")
"""
    arguments = ["-q", "build_ext", "--build-lib", folder, "--build-temp", folder / "objects"]
    run(
        sys.executable,
        "-c",
        setup,
        *arguments,
        cwd=ROOT,
        env=compiler_settings(folder, compiler, flags, prelude),
    )
    (folder / "ascend_llm/__init__.py").touch()
    return folder / "ascend_llm" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"


def run_kernel_tests(folder, instruction_sets, *arguments, launcher=(), env=None):
    """Runs tests/kernels on folder/ascend_llm, once that has shown itself to offer just these sets."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tests/kernels", folder / "tests/kernels", ignore=ignore, dirs_exist_ok=True)
    (folder / "tests/__init__.py").touch()
    (folder / "pytest.ini").touch()
    (folder / "conftest.py").write_text(f"""
from ascend_llm import _C
assert _C.__file__.startswith({str(folder)!r}), _C.__file__
assert _C.instruction_sets() == {instruction_sets!r}, _C.instruction_sets()
""")
    # Capturing the file descriptors would swallow a sanitizer's last words.
    command = [
        *launcher,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "--tb=short",
        "--capture=sys",
        *arguments,
    ]
    return run(*command, cwd=folder, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **(env or {})})
