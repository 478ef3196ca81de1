"""What a layer keeps between steps. `runtime/cache.py` turns these specs into bytes, pages and tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.backends.shapes import DeltaShape, LatentShape


class CacheSpec(ABC):
    """A paged cache on one rank. Slot `page * page_size + offset` holds what is kept of one token.

    Subclasses are frozen dataclasses: layers whose specs are equal are allocated together.
    """

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """For each of its tensors, the numbers that one token takes in the backend's dtype."""

    @abstractmethod
    def allocate(self, backend: Backend, layers: int, pages: int) -> Sequence[LayerCache]:
        """Returns a pool: a cache for each of that many layers. The other two methods take a whole pool."""

    def move(self, backend: Backend, caches: Sequence[LayerCache], moves: Tensor) -> None:
        """Copies slots, so that the accepted tokens of a draft tree follow each other.

        moves: int32 [2, count] on the device, sources and then targets. A graph may record this call.
        """
        backend.move_kv(caches, moves)

    def clear(self, backend: Backend, caches: Sequence[LayerCache], pages: Sequence[int]) -> None:
        """Removes any NaN that the pages' last holder left, if the block could read it."""
        backend.clear_pages(caches, pages)


@dataclass(frozen=True)
class KeysAndValues(CacheSpec):
    """Each backend lays these out as its attention reads them."""

    heads: int
    head_size: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.heads * self.head_size,) * 2

    def allocate(self, backend: Backend, layers: int, pages: int) -> Sequence[LayerCache]:
        return backend.new_caches(layers, pages, self.heads, self.head_size)


@dataclass(frozen=True)
class Latents(CacheSpec):
    """All heads read the same ones, so every rank keeps them whole."""

    shape: LatentShape

    @property
    def widths(self) -> tuple[int, ...]:
        return self.shape

    def allocate(self, backend: Backend, layers: int, pages: int) -> Sequence[LayerCache]:
        return backend.new_latent_caches(layers, pages, self.shape)


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer's state on one rank. A request has one, whatever its length, and it cannot be cut
    back. So drafts stay out of it until they are accepted, and wait in a log."""

    shape: DeltaShape

    def state_bytes(self, itemsize: int) -> int:
        """`itemsize` is that of the matrices. The convolution's window is float32."""
        shape = self.shape
        return itemsize * shape.widths[2] * shape.key_size + 4 * (shape.conv_width - 1) * shape.channels

    @property
    def log_row_bytes(self) -> int:
        """For one draft: the convolution's input, and its key, update and decay."""
        _, keys, values = self.shape.widths
        return 4 * (self.shape.channels + keys + values + self.shape.value_heads)


LayerSpec = CacheSpec | StateSpec
