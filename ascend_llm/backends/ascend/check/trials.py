"""The self-check's child: tries each operator's forms on the device until one agrees with the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch_npu

from ascend_llm.backends.ascend import device
from ascend_llm.backends.ascend import kernels as forms
from ascend_llm.backends.ascend.backend import AscendBackend
from ascend_llm.backends.ascend.check.int8_probes import Int8Probes
from ascend_llm.backends.ascend.check.probes import disagreement
from ascend_llm.backends.ascend.environment import describe_error
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.backends.shapes import OperatorShapes


def serve(job: dict[str, Any]) -> Iterator[str | None]:
    """Yields once when the device is open, and then each trial's problem, or None for a pass."""
    torch.set_num_threads(min(4, torch.get_num_threads()))  # every rank of the host checks at once
    device.open_npu(job["index"])
    dtype, shapes = getattr(torch, job["dtype"]), OperatorShapes(**job["shapes"])
    backend, reference = (
        AscendBackend(dtype, torch.device("npu", job["index"])),
        ReferenceBackend(torch.float32),
    )
    reference.page_size = backend.page_size
    yield None

    for operator, candidates in job["candidates"].items():
        expected = Int8Probes(reference, shapes, dtype).run(operator)
        for form in candidates:
            backend.forms = dict.fromkeys(forms.VENDOR_FORMS, forms.PLAIN) | {operator: form}
            if form.startswith("npu_") and not hasattr(torch_npu, form.split()[0]):
                yield "is missing from this torch_npu"
                continue
            try:
                problem = disagreement(Int8Probes(backend, shapes, dtype).run(operator), expected, dtype)
            except Exception as error:
                problem = f"raised {describe_error(error)}"
                if not _still_works(backend.device):
                    raise  # later trials need a fresh process
            yield problem
            if problem is None:
                break


def _still_works(place: torch.device) -> bool:
    try:
        return torch.ones(2, device=place).add(1).tolist() == [2, 2]
    except RuntimeError:
        return False
