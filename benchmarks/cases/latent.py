"""The speed of latent attention on the CPU: two layers at real widths, with 16 experts and random weights.

peers:  DeepSeek-V3.1 against the read bandwidth and, after 4,096 tokens, against llama.cpp with flash
        attention on or off, whichever is faster. The checkpoint and its conversion take 9 GB in .peers/.
length: A decode step of GLM-5.1 after 32,000 tokens over one after 4,096. The cache holds random numbers.
"""

import argparse
import json
import statistics

import torch

from ascend_llm import LLM
from ascend_llm.api.llm import engine_of
from ascend_llm.backends.extension import buffer
from ascend_llm.bench.random_weights import config_folder
from ascend_llm.bench.timing import run_batch
from ascend_llm.engine.sampling import greedy_batch
from ascend_llm.runtime.step_plan import StepPlan
from ascend_llm.runtime.steps import Segment
from ascend_llm.util.host import default_threads
from benchmarks.cases.cpu import fastest_reader, share_of_bandwidth
from benchmarks.measuring import (
    DATA,
    Report,
    add_parts,
    add_rounds,
    in_turn,
    machine,
    random_prompt,
    seconds,
    show_spread,
)
from benchmarks.peers import llama_cpp
from benchmarks.peers.contest import LONG, Score, Timing, Workload
from benchmarks.random_checkpoint import write_random

SMALLER = {"num_hidden_layers": 2, "first_k_dense_replace": 0, "n_routed_experts": 16, "vocab_size": 20_000}
SMALLER |= {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0, "eos_token_id": 0}
OPTIONS = {"backend": "cpu", "skip_tokenizer_init": True, "lookahead": None, "max_num_seqs": 1}
LONGER = 32_000


def peers(options: argparse.Namespace) -> Report:
    config = json.loads((DATA / "configs/DeepSeek-V3.1.json").read_text()) | SMALLER
    del config["quantization_config"], config["auto_map"]
    folder, driver = str(write_random(config, llama_cpp.PEERS / "DeepSeek-V3.1")), llama_cpp.build()
    workload, prompts = (
        Workload("Decode after 4,096 tokens", 1, LONG, 16),
        [random_prompt(LONG, 0)["prompt_token_ids"]],
    )

    def run_llama_cpp(flash: bool) -> Timing:
        settings, cache = llama_cpp.Settings("bf16", flash), {"keep_cache": True, "reuse_cache": True}
        return llama_cpp.time_run(
            driver, folder, settings, default_threads(), prompts, workload.steps, **cache
        )

    with LLM(folder, max_model_len=2 * LONG, **OPTIONS) as llm:
        report, score = (
            share_of_bandwidth("DeepSeek-V3.1", llm, fastest_reader()),
            Score(workload, "ascend-llm"),
        )
        sides = {
            "ascend-llm": lambda: Timing.of(run_batch(llm, prompts, workload.steps + 1)),
            "llama.cpp": lambda: run_llama_cpp(False),
            "llama.cpp with flash attention": lambda: run_llama_cpp(True),
        }
        for number in range(options.rounds):
            for side in in_turn(list(sides), number):
                score.add(side, sides[side]())
    results = {
        "tokens a second": score.rates(),
        "our ratio to": score.ratios(),
        "tokens in common": score.leading_tokens_in_common(),
    }
    print(f"  {workload.title}: {results}")
    return report | results


def length(options: argparse.Namespace) -> Report:
    with (
        config_folder(str(DATA / "configs/GLM-5.1.json")) as folder,
        LLM(folder, load_format="dummy", hf_overrides=SMALLER, max_model_len=LONGER + 16, **OPTIONS) as llm,
    ):
        executor, pages = engine_of(llm).executor, list(range(LONGER // 16 + 1))
        for part in (
            part[: len(pages)] for layer in executor.runners["engine"].cache.tensors for part in layer
        ):
            part[:] = buffer(torch.randn(part.shape).bfloat16())

        def step(cached: int) -> None:
            segment = Segment([1], cached, pages, executor.model.rope, 1)
            executor.submit(StepPlan("engine", [segment], greedy_batch(1))).wait()

        times = [(seconds(step, LONG), seconds(step, LONGER)) for _ in range(8 * options.rounds)][1:]
    print(f"  A step after {LONG} tokens takes {1e3 * statistics.median(short for short, _ in times):.0f} ms")
    return show_spread(f"After {LONGER}, times as long", [long / short for short, long in times])


PARTS = {"peers": peers, "length": length}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    add_rounds(parser, 3)


def run(options: argparse.Namespace) -> Report:
    print(machine())
    return {name: PARTS[name](options) for name in options.parts}
