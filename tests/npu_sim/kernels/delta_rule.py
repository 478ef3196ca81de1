"""The gated delta rule. Both operators compute in float32 here, and round only what they store."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from npu_sim import faults
from npu_sim.kernels.base import (
    Compute,
    kernel,
    require,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)
from torch import Tensor


class _Tokens:
    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor | None, scale: float
    ) -> None:
        require(beta is not None and scale is not None, "beta and scale are required")
        require_dtype((torch.bfloat16,), query=query, key=key, value=value, beta=beta)
        require_dtype((torch.float32,), g=g)
        require_rank((3,), query=query, value=value)
        require_shape((len(value), *query.shape[1:]), query=query, key=key)
        require_shape(value.shape[:2], beta=beta, g=g)
        require(value.shape[1] % key.shape[1] == 0, "the value heads must be a multiple of the key heads")
        self.query, self.key, self.value, self.beta, self.g, self.scale = query, key, value, beta, g, scale

    def check_state(self, state: Tensor, lengths: Tensor) -> None:
        require(state is not None and lengths is not None, "the state and actual_seq_lengths are required")
        require_dtype((torch.bfloat16,), state=state)
        require_dtype((torch.int32,), actual_seq_lengths=lengths)
        require_shape((len(state), *self.value.shape[1:], self.key.shape[2]), state=state)

    def sequences(self, lengths: Tensor) -> Iterator[range]:
        require(int(lengths.sum()) == len(self.value), "actual_seq_lengths must sum to the number of tokens")
        for end, length in zip(lengths.cumsum(0).tolist(), lengths.tolist(), strict=True):
            yield range(end - length, end)

    def take(self, state: Tensor, token: int) -> Tensor:
        """Changes the state, float32 [heads, value size, key size], and returns the token's result."""
        group = self.value.shape[1] // self.key.shape[1]
        query, key = (x[token].float().repeat_interleave(group, 0)[..., None] for x in (self.query, self.key))
        if self.g is not None:
            least = -1 if "decay_clamped" in faults.active else -torch.inf
            state *= self.g[token].clamp(min=least).exp()[:, None, None]
        state += self.beta[token, :, None, None] * (self.value[token, ..., None] - state @ key) * key.mT
        return self.scale * (state @ query)[..., 0]


@kernel()
def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor | None,
) -> Compute:
    tokens = _Tokens(query, key, value, beta, g, scale)
    tokens.check_state(initial_state, actual_seq_lengths)
    require_shape((len(initial_state),), actual_seq_lengths=actual_seq_lengths)
    require(key.shape[2] == value.shape[2] == 128, "keys and values must have size 128")
    require(value.shape[1] <= 64, "there may be at most 64 heads")

    def compute() -> tuple[Tensor, Tensor]:
        states, out = initial_state.float(), torch.empty_like(value)
        for state, sequence in zip(states, tokens.sequences(actual_seq_lengths), strict=True):
            for token in sequence:
                out[token] = tokens.take(state, token)
        return out, states.bfloat16()

    return compute


@kernel()
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    g: Tensor | None,
) -> Compute:
    tokens = _Tokens(query, key, value, beta, g, scale)
    tokens.check_state(state, actual_seq_lengths)
    require_dtype((torch.int32,), ssm_state_indices=ssm_state_indices)
    require_shape((len(value),), ssm_state_indices=ssm_state_indices)
    require(max(state.shape[1:]) <= 256, "heads and sizes may be at most 256")

    def compute() -> Tensor:
        require_range(0, len(state), ssm_state_indices=ssm_state_indices)
        require_range(1, 9, actual_seq_lengths=actual_seq_lengths)
        out = torch.empty_like(value)
        for sequence in tokens.sequences(actual_seq_lengths):
            own = state[ssm_state_indices[sequence.start]].float()
            for token in sequence:
                out[token] = tokens.take(own, token)
                state[ssm_state_indices[token]] = own.bfloat16()
        return out

    return compute
