"""Sequences on their way through a model that is loaded one layer at a time."""

import math

from torch import Tensor

from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Ends, Hidden, Layer
from ascend_llm.models.taps import Observer
from ascend_llm.quantize.calibration_text import Sequences
from ascend_llm.runtime.steps import Segment, build_step


class Batch:
    """One prefill step, and its residual stream so far. The sequences are equally long."""

    hidden: Hidden

    def __init__(self, sequences: Sequences, config: ModelConfig, backend: Backend, *, scored: bool) -> None:
        length = len(sequences[0])
        each, rope = math.ceil(length / backend.page_size), config.rope_for(length)
        segments = [
            Segment(tokens, 0, list(range(row * each, (row + 1) * each)), rope, length if scored else 1)
            for row, tokens in enumerate(sequences)
        ]
        self.step = build_step(segments, backend.page_size, backend.device)
        self.prepared = backend.prepare(self.step)
        self._pages = each * len(sequences)

    def new_cache(self, layer: Layer) -> LayerCache:
        return layer.new_cache(self._pages)

    def embed(self, ends: Ends) -> None:
        self.hidden = ends.embed(self.step)

    def advance(self, layer: Layer, observer: Observer | None = None) -> None:
        self.hidden = layer(self.hidden, self.prepared, self.new_cache(layer), observer)

    def logits(self, ends: Ends, observer: Observer | None = None) -> Tensor:
        return ends.logits(self.hidden, self.step, observer)


def scored_batches(sequences: Sequences, config: ModelConfig, backend: Backend) -> list[Batch]:
    """One for each sequence, because a logit for every token and word takes much memory."""
    return [Batch([tokens], config, backend, scored=True) for tokens in sequences]


def calibration_batches(sequences: Sequences, config: ModelConfig, backend: Backend) -> list[Batch]:
    """Pairs from distant parts of the text."""
    count = math.ceil(len(sequences) / 2)
    return [Batch(sequences[first::count], config, backend, scored=False) for first in range(count)]
