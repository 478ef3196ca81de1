"""The cpu backend against the machine: memory bandwidth, sampling, start-up, and sharing the cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from measuring import GRANITE, SMOLLM, machine, random_prompt, seconds, spread

from ascend_llm import LLM, SamplingParams
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.sampling import SamplingBatch
from ascend_llm.bench.bandwidth import host_readers
from ascend_llm.bench.timing import run_batch
from ascend_llm.bench.traffic import step_bytes
from ascend_llm.util.host import default_threads

TURNS, STEPS = 24, 6
GREEDY = SamplingParams(temperature=0, max_tokens=TURNS * STEPS + 2, ignore_eos=True)


def fastest_reader() -> Callable[[], object]:
    readers = dict(host_readers(1 << 30, default_threads()))
    rates: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(9):
        for name, read in readers.items():
            time.sleep(0.02)  # until the last one's threads have stopped spinning
            rates[name].append((1 << 30) / seconds(read) / 1e9)
    for name, own in rates.items():
        print(f"  {name}: {spread(own)} GB/s")
    return readers[max(rates, key=lambda name: statistics.median(rates[name]))]


def bandwidth() -> None:
    """A host's bandwidth drifts with its neighbours, so a few decode steps and a bare read take turns."""
    read_gibibyte = fastest_reader()
    config = json.loads((Path(__file__).parents[1] / "data/configs/Qwen3-30B-A3B.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
        for name, model, load_format in (
            (SMOLLM, SMOLLM, "auto"),
            (GRANITE, GRANITE, "auto"),
            ("4 layers of Qwen3-30B-A3B", folder, "dummy"),
        ):
            with LLM(model, load_format=load_format, skip_tokenizer_init=True, lookahead=None) as llm:
                prompt = random_prompt(16, 0)
                size = step_bytes(llm, run_batch(llm, [prompt["prompt_token_ids"]], GREEDY.max_tokens))
                stream, reads, shares = llm.stream(prompt, GREEDY), [], []
                next(stream)
                for _ in range(TURNS):
                    time.sleep(0.003)  # until the other pool's threads have stopped spinning
                    reads.append((1 << 30) / seconds(read_gibibyte))
                    time.sleep(0.003)
                    taken = sum(seconds(stream.__next__) for _ in range(STEPS))
                    shares.append(100 * STEPS * size / taken / reads[-1])
            print(f"  {name}: {spread(shares)}% of {spread([read / 1e9 for read in reads])} GB/s")


def sampling() -> None:
    backend, batch = CpuBackend(torch.bfloat16), SamplingBatch(np.array([(0.8, 0, 0.9, 0, 0.7)], np.float32))
    for deviation in (1, 3, 5):
        logits = torch.randn(1, 151_936) * deviation
        times = [1e3 * seconds(lambda: backend.sample(logits, batch)) for _ in range(500)]  # noqa: B023
        print(f"  top-p over 151,936 logits of deviation {deviation}: {spread(times)} ms")


def until_first_output(*arguments: str) -> float:
    begun = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.read(1):
            raise RuntimeError(f"{command} printed nothing")
        taken = time.perf_counter() - begun
        process.stdout.read()
    return taken


def start() -> None:
    generate = ["-m", "ascend_llm", "generate", GRANITE, "Why is the sky blue?", "--max-tokens", "1"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ASCEND_LLM_CACHE"] = cache
        first = until_first_output(*generate)
        print(f"  until granite's first token, when step costs are measured: {first:.1f} s")
        runs = [
            (until_first_output(*generate), until_first_output("-u", "-c", "import torch; print()"))
            for _ in range(5)
        ]
        del os.environ["ASCEND_LLM_CACHE"]
    ours, bare = zip(*runs, strict=True)
    print(f"  afterwards: {spread(ours)} s, of which importing torch takes {spread(bare)} s")


def sharing() -> None:
    with LLM(SMOLLM, lookahead=None) as llm:
        alone = seconds(lambda: llm.generate("Once", GREEDY))
        before = time.process_time()
        time.sleep(2)
        print(f"  idle: {(time.process_time() - before) / 2:.2%} of a core")
        threads = llm._engine.executor.backend.threads
        rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(threads)]
        try:
            shared = seconds(lambda: llm.generate("Once", GREEDY))
        finally:
            for rival in rivals:
                rival.kill()
                rival.wait()
        print(f"  with a busy process on every core: {shared / alone:.1f}x the time")


def main() -> None:
    parts = {part.__name__: part for part in (bandwidth, sampling, start, sharing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print(machine())
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
