import shlex
import shutil
import sysconfig

import pytest

from tests.toolchain.builds import HERE, ROOT, build, on_x86, optimizing_only, run, run_kernel_tests, tool
from tests.toolchain.tiles import tiles_that_spill

pytestmark = [pytest.mark.toolchain, on_x86]  # an Arm host runs tests/kernels itself

OF_THE_BINDINGS = ["--ignore=tests/kernels/test_checks.py", "--ignore=tests/kernels/test_runtime.py"]
INT8_TESTS = "tests/kernels/test_int8.py"


def test_the_extension_builds_for_aarch64_and_neon_passes_the_kernel_tests_with_and_without_dot_products(
    tmp_path,
):
    compiler, qemu = tool("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu"), tool("qemu-aarch64", "qemu-user")
    # Debian keeps pyconfig.h in a folder named for the architecture. The host's copy has the same sizes.
    (tmp_path / "aarch64-linux-gnu").symlink_to(f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}")
    prelude = optimizing_only("*SIMD_neon*|*csrc/kernels/*|*thread_pool*", "-O3")
    build(tmp_path, compiler, ["-idirafter", str(tmp_path)], prelude, machine="aarch64").unlink()

    objects = [path for path in (tmp_path / "objects").rglob("*.o") if path.name != "bindings.o"]
    objdump = tool("aarch64-linux-gnu-objdump", "g++-aarch64-linux-gnu")
    with_neon = [path for path in objects if path.parents[2].name.startswith("neon")]
    assert [tiles_that_spill(objdump, path) for path in with_neon] == [[], []]

    server = tmp_path / "kernel_server"
    flags = ["-std=c++17", "-static", "-pthread", f"-I{ROOT / 'csrc'}"]
    run(compiler, *flags, HERE / "kernel_server.cpp", *objects, "-o", server)
    shutil.copy(HERE / "remote.py", tmp_path / "ascend_llm/_C.py")
    env = {"KERNEL_SERVER": shlex.join([qemu, "-cpu", "cortex-a53", str(server)])}
    run_kernel_tests(tmp_path, ["neon", "portable"], "-k", "neon", *OF_THE_BINDINGS, env=env)
    env = {"KERNEL_SERVER": shlex.join([qemu, "-cpu", "neoverse-n1", str(server)])}
    run_kernel_tests(tmp_path, ["neon_dot", "neon", "portable"], "-k", "neon_dot", INT8_TESTS, env=env)
