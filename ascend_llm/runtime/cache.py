"""The one place that turns the layers' cache specs into bytes, pages and tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.models.cache import CacheSpec
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Layer
from ascend_llm.models.rank import Rank

MAX_ELEMENTS = 2**31 - 1  # in a tensor that vendor attention takes; slots are int32 too
MAX_GRAPH_TOKENS = 256  # a larger step keeps a device busy for longer than its launches take


def cache_specs(config: ModelConfig, rank: Rank, layers: Iterable[int]) -> list[CacheSpec]:
    return [config.blocks(layer)[0].cache(rank) for layer in layers]


def bytes_per_token(specs: Iterable[CacheSpec], itemsize: int) -> int:
    return itemsize * sum(sum(spec.widths) for spec in specs)


def padding_pages(page_size: int) -> int:
    """What a device's graphs add to a cache: a blank page for padding tokens to read, and slots to write."""
    return 1 + math.ceil(MAX_GRAPH_TOKENS / page_size)


def max_pages(config: ModelConfig, page_size: int) -> int:
    """One layer must fit in a tensor, padding pages included."""
    widest = max(max(spec.widths) for spec in cache_specs(config, Rank(), range(config.num_layers)))
    return MAX_ELEMENTS // (widest * page_size) - padding_pages(page_size)


def page_size_of(layers: Iterable[Layer]) -> int:
    """The largest of their backends' page sizes. Such a page spans several pages of the other backends, so
    that a slot has the same number everywhere."""
    return max(layer.backend.page_size for layer in layers)


class Cache:
    """The cache tensors of some loaded layers.

    Layers with the same spec share pools, as large as a tensor may be. One call then moves or clears a whole
    pool, and the vendor's attention, which refuses to read more pages than its tensor has, counts all of
    the pool's pages. That is what lets many requests read one shared prefix.
    """

    def __init__(self, layers: Sequence[Layer], pages: int) -> None:
        self.page_size = page_size_of(layers)
        self.tensors: list[LayerCache] = [None] * len(layers)  # in the layers' order
        self._pools: list[tuple[Backend, CacheSpec, Sequence[LayerCache]]] = []
        alike = defaultdict(list)
        for index, layer in enumerate(layers):
            alike[layer.backend, layer.cache_spec].append(index)
        for (backend, spec), indices in alike.items():
            most_layers = MAX_ELEMENTS // max(1, pages * self.page_size * max(spec.widths))
            for members in np.array_split(indices, math.ceil(len(indices) / max(1, most_layers))):
                pool = spec.allocate(backend, len(members), pages * self.page_size // backend.page_size)
                self._pools.append((backend, spec, pool))
                for index, tensors in zip(members, pool, strict=True):
                    self.tensors[index] = tensors
        self.pool_pages = pages * min(len(pool) for _, _, pool in self._pools)  # in the smallest pool

    def move(self, moves: Tensor) -> None:
        """Copies slots: int32 [2, count], sources and then targets. No source may be an earlier target."""
        for backend, spec, pool in self._pools:
            backend.activate()
            spec.move(backend, pool, moves.to(backend.device))

    def clear(self, pages: Sequence[int]) -> None:
        for backend, spec, pool in self._pools:
            backend.activate()
            spec.clear(backend, pool, self.pages_on(backend, pages))

    def pages_on(self, backend: Backend, pages: Sequence[int]) -> list[int]:
        """That backend's numbers for these pages."""
        each = self.page_size // backend.page_size
        return [page * each + part for page in pages for part in range(each)]
