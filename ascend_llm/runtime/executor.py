"""All that the engine asks of a loaded model. `LocalExecutor` does it in this process."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ascend_llm.backends.interface import Backend
from ascend_llm.backends.step import MAX_GRAPH_TOKENS
from ascend_llm.errors import CLOSED, InvalidInputError
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.drafts.drafter import Drafter
from ascend_llm.models.sizes import weight_bytes
from ascend_llm.runtime.cache import CacheBytes, padding_pages, page_size_of
from ascend_llm.runtime.footprint import Footprint, Reserve
from ascend_llm.runtime.graphs import GraphRunner
from ascend_llm.runtime.runners import EagerRunner, RecordingRunner
from ascend_llm.runtime.step_plan import CacheName, StepPlan, StepResult
from ascend_llm.runtime.workspace import workspace_bytes


@dataclass(frozen=True)
class ExecutorTraits:
    backend: str
    device: str
    dtype: str
    page_size: int
    kv_bytes_per_token: int  # on one rank
    weight_bytes: int  # likewise
    batch_invariant: bool
    replays: bool
    description: dict[str, Any]  # what speed and rounding depend on
    state_bytes: int = 0  # of one request's recurrent state, on one rank
    log_row_bytes: int = 0
    is_quantized: bool = False
    has_slow_trees: bool = False
    # Of the trained drafter, if there is one. Its cache counts in `kv_bytes_per_token`.
    draft_method: str = ""
    draft_weight_bytes: int = 0
    draft_has_states: bool = False

    @property
    def cache_bytes(self) -> CacheBytes:
        return CacheBytes(self.kv_bytes_per_token, self.state_bytes, self.log_row_bytes)

    @property
    def on_host(self) -> bool:
        return self.device == "cpu"

    @property
    def uses_graphs(self) -> bool:
        """A recording with the same bits at any size needs no padding, and a device's graph does."""
        return self.replays and not self.batch_invariant


class Executor(Protocol):
    """One call at a time, from any thread."""

    model: ModelConfig
    traits: ExecutorTraits

    def cache_room(self, step: Sequence[int] | None) -> int:
        """How many bytes of one rank's cache the memory would hold. Given the largest step's tokens and rows
        of logits, this is after setting aside what that needs, and the user's reserve."""

    def open_cache(self, cache: CacheName, pages: int, replay: bool, states: int, log_rows: int) -> None:
        """Frees any cache of that name first."""

    def submit(self, plan: StepPlan) -> StepResult:
        """Starts a step."""

    def ping(self) -> None:
        """Raises if a worker is lost. It does nothing on the device."""

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(
        self,
        decoder: Decoder,
        reserves: Mapping[Backend, Reserve],
        *,
        replays: bool,
        ranks_on_host: int = 1,
        drafter: tuple[Drafter, Footprint] | None = None,
    ) -> None:
        self.drafter = drafter[0] if drafter else None
        self._draft_size = drafter[1] if drafter else Footprint(0, CacheBytes(0), 0)
        self.decoder, self.backend, self.model = decoder, decoder.backend, decoder.config
        self.runners: dict[CacheName, EagerRunner] = {}
        self._reserves, self._ranks_on_host = reserves, ranks_on_host
        is_mapped = len(decoder.backends) > 1
        description = self.backend.describe()
        if is_mapped:
            description["layers"] = [str(layer.backend.device) for layer in decoder.layers]
        kept = CacheBytes(*map(sum, zip(*map(self._cache_bytes, decoder.backends), strict=True)))
        self.traits = ExecutorTraits(
            backend=self.backend.name,
            is_quantized=decoder.is_quantized,
            device=str(self.backend.device),
            dtype=str(description["dtype"]),
            page_size=page_size_of(decoder.layers),
            kv_bytes_per_token=kept.token,
            weight_bytes=weight_bytes(decoder.layout, self.backend.dtype.itemsize).total,
            batch_invariant=all(backend.batch_invariant for backend in decoder.backends),
            replays=replays and not is_mapped and self.backend.can_capture,
            description=description,
            state_bytes=kept.state,
            log_row_bytes=kept.log_row,
            has_slow_trees=any(backend.has_slow_trees for backend in decoder.backends),
            draft_method=self.drafter.method if self.drafter else "",
            draft_weight_bytes=self._draft_size.weights,
            draft_has_states=bool(self.drafter and self.drafter.config.has_states),
        )

    def cache_room(self, step: Sequence[int] | None) -> int:
        return min(self._cache_room_on(backend, step) for backend in self.decoder.backends)

    def open_cache(self, cache: CacheName, pages: int, replay: bool, states: int, log_rows: int) -> None:
        self.runners.pop(cache, None)
        self.backend.activate()
        kind = EagerRunner
        if replay:
            kind = GraphRunner if self.traits.uses_graphs else RecordingRunner
        self.runners[cache] = kind(
            self.decoder, pages, states, log_rows, self.drafter if cache == "engine" else None
        )

    def submit(self, plan: StepPlan) -> StepResult:
        runner = self.runners.get(plan.cache)
        if runner is None:  # another thread has closed it
            raise InvalidInputError(CLOSED)
        return runner.draft(plan) if plan.passes else runner.submit(plan)

    def ping(self) -> None:
        """There is no worker to lose."""

    def close(self) -> None:
        backends = self.decoder.backends
        self.runners.clear()
        del self.decoder, self.drafter
        if devices := [backend for backend in backends if backend.device.type != "cpu"]:
            gc.collect()
        for backend in devices:
            backend.activate()
            torch.get_device_module(backend.device).empty_cache()  # or other processes could not have it

    def _cache_bytes(self, backend: Backend) -> CacheBytes:
        specs = [layer.cache_spec for layer in self.decoder.layers if layer.backend is backend]
        own = CacheBytes.of(specs, backend.dtype.itemsize, backend.state_dtype.itemsize)
        return own._replace(token=own.token + self._draft_size.cache.token)

    def _cache_room_on(self, backend: Backend, step: Sequence[int] | None) -> int:
        on_host, workspace = backend.device.type == "cpu", 0
        if step and not on_host:
            workspace = workspace_bytes(self.decoder, backend, *step)
            if self.traits.uses_graphs:  # graphs keep a memory pool of their own, their logits and some pages
                graph_tokens = min(*step, MAX_GRAPH_TOKENS)
                workspace += workspace_bytes(self.decoder, backend, graph_tokens, graph_tokens)
                workspace += MAX_GRAPH_TOKENS * self.model.vocab_size * 4
                padding_tokens = padding_pages(backend.page_size) * backend.page_size
                workspace += padding_tokens * self.traits.kv_bytes_per_token
        workspace += self._draft_size.workspace if step else 0
        reserve = self._reserves[backend] if step else Reserve()
        room = max(0, reserve.leaves(backend.memory()[0] - workspace))
        sharers = self._ranks_on_host if on_host else 1
        # With a device map, this backend holds a share of the pages and another of the states.
        pairs = zip(self._cache_bytes(backend), self.traits.cache_bytes, strict=True)
        return min(room * whole // (sharers * own) for own, whole in pairs if own)
