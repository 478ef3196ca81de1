"""Installs the vendor's wheels and builds the placeholder CANN libraries, once, under `.npu-sim/`.

Run as a script, it prepares everything and prints the folder that belongs on PYTHONPATH.
"""

from __future__ import annotations

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

RELEASE = "2.13.0"
OLDEST_RELEASE = "2.7.1"
NEWEST_RELEASE = "2.14.0"
#: In load order: each may need the ones before it.
LIBRARIES = (
    "ascendcl",
    "acl_op_compiler",
    "hccl",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "nnopbase",
    "opapi",
)

_HERE = Path(__file__).resolve().parent
_CACHE = _HERE.parents[1] / ".npu-sim" / f"{sys.implementation.cache_tag}-{platform.machine()}"

# Calls that have nothing to do on a synchronous device. Every other linked symbol fails, naming itself.
_NO_OPS = """
    aclAppLog aclFinalize aclSetCompileopt aclmdlFinalizeDump aclmdlInitDump
    aclmdlRICaptureThreadExchangeMode aclmdlRIDestroy aclmdlRIExecuteAsync
    aclrtCtxSetSysParamOpt aclrtDestroyEvent aclrtDestroyStream aclrtDestroyStreamForce aclrtGetLastError
    aclrtPeekAtLastError aclrtRecordEvent aclrtResetDevice aclrtResetEvent aclrtSetDeviceSatMode
    aclrtSetOpExecuteTimeOut aclrtSetOpExecuteTimeOutV2 aclrtSetOpWaitTimeout aclrtSetStreamAttribute
    aclrtSetStreamFailureMode aclrtSetStreamOverflowSwitch aclrtSetSysParamOpt aclrtStreamWaitEvent
    aclrtUnmapMem aclDestroyDataBuffer aclDestroyTensorDesc aclSetTensorDescName aclSetTensorFormat
    aclSetTensorPlaceMent aclSetTensorShape aclopDestroyAttr aclopSetAttrBool aclopSetAttrDataType
    aclopSetAttrFloat aclopSetAttrInt aclopSetAttrListBool aclopSetAttrListFloat aclopSetAttrListInt
    aclopSetAttrListListInt aclopSetAttrString
"""


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The folder appears whole or not at all, however many processes ask for it."""
    folder = _CACHE / name
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with open(_CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                partial = _CACHE / "partial"
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                partial.rename(folder)
    return folder


def wheel(release: str = RELEASE) -> Path:
    """The folder that holds the `torch_npu` package of that release."""

    def install(folder: Path) -> None:
        print(f"Installing torch-npu {release} for the simulator.", file=sys.stderr)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        if release != RELEASE:
            command.append("--no-compile")  # only its schemas are read
        subprocess.run([*command, f"torch-npu=={release}"], stdout=subprocess.DEVNULL, check=True)

    return cached(f"torch-npu-{release}", install)


def _runtime_source(package: Path, runtime: str) -> str:
    binaries = [*package.glob("_C.*.so"), *package.glob("lib/*.so")]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)
    linked = set(re.findall(r" U ((?:acl|rt[A-Z]|Msprof)\w+)$", listing, re.MULTILINE))
    failing = linked - set(_NO_OPS.split()) - set(re.findall(r"(acl\w+)\(", runtime))
    lines = [runtime]
    lines += [f"int {name}(void) {{ return 0; }}" for name in _NO_OPS.split()]
    lines += [f'int {name}(void) {{ return sim_not_simulated("{name}"); }}' for name in sorted(failing)]
    return "\n".join(lines)


def _opapi_source(package: Path) -> str:
    """Every aclnn function that the wheel can look up: it records its name and computes nothing."""
    binary = (package / "lib" / "libtorch_npu.so").read_bytes()
    found = {name.decode() for name in re.findall(rb"(aclnn[A-Z][A-Za-z0-9]*)\0", binary)}
    lines = ["int sim_record(const char *);", "static char descriptor;"]
    for kind in ("Tensor", "TensorList", "Scalar", "ScalarList", "IntArray", "BoolArray", "FloatArray"):
        lines.append(f"void *aclCreate{kind}(void) {{ return &descriptor; }}")
        lines.append(f"int aclDestroy{kind}(void) {{ return 0; }}")
    for name in sorted({name.removesuffix("GetWorkspaceSize") for name in found}):
        lines.append(f"int {name}GetWorkspaceSize(void) {{ return 0; }}")
        # When CANN cannot size a layout, the wheel sizes it itself, as it does before CANN 9.1.
        result = "1" if name.endswith("CalculateSizeAndFormat") else f'sim_record("{name}")'
        lines.append(f"int {name}(void) {{ return {result}; }}")
    return "\n".join(lines)


def libraries() -> Path:
    """The folder of placeholder libraries, rebuilt when their sources change."""
    package = wheel() / "torch_npu"
    runtime = (_HERE / "runtime.c").read_text()

    def compile_all(folder: Path) -> None:
        sources = {"ascendcl": _runtime_source(package, runtime), "opapi": _opapi_source(package)}
        sources["hccl"] = "int HcclSetConfig(void) { return 0; }"  # the wheel warns at start-up without it
        sources["nnopbase"] = "int aclDestroyAclOpExecutor(void) { return 0; }"
        for name in LIBRARIES:
            command = [
                os.environ.get("CC", "cc"),
                "-shared",
                "-fPIC",
                "-pthread",
                f"-Wl,-soname,lib{name}.so",
            ]
            command += ["-o", str(folder / f"lib{name}.so"), "-x", "c", "-"]
            if name == "acl_op_compiler":  # the wheel looks some runtime functions up through this one
                command += [f"-L{folder}", "-Wl,--no-as-needed", "-lascendcl"]
            subprocess.run(command, input=sources.get(name, ""), text=True, check=True)

    version = zlib.crc32(runtime.encode() + Path(__file__).read_bytes())
    return cached(f"libraries-{version:08x}", compile_all)


if __name__ == "__main__":
    try:
        libraries()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot set up the simulated NPU, which needs pip, cc and nm on Linux: {error}")
    print(wheel())
