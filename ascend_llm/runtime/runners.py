"""Runs the decoder on a step's segments, directly or from a recording."""

import functools
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor

from ascend_llm.backends.interface import Graph
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.taps import Observer
from ascend_llm.runtime.steps import Segment, StepBuffers, StepShape, build_step


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class EagerRunner:
    def __init__(self, decoder: Decoder, pages: int) -> None:
        self.decoder, self.backend = decoder, decoder.backend
        self.caches = decoder.new_caches(pages)

    def run(self, segments: Sequence[Segment]) -> Tensor:
        """Returns the segments' logits, [rows, vocab_size], valid until the next run."""
        return self.run_eagerly(segments)

    def run_eagerly(self, segments: Sequence[Segment], observer: Observer | None = None) -> Tensor:
        step = build_step(segments, self.backend.page_size, self.backend.device)
        return self.decoder.forward(step, self.caches, observer)

    def move_kv(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.backend.move_kv(self.caches, sources, targets)

    def clear_pages(self, pages: Sequence[int]) -> None:
        self.backend.clear_pages(self.caches, pages)


class RecordingRunner(EagerRunner):
    """For the cpu backend, where a recording costs no more than the step that it records and padding would
    cost real work. Each small shape is recorded exactly as it comes."""

    MAX_TOKENS = 64  # above this, Python's share of a step is too small to matter
    MAX_RECORDINGS = 192

    def __init__(self, decoder: Decoder, pages: int) -> None:
        super().__init__(decoder, pages)
        self._recordings: OrderedDict[StepShape, tuple[StepBuffers, Graph]] = OrderedDict()

    def run(self, segments: Sequence[Segment]) -> Tensor:
        shape = StepShape.of(segments, self.backend.page_size)
        if shape.tokens > self.MAX_TOKENS:
            return self.run_eagerly(segments)
        shape = shape._replace(pages=max(256, next_power_of_two(shape.pages)))
        if shape in self._recordings:
            self._recordings.move_to_end(shape)
            buffers, graph = self._recordings[shape]
            return graph.replay(buffers.fill(segments))

        buffers = StepBuffers(shape, self.backend.page_size, self.backend.device)
        forward = functools.partial(self.decoder.forward, buffers.fill(segments), self.caches)
        graph, logits = self.backend.capture(forward)
        self._recordings[shape] = buffers, graph
        if len(self._recordings) > self.MAX_RECORDINGS:
            self._recordings.popitem(last=False)
        return logits
