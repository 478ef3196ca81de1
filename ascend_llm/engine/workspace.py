"""Finds how much device memory the largest step needs, by running it."""

import math

import numpy as np
import torch

from ascend_llm.backends.reference.sampler import ROWS_AT_ONCE
from ascend_llm.backends.sampling import SamplingBatch
from ascend_llm.engine.steps import Segment, build_step
from ascend_llm.models.decoder import Decoder

COSTLIEST_DRAW = (1.0, 0, 0.9, 0.0, 0.5)  # top-p sorts the vocabulary
COPIES_OF_LOGITS = 3  # as computed, widened, and with penalties


def workspace_bytes(decoder: Decoder, tokens: int) -> int:
    """Layers free their intermediates, so one of each kind stands for all."""
    backend, model = decoder.backend, decoder.config
    device = torch.get_device_module(backend.device)
    pages, rows = math.ceil(tokens / backend.page_size), min(tokens, ROWS_AT_ONCE)
    token_ids = [token % model.vocab_size for token in range(tokens)]
    segment = Segment(token_ids, 0, list(range(pages)), model.rope_for(tokens), rows)
    cache = decoder.layers[0].new_cache(pages)

    device.reset_peak_memory_stats(backend.device)
    before = device.memory_allocated(backend.device)
    step = build_step([segment], backend.page_size, backend.device)
    hidden, prepared = decoder.ends.embed(step), backend.prepare(step)
    for layer in {type(layer.feed_forward): layer for layer in decoder.layers}.values():
        hidden = layer(hidden, prepared, cache)
    batch = SamplingBatch(np.array([COSTLIEST_DRAW] * rows, np.float32))
    backend.sample(decoder.ends.logits(hidden, step), batch)
    measured: int = device.max_memory_allocated(backend.device) - before
    return measured + (tokens - rows) * model.vocab_size * 4 * COPIES_OF_LOGITS
