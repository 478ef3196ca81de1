"""Builds the extension. csrc/simd/arithmetic.cpp is compiled once for each instruction set."""

import os
import platform
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ARITHMETIC = "csrc/simd/arithmetic.cpp"
# Without contraction a sum rounds the same way in every tile that the compiler makes of it.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-g0", "-Wall", "-Wextra"]
if os.environ.get("ASCEND_LLM_WERROR"):
    FLAGS.append("-Werror")

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# name: (flags, an instruction that the assembler must know)
X86_SETS = {
    "avx2": (AVX2, "vpslld $16, %ymm0, %ymm0"),
    "avx512": (AVX512, "vpslld $16, %zmm0, %zmm0"),
    "avx512_vnni": ([*AVX512, "-mavx512vnni"], "vpdpbusd %zmm0, %zmm1, %zmm2"),
    "avx512_bf16": ([*AVX512, "-mavx512vnni", "-mavx512bf16"], "vdpbf16ps %zmm0, %zmm1, %zmm2"),
}
ARM_SETS = {
    "neon": ([], "fmla v0.4s, v1.4s, v2.4s"),
    "neon_dot": (["-march=armv8.2-a+dotprod"], "sdot v0.4s, v1.16b, v2.16b"),
}
WIDE_SETS = {"x86_64": X86_SETS, "aarch64": ARM_SETS, "arm64": ARM_SETS}.get(platform.machine(), {})


class BuildKernels(build_ext):
    def build_extension(self, extension: Pybind11Extension) -> None:
        sets: dict[str, list[str]] = {"portable": []}
        for name, (flags, instruction) in WIDE_SETS.items():
            if self.compiler_knows(flags, instruction):
                sets[name] = flags
            else:
                self.warn(f"this compiler lacks {name}; building without it")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            extension.extra_objects = list(pool.map(self.compile_arithmetic, sets, sets.values()))
        extension.define_macros = [(f"BUILT_{name}", None) for name in sets]
        self.force = True  # flags and the choice of sets are not among the dependencies
        super().build_extension(extension)

    def compiler_knows(self, flags: list[str], instruction: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text(f'void probe() {{ asm("{instruction}"); }}\n')
            try:
                self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=flags)
            except CompileError:
                return False
        return True

    def compile_arithmetic(self, name: str, flags: list[str]) -> str:
        return self.compiler.compile(
            [ARITHMETIC],
            output_dir=os.path.join(self.build_temp, name),
            macros=[("SIMD", name), (f"SIMD_{name}", None)],
            extra_postargs=FLAGS + flags,
        )[0]


ParallelCompile(max=8).install()
sources = sorted(path.as_posix() for path in Path("csrc").rglob("*.cpp") if path.as_posix() != ARITHMETIC)
setup(
    ext_modules=[
        Pybind11Extension(
            "ascend_llm._C", sources, extra_compile_args=[*FLAGS, "-pthread"], extra_link_args=["-pthread"]
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
