"""Puts a stored model on its devices, in this process."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ascend_llm.backends import select
from ascend_llm.backends.group import ALONE, ProcessGroup
from ascend_llm.backends.interface import SELF_CHECKS, Backend, SelfCheck
from ascend_llm.errors import InvalidInputError, check_choice, check_integer, check_number
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.device_map import assign_layers, check_device_map
from ascend_llm.runtime.executor import LocalExecutor
from ascend_llm.runtime.footprint import Footprint, Reserve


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
    backends = {
        place: select.create_backend(
            *place, dtype, settings.threads, manual_finalize=settings.manual_finalize, state_dtype=state_dtype
        )
        for place in distinct
    }
    main, layer_backends = backends[distinct[0]], [backends[place] for place in places]
    reserves = {}
    for backend in backends.values():
        layers = [index for index, own in enumerate(layer_backends) if own is backend]
        reserves[backend] = _check_memory(stored, settings, backend, layers, backend is main, ranks_on_host)
    stored.check()
    shapes = replace(stored.operator_shapes(), uses_graphs=len(backends) == 1 and not settings.enforce_eager)
    for backend in backends.values():
        backend.choose_kernels(shapes, settings.self_check)
    decoder = Decoder(stored, main, on_layer, group, layer_backends)
    return LocalExecutor(decoder, reserves, replays=not settings.enforce_eager, ranks_on_host=ranks_on_host)


def _check_memory(
    stored: StoredModel,
    settings: LoadSettings,
    backend: Backend,
    layers: list[int],
    ends: bool,
    ranks_on_host: int,
) -> Reserve:
    on_host = backend.device.type == "cpu"
    footprint = Footprint.of(
        stored,
        backend.dtype.itemsize,
        settings.step_tokens,
        on_host=on_host,
        layers=layers,
        ends=ends,
        state_itemsize=backend.state_dtype.itemsize,
    )
    free, total = backend.memory()
    place = str(backend.device)
    if on_host and ranks_on_host > 1:
        free, place = free // ranks_on_host, "This rank's part of the host"
    reserve = footprint.reserve(free, total, settings.gpu_memory_utilization, on_host=on_host)
    tokens = settings.least_cache_tokens
    footprint.check(place, free, reserve if tokens else Reserve(), tokens, on_host=on_host)
    return reserve
