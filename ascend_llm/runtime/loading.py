"""Puts a stored model on its devices, in this process."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ascend_llm.backends import select
from ascend_llm.backends.group import ALONE, ProcessGroup
from ascend_llm.backends.interface import SELF_CHECKS, Backend, SelfCheck
from ascend_llm.errors import CheckpointError, InvalidInputError, check_choice, check_integer, check_number
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.drafts.drafter import Drafter, DraftModel, StoredHead
from ascend_llm.models.drafts.mtp import StoredMtp
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.device_map import assign_layers, check_device_map
from ascend_llm.runtime.drafts.config import SpeculativeConfig
from ascend_llm.runtime.executor import LocalExecutor
from ascend_llm.runtime.footprint import Footprint, Reserve

logger = logging.getLogger(__name__)

# An optional drafter must leave this much of what the context needs, because that is an estimate.
SPARE_CACHE = 1.25


@dataclass(frozen=True)
class LoadSettings:
    """Plain values, so that they can be sent to workers. `LLM` describes them."""

    backend: str
    device: str | None
    device_map: dict[str, int] | None
    dtype: str
    threads: int | None
    self_check: SelfCheck
    manual_finalize: bool
    enforce_eager: bool
    gpu_memory_utilization: float | None
    step_tokens: int = 1
    least_cache_tokens: int = 0  # 0 if the user has set the cache's size
    mamba_ssm_cache_dtype: str = "auto"
    speculative: SpeculativeConfig | None = None
    # An optional drafter is loaded only if the cache still holds this context.
    context: int = 1
    cache_bytes: int | None = None  # if the user has set it

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, select.BACKENDS)
        check_choice("self_check", self.self_check, SELF_CHECKS)
        select.parse_dtype(self.dtype)
        select.parse_state_dtype(self.mamba_ssm_cache_dtype)
        if self.threads is not None:
            object.__setattr__(self, "threads", check_integer("threads", self.threads, 1, 1024))
        if self.gpu_memory_utilization is not None:
            share = check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
            object.__setattr__(self, "gpu_memory_utilization", share)
        if self.device_map is not None:
            check_device_map(self.device_map)
            if self.speculative:
                raise InvalidInputError("Give speculative_config or device_map, not both.")
            if self.device is not None:
                raise InvalidInputError("Give device or device_map, not both.")

    def places(self, layers: int) -> list[tuple[str, torch.device]]:
        """Each layer's backend and device."""
        if self.device_map is None:
            return [select.resolve(self.backend, self.device)] * layers
        backend = "reference" if self.backend == "reference" else "auto"
        found = {name: select.resolve(backend, name) for name, share in self.device_map.items() if share}
        if self.backend not in ("auto", *(name for name, _ in found.values())):
            raise InvalidInputError(
                f'No device in device_map has the {self.backend} backend. Use backend="auto".'
            )
        return [found[name] for name in assign_layers(self.device_map, layers)]


def load(
    stored: StoredModel,
    settings: LoadSettings,
    on_layer: Callable[[], object],
    group: ProcessGroup = ALONE,
    ranks_on_host: int = 1,
) -> LocalExecutor:
    """All that can be refused is refused before any weights are read."""
    places = settings.places(stored.config.num_layers)
    # The embedding, the head and the sampler go to the first accelerator.
    distinct = sorted(dict.fromkeys(places), key=lambda place: place[1].type == "cpu")
    for _, device in distinct:
        select.open_device(device)
    stored.check_index()
    dtype = select.parse_dtype(settings.dtype) or select.auto_dtype(distinct[0][1], stored.dtype())
    state_dtype = select.parse_state_dtype(settings.mamba_ssm_cache_dtype)

    def create(place: tuple[str, torch.device]) -> Backend:
        return select.create_backend(
            *place, dtype, settings.threads, manual_finalize=settings.manual_finalize, state_dtype=state_dtype
        )

    backends = {place: create(place) for place in distinct}
    main, layer_backends = backends[distinct[0]], [backends[place] for place in places]
    memories = {}
    for backend in backends.values():
        layers = [index for index, own in enumerate(layer_backends) if own is backend]
        memories[backend] = _Memory(stored, settings, backend, layers, backend is main, ranks_on_host)
        memories[backend].check()
    draft = _checked_drafter(stored, settings, memories[main])
    stored.check()
    uses_graphs = len(backends) == 1 and not settings.enforce_eager
    shapes = replace(stored.operator_shapes(), uses_graphs=uses_graphs)
    for backend in backends.values():
        backend.choose_kernels(shapes, settings.self_check)
    draft_backend = main
    if draft and main.device.type != "cpu":  # a device's kernels are chosen for one model's sizes
        draft_backend = create(distinct[0])
        draft_backend.choose_kernels(
            replace(draft.operator_shapes(), uses_graphs=uses_graphs), settings.self_check
        )
    decoder = Decoder(stored, main, on_layer, group, layer_backends)
    return LocalExecutor(
        decoder,
        {backend: memory.reserve for backend, memory in memories.items()},
        replays=not settings.enforce_eager,
        ranks_on_host=ranks_on_host,
        drafter=(_load_drafter(draft, draft_backend, decoder), memories[main].of_drafter(draft))
        if draft
        else None,
    )


class _Memory:
    """One device's, before anything is loaded."""

    def __init__(
        self,
        stored: StoredModel,
        settings: LoadSettings,
        backend: Backend,
        layers: list[int],
        ends: bool,
        ranks_on_host: int,
    ) -> None:
        self._settings, self._on_host = settings, backend.device.type == "cpu"
        self._itemsize, self._state_itemsize = backend.dtype.itemsize, backend.state_dtype.itemsize
        self._footprint = Footprint.of(
            stored,
            self._itemsize,
            settings.step_tokens,
            on_host=self._on_host,
            layers=layers,
            ends=ends,
            state_itemsize=self._state_itemsize,
        )
        (self._free, total), self._place = backend.memory(), str(backend.device)
        if self._on_host and ranks_on_host > 1:
            self._free, self._place = self._free // ranks_on_host, "This rank's part of the host"
        share = settings.gpu_memory_utilization
        self.reserve = self._footprint.reserve(self._free, total, share, on_host=self._on_host)

    def of_drafter(self, draft: StoredModel) -> Footprint:
        return Footprint.of_drafter(
            draft, self._itemsize, on_host=self._on_host, state_itemsize=self._state_itemsize
        )

    def check(self, draft: StoredModel | None = None) -> None:
        footprint = self._footprint + self.of_drafter(draft) if draft else self._footprint
        tokens = self._settings.least_cache_tokens
        reserve = self.reserve if tokens else Reserve()
        footprint.check(self._place, self._free, reserve, tokens, on_host=self._on_host)

    def has_room_for(self, draft: StoredModel) -> bool:
        """Without shortening the context."""
        footprint, given = self._footprint + self.of_drafter(draft), self._settings.cache_bytes
        left = footprint.cache_bytes(self._free, self.reserve)
        return left >= (given or 0) and (given or left) >= SPARE_CACHE * footprint.least_cache(
            self._settings.context
        )


def _checked_drafter(stored: StoredModel, settings: LoadSettings, memory: _Memory) -> StoredModel | None:
    if settings.speculative is None:
        return None
    if not settings.speculative.is_optional:
        draft = settings.speculative.find(stored)
        memory.check(draft)
        draft.check()
        return draft
    if stored.random_weights or not stored.family.names.mtp or not (head := StoredMtp(stored)).is_present():
        return None
    if not memory.has_room_for(head):
        logger.info(
            "The MTP head is not used, because the context needs its room. Lower max_model_len, "
            'or give speculative_config={"method": "mtp"}.'
        )
        return None
    try:
        head.check()
    except CheckpointError as error:
        logger.info("The MTP head is not used: %s", error)
        return None
    return head


def _load_drafter(stored: StoredModel, backend: Backend, target: Decoder) -> Drafter:
    group = target.group if stored.rank.world_size > 1 else ALONE
    if isinstance(stored, StoredHead):
        return stored.load_head(backend, group, target)
    return DraftModel(stored, backend, group)
