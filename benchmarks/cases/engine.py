"""How the engine scales: peak memory, many prompts in one call, and late turns of a chat."""

import argparse
import resource
import statistics

import psutil
from measuring import GRANITE, SMOLLM, machine, random_prompt, seconds

from ascend_llm import LLM, SamplingParams
from ascend_llm.api.plan import Hardware, PlanSettings, plan_split
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.layout import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.util.host import host_memory

MIB = 1 << 20


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def memory(model: str) -> None:
    imports = psutil.Process().memory_info().rss
    with LLM(model, backend="cpu") as llm:
        llm.generate(random_prompt(512, 0), SamplingParams(temperature=0, max_tokens=64, ignore_eos=True))
        pages = (512 + 64) * llm._engine.executor.traits.kv_bytes_per_token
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


def many(model: str) -> None:
    params, each = SamplingParams(temperature=0, max_tokens=2), []
    with LLM(model) as llm:
        for count in (1000, 10_000):
            prompts = [random_prompt(3, count + seed) for seed in range(count)]
            each.append(seconds(lambda: llm.generate(prompts, params)) / count)  # noqa: B023
            print(f"{count:6} prompts: {each[-1] * 1e3:.2f} ms each, peak {peak() / MIB:.0f} MiB")
    print(f"ratio {each[1] / each[0]:.2f}")


def turns(model: str) -> None:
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
                new, known = (
                    result.prompt_token_ids[len(known) :],
                    result.prompt_token_ids + result.outputs[0].token_ids,
                )
            late.append(result.metrics.first_token_seconds)
            alone.append(
                llm.generate(random_prompt(len(new), len(late)), params)[0].metrics.first_token_seconds
            )
    ratio = statistics.median(a / b for a, b in zip(late, alone, strict=True))
    print(
        f"turn 10 ({len(result.prompt_token_ids)} tokens, {len(new)} new) starts in "
        f"{statistics.median(late) * 1e3:.0f} ms, {ratio:.2f}x its new text alone"
    )


def main() -> None:
    parts = {"memory": (memory, GRANITE), "many": (many, SMOLLM), "turns": (turns, SMOLLM)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, help="one for each process, so that peaks stay apart")
    parser.add_argument("model", nargs="?")
    options = parser.parse_args()
    measure, default_model = parts[options.part]
    print(f"{options.model or default_model}; {machine()}")
    measure(options.model or default_model)


if __name__ == "__main__":
    main()
