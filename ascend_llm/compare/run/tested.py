"""The model and the backend under test."""

import os
from dataclasses import dataclass

import torch

from ascend_llm.backends import select
from ascend_llm.backends.interface import SELF_CHECKS, Backend, SelfCheck
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.compare.run.split import Split
from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EMBED, Part, Sizes, parts_of
from ascend_llm.errors import InvalidInputError, check_choice, check_integer
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel


@dataclass(frozen=True)
class BackendChoice:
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


def describe_split(ranks: int, splits_experts: bool) -> str:
    return f", {ranks} ranks, {'expert' if splits_experts else 'tensor'} parallel" if ranks > 1 else ""


class Subject:
    """Making one reads only config.json. With `rank`, it is that rank's slices and not the whole model."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None,
        layer: int | None,
        choice: BackendChoice,
        rank: int | None = None,
    ) -> None:
        self.choice, self.revision = choice, revision
        self._backend_name, self._device = select.resolve(choice.backend, choice.device)
        share = Rank(rank or 0, choice.tensor_parallel_size, choice.enable_expert_parallel)
        self.stored = StoredModel(ModelSource.find(model, revision), Rank() if rank is None else share)
        self.stored.config.check_split(share)
        self.name, self.sizes = os.fspath(model), Sizes.of(self.stored.config)
        self.layer = None if layer is None else check_integer("layer", layer, 0, self.sizes.num_layers - 1)

    @property
    def parts(self) -> list[Part]:
        return parts_of(self.sizes, self.layer)

    @property
    def is_quantized(self) -> bool:
        return self.stored.description is not None

    def quantizer(self, dtype: torch.dtype) -> Quantizer:
        """How a sound backend of that dtype quantises this model's activations."""
        if not self.is_quantized:
            return Quantizer()
        return Quantizer(dtype, self.choice.tensor_parallel_size, self.choice.enable_expert_parallel)

    def moe_layer(self) -> int:
        """The layer that a headerless folder stands for."""
        layers = self.sizes.moe_layers
        if not layers:
            raise InvalidInputError(f"A headerless folder holds an MoE layer, and {self.name} has none.")
        if self.layer is not None and self.layer not in layers:
            raise InvalidInputError(
                f"Layer {self.layer} has no experts. Choose one that has, like {layers[0]}."
            )
        return layers[0] if self.layer is None else self.layer

    def split(self, workload: Workload) -> Split:
        return Split(
            self.sizes, workload, self.choice.tensor_parallel_size, self.choice.enable_expert_parallel
        )

    def check_files(self, parts: list[Part]) -> None:
        self.stored.check(
            None if EMBED in parts else [part.layer for part in parts if part.layer is not None]
        )

    def open_backend(self, parts: list[Part], ranks_on_host: int = 1) -> Backend:
        """Also fetches and checks the shards of those parts, and no others."""
        choice, layers = self.choice, [part.layer for part in parts if part.layer is not None]
        select.open_device(self._device)
        dtype = select.parse_dtype(choice.dtype) or select.auto_dtype(
            self._device, self.stored.dtype(layers[0])
        )
        backend = select.create_backend(
            self._backend_name, self._device, dtype, choice.threads, manual_finalize=choice.manual_finalize
        )
        if choice.threads:  # most of the work is the reference's, in torch
            torch.set_num_threads(choice.threads)
        self._check_memory(backend, layers, ranks_on_host if self._device.type == "cpu" else 1)
        self.check_files(parts)
        backend.activate()
        backend.fit(self.stored.operator_shapes(), choice.self_check)
        return backend

    def _check_memory(self, backend: Backend, layers: list[int], sharers: int) -> None:
        sizes = (self.stored.own_bytes(backend.dtype.itemsize, [index], ends=False) for index in layers)
        needed = sharers * max(size.total for size in sizes)
        if needed > (free := backend.memory()[0]):
            raise InvalidInputError(
                f"One layer takes {needed / 2**30:.1f} GiB in {backend.describe()['dtype']}, and "
                f"{backend.device} has {free / 2**30:.1f} GiB free. Free some, or use a 16-bit dtype."
            )
