"""How the engine scales: peak memory, many prompts in one call, and late turns of a chat."""

import argparse
import resource
import statistics

import psutil

from ascend_llm import LLM, SamplingParams
from ascend_llm.api.plan import Hardware, PlanSettings, plan_split
from ascend_llm.bench.internals import traits_of
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.util.host import host_memory
from benchmarks.measuring import (
    GRANITE,
    MIB,
    MODEL_HELP,
    SMOLLM,
    Report,
    machine,
    model_name,
    random_prompt,
    seconds,
)


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def memory(model: str) -> Report:
    imports = psutil.Process().memory_info().rss
    with LLM(model, backend="cpu") as llm:
        llm.generate(random_prompt(512, 0), SamplingParams(temperature=0, max_tokens=64, ignore_eos=True))
        pages = (512 + 64) * traits_of(llm).kv_bytes_per_token
    source = ModelSource.find(model)
    weights = sum(file.stat().st_size for file in source.folder.glob("*.safetensors"))
    print(
        f"peak {peak() / MIB:.0f} MiB = imports {imports / MIB:.0f} + KV pages {pages / MIB:.0f} + "
        f"{(peak() - imports - pages) / weights:.3f} x weights {weights / MIB:.0f}"
    )
    used, host = peak() - imports, Hardware(on_host=True, memory_bytes=host_memory()[0])
    planned = plan_split(StoredModel(source), Rank(), host, PlanSettings(max_model_len=512 + 64)).total_bytes
    print(
        f"peak less imports {used / MIB:.0f} MiB; plan says {planned / MIB:.0f} ({planned / used - 1:+.1%})"
    )
    return {"peak": peak(), "imports": imports, "kv_pages": pages, "weights": weights, "planned": planned}


def many(model: str) -> Report:
    params, each = SamplingParams(temperature=0, max_tokens=2), []
    with LLM(model) as llm:
        for count in (1000, 10_000):
            prompts = [random_prompt(3, count + seed) for seed in range(count)]
            each.append(seconds(llm.generate, prompts, params) / count)
            print(f"{count:6} prompts: {each[-1] * 1e3:.2f} ms each, peak {peak() / MIB:.0f} MiB")
    print(f"ratio {each[1] / each[0]:.2f}")
    return {"seconds_each": each, "peak": peak()}


def turns(model: str) -> Report:
    params, late, alone = SamplingParams(temperature=0, max_tokens=48), [], []
    question = "Question {}: tell me one more fact about {}, and say why it would matter to a curious child."
    with LLM(model) as llm:
        for topic in ("rivers", "volcanoes", "bees"):
            messages: list[dict[str, str]] = []
            known: list[int] = []
            for turn in range(1, 11):
                messages.append({"role": "user", "content": question.format(turn, topic)})
                (result,) = llm.chat(messages, params)
                messages.append({"role": "assistant", "content": result.outputs[0].text})
                new = result.prompt_token_ids[len(known) :]
                known = result.prompt_token_ids + result.outputs[0].token_ids
            late.append(result.metrics.first_token_seconds)
            (short,) = llm.generate(random_prompt(len(new), len(late)), params)
            alone.append(short.metrics.first_token_seconds)
    ratio = statistics.median(a / b for a, b in zip(late, alone, strict=True))
    print(
        f"turn 10 ({len(result.prompt_token_ids)} tokens, {len(new)} new) starts in "
        f"{statistics.median(late) * 1e3:.0f} ms, {ratio:.2f}x its new text alone"
    )
    return {"late_seconds": late, "alone_seconds": alone, "ratio": ratio}


PARTS = {"memory": (memory, GRANITE), "many": (many, SMOLLM), "turns": (turns, SMOLLM)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=PARTS, help="one for each process, so that peaks stay apart")
    parser.add_argument("model", type=model_name, nargs="?", help=MODEL_HELP)


def run(options: argparse.Namespace) -> Report:
    measure, default_model = PARTS[options.part]
    model = options.model or default_model
    print(f"{model}; {machine()}")
    return measure(model)
