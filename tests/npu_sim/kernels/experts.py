"""The grouped matrix product, in the form that a mixture of experts uses."""

from __future__ import annotations

import torch
from npu_sim import host, runtime
from npu_sim.kernels.base import (
    FLOATS,
    Compute,
    Refusal,
    kernel,
    poison,
    require,
    require_dtype,
    require_rank,
    require_shape,
)
from torch import Tensor


@kernel(on_310p=True)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    group_list: Tensor | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: int | None,
) -> Compute:
    require(group_type in (-1, 0, 2), f"group_type must be -1, 0 or 2, not {group_type}")
    if group_type != 0 or len(x) != 1 or len(weight) != 1 or x[0].dtype == torch.int8:
        raise NotImplementedError(
            "The simulated NPU models one float x, one stacked weight and group_type=0."
        )
    rows, stacked, biases = x[0], weight[0], bias[0] if bias else None
    require(split_item in (2, 3), f"one x and one weight need split_item 2 or 3, not {split_item}")
    require_dtype((torch.float16,) if runtime.IS_310P else FLOATS, x=rows)
    require_dtype((rows.dtype,), weight=stacked)
    require_dtype((torch.float16 if rows.dtype == torch.float16 else torch.float32,), bias=biases)
    require_rank((2,), x=rows)
    require_rank((3,), weight=stacked)
    groups, depth, width = stacked.shape
    require(rows.shape[1] == depth, f"x is {rows.shape[1]} wide but weight is [experts, {depth}, {width}]")
    require(groups <= 1024, f"there may be 1024 groups at most, not {groups}")
    require(rows.is_contiguous() or rows.stride(1) == 1, "x must not be transposed")
    transposed = not stacked.is_contiguous() and stacked.mT.is_contiguous()
    require(max(depth, depth if transposed else width) < 65536, "the inner axes must be shorter than 65536")
    require(not runtime.IS_310P or width % 16 == 0, f"the output width must be a multiple of 16, not {width}")
    require_shape((groups, width), bias=biases)
    if group_list is None:
        raise Refusal("group_type=0 needs a group_list")
    require(group_list_type in (None, 0, 1), "float inputs need group_list_type 0 or 1")
    require_dtype((torch.int64,), group_list=group_list)
    require_shape((groups,), group_list=group_list)
    require(group_list_type != 1 or groups > 1, "a list of counts must not have length 1")

    def compute() -> list[Tensor]:
        out = poison((len(rows), width), rows.dtype)  # rows that belong to no group stay so
        start = 0
        for group, entry in enumerate(group_list.tolist()):
            end = start + entry if group_list_type == 1 else entry
            require(start <= end <= len(rows), f"group {group} covers rows [{start}, {end}) of {len(rows)}")
            if end > start:
                product = host.matmul(rows[start:end], stacked[group])
                out[start:end] = product if biases is None else product + biases[group]
            start = end
        return [out]

    return compute
