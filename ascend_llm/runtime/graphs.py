"""Replays decode and verification steps on a device, padded to a few shapes."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_llm.backends.interface import Graph
from ascend_llm.errors import DeviceError
from ascend_llm.models.decoder import Decoder
from ascend_llm.runtime.cache import MAX_GRAPH_TOKENS, padding_pages
from ascend_llm.runtime.runners import EagerRunner, next_power_of_two
from ascend_llm.runtime.steps import Segment, StepBuffers, StepShape, slots_of

logger = logging.getLogger(__name__)

MAX_GRAPHS = 32  # each takes streams, and an NPU runs out of those
SHORTEST_CONTEXT = 1024
MAX_DIFFERENCE = 0.02  # relative; a replay runs the same kernels, but some add in no fixed order


class Bucket(NamedTuple):
    sequences: int
    queries: int  # for each sequence; with more than one, all have a tree mask
    pages: int


def _padded_queries(longest: int) -> int:
    return 1 if longest == 1 else max(4, next_power_of_two(longest))


def padded_size(sequences: int, longest: int, tokens: int) -> int:
    """The tokens that a decode step computes. One past the largest graph is not padded, but pays for its
    launches instead."""
    return next_power_of_two(sequences) * _padded_queries(longest)


class _BadGraphError(Exception):
    """All ranks raise it together."""


class GraphRunner(EagerRunner):
    """A bucket is captured when it is first needed, and its first replay is compared with an eager run.

    Padding tokens write to spare pages that nobody reads, and read a blank page that nobody writes. So
    they cannot carry one request's NaN to another.
    """

    def __init__(self, decoder: Decoder, pages: int) -> None:
        size = decoder.backend.page_size
        super().__init__(decoder, pages + padding_pages(size))
        self._blank_page = pages
        self._spare_slots = list(range((pages + 1) * size, (pages + 1) * size + MAX_GRAPH_TOKENS))
        self._pages = pages
        self.cache.clear([self._blank_page])
        self._graphs: dict[Bucket, tuple[StepBuffers, Graph]] = {}
        # One place for all results, or each graph would pin its own in the pool.
        self._logits = torch.empty(
            MAX_GRAPH_TOKENS, decoder.config.vocab_size, dtype=torch.float32, device=self.backend.device
        )
        self._enabled = True
        self._hang: DeviceError | None = None

    def run(self, segments: Sequence[Segment]) -> Tensor:
        if self._hang:
            raise self._hang  # any further call to a stuck device would block for ever
        bucket = self._bucket_for(segments) if self._enabled else None
        if bucket is None:
            return self.run_eagerly(segments)
        padded = self._pad(segments, bucket)
        # Real rows come first, so that the result is a slice.
        rows = [
            i * bucket.queries + j for i, segment in enumerate(segments) for j in range(len(segment.tokens))
        ]
        logit_rows = rows + [0] * (bucket.sequences * bucket.queries - len(rows))
        try:
            if bucket in self._graphs:
                buffers, graph = self._graphs[bucket] = self._graphs.pop(bucket)
                return graph.replay(buffers.fill(padded, logit_rows))[: len(rows)]
            return self._first_run(bucket, padded, logit_rows)[: len(rows)]
        except DeviceError as hang:
            self._hang = hang
            raise
        except Exception as error:
            if self.decoder.group.size > 1 and not isinstance(error, _BadGraphError):
                raise  # the other ranks would not follow
            logger.warning(
                "Graph replay is off, and steps run eagerly, which is slower: %s",
                " ".join(str(error).split()),
            )
            self._enabled = False
            self._graphs.clear()
        return self.run_eagerly(segments)  # also rewrites whatever the replay stored

    def _bucket_for(self, segments: Sequence[Segment]) -> Bucket | None:
        if any(not segment.cached or segment.logit_count != len(segment.tokens) for segment in segments):
            return None  # a prefill
        sequences = next_power_of_two(len(segments))
        queries = _padded_queries(max(len(segment.tokens) for segment in segments))
        pages = [math.ceil((segment.cached + queries) / self.backend.page_size) for segment in segments]
        # The vendor's attention wants no more pages named, repeats included, than the cache has.
        named = sum(pages) + (sequences - len(segments)) * math.ceil(queries / self.backend.page_size)
        if sequences * queries > MAX_GRAPH_TOKENS or named > self._pages:
            return None
        width = math.ceil(SHORTEST_CONTEXT / self.backend.page_size)
        while width < max(pages):
            width *= 4
        return Bucket(sequences, queries, width)

    def _pad(self, segments: Sequence[Segment], bucket: Bucket) -> list[Segment]:
        """Extra tokens see only their sequence's root, and no real token sees them."""
        queries, size = bucket.queries, self.backend.page_size
        nobody = Segment([], 0, [], self.decoder.config.rope_for(1), 0)
        spare_slots = iter(self._spare_slots)
        padded = []
        for segment in [*segments, *[nobody] * (bucket.sequences - len(segments))]:
            count, cached = len(segment.tokens), segment.cached
            slots = slots_of(segment.pages, range(cached, cached + count), size)
            slots += [next(spare_slots) for _ in range(queries - count)]
            pages = segment.pages + [self._blank_page] * (
                math.ceil((cached + queries) / size) - len(segment.pages)
            )
            offsets = [*(segment.offsets or range(count)), *[0] * (queries - count)]
            mask = None
            if queries > 1:
                mask = np.zeros((queries, queries), np.bool_)
                mask[:count, :count] = np.tri(count, dtype=np.bool_) if segment.mask is None else segment.mask
                mask[count:, 0] = True
            tokens = segment.tokens + [0] * (queries - count)
            padded.append(Segment(tokens, cached, pages, segment.rope, queries, offsets, mask, slots))
        return padded

    def _first_run(self, bucket: Bucket, padded: list[Segment], logit_rows: list[int]) -> Tensor:
        shape = StepShape.of(padded, self.backend.page_size)._replace(pages=bucket.pages)
        buffers = StepBuffers(shape, self.backend.page_size, self.backend.device)
        if len(self._graphs) >= MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]  # the least recently used

        # Capturing padding alone gives the first replay other lengths, so its check covers their update.
        blank_step = buffers.fill(self._pad([], bucket))
        result = self._logits[: shape.tokens]
        graph, problem = None, None
        try:
            graph, _ = self.backend.capture(lambda: result.copy_(self._forward(blank_step)))
        except Exception as error:
            problem = str(error)
        self._agree(problem)
        assert graph is not None
        step = buffers.fill(padded, logit_rows)
        replayed = graph.replay(step).nan_to_num(0, 0, 0)
        logits = self._forward(step)
        eager = logits.nan_to_num(0, 0, 0)
        difference = float(((replayed - eager).norm(dim=1) / eager.norm(dim=1).clamp(min=1e-6)).max())
        problem = f"the first replay of {bucket} differs from the eager step by {difference:.2g}"
        self._agree(None if difference <= MAX_DIFFERENCE else problem)
        self._graphs[bucket] = buffers, graph
        return logits

    def _agree(self, problem: str | None) -> None:
        if not self.decoder.group.all_agree(problem is None):
            raise _BadGraphError(problem or "it failed on another rank")
