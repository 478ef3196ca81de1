"""The one place that turns the layers' cache specs into bytes, pages and tensors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.backends.step import FIRST_USABLE, MAX_GRAPH_TOKENS
from ascend_llm.models.cache import CacheSpec, LayerSpec, StateSpec
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Layer
from ascend_llm.models.rank import Rank

MAX_ELEMENTS = 2**31 - 1  # in a tensor that vendor attention takes; slots are int32 too


def cache_specs(config: ModelConfig, rank: Rank, layers: Iterable[int]) -> list[LayerSpec]:
    return [config.blocks(layer)[0].cache(rank) for layer in layers]


class CacheBytes(NamedTuple):
    """What some layers keep on one rank: for a token, for a request's state, and for a draft in the log."""

    token: int
    state: int = 0
    log_row: int = 0

    @classmethod
    def of(cls, specs: Sequence[LayerSpec], itemsize: int, state_itemsize: int) -> "CacheBytes":
        states = [spec for spec in specs if isinstance(spec, StateSpec)]
        return cls(
            itemsize * sum(sum(spec.widths) for spec in specs if isinstance(spec, CacheSpec)),
            sum(spec.state_bytes(state_itemsize) for spec in states),
            sum(spec.log_row_bytes for spec in states),
        )

    def of_states(self, states: int, log_rows: int = 0) -> int:
        """With the blank and the spare one of each."""
        return (FIRST_USABLE + states) * self.state + (FIRST_USABLE + log_rows) * self.log_row

    def tokens_in(self, size: int) -> int:
        """A model may have been cut down to recurrent layers, for which any number of tokens fits."""
        return max(0, size) // max(1, self.token)


def padding_pages(page_size: int) -> int:
    """What a device's graphs add to a cache: a blank page for padding tokens to read, and slots to write."""
    return 1 + math.ceil(MAX_GRAPH_TOKENS / page_size)


def max_pages(config: ModelConfig, page_size: int) -> int:
    """One layer must fit in a tensor, padding pages included."""
    specs = cache_specs(config, Rank(), range(config.num_layers))
    widest = max((max(spec.widths) for spec in specs if isinstance(spec, CacheSpec)), default=1)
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

    def __init__(
        self,
        layers: Sequence[Layer],
        pages: int,
        states: int = 0,
        log_rows: int = 0,
        on_move: Callable[[Tensor], None] | None = None,
    ) -> None:
        """The slots of the `states`, and the `log_rows`, count from FIRST_USABLE. `on_move` moves whatever
        else is kept by slot."""
        self.page_size, self._on_move = page_size_of(layers), on_move
        self.tensors: list[LayerCache] = [None] * len(layers)  # in the layers' order
        self._pools: list[tuple[Backend, CacheSpec, Sequence[LayerCache]]] = []
        self._states: list[tuple[Backend, LayerCache]] = []
        alike = defaultdict(list)
        for index, layer in enumerate(layers):
            if isinstance(layer.cache_spec, StateSpec):
                counts = FIRST_USABLE + states, FIRST_USABLE + log_rows
                self.tensors[index] = layer.backend.new_states(layer.cache_spec.shape, *counts)
                self._states.append((layer.backend, self.tensors[index]))
            else:
                alike[layer.backend, layer.cache_spec].append(index)
        for (backend, spec), indices in alike.items():
            most_layers = MAX_ELEMENTS // max(1, pages * self.page_size * max(spec.widths))
            for members in np.array_split(indices, math.ceil(len(indices) / max(1, most_layers))):
                pool = spec.allocate(backend, len(members), pages * self.page_size // backend.page_size)
                self._pools.append((backend, spec, pool))
                for index, tensors in zip(members, pool, strict=True):
                    self.tensors[index] = tensors
        self.pool_pages = pages * min((len(pool) for _, _, pool in self._pools), default=1)  # the smallest's

    def move(self, moves: Tensor) -> None:
        """Copies slots: int32 [2, count], sources and then targets. No source may be an earlier target."""
        for backend, spec, pool in self._pools:
            backend.activate()
            spec.move(backend, pool, moves.to(backend.device))
        if self._on_move:
            self._on_move(moves)

    def commit(self, commits: Tensor) -> None:
        """Takes accepted drafts into the states. `pack_commits` makes the argument."""
        placed = {backend: commits.to(backend.device) for backend in dict(self._states)}
        for backend, states in self._states:
            backend.activate()
            backend.commit_drafts(states, placed[backend])

    def clear(self, pages: Sequence[int]) -> None:
        for backend, spec, pool in self._pools:
            backend.activate()
            spec.clear(backend, pool, self.pages_on(backend, pages))

    def pages_on(self, backend: Backend, pages: Sequence[int]) -> list[int]:
        """That backend's numbers for these pages."""
        each = self.page_size // backend.page_size
        return [page * each + part for page in pages for part in range(each)]
