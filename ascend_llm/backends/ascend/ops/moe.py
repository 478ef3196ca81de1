"""The stages of a mixture of experts."""

from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend.kernels import BY_COUNTS, PLAIN
from ascend_llm.backends.shapes import SigmoidRouting
from ascend_llm.backends.torch_ops import moe as plain

OLD_ROUTING_LIMIT = 1 << 24  # numbers in the input of npu_moe_init_routing
GATING_LIMIT_ON_310P = 1024  # with more tokens it is reported to give invalid weights, and no error


def gating(logits: Tensor, top_k: int, renormalize: bool, kernel: str) -> tuple[Tensor, Tensor]:
    overflows = len(logits) > GATING_LIMIT_ON_310P and "310P" in torch_npu.npu.get_device_name(logits.device)
    if kernel == PLAIN or overflows:
        return plain.gating(logits, top_k, renormalize)
    if kernel == "npu_moe_gating_top_k_softmax_v2":
        weights, expert_ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(
            logits, k=top_k, renorm=int(renormalize)
        )
        return weights, expert_ids
    weights, expert_ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, None, top_k)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, expert_ids


def sigmoid_gating(
    logits: Tensor, bias: Tensor, top_k: int, routing: SigmoidRouting
) -> tuple[Tensor, Tensor]:
    """It always renormalises. The weights are float32."""
    weights, expert_ids, _ = torch_npu.npu_moe_gating_top_k(
        logits.float(),
        top_k,
        bias=bias,
        k_group=routing.top_groups,
        group_count=routing.groups,
        group_select_mode=1,
        norm_type=1,
        routed_scaling_factor=routing.scale,
        eps=1e-20,
    )
    return weights, expert_ids


def init_routing(
    x: Tensor, expert_ids: Tensor, experts: int, own: range | None, kernel: str
) -> tuple[Tensor, Tensor, Tensor]:
    if kernel == "npu_moe_init_routing_v2":
        rows, row_index, counts, _ = init_routing_v2(x, expert_ids, experts, own)
        # A 310P runs an older kernel, which returns int32 running sums whatever is asked for.
        return rows, row_index, _counts(counts) if counts.dtype == torch.int32 else counts
    if kernel == PLAIN or x.numel() >= OLD_ROUTING_LIMIT:
        return plain.init_routing(x, expert_ids, experts, own)
    # This one numbers (token, slot) slot-major, both in what it takes and in what it returns.
    tokens, top_k = expert_ids.shape
    numbering = torch.arange(tokens * top_k, dtype=torch.int32, device=x.device).view(top_k, tokens)
    rows, row_index, sorted_ids = torch_npu.npu_moe_init_routing(
        x, numbering.T.contiguous(), expert_ids, tokens
    )
    ends = torch_npu.npu_moe_compute_expert_tokens(sorted_ids, experts)
    return rows, row_index.view(top_k, tokens).T.flatten(), _counts(ends)


def init_routing_v2(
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


def _counts(running_sums: Tensor) -> Tensor:
    ends = running_sums.long()
    return ends - torch.cat([ends.new_zeros(1), ends[:-1]])


def expert_of_each_row(rows: int, counts: Tensor) -> Tensor:
    """Without reading `counts` on the host. Rows that belong to no expert get `len(counts)`."""
    return (torch.arange(rows, device=counts.device)[:, None] >= counts.cumsum(0)).sum(1)


def grouped_matmul(x: Tensor, stack: Tensor, counts: Tensor, kernel: str, **scales: Any) -> Tensor:
    """stack: [experts, in, out]. Only the vendor's kernels take `scales`."""
    if kernel == PLAIN:
        return plain.grouped_matmul(x, stack, counts)
    by_counts = kernel == BY_COUNTS and len(counts) > 1  # a list of one count is not allowed
    out: Tensor = torch_npu.npu_grouped_matmul(
        [x],
        [stack],
        group_list=counts if by_counts else counts.cumsum(0),
        group_list_type=int(by_counts),
        split_item=2,
        group_type=0,
        **scales,
    )[0]
    return out


def finalize(
    rows: Tensor,
    row_index: Tensor,
    weights: Tensor,
    expert_ids: Tensor | None,
    own: range | None,
    kernel: str,
) -> Tensor:
    if kernel == PLAIN:
        if expert_ids is not None:  # the fault may be in the index that routing returned
            row_index = plain.forward_permutation(expert_ids, own)[1]
        return plain.finalize(rows, row_index, weights, own=own)
    out: Tensor
    if kernel == "npu_moe_finalize_routing":
        # Mode 2 reads the index token-major. The default, 0, would read it slot-major.
        out = torch_npu.npu_moe_finalize_routing(rows, None, None, None, weights, row_index, None, 2)
        return out
    if own is not None:  # it never loads a row whose weight is 0, but does not check for -1
        row_index, weights = row_index.clamp(min=0), weights * (row_index >= 0).view_as(weights)
    out = torch_npu.npu_moe_token_unpermute(rows, row_index, weights)
    return out
