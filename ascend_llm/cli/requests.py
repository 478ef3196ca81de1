"""How the commands turn a user's text and options into a request."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ascend_llm
from ascend_llm.cli.options import Options, parse_json_object
from ascend_llm.engine.params import over_defaults
from ascend_llm.errors import InvalidInputError

if TYPE_CHECKING:
    from ascend_llm import LLM, RequestOutput, SamplingParams

System = Annotated[str | None, typer.Option(help="A system message.")]
TemplateVariables = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="""For the chat template, such as '{"enable_thinking": false}'."""),
]


@dataclass(frozen=True)
class RequestOptions:
    sampling: Options
    system: str | None = None
    raw: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    chat_options: dict[str, Any] = field(default_factory=dict)  # a batch row's, such as `tools`

    @classmethod
    def parse(
        cls, sampling: Options, system: str | None, raw: bool, variables: str | None
    ) -> "RequestOptions":
        """Refuses bad values before the model loads."""
        if raw and (system or variables):
            option = "--system" if system else "--chat-template-kwargs"
            raise InvalidInputError(f"{option} needs the chat template, so it cannot go with --raw.")
        parsed = parse_json_object("--chat-template-kwargs", '{"enable_thinking": false}', variables or "{}")
        ascend_llm.SamplingParams(**sampling)
        return cls(sampling, system, raw, parsed)

    def params(self, llm: "LLM") -> "SamplingParams":
        return over_defaults(llm.get_default_sampling_params(), self.sampling)

    def text_prompt(self, llm: "LLM", text: str) -> dict[str, Any]:
        """The user's message if the model can chat, and else the text to continue."""
        if not text:
            raise InvalidInputError("The prompt is empty. Give it some text.")
        if self.raw or not (llm.has_chat_template or self.system or any(self.chat_options.values())):
            return {"prompt": text}
        return self.chat_prompt(llm, [{"role": "user", "content": text}])

    def chat_prompt(self, llm: "LLM", messages: Any) -> dict[str, Any]:
        """`--system` is for conversations that have no instructions of their own."""
        first = messages[0] if isinstance(messages, list) and messages else None
        if self.system and isinstance(first, dict) and first.get("role") not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system}, *messages]
        return llm.chat_prompt(messages, chat_template_kwargs=self.template_variables, **self.chat_options)


def summary(result: "RequestOutput", backend: str) -> str:
    output, metrics = result.outputs[0], result.metrics
    cached = f" ({result.num_cached_tokens} cached)" if result.num_cached_tokens else ""
    parts = [
        f"{len(result.prompt_token_ids)} prompt tokens{cached} in {metrics.first_token_seconds:.2f} s",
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
