"""Divides the cache's memory among KV pages, recurrent states and the log of drafts."""

import logging
import math
from typing import NamedTuple

from ascend_llm.engine.cache.states import StateCounts
from ascend_llm.engine.config import EngineConfig
from ascend_llm.errors import InvalidInputError
from ascend_llm.runtime.cache import CacheBytes, max_pages
from ascend_llm.runtime.executor import Executor
from ascend_llm.runtime.footprint import GIB

logger = logging.getLogger(__name__)

TYPICAL_CONTEXT = 4096  # each running state is matched with pages for this many tokens
SAVED_SHARE, LOG_SHARE = 1 / 8, 1 / 16  # of the memory, at most, unless the user asks for more
SAVED_PER_REQUEST = 4
SAVED_HOST_BYTES = 2 * GIB  # on the CPU, saved states may make the process grow by this much


class CacheSize(NamedTuple):
    pages: int
    context: int  # that fits in them
    states: StateCounts


def count_states(
    config: EngineConfig, each: CacheBytes, room: int, context: int, *, on_host: bool
) -> tuple[StateCounts, int]:
    """Also returns the bytes that are left of `room` for pages, which may be negative."""
    if not each.state:
        return StateCounts(0, 0, 0), room
    # What one whole request does not need. The context counts as short if it may be shortened.
    typical = min(context, TYPICAL_CONTEXT)
    spare = max(0, room - each.of_states(1) - (config.max_model_len or typical) * each.token)
    saved = config.max_saved_states
    if saved is None:
        size = min(SAVED_SHARE * spare, SAVED_HOST_BYTES if on_host else math.inf)
        saved = min(int(size // each.state), SAVED_PER_REQUEST * config.max_num_seqs)
    saved = saved if config.enable_prefix_caching else 0
    log_rows = min(int(LOG_SHARE * spare // each.log_row), config.logit_rows(on_host=on_host))
    log_rows = max(log_rows, config.fixed_draft_length) if config.lookahead else 0

    spare -= saved * each.state + log_rows * each.log_row
    balanced = (room - each.of_states(saved, log_rows)) // (each.state + typical * each.token)
    running = max(1, min(config.max_num_seqs, balanced, 1 + spare // each.state))
    return StateCounts(running, saved, log_rows), room - each.of_states(running + saved, log_rows)


def size_cache(config: EngineConfig, executor: Executor) -> CacheSize:
    """With the weights loaded."""
    traits, model, context = executor.traits, executor.model, config.context_length(executor.model)
    step_tokens, each, size = config.step_tokens(model), traits.cache_bytes, traits.page_size
    room = config.kv_cache_memory_bytes or executor.cache_room(
        (step_tokens, min(step_tokens, config.logit_rows(on_host=traits.on_host)))
    )
    states, left = count_states(config, each, room, context, on_host=traits.on_host)
    pages = min(
        each.tokens_in(left) // size,
        config.max_num_seqs * (math.ceil((context + config.fixed_draft_length) / size) + 1),
        max_pages(model, size),
    )

    capacity = pages * size
    if capacity < context:
        beside = f" beside {(room - left) / GIB:.2f} GiB of recurrent states" if each.state else ""
        message = (
            f"The KV cache holds {capacity} tokens ({max(0, left) / GIB:.2f} GiB{beside}), "
            f"fewer than the context of {context}"
        )
        if config.max_model_len or not pages:
            knob = "kv_cache_memory_bytes" if config.kv_cache_memory_bytes else "gpu_memory_utilization"
            limits = "max_model_len or max_saved_states" if config.max_saved_states else "max_model_len"
            raise InvalidInputError(f"{message}. Lower {limits}, raise {knob} or free some memory.")
        logger.info("%s, so max_model_len is %d.", message, capacity)
    if 0 < states.running < config.max_num_seqs:
        logger.info("The cache has recurrent states for %d requests at once. Others wait.", states.running)
    return CacheSize(pages, min(context, capacity), states)
