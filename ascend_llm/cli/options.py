"""Groups of options that several commands share."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ascend_llm.errors import InvalidInputError
from ascend_llm.lookahead.config import LookaheadConfig, LookaheadSetting
from ascend_llm.util.files import check_writable
from ascend_llm.util.vllm_arguments import advice_for

Options = dict[str, Any]  # those of a group that the user gave, by their Python names
Group = dict[str, tuple[Any, str]]  # name: (type, help)


def _writable(path: Path | None) -> Path | None:
    if path:
        check_writable(path)
    return path


Model = Annotated[str, typer.Argument(help="A model's folder, or its name on the Hugging Face Hub.")]
JsonFile = Annotated[
    Path | None, typer.Option("--json", help="Also write the report here.", callback=_writable)
]

BACKEND_OPTIONS: Group = {
    "backend": (str, "auto, ascend, cpu or reference."),
    "device": (str, "Such as npu:0, cpu or cuda:0."),
    "dtype": (str, "auto, bfloat16, float16 or float32."),
    "revision": (str, "A hub model's branch, tag or commit."),
    "threads": (int, "By default, what the CPU quota allows."),
}
PARALLEL_OPTIONS: Group = {
    "tensor_parallel_size": (int, "Ranks to split each layer over, each on its own device."),
    "enable_expert_parallel": (bool, "Give each rank some experts whole."),
}
ENGINE_OPTIONS: Group = {
    **BACKEND_OPTIONS,
    **PARALLEL_OPTIONS,
    "device_map": (str, "Each device's share of the layers, such as npu:0=3,npu:1=3,cpu=1."),
    "max_model_len": (int, "Tokens of prompt and output together."),
    "max_num_seqs": (int, "Requests that run at once."),
    "max_num_batched_tokens": (int, "Tokens in one step: 4096 on a device and 512 on the CPU, by default."),
    "gpu_memory_utilization": (float, "The share of the device's memory to use."),
    "kv_cache_memory_bytes": (int, "The size of the KV cache."),
    "lookahead": (str, "auto, off, or WINDOW,NGRAM,GUESSES such as 5,4,5."),
    "speculative_config": (
        str,
        'A trained drafter, as JSON: {"method": "mtp"}, or "eagle3" or "draft_model" with a "model".',
    ),
    "enable_prefix_caching": (bool, "Reuse the KV cache of text that an earlier request began with."),
    "max_saved_states": (
        int,
        "Recurrent states that a hybrid model keeps for later requests to resume from.",
    ),
    "mamba_ssm_cache_dtype": (str, "Of a hybrid model's recurrent states: auto, float32 or bfloat16."),
    "enforce_eager": (bool, "Do not record and replay steps."),
    "self_check": (
        str,
        "For an Ascend operator that fails its trial: replace, strict (fail) or off (no trials).",
    ),
    "manual_finalize": (bool, "On Ascend, combine experts' outputs without the vendor's operator."),
    "tokenizer": (str, "Another folder or hub name with the tokenizer and the chat template."),
    "hf_overrides": (str, "A JSON object of settings that replace those of config.json."),
    "quantization": (
        str,
        "Such as ascend or awq. It insists on a quantised checkpoint, whose files say how.",
    ),
    "trust_remote_code": (bool, "Accepted as in vLLM. No code from a checkpoint is ever run."),
    "disable_log_stats": (bool, "Accepted as in vLLM. No statistics are logged."),
}
SAMPLING_OPTIONS: Group = {
    "max_tokens": (int, "Tokens to generate at most."),
    "temperature": (float, "0 is greedy. Defaults come from the model's generation_config.json."),
    "top_k": (int, "Draw from this many likeliest tokens."),
    "top_p": (float, "Draw from the likeliest tokens that make up this share."),
    "min_p": (float, "Drop tokens below this share of the likeliest one."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "End before this text. May be repeated."),
    "ignore_eos": (bool, "Do not stop at the model's end token."),
    "repetition_penalty": (float, "Above 1 discourages tokens already in the text."),
    "repetition_window": (int, "How many recent tokens that penalty covers."),
    "presence_penalty": (float, "Subtracted for a token already in the output."),
    "frequency_penalty": (float, "Subtracted for each time that it is."),
}


def parse_lookahead(text: str) -> LookaheadSetting:
    if text == "auto":
        return "auto"
    if text in ("off", "none"):
        return None
    numbers = [part.strip() for part in text.split(",")]
    if len(numbers) != 3 or not all(number.isdecimal() for number in numbers):
        raise InvalidInputError(f"lookahead must be auto, off or three numbers such as 5,4,5; got {text!r}.")
    return LookaheadConfig(*map(int, numbers))


def parse_device_map(text: str) -> dict[str, int]:
    pairs = [entry.partition("=") for entry in text.split(",")]
    if not all(share.strip().isdecimal() for _, _, share in pairs):
        raise InvalidInputError(f"--device-map must be like npu:0=3,cpu=1; got {text!r}.")
    return {name.strip(): int(share) for name, _, share in pairs}


def parse_json_object(flag: str, example: str, text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise InvalidInputError(f"{flag} must be a JSON object such as '{example}', got {text!r:.60}.")


class ExplainingCommand(TyperCommand):
    """Takes options with underscores, as vLLM does, and says what to do about one of its others."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.token_normalize_func = lambda name: name.replace("_", "-")
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # typer does not export the class for an unknown option
            if not hasattr(error, "possibilities"):
                raise
            flag = vars(error)["option_name"]
            known = [str(parameter.name) for parameter in self.params]
            advice = advice_for(SHORT_FLAGS_OF_VLLM.get(flag) or flag.lstrip("-").replace("-", "_"), known)
            advice = re.sub(
                r"\w+",
                lambda word: flag_of(word[0]) if word[0] in known and "_" in word[0] else word[0],
                advice,
            )
            raise InvalidInputError(f"{flag:.100} is not supported. {advice}") from None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


PARSERS: dict[str, Callable[[Any], Any]] = {
    "device_map": parse_device_map,
    "lookahead": parse_lookahead,
    "speculative_config": functools.partial(parse_json_object, "--speculative-config", '{"method": "mtp"}'),
    "names": functools.partial(parse_json_object, "--names", '{"head": "logits"}'),
    "hf_overrides": functools.partial(parse_json_object, "--hf-overrides", '{"rope_theta": 1000000}'),
}
SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "enable_expert_parallel": ["-ep"], "quantization": ["-q"]}
SHORT_FLAGS_OF_VLLM = {
    "-d": "data_parallel_size",
    "-p": "pipeline_parallel_size",
}  # as far as -dp and -pp are read
ON_BY_DEFAULT = ("enable_prefix_caching",)  # these also get a --no- form


def with_options(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command each group's options, and passes those that were set as the argument of that name."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            for group_name, group in groups.items():
                values = {name: arguments.pop(name) for name in group}
                arguments[group_name] = {
                    name: PARSERS[name](value) if name in PARSERS else value
                    for name, value in values.items()
                    if value is not None
                }
            command(**arguments)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        for group_name, group in groups.items():
            for name, (kind, description) in group.items():
                flag = flag_of(name)
                flag += f"/--no-{flag[2:]}" if name in ON_BY_DEFAULT else ""
                option = typer.Option(
                    flag,
                    *SHORT_FLAGS.get(name, ()),
                    help=description,
                    rich_help_panel=group_name.capitalize(),
                )
                annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
                parameters.append(
                    inspect.Parameter(
                        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                    )
                )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
