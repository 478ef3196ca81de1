"""The cpu backend against the machine: memory bandwidth, sampling, start-up, and sharing the cores."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch

from ascend_llm import LLM, SamplingParams
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.sampling import SamplingBatch
from ascend_llm.bench.bandwidth import host_readers
from ascend_llm.bench.random_weights import config_folder
from ascend_llm.bench.timing import run_batch
from ascend_llm.bench.traffic import step_bytes
from ascend_llm.util.host import default_threads
from benchmarks.cases.peers import our_checkpoint
from benchmarks.measuring import (
    DATA,
    GRANITE,
    SMOLLM,
    BenchmarkError,
    Report,
    add_parts,
    let_threads_rest,
    machine,
    random_prompt,
    seconds,
    show_spread,
)

GIB = 1 << 30
TURNS, STEPS = 24, 6
GREEDY = SamplingParams(temperature=0, max_tokens=TURNS * STEPS + 2, ignore_eos=True)


def fastest_reader() -> Callable[[], object]:
    readers = dict(host_readers(GIB, default_threads()))
    rates: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(9):
        for name, read in readers.items():
            time.sleep(0.02)  # until the last one's threads have stopped spinning
            rates[name].append(GIB / seconds(read) / 1e9)
    for name, own in rates.items():
        show_spread(f"{name}, GB/s", own)
    return readers[max(rates, key=lambda name: statistics.median(rates[name]))]


def share_of_bandwidth(name: str, llm: LLM, read_gibibyte: Callable[[], object]) -> Report:
    """A host's bandwidth drifts with its neighbours, so a few decode steps and a bare read take turns."""
    prompt = random_prompt(16, 0)
    size = step_bytes(llm, run_batch(llm, [prompt["prompt_token_ids"]], GREEDY.max_tokens))
    stream = llm.stream(prompt, GREEDY)
    next(stream)
    reads, shares = [], []
    for _ in range(TURNS):
        let_threads_rest()
        read_rate = GIB / seconds(read_gibibyte)
        let_threads_rest()
        decode_rate = STEPS * size / sum(seconds(next, stream) for _ in range(STEPS))
        reads.append(read_rate / 1e9)
        shares.append(100 * decode_rate / read_rate)
    return show_spread(f"{name}, % of bandwidth", shares) | show_spread(
        f"bandwidth beside {name}, GB/s", reads
    )


def bandwidth() -> Report:
    read_gibibyte, report = fastest_reader(), {}
    with config_folder(str(DATA / "configs/Qwen3-30B-A3B.json"), layers=4) as folder:
        for name, model, load_format in (
            (SMOLLM, SMOLLM, "auto"),
            (GRANITE, GRANITE, "auto"),
            ("4 layers of Qwen3-30B-A3B", folder, "dummy"),
        ):
            with LLM(model, load_format=load_format, skip_tokenizer_init=True, lookahead=None) as llm:
                report |= share_of_bandwidth(name, llm, read_gibibyte)
    return report


def four_bits() -> Report:
    """Four layers read less than a float output layer, so they also run with a small vocabulary."""
    read_gibibyte, options = fastest_reader(), {"skip_tokenizer_init": True, "lookahead": None}
    with LLM(our_checkpoint(GRANITE, 4), **options) as llm:
        report = share_of_bandwidth(GRANITE, llm, read_gibibyte)
    gptq = {"quantization_config": {"quant_method": "gptq", "group_size": 128}}
    with config_folder(str(DATA / "configs/Qwen3-30B-A3B.json"), layers=4) as folder:
        for size in (151_936, 20_000):
            overrides = gptq | {"vocab_size": size, "eos_token_id": 0}
            with LLM(folder, load_format="dummy", hf_overrides=overrides, **options) as llm:
                report |= share_of_bandwidth(f"4 layers of Qwen3-30B-A3B, {size} words", llm, read_gibibyte)
    return report


def sampling() -> Report:
    backend, batch = CpuBackend(torch.bfloat16), SamplingBatch(np.array([(0.8, 0, 0.9, 0, 0.7)], np.float32))
    report = {}
    for deviation in (1, 3, 5):
        logits = torch.randn(1, 151_936) * deviation
        times = [1e3 * seconds(backend.sample, logits, batch) for _ in range(500)]
        report |= show_spread(f"top-p over 151,936 logits of deviation {deviation}, ms", times)
    return report


def until_first_output(*arguments: str) -> float:
    begun = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.read(1):
            raise BenchmarkError(f"{command} printed nothing")
        taken = time.perf_counter() - begun
        process.stdout.read()
    return taken


def start() -> Report:
    generate = ["-m", "ascend_llm", "generate", GRANITE, "Why is the sky blue?", "--max-tokens", "1"]
    later, bare = [], []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ASCEND_LLM_CACHE"] = cache
        first = until_first_output(*generate)
        for _ in range(5):
            later.append(until_first_output(*generate))
            bare.append(until_first_output("-u", "-c", "import torch; print()"))
        del os.environ["ASCEND_LLM_CACHE"]
    return (
        show_spread("until granite's first token, when step costs are measured, s", [first])
        | show_spread("afterwards, s", later)
        | show_spread("of which importing torch, s", bare)
    )


def sharing() -> Report:
    with LLM(SMOLLM, lookahead=None) as llm:
        alone = seconds(llm.generate, "Once", GREEDY)
        before = time.process_time()
        time.sleep(2)
        report = show_spread("idle, % of a core", [100 * (time.process_time() - before) / 2])
        spin = [sys.executable, "-c", "while True: pass"]
        rivals = [subprocess.Popen(spin) for _ in range(default_threads())]
        try:
            shared = seconds(llm.generate, "Once", GREEDY)
        finally:
            for rival in rivals:
                rival.kill()
                rival.wait()
    return report | show_spread("with a busy process on every core, times as long", [shared / alone])


PARTS = {
    "bandwidth": bandwidth,
    "four_bits": four_bits,
    "sampling": sampling,
    "start": start,
    "sharing": sharing,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(options: argparse.Namespace) -> Report:
    print(machine())
    return {name: PARTS[name]() for name in options.parts}
