"""Stands in for HCCL behind torch.distributed's functions: gloo sums the host memory under `npu` tensors.

Unlike the operators, this does not pass through the wheel's own code.
"""

from __future__ import annotations

import os
import threading
from typing import Any

import torch
from npu_sim import faults, graphs, host
from torch import Tensor, distributed

DOCUMENTED_TYPES = (torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16, torch.float32)


def install() -> None:
    initialise, all_reduce = distributed.init_process_group, distributed.all_reduce
    libraries: list[str] = []

    def init_process_group(backend: str, **options: Any) -> None:
        libraries.append(backend)
        initialise("gloo" if backend == "hccl" else backend, **options)

    def reduce_on_device(tensor: Tensor, group: Any = None, **options: Any) -> Any:
        is_hccl = group is None and libraries == ["hccl"]
        if is_hccl == tensor.is_cpu:
            raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
        if not is_hccl:
            return all_reduce(tensor, group=group, **options)
        if tensor.dtype not in DOCUMENTED_TYPES or not tensor.is_contiguous() or not tensor.numel():
            raise RuntimeError(f"simulated HCCL: cannot reduce this {tensor.dtype} {list(tensor.shape)}")
        if "aiv_hangs" in faults.active and os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV":
            threading.Event().wait()
        values = host.view(tensor)
        return graphs.submit(lambda: all_reduce(values, **options))

    distributed.init_process_group, distributed.all_reduce = init_process_group, reduce_on_device
