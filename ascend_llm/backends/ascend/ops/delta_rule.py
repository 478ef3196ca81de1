"""The vendor's two operators for the gated delta rule. Both take all but the decays in bfloat16."""

from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.interface import DeltaTokens
from ascend_llm.backends.torch_ops.delta_rule import Taken


def take_one(states: Tensor, tokens: DeltaTokens) -> Taken:
    """Overwrites the states, which are bfloat16."""
    query, key, value, options = _arguments(tokens)
    slots = _counting(len(states), states.device)
    out = torch_npu.npu_recurrent_gated_delta_rule(
        query, key, value, states, ssm_state_indices=slots, **options
    )
    return Taken(out.view(tokens.value.shape), None, states)


def take_many(states: Tensor, tokens: DeltaTokens) -> Taken:
    """A float32 state is rounded as it enters, which happens once in a step and not once for each token."""
    query, key, value, options = _arguments(tokens)
    narrow = states.to(torch.bfloat16)
    out, states = torch_npu.npu_chunk_gated_delta_rule(query, key, value, initial_state=narrow, **options)
    return Taken(out.view(tokens.value.shape), None, states)


def _arguments(tokens: DeltaTokens) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    runs, length = tokens.key.shape[:2]
    query, key, value, beta, log_decay = (part.flatten(0, 1).contiguous() for part in tokens)
    lengths = torch.full((runs,), length, dtype=torch.int32, device=key.device)
    options = {"beta": beta, "g": log_decay, "scale": key.shape[-1] ** -0.5, "actual_seq_lengths": lengths}
    return query, key, value, options


@cache
def _counting(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu").to(device)
