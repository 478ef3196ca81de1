"""Finds how much device memory the largest step needs, by running it."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from ascend_llm.backends.interface import Backend
from ascend_llm.backends.sampling import Masks, SamplingBatch, mask_words
from ascend_llm.backends.torch_ops.sampler import ROWS_AT_ONCE
from ascend_llm.backends.torch_ops.states import COPIES_OF_STATES, RUNS_AT_ONCE
from ascend_llm.models.cache import LayerSpec, StateSpec
from ascend_llm.models.decoder import Decoder, Hidden, run_layers
from ascend_llm.runtime.cache import Cache
from ascend_llm.runtime.states import unkept_runs
from ascend_llm.runtime.steps import Segment, build_step

COSTLIEST_DRAW = (1.0, 0, 0.9, 0.0, 0.5)  # top-p sorts the vocabulary
MAX_LOGIT_ROWS = 512  # in a step on a device, where each takes 2 MB with a vocabulary like Qwen's
COPIES_OF_LOGITS = 3  # as computed, widened, and with penalties


def state_workspace(specs: Iterable[LayerSpec], tokens: int) -> int:
    """An estimate of what a device needs to take one layer's states through a step of many requests."""
    largest = max((spec.state_bytes(4) for spec in specs if isinstance(spec, StateSpec)), default=0)
    return COPIES_OF_STATES * min(tokens, RUNS_AT_ONCE) * largest


def workspace_bytes(decoder: Decoder, backend: Backend, tokens: int, logit_rows: int) -> int:
    """Layers free their intermediates, so one of each kind on this backend stands for all."""
    model, device = decoder.config, torch.get_device_module(backend.device)
    kinds = {layer.blocks: layer for layer in decoder.layers if layer.backend is backend}
    layers = list(kinds.values())
    pages, rows = math.ceil(tokens / backend.page_size), min(logit_rows, ROWS_AT_ONCE)
    runs = unkept_runs(model, tokens)
    segment = Segment([0] * tokens, 0, list(range(pages)), model.rope_for(tokens), rows, runs=runs)
    cache = Cache(layers, pages)
    noise = torch.randn(tokens, model.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu")

    backend.activate()
    device.reset_peak_memory_stats(backend.device)
    before = device.memory_allocated(backend.device)
    step = build_step([segment], backend.page_size, backend.device)
    hidden = Hidden(noise.to(backend.dtype).to(backend.device))
    hidden = run_layers(layers, cache.tensors, hidden, {backend: step})
    peak = device.max_memory_allocated(backend.device)
    peak += state_workspace((layer.cache_spec for layer in layers), tokens)
    if backend is decoder.backend:  # the logits come after the layers have freed their memory
        device.reset_peak_memory_stats(backend.device)
        masks = Masks(np.zeros(1, np.int32), np.full((1, mask_words(model.vocab_size)), -1, np.int32))
        batch = SamplingBatch(np.array([COSTLIEST_DRAW] * rows, np.float32), masks=masks)
        backend.sample(decoder.ends.logits(hidden, step), batch)
        unmeasured = (logit_rows - rows) * model.vocab_size * 4 * COPIES_OF_LOGITS
        peak = max(peak, device.max_memory_allocated(backend.device) + unmeasured)
    return int(peak - before)
