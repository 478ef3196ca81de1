"""What a layer keeps between steps. `runtime/cache.py` turns these specs into bytes, pages and tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ascend_llm.backends.interface import Backend, LayerCache


class CacheSpec(ABC):
    """A paged cache on one rank. Slot `page * page_size + offset` holds what is kept of one token.

    Subclasses are frozen dataclasses: the layers whose specs are equal are moved and cleared in one call.
    """

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """For each of its tensors, the numbers that one token takes in the backend's dtype."""

    @abstractmethod
    def allocate(self, backend: Backend, pages: int) -> LayerCache: ...

    @abstractmethod
    def move(
        self, backend: Backend, caches: Sequence[LayerCache], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        """Copies slots, so that the accepted tokens of a draft tree follow each other."""

    @abstractmethod
    def clear(self, backend: Backend, caches: Sequence[LayerCache], pages: Sequence[int]) -> None:
        """Removes any NaN that the pages' last holder left, if the block could read it."""


@dataclass(frozen=True)
class KeysAndValues(CacheSpec):
    """Each backend lays these out as its attention reads them."""

    heads: int
    head_size: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.heads * self.head_size,) * 2

    def allocate(self, backend: Backend, pages: int) -> LayerCache:
        return backend.new_cache(pages, self.heads, self.head_size)

    def move(
        self, backend: Backend, caches: Sequence[LayerCache], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        backend.move_kv(caches, sources, targets)

    def clear(self, backend: Backend, caches: Sequence[LayerCache], pages: Sequence[int]) -> None:
        backend.clear_pages(caches, pages)
