"""The model and the backend under test."""

import os
from dataclasses import dataclass

import torch

from ascend_llm.backends import select
from ascend_llm.backends.interface import SELF_CHECKS, Backend, SelfCheck
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.compare.run.arithmetic import EXACT, Quantizer
from ascend_llm.compare.run.sharding import Parallelism
from ascend_llm.compare.run.widening import rounds_activations
from ascend_llm.compare.stages import EXPERT_IDS, Architecture
from ascend_llm.errors import InvalidInputError, check_choice, check_integer
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.layerwise import EMBED, Section


@dataclass(frozen=True)
class BackendOptions:
    backend: str = "auto"
    device: str | torch.device | None = None
    dtype: str | torch.dtype = "auto"
    threads: int | None = None
    self_check: SelfCheck = "off"
    manual_finalize: bool = False
    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, select.BACKENDS)
        check_choice("self_check", self.self_check, SELF_CHECKS)
        select.parse_dtype(self.dtype)
        check_integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        if self.threads is not None:
            check_integer("threads", self.threads, 1, 1024)


class ModelUnderTest:
    """Making one reads only config.json. With `rank`, it is that rank's slices and not the whole model."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None,
        layer: int | None,
        options: BackendOptions,
        rank: int | None = None,
    ) -> None:
        self.name, self.revision, self.options = os.fspath(model), revision, options
        self._backend_name, self._device = select.resolve(options.backend, options.device)
        self.parallelism = Parallelism(options.tensor_parallel_size, options.enable_expert_parallel)
        share = Rank(rank or 0, self.parallelism.world_size, self.parallelism.splits_experts)
        self.stored = StoredModel(ModelSource.find(model, revision), Rank() if rank is None else share)
        config = self.stored.config
        config.check_split(share)
        self.layer = None if layer is None else check_integer("layer", layer, 0, config.num_layers - 1)
        self.architecture = Architecture.of(config)
        self.sections = self.architecture.select(self.layer)
        self.is_quantized = self.stored.is_quantized

    def quantizer(self, dtype: torch.dtype) -> Quantizer:
        """How a correct backend of that dtype quantises this model's activations."""
        return Quantizer(dtype, self.parallelism) if rounds_activations(self.stored) else EXACT

    def moe_section(self) -> Section:
        """The layer that a headerless folder stands for."""
        with_experts = [section for section in self.architecture.sections if EXPERT_IDS in section.taps]
        if not with_experts:
            raise InvalidInputError(f"A headerless folder holds an MoE layer, and {self.name} has none.")
        for section in with_experts:
            if section in self.sections:
                return section
        raise InvalidInputError(
            f"Layer {self.layer} has no experts. Choose one that has, like {with_experts[0].layer}."
        )

    def check_files(self, sections: list[Section]) -> None:
        """Fetches and checks the shards of those sections, and no others."""
        self.stored.check(None if EMBED in sections else _layers_of(sections))

    def open_backend(self, sections: list[Section], ranks_on_host: int = 1) -> Backend:
        options, layers = self.options, _layers_of(sections)
        select.open_device(self._device)
        dtype = select.parse_dtype(options.dtype)
        if dtype is None:
            dtype = select.auto_dtype(self._device, self.stored.dtype(layers[0]))
        backend = select.create_backend(
            self._backend_name, self._device, dtype, options.threads, manual_finalize=options.manual_finalize
        )
        self._check_memory(backend, layers, ranks_on_host if self._device.type == "cpu" else 1)
        self.check_files(sections)
        backend.activate()
        backend.choose_kernels(self.stored.operator_shapes(), options.self_check)
        return backend

    def _check_memory(self, backend: Backend, layers: list[int], ranks_on_device: int) -> None:
        sizes = (self.stored.own_bytes(backend.dtype.itemsize, [index], ends=False) for index in layers)
        needed, free = ranks_on_device * max(size.total for size in sizes), backend.memory()[0]
        if needed > free:
            raise InvalidInputError(
                f"One layer takes {needed / 2**30:.1f} GiB in {backend.describe()['dtype']}, and "
                f"{backend.device} has {free / 2**30:.1f} GiB free. Free some, or use a 16-bit dtype."
            )


def _layers_of(sections: list[Section]) -> list[int]:
    return [section.layer for section in sections if section.layer is not None]
