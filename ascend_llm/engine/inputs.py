"""Checks a request, and turns it into the completions that the engine runs."""

import dataclasses
import logging
import random
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeGuard

from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.engine.config import EngineConfig
from ascend_llm.engine.constraints.rules import RuleMaker
from ascend_llm.engine.detokenizer import OutputText
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.params import SamplingParams
from ascend_llm.engine.request import Completion, Request
from ascend_llm.errors import InvalidInputError, PromptTooLongError, quote
from ascend_llm.models.config import ModelConfig
from ascend_llm.util.host import host_memory

logger = logging.getLogger(__name__)

LEAST_MEMORY_LIMIT = 256 << 20


class InputProcessor:
    """Any thread may call it, also while a step runs."""

    def __init__(
        self, model: ModelConfig, config: EngineConfig, prompt_builder: PromptBuilder, max_model_len: int
    ) -> None:
        self.model, self.config, self.max_model_len = model, config, max_model_len
        self.prompt_builder, self.tokenizer = prompt_builder, prompt_builder.tokenizer
        prompt_builder.context_length = max_model_len
        self.memory_limit = max(LEAST_MEMORY_LIMIT, host_memory()[0] // 2)
        self.rule_maker = RuleMaker(prompt_builder, model.vocab_size)
        self._has_warned_of_copies = False
        # The system's generator has no state for a forked child to inherit.
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)

    def prepare(self, prompt: object, params: object, budget: MemoryBudget | None = None) -> list[Completion]:
        """The request's completions, not yet submitted. The prompts of one call share a `budget`."""
        if not isinstance(params, SamplingParams):
            raise InvalidInputError(f"sampling_params must be a SamplingParams, got {type(params).__name__}.")
        params = dataclasses.replace(params)  # checks fields that were set after construction, too
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        if fields.get("multi_modal_data"):
            raise InvalidInputError(
                "Images, video and audio are not supported: only a model's text part runs. "
                "Drop multi_modal_data."
            )
        if fields.get("stop") is not None and not params.ignore_eos:  # a chat format's way to end an answer
            format_stops = SamplingParams(stop=fields["stop"]).stop
            params.stop = [*(params.stop or ()), *(format_stops or ())]
        text, given_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if given_ids is None and isinstance(text, str):
            given_ids = self.prompt_builder.encode(text) if text else []
        elif given_ids is None:
            raise InvalidInputError(
                f'A prompt must be a string or {{"prompt_token_ids": [...]}}, got {quote(prompt)}. '
                "For messages, use chat()."
            )
        token_ids = self._read_token_ids(given_ids)
        self.check_vocabulary(token_ids, None)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_vocabulary(list(getattr(params, name) or [0]), name)
        if params.stop and not self.tokenizer:
            raise InvalidInputError(
                "Stop strings need the tokenizer. Use stop_token_ids, or drop skip_tokenizer_init."
            )
        answer_prefix = fields.get("answer_prefix")
        if not isinstance(answer_prefix, str | None):
            raise InvalidInputError(f"answer_prefix must be text, got {quote(answer_prefix)}.")
        budget = budget or MemoryBudget(self.memory_limit)
        room = self.max_model_len - len(token_ids)
        characters = len(text) if isinstance(text, str) else 0
        max_tokens = budget.add(characters, len(token_ids), params, room, self.model.vocab_size)
        rules = self.rule_maker.rules(fields, params)
        model_ends = () if params.ignore_eos else self.prompt_builder.end_tokens
        if params.n > 1 and params.temperature == 0 and not self._has_warned_of_copies:
            self._has_warned_of_copies = True
            logger.warning(
                "n is %d, but decoding is greedy, so the answers are identical. Set a temperature.", params.n
            )
        request = Request(
            text,
            token_ids,
            params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            rope=self.model.rope_for(len(token_ids)),
            end_tokens=rules.end_tokens
            if rules
            else frozenset(params.stop_token_ids or ()).union(model_ends),
            max_length=len(token_ids) + max_tokens,
            lookahead=self.config.request_lookahead(params.lookahead),
            answer_prefix=answer_prefix,
            rules=rules,
        )
        return [Completion(request, index, self._new_text(request)) for index in range(params.n)]

    def _read_token_ids(self, given: Any) -> list[int]:
        token_ids = given.tolist() if hasattr(given, "tolist") else given
        if is_list(token_ids) and len(token_ids) >= self.max_model_len:
            most, advice = self.model.max_positions, "Shorten it."
            if most > self.max_model_len:
                advice = f"Shorten it, or raise max_model_len (up to {most})."
            raise PromptTooLongError.of(f"{len(token_ids)} tokens", self.max_model_len, advice)
        kinds: set[type] = set(map(type, token_ids)) if is_list(token_ids) else {object}
        if bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
            raise InvalidInputError(
                f"prompt_token_ids must be a flat list of integers, got {quote(token_ids)}."
            )
        if not token_ids:
            raise InvalidInputError("The prompt is empty. Give it at least one token.")
        return list(map(int, token_ids))

    def check_vocabulary(self, tokens: Sequence[int], argument: str | None) -> None:
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.model.vocab_size:
                raise InvalidInputError(
                    f"{argument or 'The prompt'} holds the token id {quote(token)}, outside this model's "
                    f"vocabulary (0 to {self.model.vocab_size - 1}). Use ids from its own tokenizer.",
                    argument=argument,
                )

    def _new_text(self, request: Request) -> OutputText | None:
        if self.tokenizer is None:
            return None
        params, prompt = request.params, request.prompt_token_ids
        return OutputText(
            self.tokenizer,
            prompt,
            params.stop or (),
            params.skip_special_tokens,
            request.answer_prefix,
            has_grammar=bool(request.rules and request.rules.grammar),
            keeps_stop=params.include_stop_str_in_output,
        )


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
