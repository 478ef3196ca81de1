"""Checks a request, and turns it into the completions that the engine runs."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeGuard

from ascend_llm.checkpoint.text.prompts import Prompter
from ascend_llm.engine.config import EngineConfig
from ascend_llm.engine.detokenizer import OutputText
from ascend_llm.engine.params import SamplingParams
from ascend_llm.engine.request import Completion, Request
from ascend_llm.errors import InvalidInputError, quote
from ascend_llm.models.config import ModelConfig


class InputProcessor:
    """Any thread may call it, also while a step runs."""

    def __init__(
        self, model: ModelConfig, config: EngineConfig, prompter: Prompter, max_model_len: int
    ) -> None:
        self.model, self.config, self.max_model_len = model, config, max_model_len
        self._prompter, self.tokenizer = prompter, prompter.tokenizer
        # The system's generator has no state for a forked child to inherit.
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)

    def prepare(self, prompt: object, params: object) -> list[Completion]:
        """The request's completions, not yet submitted."""
        if not isinstance(params, SamplingParams):
            raise InvalidInputError(f"sampling_params must be a SamplingParams, got {type(params).__name__}.")
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if token_ids is None and isinstance(text, str):
            token_ids = self._prompter.require_tokenizer().encode(text) if text else []
        elif token_ids is None:
            raise InvalidInputError(
                f'A prompt must be a string or {{"prompt_token_ids": [...]}}, got {quote(prompt)}. '
                "For messages, use chat()."
            )
        token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        kinds: set[type] = set(map(type, token_ids)) if is_list(token_ids) else {object}
        if bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
            raise InvalidInputError(
                f"prompt_token_ids must be a flat list of integers, got {quote(token_ids)}."
            )
        answer_prefix = fields.get("answer_prefix")
        if not isinstance(answer_prefix, str | None):
            raise InvalidInputError(f"answer_prefix must be text, got {quote(answer_prefix)}.")
        # A chat format may have its own way to end an answer.
        if fields.get("stop") is not None and not params.ignore_eos:
            stops = [
                text
                for stop in (params.stop, fields["stop"])
                for text in SamplingParams(stop=stop).stop or ()
            ]
            params = dataclasses.replace(params, stop=stops)
        return self._completions(text, list(map(int, token_ids)), params, answer_prefix)

    def _completions(
        self, prompt: str | None, token_ids: list[int], params: SamplingParams, answer_prefix: str | None
    ) -> list[Completion]:
        params = dataclasses.replace(params)  # checks fields that were set after construction, too
        self._check(token_ids, params)
        request = Request(
            prompt,
            token_ids,
            params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            rope=self.model.rope_for(len(token_ids)),
            end_tokens=frozenset(params.stop_token_ids or ()).union(
                () if params.ignore_eos else self._prompter.end_tokens
            ),
            max_length=min(self.max_model_len, len(token_ids) + (params.max_tokens or self.max_model_len)),
            lookahead=self.config.request_lookahead(params.lookahead),
            answer_prefix=answer_prefix,
        )
        return [Completion(request, index, self._new_text(request)) for index in range(params.n)]

    def _check(self, token_ids: list[int], params: SamplingParams) -> None:
        if not token_ids:
            raise InvalidInputError("The prompt is empty. Give it at least one token.")
        if len(token_ids) >= self.max_model_len:
            limit = self.model.max_positions
            advice = f", or raise max_model_len (up to {limit})" if limit > self.max_model_len else ""
            raise InvalidInputError(
                f"The prompt has {len(token_ids)} tokens, which leaves no room for output in a context of "
                f"{self.max_model_len}. Shorten it{advice}."
            )
        for name, tokens in ((None, token_ids), ("stop_token_ids", params.stop_token_ids or [0])):
            for token in (min(tokens), max(tokens)):
                if not 0 <= token < self.model.vocab_size:
                    raise InvalidInputError(
                        f"{name or 'The prompt'} holds the token id {quote(token)}, outside this model's "
                        f"vocabulary (0 to {self.model.vocab_size - 1}). Use ids from its own tokenizer.",
                        argument=name,
                    )
        if params.stop and not self.tokenizer:
            raise InvalidInputError(
                "Stop strings need the tokenizer. Use stop_token_ids, or drop skip_tokenizer_init."
            )

    def _new_text(self, request: Request) -> OutputText | None:
        if self.tokenizer is None:
            return None
        params, prompt = request.params, request.prompt_token_ids
        return OutputText(
            self.tokenizer, prompt, params.stop or (), params.skip_special_tokens, request.answer_prefix
        )


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
