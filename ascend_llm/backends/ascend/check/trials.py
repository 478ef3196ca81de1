"""The self-check's child: tries each operator's kernels on the device until one agrees with the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend import device
from ascend_llm.backends.ascend.backend import AscendBackend
from ascend_llm.backends.ascend.check.delta_probes import DeltaProbes
from ascend_llm.backends.ascend.check.grouped_probes import GroupedProbes
from ascend_llm.backends.ascend.check.latent_probes import LatentProbes
from ascend_llm.backends.ascend.check.probes import disagreement
from ascend_llm.backends.ascend.environment import describe_error
from ascend_llm.backends.ascend.kernels import FULL_MASK, UPDATE_DURING_REPLAY, Choices
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.backends.shapes import OperatorShapes


class AllProbes(DeltaProbes, LatentProbes, GroupedProbes):
    """A method for each operator."""


class Trial:
    """One operator's probe, and the right answer from the CPU."""

    def __init__(self, backend: AscendBackend, shapes: OperatorShapes, operator: str) -> None:
        self._backend, self._shapes, self._operator = backend, shapes, operator
        reference = ReferenceBackend(torch.float32)
        reference.page_size = backend.page_size
        self._expected: list[Tensor] = AllProbes(reference, shapes, backend.dtype).run(operator)

    def problem(self, kernel: str, attention: str = FULL_MASK) -> str | None:
        """Every other operator is plain meanwhile, so that the blame is this kernel's. Only a graph's update
        needs another: a form of `attention` that has passed."""
        if kernel.startswith("npu_") and not hasattr(torch_npu, kernel.split()[0]):
            return "is missing from this torch_npu"
        backend = self._backend
        backend.kernels = Choices({self._operator: kernel})
        probes = AllProbes(backend, self._shapes, backend.dtype)
        # The other order needs no trial here: each graph's first replay is made in it, and is checked.
        if kernel == UPDATE_DURING_REPLAY:
            backend.kernels[_attention_of(self._shapes)], probes.captures = attention, True
        return disagreement(probes.run(self._operator), self._expected, backend.dtype)


def serve(job: dict[str, Any]) -> Iterator[str | None]:
    """Yields once when the device is open, and then each trial's problem, or None for a pass."""
    torch.set_num_threads(min(4, torch.get_num_threads()))  # every rank of the host checks at once
    device.open_npu(job["index"])
    shapes, place = OperatorShapes(**job["shapes"]), torch.device("npu", job["index"])
    backend = AscendBackend(getattr(torch, job["dtype"]), place, getattr(torch, shapes.state_dtype))
    yield None

    passed = Choices(job["passed"])
    for operator, candidates in job["candidates"].items():
        trial = Trial(backend, shapes, operator)
        for kernel in candidates:
            try:
                problem = trial.problem(kernel, passed[_attention_of(shapes)])
            except Exception as error:
                problem = f"raised {describe_error(error)}"
                if not _still_works(backend.device):
                    raise  # later trials need a fresh process
            yield problem
            if problem is None:
                passed[operator] = kernel
                break


def _attention_of(shapes: OperatorShapes) -> str:
    return "latent_attention" if shapes.latent_size else "causal_attention"


def _still_works(place: torch.device) -> bool:
    try:
        return torch.ones(2, device=place).add(1).tolist() == [2, 2]
    except RuntimeError:
        return False
