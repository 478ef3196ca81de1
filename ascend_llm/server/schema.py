"""What a request's body may hold. A null is a field left out, and an unknown field is refused."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ascend_llm.checkpoint.text.conversation import REASONING_KEYS
from ascend_llm.checkpoint.text.limits import count_json
from ascend_llm.engine.constraints.params import read_response_format
from ascend_llm.engine.params import MAX_BAD_WORDS, MAX_BIASES, SamplingParams
from ascend_llm.errors import InvalidInputError, check_integer
from ascend_llm.server.encoding import Json, parse_json
from ascend_llm.server.errors import ApiError, unsupported
from ascend_llm.server.settings import (
    MAX_CHOICES,
    MAX_JSON_OBJECTS,
    MAX_JSON_VALUES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
    Settings,
)
from ascend_llm.util.vllm_arguments import advice_for

B = TypeVar("B", bound="RequestBody")

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGE_KEYS = {
    *("role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS),
    # Clients send our own answers back with what their libraries have added.
    *("annotations", "cache_control", "id", "parsed", "provider_specific_fields", "refusal"),
}


class StrictFields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    IGNORED: ClassVar[tuple[str, ...]] = ()  # no value of these changes the result
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {}  # unsupported, but for these values, which ask nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        fields = {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.IGNORED and value not in cls.NEUTRAL.get(name, ())
        }
        # Only the first unknown field is reported, and pydantic would build an error for each.
        known = cls.model_fields
        for name in [name for name in fields if name not in known][1:]:
            del fields[name]
        return fields


def _as_stops(value: object) -> object:
    return [stop for stop in (value if isinstance(value, list) else [value]) if stop != ""]


def _as_prompts(value: object) -> object:
    def is_ids(part: object) -> bool:
        return isinstance(part, list) and set(map(type, part)) <= {int}

    if isinstance(value, str) or is_ids(value):
        return [value]
    if isinstance(value, list) and all(isinstance(part, str) or is_ids(part) for part in value):
        return value
    raise ValueError("it must be a string, a list of token ids, or a list of either")


TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Sampling(StrictFields):
    """The fields that SamplingParams takes as they are, and whose ranges it checks."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[list[Stop], BeforeValidator(_as_stops)] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOPS, fail_fast=True)
    ignore_eos: bool = False
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repetition_window: int | None = None
    skip_special_tokens: bool = True
    prompt_logprobs: TopCount | None = None
    min_tokens: int = 0
    include_stop_str_in_output: bool = False
    logit_bias: dict[str, Any] = Field({}, max_length=MAX_BIASES)
    allowed_token_ids: list[int] = Field([], fail_fast=True)
    bad_words: list[str] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    structured_outputs: Json | None = None


class StreamOptions(StrictFields):
    IGNORED = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class RequestBody(StrictFields):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )

    model: str = ""

    @property
    def choices(self) -> int:
        return 1

    def check(self) -> None:
        """What the fields' types do not say."""

    def field_for(self, argument: str | None) -> str | None:
        """The field through which the client gave one of the library's arguments."""
        return argument


class Body(RequestBody, Sampling):
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "suffix": [""],
        "functions": [[]],
        "function_call": ["none"],
        "verbosity": ["medium"],
        "echo": [False],
        # vLLM's
        "continue_final_message": [False],
        "length_penalty": [1],
        "priority": [0],
        "use_beam_search": [False],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = None
    response_format: Json | None = None
    return_token_ids: bool = False

    @property
    def choices(self) -> int:
        return self.n

    def sampling(self) -> Json:
        """Those that the client set."""
        given = {name: getattr(self, name) for name in self.model_fields_set & Sampling.model_fields.keys()}
        if self.response_format is not None and (structure := read_response_format(self.response_format)):
            if self.structured_outputs is not None:
                raise InvalidInputError(
                    "Give response_format or structured_outputs, not both.", argument="structured_outputs"
                )
            given["structured_outputs"] = structure
        return given

    def field_for(self, argument: str | None) -> str | None:
        return "response_format" if argument == "structured_outputs" and self.response_format else argument

    def check(self) -> None:
        try:
            check_integer("n", self.n, 1, MAX_CHOICES)
            SamplingParams(**self.sampling(), max_tokens=None)
        except InvalidInputError as error:
            raise ApiError(400, str(error), self.field_for(error.argument)) from None
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "Leave it out, or make it equal to n.")
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed. Turn stream off.", "prompt_logprobs")


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]  # of strings and lists of ids
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda v: None if v is False else v)] = None
    add_special_tokens: bool = True

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


def _refuse_unknown(message: Json, param: str) -> None:
    """The library reads the messages. A server also refuses what OpenAI's API does not have."""
    if message.get("role") not in ROLES:
        raise ApiError(400, f"{param}.role must be one of {', '.join(ROLES)}.", f"{param}.role")
    for key, value in message.items():
        if value is not None and key not in MESSAGE_KEYS:
            raise unsupported(f"{param}.{key}")


class ChatBody(Body):
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {**Body.NEUTRAL, "add_special_tokens": [False]}

    messages: list[Json] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Json] = Field([], fail_fast=True)  # as they came: their keys' order is part of the prompt
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str = False
    chat_template_kwargs: Json = Field({})
    reasoning_effort: str | None = None

    def check(self) -> None:
        super().check()
        for index, message in enumerate(self.messages):
            _refuse_unknown(message, f"messages[{index}]")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        for index, tool in enumerate(self.tools):
            function = tool.get("function") if tool.get("type") == "function" else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise ApiError(400, f"A tool must be like {example}.", f"tools[{index}]")


def read_body(kind: type[B], raw: bytes | bytearray, max_body_bytes: int) -> B:
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")  # as json.loads does
        _check_counts(text, scale=math.ceil(max_body_bytes / Settings.max_body_bytes))
        given = parse_json(text)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    return check_body(kind, given)


def check_body(kind: type[B], given: object) -> B:
    try:
        body = kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])[1:]
        if first["type"] == "extra_forbidden":
            raise unsupported(param, advice_for(param, kind.model_fields)) from None
        if first["type"] == "missing":
            raise ApiError(400, f"{param} is required.", param) from None
        cause = first["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{param or 'The body'} is not valid: {cause}.", param or None) from None
    body.check()
    return body


def _check_counts(text: str, scale: int) -> None:
    most_values, most_objects = scale * MAX_JSON_VALUES, scale * MAX_JSON_OBJECTS
    counts = count_json(text, most_objects)
    if counts.commas > most_values or counts.objects > most_objects:
        message = (
            f"The body may hold {most_values} JSON values, of them {most_objects} strings, keys, arrays and "
            "objects, and this one has more. Send less at once, or raise --max-body-bytes."
        )
        raise ApiError(400, message, code="request_too_large")
