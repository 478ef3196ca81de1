"""ascend-llm generate"""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

import ascend_llm
from ascend_llm.cli.options import ENGINE_OPTIONS, SAMPLING_OPTIONS, Model, Options, with_options
from ascend_llm.cli.terminal import note, show
from ascend_llm.errors import InvalidInputError

if TYPE_CHECKING:
    from ascend_llm import RequestOutput


@with_options(sampling=SAMPLING_OPTIONS, engine=ENGINE_OPTIONS)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="Your message, or with --raw the text to continue.")],
    *,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the model's chat template.")] = False,
    sampling: Options,
    engine: Options,
) -> None:
    """Stream a model's answer to a prompt."""
    if not prompt:
        raise InvalidInputError("The prompt is empty. Give it some text.")
    if raw and system:
        raise InvalidInputError("--system needs the chat template, so it cannot go with --raw.")
    ascend_llm.SamplingParams(**sampling)  # refuses bad values before the model loads
    with ascend_llm.LLM(model, **engine) as llm:
        params = dataclasses.replace(llm.get_default_sampling_params(), **sampling)
        if sampling.keys() & {"top_k", "top_p", "min_p"} and "temperature" not in sampling:
            params.temperature = params.temperature or 1.0  # these would do nothing for a greedy model
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt})
        as_chat = system or (llm.has_chat_template and not raw)
        for delta in llm.stream(messages if as_chat else prompt, params):
            show(delta.text)
        show("\n")
        assert delta.result is not None
        note(summary(delta.result, llm.backend))


def summary(result: "RequestOutput", backend: str) -> str:
    output, metrics = result.outputs[0], result.metrics
    parts = [
        f"{len(result.prompt_token_ids)} prompt tokens in {metrics.first_token_seconds:.2f} s",
        f"{len(output.token_ids)} new tokens",
    ]
    if metrics.steps:
        parts[-1] += f" at {(len(output.token_ids) - 1) / metrics.decode_seconds:.1f} a second"
    if metrics.draft_tokens:
        histogram = " ".join(
            f"{count}:{steps}" for count, steps in enumerate(metrics.acceptance_histogram) if steps
        )
        parts.append(f"{metrics.tokens_per_step:.2f} tokens a step (accepted:steps {histogram})")
    if output.finish_reason == "length":
        parts.append("cut at the token limit")
    return f"[{backend}: {'; '.join(parts)}]"
