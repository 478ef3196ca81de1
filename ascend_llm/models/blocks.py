"""The branches of a layer. Each maps [tokens, hidden_size] to the same shape, summed over the ranks."""

from typing import Any

from torch import Tensor

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.interface import Backend, LayerCache, PreparedStep
from ascend_llm.models.config import ModelConfig, MoeConfig
from ascend_llm.models.layout import Rank
from ascend_llm.models.taps import Tap, untapped
from ascend_llm.models.weights import project


def with_norm_bias(backend: Backend, normed: Tensor, weights: dict[str, Any], role: str) -> Tensor:
    bias = weights.get(f"{role}_bias")
    return normed if bias is None else backend.add_bias(normed, bias)


def _summed(backend: Backend, group: ProcessGroup, part: Tensor, tap: Tap, block: str) -> Tensor:
    if group.size > 1:
        part = group.sum(backend, tap(f"{block}.partial", part))
    return tap(f"{block}.out", part)


class Attention:
    def __init__(
        self, config: ModelConfig, rank: Rank, weights: dict[str, Any], backend: Backend, group: ProcessGroup
    ) -> None:
        self.config, self.weights, self.backend, self.group = config, weights, backend, group
        self.heads, self.kv_heads = len(rank.heads(config.num_heads)), len(rank.heads(config.num_kv_heads))

    def __call__(self, x: Tensor, step: PreparedStep, cache: LayerCache, tap: Tap) -> Tensor:
        config, weights, backend = self.config, self.weights, self.backend
        qkv = project(backend, x, weights["qkv"]).view(x.shape[0], -1, config.head_size)
        q, k, v = qkv.split_with_sizes(
            [self.heads, self.kv_heads, self.kv_heads], 1
        )  # [tokens, heads, head_size]
        q, k, v = tap("attn.q", q), tap("attn.k", k), tap("attn.v", v)
        if config.qk_norm:
            q = tap("attn.q_norm", self._norm(q, "query_norm"))
            k = tap("attn.k_norm", self._norm(k, "key_norm"))
        q, k = backend.rope(q, k, step)
        q, k = tap("attn.q_rope", q), tap("attn.k_rope", k)
        backend.write_kv(k, v, cache, step)
        context = tap("attn.context", backend.attention(q, cache, step, config.attention_scale))
        return _summed(
            backend, self.group, backend.linear(context.flatten(1), weights["output"]), tap, "attn"
        )

    def _norm(self, x: Tensor, role: str) -> Tensor:
        normed = self.backend.rms_norm(x, self.weights[role], self.config.norm_epsilon)
        return with_norm_bias(self.backend, normed, self.weights, role)


class Mlp:
    def __init__(self, weights: dict[str, Any], backend: Backend, group: ProcessGroup) -> None:
        self.weights, self.backend, self.group = weights, backend, group

    def __call__(self, x: Tensor, tap: Tap) -> Tensor:
        gate_up = tap("mlp.gate_up", project(self.backend, x, self.weights["gate_up"]))
        activated = tap("mlp.act", self.backend.swiglu(gate_up))
        return _summed(
            self.backend, self.group, self.backend.linear(activated, self.weights["down"]), tap, "mlp"
        )


class Moe:
    def __init__(
        self, config: MoeConfig, rank: Rank, weights: dict[str, Any], backend: Backend, group: ProcessGroup
    ) -> None:
        self.config, self.weights, self.backend, self.group = config, weights, backend, group
        own = rank.experts(config)
        self._own = () if own is None else (own,)

    def __call__(self, x: Tensor, tap: Tap) -> Tensor:
        config, weights, backend = self.config, self.weights, self.backend
        logits = tap("moe.router_logits", backend.linear(x, weights["router"]))  # [tokens, experts]
        shares, expert_ids = backend.gating(logits, config.top_k, config.renormalize)  # [tokens, top_k]
        expert_ids, shares = tap("moe.topk_idx", expert_ids), tap("moe.topk_w", shares)
        if tap is untapped:
            rows, row_index, counts = backend.routed_matmul(
                x, expert_ids, config.num_experts, weights["gate_up"], *self._own
            )
        else:
            rows, row_index, counts = backend.init_routing(x, expert_ids, config.num_experts, *self._own)
            counts, row_index = tap("moe.counts", counts), tap("moe.row_idx", row_index)
            rows = tap("moe.expanded_x", rows)  # [tokens * top_k, hidden_size]
            rows = tap("moe.gate_up", backend.grouped_matmul(rows, weights["gate_up"], counts))
        rows = tap("moe.act", backend.swiglu(rows))
        rows = tap("moe.down", backend.grouped_matmul(rows, weights["down"], counts))
        return _summed(
            backend, self.group, backend.finalize(rows, row_index, shares, expert_ids, *self._own), tap, "moe"
        )
