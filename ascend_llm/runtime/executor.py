"""All that the engine asks of a loaded model. `LocalExecutor` does it in this process."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ascend_llm.backends.interface import Backend
from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.errors import CLOSED, InvalidInputError
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.sizes import weight_bytes
from ascend_llm.runtime.cache import bytes_per_token, padding_pages, page_size_of
from ascend_llm.runtime.footprint import Reserve
from ascend_llm.runtime.graphs import GraphRunner
from ascend_llm.runtime.runners import EagerRunner, RecordingRunner
from ascend_llm.runtime.steps import Segment
from ascend_llm.runtime.workspace import workspace_bytes

ENGINE, FORWARD = "engine", "forward"  # the names of the two KV caches


@dataclass(frozen=True)
class Traits:
    backend: str
    device: str
    dtype: str
    page_size: int
    kv_bytes_per_token: int  # on one rank
    weight_bytes: int  # likewise
    batch_invariant: bool
    replays: bool
    description: dict[str, Any]  # what speed and rounding depend on

    @property
    def on_host(self) -> bool:
        return self.device == "cpu"

    @property
    def pads(self) -> bool:
        """A recording with the same bits at any size needs no padding, and a device's graph does."""
        return self.replays and not self.batch_invariant


class Executor(Protocol):
    """One call at a time, from any thread."""

    model: ModelConfig
    traits: Traits

    def free_tokens(self) -> int:
        """How many tokens of KV cache the free memory would hold."""

    def spare_tokens(self, step_tokens: int) -> int:
        """The same, less the user's reserve and what a step of that size needs."""

    def open_cache(self, cache: str, pages: int, replay: bool) -> None:
        """Frees any cache of that name first."""

    def sample(self, cache: str, segments: Sequence[Segment], batch: SamplingBatch | None) -> Sampled:
        """Runs a step. `batch` is None if it has no logits."""

    def logits(self, cache: str, segments: Sequence[Segment]) -> Tensor:
        """Runs a step. The result lasts until the next one."""

    def move_kv(self, cache: str, sources: Sequence[int], targets: Sequence[int]) -> None: ...

    def clear_pages(self, cache: str, pages: Sequence[int]) -> None: ...

    def ping(self) -> None:
        """Raises if a worker is lost. It does nothing on the device."""

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(
        self, decoder: Decoder, reserves: Mapping[Backend, Reserve], *, replays: bool, ranks_on_host: int = 1
    ) -> None:
        self.decoder, self.backend, self.model = decoder, decoder.backend, decoder.config
        self.runners: dict[str, EagerRunner] = {}
        self._reserves, self._ranks_on_host = reserves, ranks_on_host
        self._is_mapped = len(decoder.backends) > 1
        description = self.backend.describe()
        if self._is_mapped:
            description["layers"] = [str(layer.backend.device) for layer in decoder.layers]
        self.traits = Traits(
            backend=self.backend.name,
            device=str(self.backend.device),
            dtype=str(description["dtype"]),
            page_size=page_size_of(decoder.layers),
            kv_bytes_per_token=sum(map(self._cache_bytes_per_token, decoder.backends)),
            weight_bytes=weight_bytes(decoder.layout, self.backend.dtype.itemsize).total,
            batch_invariant=all(backend.batch_invariant for backend in decoder.backends),
            replays=replays and not self._is_mapped and self.backend.can_capture,
            description=description,
        )

    def free_tokens(self) -> int:
        return min(self._tokens_in(backend, backend.memory()[0]) for backend in self.decoder.backends)

    def spare_tokens(self, step_tokens: int) -> int:
        return min(
            self._tokens_in(backend, self._spare_bytes(backend, step_tokens))
            for backend in self.decoder.backends
        )

    def open_cache(self, cache: str, pages: int, replay: bool) -> None:
        self.runners.pop(cache, None)
        self.backend.activate()
        kind = EagerRunner
        if replay:
            kind = GraphRunner if self.traits.pads else RecordingRunner
        self.runners[cache] = kind(self.decoder, pages)

    def sample(self, cache: str, segments: Sequence[Segment], batch: SamplingBatch | None) -> Sampled:
        logits = self.logits(cache, segments)
        return Sampled([], [], None, None) if batch is None else self.backend.sample(logits, batch)

    def logits(self, cache: str, segments: Sequence[Segment]) -> Tensor:
        return self._runner(cache).run(segments)

    def move_kv(self, cache: str, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._runner(cache).cache.move(sources, targets)

    def clear_pages(self, cache: str, pages: Sequence[int]) -> None:
        self._runner(cache).cache.clear(pages)

    def ping(self) -> None:
        """There is no worker to lose."""

    def close(self) -> None:
        backends = self.decoder.backends
        self.runners.clear()
        del self.decoder
        if devices := [backend for backend in backends if backend.device.type != "cpu"]:
            gc.collect()
        for backend in devices:
            backend.activate()
            torch.get_device_module(backend.device).empty_cache()  # or other processes could not have it

    def _runner(self, cache: str) -> EagerRunner:
        if cache not in self.runners:  # another thread has closed it
            raise InvalidInputError(CLOSED)
        self.backend.activate()
        return self.runners[cache]

    def _cache_bytes_per_token(self, backend: Backend) -> int:
        specs = [layer.cache_spec for layer in self.decoder.layers if layer.backend is backend]
        return bytes_per_token(specs, backend.dtype.itemsize)

    def _tokens_in(self, backend: Backend, size: int) -> int:
        sharers = self._ranks_on_host if backend.device.type == "cpu" else 1
        return max(0, size) // (sharers * self._cache_bytes_per_token(backend))

    def _spare_bytes(self, backend: Backend, step_tokens: int) -> int:
        reserve = self._reserves[backend]
        if backend.device.type == "cpu":
            return reserve.leaves(backend.memory()[0])
        reserved = workspace_bytes(self.decoder, backend, step_tokens)
        if self.traits.pads:  # graphs keep a pool of their own
            padding = padding_pages(backend.page_size) * backend.page_size
            reserved = 2 * reserved + padding * self.traits.kv_bytes_per_token
        return reserve.leaves(backend.memory()[0] - reserved)
