"""CPUs and compilers that are richer or poorer than this host's."""

import shutil
import sys

import pytest

from ascend_llm import _C
from tests.toolchain.builds import HERE, build, missing, on_x86, optimizing_only, run, run_kernel_tests, tool

pytestmark = [pytest.mark.toolchain, on_x86]

LIST_SETS = "from ascend_llm import _C; print(*_C.instruction_sets())"
# The avx2 set is refused, as the emulated header hides its intrinsics. The probes keep their flags.
WITHOUT_AVX512_FLAGS = """
case "$*" in
  *probe.cpp*-mavx512f*) ;;
  *probe.cpp*) exit 1;;
  *) for word; do shift; case $word in -mavx512*) ;; *) set -- "$@" "$word";; esac; done;;
esac
"""


def test_the_kernel_tests_pass_on_emulated_avx512_and_avx512_bf16(tmp_path):
    if "avx2" not in _C.instruction_sets():
        missing("the emulation needs a CPU with AVX2 and FMA")
    flags = ["-Wno-psabi", f"-I{HERE / 'emulated'}"]
    build(tmp_path, tool("g++", "g++"), flags, optimizing_only("*SIMD_avx512*", "-O1") + WITHOUT_AVX512_FLAGS)
    chosen = "avx512 and (int8 or not vnni)"  # that set borrows the rest
    run_kernel_tests(tmp_path, ["avx512_bf16", "avx512_vnni", "avx512", "portable"], "-k", chosen)


@pytest.fixture
def installed(tmp_path):
    """A copy of the extension that the other tests use."""
    (tmp_path / "ascend_llm").mkdir()
    (tmp_path / "ascend_llm/__init__.py").touch()
    shutil.copy(_C.__file__, tmp_path / "ascend_llm")
    return tmp_path


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("qemu64", "portable"),
        ("SandyBridge", "portable"),
        ("Haswell", "avx2 portable"),
        ("Haswell,-fma", "portable"),
        ("Haswell,-f16c", "portable"),
        ("Haswell,-xsave", "portable"),  # as under a system that does not save the wide registers
    ],
)
def test_a_cpu_is_offered_only_the_sets_that_it_can_run(installed, cpu, expected):
    qemu = tool("qemu-x86_64", "qemu-user")
    assert run(qemu, "-cpu", cpu, sys.executable, "-S", "-c", LIST_SETS, cwd=installed).strip() == expected


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("EPYC-Rome", False),
        ("EPYC,family=25,model=1", False),  # Milan
        ("EPYC,family=25,model=80", False),  # Cezanne
        ("EPYC,family=25,model=17", True),  # Genoa
        ("EPYC,family=25,model=97", True),  # Raphael
        ("EPYC,family=26", True),
        ("Haswell,family=26", False),
    ],
)
def test_only_zen_4_and_later_read_weights_as_one_stream(installed, cpu, expected):
    ask = [sys.executable, "-S", "-c", "from ascend_llm import _C; print(_C.prefers_one_stream())"]
    assert run(tool("qemu-x86_64", "qemu-user"), "-cpu", cpu, *ask, cwd=installed).strip() == str(expected)


def test_every_kernel_runs_on_a_cpu_without_avx(installed):
    tests = [
        "tests/kernels/test_rowwise.py",
        "tests/kernels/test_checks.py::test_every_kernel_has_a_valid_call_here",
    ]
    launcher = [tool("qemu-x86_64", "qemu-user"), "-cpu", "Nehalem"]
    # A host may pin numpy and torch to its own instructions, which the emulated CPU lacks.
    pins = {"OPENBLAS_CORETYPE": "Nehalem", "ATEN_CPU_CAPABILITY": "default"}
    run_kernel_tests(installed, ["portable"], "--assert=plain", *tests, launcher=launcher, env=pins)
