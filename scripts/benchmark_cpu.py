"""The cpu backend against the machine: memory bandwidth, sampling, start-up, and sharing the cores."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measuring import GRANITE, SMOLLM, machine, random_prompt, seconds, spread

from ascend_llm import LLM, SamplingParams
from ascend_llm.backends.cpu import CpuBackend
from ascend_llm.backends.sampling import SamplingBatch
from ascend_llm.bench.timing import run_batch
from ascend_llm.bench.traffic import step_bytes

TURNS, STEPS = 24, 6
GREEDY = SamplingParams(temperature=0, max_tokens=TURNS * STEPS + 2, ignore_eos=True)


def bandwidth() -> None:
    """A host's bandwidth drifts with its neighbours, so a few decode steps and a bare read take turns."""
    reader, block = CpuBackend(torch.float32), torch.ones(256, 4096)
    gibibyte = reader.load_matrix([block] * 256)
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
                    reads.append((1 << 30) / seconds(lambda: reader.linear(block[:1], gibibyte)))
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


def start() -> None:
    command = [
        sys.executable,
        "-m",
        "ascend_llm",
        "generate",
        GRANITE,
        "Why is the sky blue?",
        "--max-tokens",
        "1",
    ]
    times = [seconds(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(3)]
    bare = seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True))
    print(f"  a process that prints granite's first token: {spread(times)} s")
    print(f"  one that imports torch: {bare:.1f} s")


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
