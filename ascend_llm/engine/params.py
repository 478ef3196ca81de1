"""How one request is sampled and ended."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ascend_llm.engine.constraints.params import StructuredOutputsParams, read_structured_outputs
from ascend_llm.errors import InvalidInputError, check_flag, check_integer, check_number, quote
from ascend_llm.lookahead.config import LookaheadSetting, check_setting
from ascend_llm.util.vllm_arguments import explains_unknown_arguments

MAX_SAMPLES = 1024
MAX_LOGPROBS = 1024
# The step looks for stop strings after each token, so every request in the batch waits for that.
MAX_STOPS = 4096
MAX_STOP_CHARACTERS = 65_536  # of all stop strings together
MAX_LISTED_TOKENS = 1 << 20  # more than any vocabulary has
MAX_BIASES = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 256


@explains_unknown_arguments
@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Names, meanings and defaults follow vLLM. A request takes a copy, so later changes do not reach it.

    Logits pass through the penalties, `logit_bias`, the limits on tokens, `temperature`, `min_p`, `top_k`
    and `top_p`, in that order.

    Attributes:
        n: Completions for each prompt.
        temperature: 0 is greedy.
        top_k: 0 or -1 keeps all tokens.
        seed: With one, a request gives the same tokens whatever runs beside it.
        max_tokens: None runs to the end of the context, or as far as the host's memory holds the results.
        min_tokens: No end token is drawn, and no stop string is looked for, in this many first tokens.
        stop: Strings that end the request. The text stops before them, unless `include_stop_str_in_output`.
        stop_token_ids: Tokens that end it, also with `ignore_eos`.
        repetition_penalty: Divides positive logits and multiplies negative ones, for tokens of the prompt
            and the output; only the last `repetition_window` of them, if that is given.
        presence_penalty: Subtracted once for a token that is in the output.
        frequency_penalty: Subtracted for each time that it is.
        logit_bias: For some token ids, a number from -100 to 100 that is added to the logit.
        allowed_token_ids: No other token is drawn, not even an end token.
        bad_words: Words whose last token is not drawn after their other tokens.
        structured_outputs: A schema, pattern or grammar that the answer must follow.
        logprobs: Report each output token's log-probability, and those of this many likeliest tokens.
            They come from the raw logits, before penalties and temperature.
        prompt_logprobs: The same for the prompt's tokens.
        output_logits: Keep each output token's raw logits.
        lookahead: "auto" follows the LLM's setting, None turns drafts off, and a `LookaheadConfig` within the
            LLM's runs as given.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    repetition_window: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    output_logits: bool = False
    skip_special_tokens: bool = True
    lookahead: LookaheadSetting = "auto"
    min_tokens: int = 0
    include_stop_str_in_output: bool = False
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        check_setting(self.lookahead)
        self.n = check_integer("n", self.n, 1, MAX_SAMPLES)
        self.temperature = check_number("temperature", self.temperature, 0, 1e6)
        self.top_k = check_integer("top_k", self.top_k, -1)
        self.top_p = check_number("top_p", self.top_p, 0, 1, above_low=True)
        self.min_p = check_number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        self.presence_penalty = check_number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        optional: dict[str, tuple[int, ...]] = {
            "seed": (),
            "max_tokens": (1,),
            "repetition_window": (1,),
            "logprobs": (0, MAX_LOGPROBS),
            "prompt_logprobs": (0, MAX_LOGPROBS),
        }
        for name, limits in optional.items():
            if getattr(self, name) is not None:
                setattr(self, name, check_integer(name, getattr(self, name), *limits))
        for name in ("ignore_eos", "output_logits", "skip_special_tokens", "include_stop_str_in_output"):
            given = getattr(self, name)
            if check_flag(name, given) != given:  # such as "false"
                raise InvalidInputError(f"{name} must be True or False, got {quote(given)}.", argument=name)
            setattr(self, name, bool(given))
        self.stop = _check_stops(self.stop)
        self.stop_token_ids = _check_tokens("stop_token_ids", self.stop_token_ids)
        self.min_tokens = check_integer("min_tokens", self.min_tokens, 0, self.max_tokens or math.inf)
        self.structured_outputs = read_structured_outputs(self.structured_outputs)
        if self.logit_bias is not None:
            self.logit_bias = _check_biases(self.logit_bias)
        if self.bad_words is not None:
            self.bad_words = _check_bad_words(self.bad_words)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _check_tokens("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InvalidInputError(
                    "allowed_token_ids is empty. Give some, or None.", argument="allowed_token_ids"
                )


def over_defaults(defaults: SamplingParams, given: Mapping[str, Any]) -> SamplingParams:
    """A model's defaults, with the settings that a user gave in their place."""
    params = replace(defaults, **given)
    narrows = params.top_k > 1 or params.top_p < 1 or params.min_p > 0
    if narrows and given.keys() & {"top_k", "top_p", "min_p"} and "temperature" not in given:
        params.temperature = params.temperature or 1.0  # these would do nothing for a greedy model
    return params


def _check_stops(given: object) -> list[str]:
    stops = [given] if isinstance(given, str) else _as_list("stop", given, MAX_STOPS)
    if not all(isinstance(text, str) and text for text in stops):
        message = f"stop must be a string or a list of strings, none empty; got {quote(stops)}."
        raise InvalidInputError(message, argument="stop")
    if sum(map(len, stops)) > MAX_STOP_CHARACTERS:
        message = f"stop may hold at most {MAX_STOP_CHARACTERS} characters in all. Give shorter strings."
        raise InvalidInputError(message, argument="stop")
    return stops


def _check_biases(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping) or len(given) > MAX_BIASES:
        message = f"logit_bias must map at most {MAX_BIASES} token ids to numbers, got {quote(given)}."
        raise InvalidInputError(message, argument="logit_bias")
    # JSON has only texts as keys.
    tokens = [
        int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key for key in given
    ]
    biases = (check_number("logit_bias", bias, -100, 100) for bias in given.values())
    return dict(zip(_check_tokens("logit_bias", tokens), biases, strict=True))


def _check_bad_words(given: object) -> list[str]:
    words = [given] if isinstance(given, str) else _as_list("bad_words", given, MAX_BAD_WORDS)
    if not all(isinstance(word, str) and word.strip() and len(word) <= MAX_BAD_WORD_LENGTH for word in words):
        message = (
            f"Each of bad_words must be text of 1 to {MAX_BAD_WORD_LENGTH} characters; got {quote(words)}."
        )
        raise InvalidInputError(message, argument="bad_words")
    return words


def _check_tokens(name: str, given: object) -> list[int]:
    tokens = _as_list(name, given, MAX_LISTED_TOKENS)
    try:
        return [check_integer(name, token, 0) for token in tokens]
    except InvalidInputError as error:
        raise InvalidInputError(f"Each of {error}", argument=error.argument) from None


def _as_list(name: str, values: Any, most: int) -> list[Any]:
    if values is None:
        return []
    if hasattr(values, "tolist"):  # an array or a tensor
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, Mapping):
        raise InvalidInputError(f"{name} must be a list, got {quote(values)}.", argument=name)
    entries = list(islice(values, most + 1))
    if len(entries) > most:
        raise InvalidInputError(f"{name} may have at most {most} entries. Give fewer.", argument=name)
    return entries
