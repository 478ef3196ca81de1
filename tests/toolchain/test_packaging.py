"""Installs a snapshot of the working tree into environments that cannot see the checkout."""

import json
import re
import shutil
import site
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from ascend_llm import _C, LLM, SamplingParams
from tests.toolchain.builds import (
    ROOT,
    attempt,
    compiler_settings,
    missing,
    on_x86,
    optimizing_only,
    run,
    tool,
)
from tests.toolchain.tiles import tiles_that_spill

pytestmark = pytest.mark.toolchain

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# The compiler lacks one flag, and its assembler the other sets' instructions.
WITHOUT_AVX512 = """
case "$*" in
  *-mavx512bf16*) echo "unrecognized command line option" >&2; exit 1;;
  *-mavx512f*) set -- "$@" -Wa,-march=+noavx512f;;
esac
"""
GENERATE = """
import json, sys
from ascend_llm import LLM, SamplingParams, _C

with LLM(sys.argv[1], backend="cpu", dtype="float32") as llm:
    (result,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("ascend_llm")]
print(json.dumps({"files": files, "sets": _C.instruction_sets(), "tokens": result.outputs[0].token_ids}))
"""


def files_under(folder, *parts):
    return {
        path.relative_to(folder).as_posix()
        for part in parts
        for path in (folder / part).rglob("*")
        if path.is_file()
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the working tree would hold."""
    git, folder = tool("git", "git"), tmp_path_factory.mktemp("repository")
    if not (ROOT / ".git").exists():
        missing("these sources are not a git checkout")
    for name in run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        run(git, *settings, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    """Unpacked."""
    folder = tmp_path_factory.mktemp("sdist")
    make = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", make, folder, cwd=repository)
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def wheel(sdist):
    """Built from the sdist, its arithmetic optimised as in a release. Its objects stay in sdist/build."""
    prelude = optimizing_only("*arithmetic.cpp*", "-O3")
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", sdist.parent]
    run(
        *PIP,
        "wheel",
        *options,
        sdist,
        env=compiler_settings(sdist.parent, tool("g++", "g++"), prelude=prelude),
    )
    (path,) = sdist.parent.glob("*.whl")
    return path


def assert_installs_and_generates(folder, model, sets, *source, env=None):
    environment = folder / "environment"
    venv.create(environment, symlinks=True)  # a copy of conda's python would not find its libraries
    python = environment / "bin/python"
    run(*PIP, "--python", python, "install", "--no-deps", "--no-cache-dir", *source, env=env)

    # Plain lines lend the dependencies but do not run their .pth files, one of which leads to the checkout.
    (packages,) = environment.glob("lib/*/site-packages")
    lent = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (packages / "dependencies.pth").write_text("\n".join([*site.getsitepackages(), *lent]))

    report = json.loads(run(python, "-I", "-c", GENERATE, model, cwd=folder).splitlines()[-1])
    assert {Path(file).is_relative_to(packages) for file in report["files"]} == {True}
    assert report["sets"] == sets
    with LLM(model, backend="cpu", dtype="float32") as llm:
        (result,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert report["tokens"] == result.outputs[0].token_ids
    assert "generate" in run(environment / "bin/ascend-llm", "--help", cwd=folder, env={"PYTHONPATH": ""})
    return next(packages.glob("ascend_llm/_C.*.so"))


def test_the_sdist_holds_all_sources(repository, sdist):
    assert files_under(sdist, "csrc", "ascend_llm") == files_under(repository, "csrc", "ascend_llm")
    assert (sdist / "LICENSE").is_file()


def test_the_wheel_holds_the_whole_package_and_its_extension(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == files_under(repository, "ascend_llm") | {f"ascend_llm/{Path(_C.__file__).name}"}


def test_the_wheel_generates_in_a_new_environment(wheel, tiny_moe, tmp_path):
    assert_installs_and_generates(tmp_path, tiny_moe[0], _C.instruction_sets(), "--no-index", wheel)


def test_an_install_from_git_generates_without_the_sets_that_the_compiler_lacks(
    repository, tiny_moe, tmp_path
):
    # pip builds this one in isolation, which checks the build requirements.
    if attempt(*PIP, "download", "--retries=0", "--dest", tmp_path, "pybind11").returncode:
        missing("pip reaches no package index")
    env = compiler_settings(tmp_path, tool("g++", "g++"), ["-O0"], WITHOUT_AVX512)
    sets = [name for name in _C.instruction_sets() if "avx512" not in name]
    extension = assert_installs_and_generates(
        tmp_path, tiny_moe[0], sets, f"git+{repository.as_uri()}", env=env
    )
    symbols = run(tool("nm", "binutils"), "--demangle", extension)
    assert "::portable::kArithmetic" in symbols and "::avx512" not in symbols


@on_x86
@pytest.mark.parametrize("instruction_set", ["avx2", "avx512", "avx512_vnni", "avx512_bf16"])
def test_tiles_keep_their_sums_in_registers(sdist, wheel, instruction_set):
    path = next((sdist / "build").glob(f"*/{instruction_set}/csrc/simd/arithmetic.o"), None)
    if path is None:
        missing(f"this compiler lacks {instruction_set}")
    assert tiles_that_spill(tool("objdump", "binutils"), path) == []


@on_x86
def test_wide_instructions_are_reached_only_through_their_sets_table(sdist, wheel, tmp_path):
    objdump, nm = tool("objdump", "binutils"), tool("nm", "binutils")
    with_avx = set()
    for path in (sdist / "build").rglob("*.o"):
        # With a symbol and a section for each inline function, disassembly would take a minute.
        run(tool("strip", "binutils"), path, "-o", bare := tmp_path / "bare.o")
        # The names of all AVX instructions begin with v, or with k for those on masks.
        if not re.search(r":\t[vk]", run(objdump, "--disassemble", "--no-show-raw-insn", bare)):
            continue
        name = path.parents[2].name if path.name == "arithmetic.o" else path.name
        with_avx.add(name)
        # The linker may use any copy of an exported inline function, and initialisers run on every CPU.
        exported = run(nm, "--demangle", "--extern-only", "--defined-only", path).splitlines()
        tables = {
            f"ascend_llm::{name}::{table}" for table in ("kArithmetic", "kInt8Products", "kInt4Products")
        }
        assert {line.split(maxsplit=2)[2] for line in exported} <= tables
        assert ".init_array" not in run(objdump, "--section-headers", path)
    assert with_avx - {"avx512_bf16"} == {"avx2", "avx512", "avx512_vnni"}  # gcc 9 cannot build the first
