"""The vendor's routing and grouped matmul, as float and int8 experts both call them."""

from typing import Any

import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend import kernels as forms


def vendor_routing(
    x: Tensor, expert_ids: Tensor, experts: int, own: range | None, *, quantize: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows, the row of each (token, slot), the counts and, if quantised, the rows' scales."""
    routed: tuple[Tensor, Tensor, Tensor, Tensor] = torch_npu.npu_moe_init_routing_v2(
        x,
        expert_ids,
        active_num=expert_ids.numel(),
        expert_num=experts,
        # Always given: the default is frozen at the process's first call.
        active_expert_range=[own.start, own.stop] if own else [0, experts],
        expert_tokens_num_flag=True,
        expert_tokens_num_type=1,
        row_idx_type=0,
        quant_mode=1 if quantize else -1,  # always given: torch-npu 2.7.1 quantises by default
    )
    return routed


def vendor_grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor, form: str, **scales: Any) -> Tensor:
    by_counts = form == forms.BY_COUNTS and len(counts) > 1  # a list of one count is not allowed
    out: Tensor = torch_npu.npu_grouped_matmul(
        [x],
        [weight],
        group_list=counts if by_counts else counts.cumsum(0),
        group_list_type=int(by_counts),
        split_item=2,
        group_type=0,
        **scales,
    )[0]
    return out
