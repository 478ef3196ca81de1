"""What a batch job's row means, and what its result looks like."""

import dataclasses
import difflib
import json
from collections import deque
from collections.abc import Callable
from typing import Any, TypeGuard

from ascend_llm import LLM, CompletionOutput, LookaheadConfig, RequestOutput, SamplingParams
from ascend_llm.checkpoint.text.calls.answer_parser import Answer, AnswerParser
from ascend_llm.cli.jobs.input import OPENAI_KEYS, PROMPT_KEYS
from ascend_llm.cli.options import parse_lookahead
from ascend_llm.cli.requests import RequestOptions
from ascend_llm.engine.constraints.params import read_response_format
from ascend_llm.engine.outputs import TokenLogprobs
from ascend_llm.errors import GenerationError, InvalidInputError

CHAT_OPTIONS = (
    *("tools", "add_generation_prompt", "continue_final_message"),
    *("tool_choice", "parallel_tool_calls", "reasoning_effort"),
)
CHAT_KEYS = (*CHAT_OPTIONS, "chat_template_kwargs")
PARAMETERS = tuple(field.name for field in dataclasses.fields(SamplingParams))
ALIASES = {"max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}
KNOWN_KEYS = (
    *PROMPT_KEYS,
    *CHAT_KEYS,
    *PARAMETERS,
    *ALIASES,
    "id",
    "system",
    "raw",
    "sampling_params",
    "response_format",
    "return_token_ids",
)
LOWEST_LOGPROB = -9999.0  # JSON has no -inf


def is_openai_row(value: object) -> TypeGuard[dict[str, Any]]:
    given = {key for key, item in value.items() if item is not None} if isinstance(value, dict) else set()
    return given.isdisjoint(PROMPT_KEYS) and not given.isdisjoint(OPENAI_KEYS)


def copied_fields(value: object) -> dict[str, Any]:
    """What passes from a row to its result. Keys that mean nothing here go under "extra"."""
    if is_openai_row(value):
        return {}
    if not isinstance(value, dict):
        value = {"messages" if isinstance(value, list) else "prompt": value}
    copied = {key: value[key] for key in ("id", "prompt", "messages") if value.get(key) is not None}
    if extra := {key: value[key] for key in unknown_keys(value)}:
        copied["extra"] = extra
    return dict(json.loads(json.dumps(copied), parse_constant=lambda name: None))  # 1e999 is read as inf


def unknown_keys(value: object) -> list[str]:
    if not isinstance(value, dict) or is_openai_row(value):
        return []
    return [key for key in value if key not in KNOWN_KEYS]


def describe_unknown(key: str) -> str:
    close = difflib.get_close_matches(key.lower(), KNOWN_KEYS, 1, 0.8)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f'the key {key!r:.60} has no effect, and is copied to "extra".{hint}'


def start_row(llm: LLM, value: object, options: RequestOptions) -> Callable[[], dict[str, Any]]:
    """Returns a function that waits for the result."""
    fields = _fields(value)
    if not isinstance(fields.get("raw", False), bool):
        raise InvalidInputError(f"raw must be true or false, got {fields['raw']!r:.60}.")
    for key, kind, wanted in (
        ("system", str, "text"),
        ("prompt", str, "text"),
        ("chat_template_kwargs", dict, "an object"),
    ):
        if key in fields and not isinstance(fields[key], kind):
            raise InvalidInputError(f"{key} must be {wanted}, got {fields[key]!r:.60}.")
    raw = fields.get("raw", options.raw)
    chat_only = [key for key in ("system", *CHAT_KEYS) if fields.get(key, False) is not False]
    if raw and "prompt" in fields and chat_only:
        raise InvalidInputError(f"{min(chat_only)} needs the chat template, so it cannot go with raw.")
    if "prompt_token_ids" in fields and fields.get("tools"):
        raise InvalidInputError("tools needs the chat template, so it cannot go with prompt_token_ids.")
    options = RequestOptions(
        sampling=options.sampling | _parameters(fields),
        system=fields.get("system", options.system),
        raw=raw,
        template_variables=options.template_variables | fields.get("chat_template_kwargs", {}),
        chat_options={key: fields[key] for key in CHAT_OPTIONS if key in fields},
    )
    if "prompt" in fields:
        prompt = options.text_prompt(llm, fields["prompt"])
    elif "messages" in fields:
        prompt = options.chat_prompt(llm, fields["messages"])
    else:
        prompt = {"prompt_token_ids": fields["prompt_token_ids"]}
    stream = llm.stream(prompt, options.params(llm))
    # Without the prompt's tokens, which a thousand open rows would hold twice.
    parsing = {key: prompt[key] for key in ("answer_prefix", "tool_use")} if "tool_use" in prompt else None

    def wait() -> dict[str, Any]:
        try:
            result = deque(stream, maxlen=1)[0].result
        except GenerationError as error:
            return {"error": str(error)}
        assert result is not None
        ids = {"prompt_token_ids": result.prompt_token_ids} if fields.get("return_token_ids") else {}
        new_tokens = sum(len(output.token_ids) for output in result.outputs)
        return ids | _result_fields(result, parsing) | {"new_tokens": new_tokens}

    return wait


def _fields(value: object) -> dict[str, Any]:
    """A null counts as a missing key, because tables are exported with every column in every row."""
    if isinstance(value, str | list):
        return {"prompt" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        raise InvalidInputError(f'A row must be text or an object such as {{"prompt": "Hi"}}, got {value!r}.')
    fields = {key: item for key, item in value.items() if item is not None or key == "lookahead"}
    if sum(key in fields for key in PROMPT_KEYS) != 1:
        raise InvalidInputError(
            f"A row needs exactly one of {', '.join(PROMPT_KEYS)}; this one has {list(fields)!r:.100}."
        )
    return fields


def _parameters(fields: dict[str, Any]) -> dict[str, Any]:
    nested = fields.get("sampling_params", {})
    if not isinstance(nested, dict):
        raise InvalidInputError(f"sampling_params must be an object, got {nested!r:.60}.")
    if unknown := nested.keys() - {*PARAMETERS, *ALIASES}:
        raise InvalidInputError(f"sampling_params has no {min(unknown)!r:.60}, only {', '.join(PARAMETERS)}.")
    chosen = {}
    for key, item in (fields | nested).items():
        name = ALIASES.get(key, key)
        if name == "lookahead":
            chosen[name] = _lookahead(item)
        elif name in PARAMETERS and item is not None:
            # A column of integers with gaps is exported as floats.
            chosen[name] = int(item) if isinstance(item, float) and item.is_integer() else item
    if "response_format" in fields and (structure := read_response_format(fields["response_format"])):
        if "structured_outputs" in chosen:
            raise InvalidInputError("Give response_format or structured_outputs, not both.")
        chosen["structured_outputs"] = structure
    if isinstance(chosen.get("stop"), dict):
        raise InvalidInputError(f"stop must be a string or a list of strings, got {chosen['stop']!r:.60}.")
    if chosen.get("output_logits"):
        raise InvalidInputError(
            "output_logits is too large for JSON. Ask for logprobs, or use the Python API."
        )
    return chosen


def _lookahead(value: object) -> object:
    if value is None or isinstance(value, bool):
        return "auto" if value else None
    if isinstance(value, str):
        return parse_lookahead(value)
    if isinstance(value, list) and len(value) == 3:
        return LookaheadConfig(*value)
    if isinstance(value, dict) and value.keys() == {"window", "ngram", "guesses"}:
        return LookaheadConfig(**value)
    raise InvalidInputError(
        f'lookahead must be "auto", "off" or [window, ngram, guesses], got {value!r:.60}.'
    )


def _result_fields(result: RequestOutput, parsing: dict[str, Any] | None) -> dict[str, Any]:
    first, *others = (_completion_fields(output, parsing) for output in result.outputs)
    fields = {"prompt_tokens": len(result.prompt_token_ids), **first}
    if others:
        fields["outputs"] = [first, *others]
    if result.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [entry and _logprob_fields(entry) for entry in result.prompt_logprobs]
    return fields


def _completion_fields(output: CompletionOutput, parsing: dict[str, Any] | None) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": output.text,
        "finish_reason": output.finish_reason,
        "token_ids": output.token_ids,
    }
    if parsing:
        parts = AnswerParser.after(parsing).feed(
            output.text, final=True, truncated=output.finish_reason == "length"
        )
        fields["tool_calls"] = list(map(vars, Answer.of(parts).calls))
    if output.logprobs is not None:
        fields["logprobs"] = list(map(_logprob_fields, output.logprobs))
    return fields


def _logprob_fields(entry: TokenLogprobs) -> list[dict[str, Any]]:
    return [
        {"token_id": token, "logprob": max(score.logprob, LOWEST_LOGPROB), "rank": score.rank}
        for token, score in entry.items()
    ]
