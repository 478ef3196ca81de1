"""The engine's limits, and the size of its KV cache."""

import logging
import math
from dataclasses import dataclass

from ascend_llm.engine.graphs import GraphRunner
from ascend_llm.engine.workspace import workspace_bytes
from ascend_llm.errors import InvalidInputError, check_integer, check_number
from ascend_llm.lookahead.config import LookaheadConfig, LookaheadSetting, check_setting
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Decoder

logger = logging.getLogger(__name__)

GIB = 1 << 30
PLAIN_DECODING = LookaheadConfig(1, 1, 0)
AUTO_MAXIMUM = LookaheadConfig(16, 16, 16)  # what a request may ask of an engine that is set to "auto"


@dataclass(frozen=True)
class EngineConfig:
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None
    lookahead: LookaheadSetting
    enable_prefix_caching: bool
    enforce_eager: bool
    seed: int | None

    def __post_init__(self) -> None:
        check_setting(self.lookahead)
        check_integer("max_num_seqs", self.max_num_seqs, 1)
        check_integer("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        if isinstance(self.lookahead, LookaheadConfig):
            self._check_step_holds(self.lookahead)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        for name, low in (("max_model_len", 2), ("kv_cache_memory_bytes", 1), ("seed", -math.inf)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), low)

    def context_length(self, model: ModelConfig) -> int:
        if (self.max_model_len or 0) > model.max_positions:
            raise InvalidInputError(
                f"max_model_len is {self.max_model_len}, but the model has {model.max_positions} positions. "
                "Lower it, or add the model's RoPE scaling to its config.json."
            )
        return self.max_model_len or model.max_positions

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

    def size_cache(self, decoder: Decoder, *, graphs: bool) -> tuple[int, int]:
        """With the weights loaded: the number of pages, and a context length that fits in them."""
        backend, context = decoder.backend, self.context_length(decoder.config)
        page_bytes = decoder.kv_bytes_per_token * backend.page_size
        budget = self.kv_cache_memory_bytes
        if budget is None and backend.device.type == "cpu":
            budget = int(backend.memory()[0] * self.gpu_memory_utilization)  # other programs share the host
        elif budget is None:
            reserved = workspace_bytes(decoder, min(self.max_num_batched_tokens, self.max_num_seqs * context))
            if graphs:  # they keep a pool of their own
                reserved = 2 * reserved + GraphRunner.spare_pages(backend.page_size) * page_bytes
            free, total = backend.memory()
            budget = free - int(total * (1 - self.gpu_memory_utilization)) - reserved
        pages = max(0, budget) // page_bytes
        draft = self.lookahead.max_draft_len if isinstance(self.lookahead, LookaheadConfig) else 0
        # Slots are int32, and vendor attention takes caches of under 2^31 elements.
        most_slots = (2**31 - 1) // (decoder.config.num_kv_heads * decoder.config.head_size) - 4096
        pages = min(
            pages,
            self.max_num_seqs * (math.ceil((context + draft) / backend.page_size) + 1),
            most_slots // backend.page_size,
        )

        capacity = pages * backend.page_size
        if capacity < context:
            message = (
                f"The KV cache holds {capacity} tokens ({max(0, budget) / GIB:.2f} GiB), "
                f"fewer than the context of {context}"
            )
            if self.max_model_len or not pages:
                knob = "kv_cache_memory_bytes" if self.kv_cache_memory_bytes else "gpu_memory_utilization"
                raise InvalidInputError(f"{message}. Lower max_model_len, raise {knob} or free some memory.")
            logger.info("%s, so max_model_len is %d.", message, capacity)
        return pages, min(context, capacity)
