"""The one place that turns the layers' cache specs into bytes, pages and tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.models.cache import CacheSpec
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Layer
from ascend_llm.models.rank import Rank

MAX_GRAPH_TOKENS = 256  # a larger step keeps a device busy for longer than its launches take


def cache_specs(config: ModelConfig, rank: Rank, layers: Iterable[int]) -> list[CacheSpec]:
    return [config.blocks(layer)[0].cache(rank) for layer in layers]


def bytes_per_token(specs: Iterable[CacheSpec], itemsize: int) -> int:
    return itemsize * sum(sum(spec.widths) for spec in specs)


def padding_pages(page_size: int) -> int:
    """What a device's graphs add to a cache: a blank page for padding tokens to read, and slots to write."""
    return 1 + math.ceil(MAX_GRAPH_TOKENS / page_size)


def max_pages(config: ModelConfig, page_size: int) -> int:
    """Slots are int32, and vendor attention takes tensors of under 2^31 elements, padding pages included."""
    widest = max(max(spec.widths) for spec in cache_specs(config, Rank(), range(config.num_layers)))
    return (2**31 - 1) // (widest * page_size) - padding_pages(page_size)


def page_size_of(layers: Iterable[Layer]) -> int:
    """The largest of their backends' page sizes. Such a page spans several pages of the other backends, so
    that a slot has the same number everywhere."""
    return max(layer.backend.page_size for layer in layers)


class Cache:
    """The cache tensors of some loaded layers."""

    def __init__(self, layers: Sequence[Layer], pages: int) -> None:
        self.page_size = page_size_of(layers)
        self.tensors: list[LayerCache] = []  # in the layers' order
        self._groups: defaultdict[tuple[Backend, CacheSpec], list[LayerCache]] = defaultdict(list)
        for layer in layers:
            tensors = layer.new_cache(pages * self.page_size // layer.backend.page_size)
            self.tensors.append(tensors)
            self._groups[layer.backend, layer.cache_spec].append(tensors)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies slots. No source may be the target of an earlier pair."""
        for (backend, spec), tensors in self._groups.items():
            backend.activate()
            spec.move(backend, tensors, sources, targets)

    def clear(self, pages: Sequence[int]) -> None:
        for (backend, spec), tensors in self._groups.items():
            backend.activate()
            spec.clear(backend, tensors, self.pages_on(backend, pages))

    def pages_on(self, backend: Backend, pages: Sequence[int]) -> list[int]:
        """That backend's numbers for these pages."""
        each = self.page_size // backend.page_size
        return [page * each + part for page in pages for part in range(each)]
