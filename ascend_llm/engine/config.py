"""The engine's limits."""

import math
from dataclasses import dataclass

from ascend_llm.errors import CheckpointError, InvalidInputError, check_integer
from ascend_llm.lookahead.config import LookaheadConfig, LookaheadSetting, check_setting
from ascend_llm.models.config import ModelConfig
from ascend_llm.runtime.workspace import MAX_LOGIT_ROWS

PLAIN_DECODING = LookaheadConfig(1, 1, 0)
AUTO_MAXIMUM = LookaheadConfig(16, 16, 16)  # what a request may ask of an engine that is set to "auto"
CONTEXT_ADVICE = {  # by the kind of RoPE
    None: "Lower max_model_len.",
    "default": "Lower max_model_len, or add the model's RoPE scaling to its config.json.",
    "dynamic": "Dynamic RoPE scaling is not supported beyond that. Lower max_model_len.",
}


def default_step_tokens(*, on_host: bool) -> int:
    """A device needs long chunks of a prompt to hide its launches. On the CPU they only delay decoding."""
    return 512 if on_host else 4096


@dataclass(frozen=True)
class EngineConfig:
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_memory_bytes: int | None
    lookahead: LookaheadSetting
    enable_prefix_caching: bool
    seed: int | None
    max_saved_states: int | None = None
    most_passes: int = 0  # of a trained drafter, in one step

    def __post_init__(self) -> None:
        check_setting(self.lookahead)
        optional = {"max_model_len": 2, "kv_cache_memory_bytes": 1, "seed": -math.inf, "max_saved_states": 0}
        for name, low in {"max_num_seqs": 1, "max_num_batched_tokens": 1, **optional}.items():
            if name not in optional or getattr(self, name) is not None:
                object.__setattr__(self, name, check_integer(name, getattr(self, name), low))  # not numpy's
        if isinstance(self.lookahead, LookaheadConfig):
            self._check_step_holds(self.lookahead)

    @property
    def fixed_draft_length(self) -> int:
        return self.lookahead.max_draft_len if isinstance(self.lookahead, LookaheadConfig) else 0

    def context_length(self, model: ModelConfig) -> int:
        too_long = (self.max_model_len or 0) > model.max_positions
        if model.window_refusal and (too_long or self.max_model_len is None):
            raise CheckpointError(model.window_refusal)
        if too_long:
            raise InvalidInputError(
                f"max_model_len is {self.max_model_len}, but the model has {model.max_positions} positions. "
                + CONTEXT_ADVICE.get(model.rope.kind, "That counts its RoPE scaling. Lower max_model_len.")
            )
        return self.max_model_len or model.max_positions

    def step_tokens(self, model: ModelConfig) -> int:
        """In the largest step."""
        return min(self.max_num_batched_tokens, self.max_num_seqs * self.context_length(model))

    def logit_rows(self, *, on_host: bool) -> int:
        """The most tokens of a step that may have logits: decoded ones, drafts, and a scored prompt's."""
        if on_host:
            return self.max_num_batched_tokens
        most = max(MAX_LOGIT_ROWS, self.max_num_seqs, 1 + self.fixed_draft_length)
        return min(self.max_num_batched_tokens, most)

    def request_lookahead(self, asked: LookaheadSetting) -> LookaheadSetting:
        if not isinstance(asked, LookaheadConfig):
            return asked and self.lookahead
        maximum = self.lookahead or PLAIN_DECODING
        asked.check_fits(maximum if isinstance(maximum, LookaheadConfig) else AUTO_MAXIMUM)
        self._check_step_holds(asked)
        return asked

    def _check_step_holds(self, lookahead: LookaheadConfig) -> None:
        if lookahead.max_tokens_per_step > self.max_num_batched_tokens:
            raise InvalidInputError(
                f"{lookahead} needs {lookahead.max_tokens_per_step} tokens in a step, but "
                f"max_num_batched_tokens is {self.max_num_batched_tokens}. Raise it, or lower the lookahead."
            )
