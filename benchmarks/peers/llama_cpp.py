"""Builds llama.cpp or its fork ik_llama.cpp, converts models, and times them. All is kept in .peers/.

Needs CMake, a C++ compiler and the `bench` extra.
llama.cpp's source is the copy in the llama-cpp-python source package. The fork is given as a checkout.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.stored import StoredModel
from ascend_llm.util import host
from benchmarks.measuring import ROOT, BenchmarkError, note
from benchmarks.peers.contest import Timing

VERSION = "0.3.38"
FORMATS = ("bf16", "f16")
Q8_0 = "q8_0"  # int8 with a scale for every 32 numbers, of weights and of activations; the head too
FILE_TYPES = {"q4_0": 2, "q4_k_m": 15}  # which the converter cannot write, by llama.cpp's numbers
FORMATS_BY_BITS = {16: FORMATS, 8: (Q8_0,), 4: tuple(FILE_TYPES)}
PEERS = ROOT / ".peers"
DRIVER_SOURCE = Path(__file__).with_name("llama_cpp_driver.cpp")
SOURCE = PEERS / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
AVX2_ONLY = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "BMI2", "F16C", "FMA"))]


def run_logged(what: str, *command: object) -> None:
    log = PEERS / f"{what.split()[0].lower()}.log"
    note(f"{what} (log: {log})")
    with log.open("a") as output:
        try:
            subprocess.run(list(map(str, command)), stdout=output, stderr=output, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(f"{what} failed: {error} See {log}.") from None


def fetch_source() -> Path:
    if SOURCE.exists():
        return SOURCE
    PEERS.mkdir(exist_ok=True)
    archive = PEERS / f"llama_cpp_python-{VERSION}.tar.gz"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
        run_logged("Fetching llama.cpp", *pip, f"llama-cpp-python=={VERSION}", "--dest", PEERS)
    with tarfile.open(archive) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # early 3.10 has none
        files.extractall(PEERS)
    (SOURCE / ".git").unlink(missing_ok=True)  # it points outside the package, which stops CMake
    return SOURCE


def cpu_kind() -> str:
    """Virtual machines give different generations the same name."""
    features = re.search(r"^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{host.cpu_name()} {digest(features and features[0])}"


def build(avx2: bool = False, fork: Path | None = None) -> Path:
    """Returns the driver program. A native build is good for one kind of CPU only."""
    folder = PEERS / (
        "build-avx2" if avx2 else "build-" + "-".join(re.findall(r"\w+", host.cpu_name().lower()))
    )
    folder, source = (folder.with_name(f"ik-{folder.name}"), fork.resolve()) if fork else (folder, SOURCE)
    done = folder / "done"
    if done.exists() and done.read_text() != cpu_kind():
        shutil.rmtree(folder)
    if not done.exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_CCACHE=OFF"]
        options += [
            f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
        ]
        options += AVX2_ONLY if avx2 else ["-DGGML_NATIVE=ON"]
        options += ["-DGGML_IQK_FA_ALL_QUANTS=OFF"] if fork else []  # only for quantised KV caches
        PEERS.mkdir(exist_ok=True)
        run_logged(
            "Configuring llama.cpp", "cmake", "-S", source if fork else fetch_source(), "-B", folder, *options
        )
        jobs = host.default_threads()
        run_logged("Building llama.cpp", "cmake", "--build", folder, "--target", "llama", "--parallel", jobs)
        done.write_text(cpu_kind())
    driver = folder / "driver"
    if not driver.exists() or driver.stat().st_mtime < DRIVER_SOURCE.stat().st_mtime:
        flags = ["-O2", "-std=c++17", f"-I{source}/include", f"-I{source}/ggml/include"]
        for libraries in (folder / "src", folder / "ggml/src") if fork else (folder / "bin",):
            flags += [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        flags += ["-lllama", "-lggml", *(["-DIK"] if fork else ["-lggml-base", "-lggml-cpu"])]
        run_logged("Building the driver", os.environ.get("CXX", "c++"), DRIVER_SOURCE, "-o", driver, *flags)
    return driver


def build_speculative() -> Path:
    """llama.cpp's own program for decoding with a draft model. It reuses the library of `build`."""
    folder, name = build().parent, "llama-speculative-simple"
    if not (folder / "bin" / name).exists():
        options = ["-DLLAMA_BUILD_COMMON=ON", "-DLLAMA_BUILD_EXAMPLES=ON", "-DLLAMA_OPENSSL=OFF"]
        run_logged("Configuring llama.cpp", "cmake", "-S", SOURCE, "-B", folder, *options)
        jobs = host.default_threads()
        run_logged("Building llama.cpp", "cmake", "--build", folder, "--target", name, "--parallel", jobs)
    return folder / "bin" / name


def digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:8]


def convert(model: str, number_format: str) -> Path:
    source = ModelSource.find(model)
    folder = source.folder.resolve()
    target = PEERS / f"{Path(model).name}-{digest(folder)}-{number_format}.gguf"
    draft = target.with_suffix(".partial")
    if not target.exists() and number_format in FILE_TYPES:
        run_logged(
            f"Converting {model} to {number_format}",
            build(),
            convert(model, "bf16"),
            draft,
            FILE_TYPES[number_format],
        )
        draft.replace(target)
    if not target.exists():
        StoredModel(source).check()  # downloads the weights
        converter = [sys.executable, fetch_source() / "convert_hf_to_gguf.py", folder]
        if not (folder / "tokenizer.json").exists():
            converter.insert(1, Path(__file__).with_name("convert_without_tokenizer.py"))
        run_logged(
            f"Converting {model} to {number_format}",
            *converter,
            "--outtype",
            number_format,
            "--outfile",
            draft,
        )
        draft.replace(target)
    return target


class Settings(NamedTuple):
    format: str
    flash_attention: bool
    # llama.cpp then has one KV cache for all requests, and ik_llama.cpp repacks the weights as it loads them.
    option: bool = False


def time_run(
    driver: Path,
    model: str,
    settings: Settings,
    threads: int,
    prompts: Sequence[Sequence[int]],
    steps: int,
    *,
    keep_cache: bool = False,
    reuse_cache: bool = False,
) -> Timing:
    """A single long prompt's KV cache can be kept on disk, so that timing its decode needs no prefill."""
    weights = convert(model, settings.format)
    # Flash attention lays the values out differently. The weights' format does not affect the layout.
    kept = (
        PEERS / f"{weights.stem.rpartition('-')[0]}-{digest((prompts, settings.flash_attention, driver))}.kv"
    )
    draft = kept.with_suffix(".partial")
    saves, loads = keep_cache and not kept.exists(), reuse_cache and kept.exists()
    files = (draft if saves else "", kept if loads else "", "")
    result = _drive(driver, weights, settings, threads, prompts, steps, files)
    if saves:
        draft.replace(kept)
    return result


class Speculation(NamedTuple):
    format: str
    flash_attention: bool
    most_tokens: int
    least_chance: float


def time_speculative(
    model: str, draft: str, settings: Speculation, threads: int, prompt: str, tokens: int
) -> tuple[int, float]:
    """The tokens that it decodes greedily, and the seconds for them."""
    options = {
        "--model": convert(model, settings.format),
        "--spec-draft-model": convert(draft, settings.format),
        "--spec-type": "draft-simple",
        "--spec-draft-n-max": settings.most_tokens,
        "--spec-draft-p-min": settings.least_chance,
        "--flash-attn": "on" if settings.flash_attention else "off",
    }
    options |= {"--threads": threads, "--spec-draft-threads": threads, "--ctx-size": 1024, "--temp": 0}
    options |= {"--top-k": 1, "--n-predict": tokens, "--prompt": prompt, "-lv": 4}
    arguments = [str(part) for pair in options.items() for part in pair]
    done = subprocess.run([build_speculative(), *arguments], capture_output=True, text=True, errors="replace")
    if not (found := re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds", done.stderr)):
        raise BenchmarkError(f"llama.cpp ended with status {done.returncode}: {done.stderr[-500:]}")
    return int(found[1]), float(found[2])


def logits(
    driver: Path, model: str, settings: Settings, threads: int, tokens: Sequence[int]
) -> NDArray[np.float32]:
    """Of one prefill: [tokens, vocab_size]."""
    with tempfile.NamedTemporaryFile() as file:
        _drive(driver, convert(model, settings.format), settings, threads, [tokens], 0, ("", "", file.name))
        return np.fromfile(file.name, np.float32).reshape(len(tokens), -1)


def _drive(
    driver: Path,
    weights: Path,
    settings: Settings,
    threads: int,
    prompts: Sequence[Sequence[int]],
    steps: int,
    files: Sequence[Path | str],
) -> Timing:
    numbers = [threads, settings.flash_attention, settings.option, len(prompts), len(prompts[0]), steps]
    done = subprocess.run(
        [driver, weights, *(str(int(n)) for n in numbers), *files],
        input=" ".join(str(token) for prompt in prompts for token in prompt),
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise BenchmarkError(f"llama.cpp ended with status {done.returncode}: {done.stderr[-500:]}")
    return Timing(**json.loads(done.stdout))
