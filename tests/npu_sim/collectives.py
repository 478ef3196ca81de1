"""Stands in for HCCL behind torch.distributed's functions: gloo moves the host memory under `npu` tensors.

Unlike the operators, this does not pass through the wheel's own code.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from npu_sim import faults, graphs, host
from torch import Tensor, distributed

DOCUMENTED_TYPES = (torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16, torch.float32)


def install() -> None:
    initialise, libraries = distributed.init_process_group, list[str]()

    def init_process_group(backend: str, **options: Any) -> None:
        libraries.append(backend)
        initialise("gloo" if backend == "hccl" else backend, **options)

    def on_device(collective: Callable[..., Any]) -> Callable[..., Any]:
        def run(*tensors: Tensor, group: Any = None, **options: Any) -> Any:
            is_hccl = group is None and libraries == ["hccl"]
            if is_hccl == tensors[0].is_cpu:
                raise RuntimeError(f"No backend type associated with device type {tensors[0].device.type}")
            if not is_hccl:
                return collective(*tensors, group=group, **options)
            for tensor in tensors:
                if tensor.dtype not in DOCUMENTED_TYPES or not tensor.is_contiguous() or not tensor.numel():
                    raise RuntimeError(f"simulated HCCL: cannot send {tensor.dtype} {list(tensor.shape)}")
            if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV" and _vector_cores_hang():
                threading.Event().wait()
            values = [host.view(tensor) for tensor in tensors]
            return graphs.submit(lambda: collective(*values, **options))

        return run

    distributed.init_process_group = init_process_group
    distributed.all_reduce = on_device(distributed.all_reduce)
    distributed.all_gather_into_tensor = on_device(_with_planted_fault(distributed.all_gather_into_tensor))


def _vector_cores_hang() -> bool:
    beside_attention = "aiv_hangs_beside_attention" in faults.active and graphs.has_captured_attention()
    return beside_attention or "aiv_hangs" in faults.active


def _with_planted_fault(all_gather: Callable[..., Any]) -> Callable[..., None]:
    def gather(parts: Tensor, own: Tensor, **options: Any) -> None:
        all_gather(parts, own, **options)
        if "all_gather_wrong" in faults.active:
            parts.copy_(parts.roll(len(own), 0))  # each part lies in the next rank's place

    return gather
