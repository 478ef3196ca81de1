"""The speed of hybrid Qwen models on the CPU, with random weights at the real dimensions.

peers:     Four layers, with the whole vocabulary, against the read bandwidth, llama.cpp and transformers.
           llama.cpp takes its fastest settings. The checkpoints and their conversions take 50 GB in .peers/.
lookahead: The default setting against plain decoding, on text that repeats never, sometimes or mostly.
length:    The time and memory of a prefill through one gated delta layer of the 27B, without its MLP.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import psutil
import torch

from ascend_llm import LLM
from ascend_llm.bench.timing import run_batch
from benchmarks.cases.cpu import fastest_reader, share_of_bandwidth
from benchmarks.cases.lookahead import Setting, race
from benchmarks.measuring import (
    DATA,
    MIB,
    Report,
    add_parts,
    add_rounds,
    add_threads,
    in_turn,
    machine,
    random_prompt,
)
from benchmarks.peers import hugging_face, llama_cpp
from benchmarks.peers.contest import LONG, Score, Timing, Workload
from benchmarks.random_checkpoint import FULL, LINEAR, write_hybrid

MODELS = ("Qwen3.6-27B", "Qwen3.5-35B-A3B")
OURS, LLAMA_CPP, TRANSFORMERS = "ascend-llm", "llama.cpp", "transformers"
DECODE, PREFILL = Workload("Decode", 1, 16, 32), Workload("Prefill of 4,096", 1, LONG, 0)
# A random model repeats itself only under a repetition penalty below 1, which is a reward.
PENALTIES = {"no repeats": 1.0, "some repeats": 0.3, "mostly repeats": 0.05}


def four_layers(name: str) -> str:
    return str(write_hybrid(DATA / f"configs/{name}.json", llama_cpp.PEERS / name, [LINEAR] * 3 + [FULL]))


def open_llm(folder: str | Path, options: argparse.Namespace, **settings: object) -> LLM:
    return LLM(folder, backend="cpu", threads=options.threads, skip_tokenizer_init=True, **settings)


def against_peers(name: str, options: argparse.Namespace) -> Report:
    from transformers import AutoModelForCausalLM

    folder, driver = four_layers(name), llama_cpp.build()

    def prompts(workload: Workload) -> list[list[int]]:
        return [random_prompt(workload.length, 0)["prompt_token_ids"]]

    def run_llama_cpp(workload: Workload, settings: llama_cpp.Settings) -> Timing:
        return llama_cpp.time_run(
            driver, folder, settings, options.threads, prompts(workload), workload.steps
        )

    def fastest_settings(trial: Workload) -> llama_cpp.Settings:
        every = itertools.starmap(llama_cpp.Settings, itertools.product(llama_cpp.FORMATS, (False, True)))
        return max(every, key=lambda settings: trial.rate(run_llama_cpp(trial, settings)))

    best = {
        DECODE: fastest_settings(DECODE.shortened()),
        PREFILL: fastest_settings(PREFILL._replace(length=512)),
    }
    with open_llm(folder, options, lookahead=None, enable_prefix_caching=False) as llm:
        report = share_of_bandwidth(name, llm, fastest_reader())
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        sides = {
            OURS: lambda work: Timing.of(run_batch(llm, prompts(work), work.steps + 1)),
            LLAMA_CPP: lambda work: run_llama_cpp(work, best[work]),
            TRANSFORMERS: lambda work: hugging_face.time_run(model, prompts(work), work.steps, limit=4),
        }
        for side in (OURS, TRANSFORMERS):
            sides[side](Workload("Warm-up", 1, 512, 2))
        for workload in (DECODE, PREFILL):
            score = Score(workload, OURS)
            for number in range(options.rounds):
                for side in in_turn(list(sides), number):
                    score.add(side, sides[side](workload))
            report[workload.title] = {"tokens a second": score.rates(), "our ratio to": score.ratios()}
            report[workload.title] |= {"tokens in common": score.leading_tokens_in_common()}
            print(
                f"  {name}, {workload.title}, llama.cpp with {best[workload]}: {report[workload.title]}",
                flush=True,
            )
    return report


def peers(options: argparse.Namespace) -> Report:
    return {name: against_peers(name, options) for name in options.models}


def against_plain_decoding(name: str, options: argparse.Namespace) -> Report:
    print(name)
    jobs = []
    for kind, penalty in PENALTIES.items():
        sampling = {"temperature": 0, "repetition_penalty": penalty, "ignore_eos": True}
        jobs.append((kind, [{"prompt": random_prompt(4, 0), "max_tokens": 120, "sampling": sampling}]))
    folder, small = four_layers(name), {"max_model_len": 512, "max_num_seqs": 1}
    with open_llm(folder, options, **small) as first, open_llm(folder, options, **small) as second:
        return race([first, second], jobs * options.rounds, Setting(None), Setting("auto"))


def lookahead(options: argparse.Namespace) -> Report:
    return {name: against_plain_decoding(name, options) for name in options.models}


def length(options: argparse.Namespace) -> Report:
    report, process = {}, psutil.Process()
    with tempfile.TemporaryDirectory() as parent:
        sizes = {"vocab_size": 20_000, "intermediate_size": 16}
        folder = write_hybrid(DATA / f"configs/{MODELS[0]}.json", Path(parent, "model"), [LINEAR], **sizes)
        with open_llm(folder, options, lookahead=None, enable_prefix_caching=False) as llm:
            run_batch(llm, [random_prompt(1000, 0)["prompt_token_ids"]], 1)
            start = process.memory_info().rss
            for tokens in (2000, 8000, 32_000):
                rate = run_batch(llm, [random_prompt(tokens, 0)["prompt_token_ids"]], 1).prefill_rate
                grown = (process.memory_info().rss - start) / MIB
                report[str(tokens)] = {"tokens_a_second": rate, "growth_mib": grown}
                print(f"  {tokens} tokens: {rate:.0f} a second, and the process has grown by {grown:.0f} MiB")
    return report


PARTS = {"peers": peers, "lookahead": lookahead, "length": length}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    add_parts(parser, PARTS)
    add_rounds(parser, 3)
    add_threads(parser)


def run(options: argparse.Namespace) -> Report:
    print(machine(options.threads))
    torch.set_num_threads(options.threads)
    return {name: PARTS[name](options) for name in options.parts}
