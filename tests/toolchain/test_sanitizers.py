import os
import sys

import pytest

from ascend_llm import _C
from tests.toolchain.builds import attempt, build, missing, optimizing_only, run, run_kernel_tests, tool

pytestmark = pytest.mark.toolchain

FLAGS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
OVERRUN = """
import numpy as np
from ascend_llm import _C

x = np.lib.stride_tricks.as_strided(np.ones(1000, "f"), (1, 1002), (0, 4))
_C.Kernels("portable", 1).swiglu(x, np.ones((1, 501), "f"))
"""


def test_the_kernel_tests_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    compiler = tool("g++", "g++")
    # Python does not link libstdc++, and the sanitizer must find its __cxa_throw at the start.
    libraries = [run(compiler, f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    if not all(map(os.path.isabs, libraries)):
        missing("g++ has no libasan.so; install libasan")
    env = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}  # Python leaks by design

    # Sets that this CPU cannot run are not worth their compile time.
    sets = _C.instruction_sets()
    prelude = "" if "avx512" in sets else 'case "$*" in *-mavx512f*) exit 1;; esac'
    build(tmp_path, compiler, FLAGS, optimizing_only("*arithmetic.cpp*", "-Og") + prelude)

    report = attempt(sys.executable, "-c", OVERRUN, cwd=tmp_path, env=env).stderr
    assert "ERROR: AddressSanitizer" in report and "swiglu" in report  # it does watch the kernels
    run_kernel_tests(tmp_path, sets, env=env)
