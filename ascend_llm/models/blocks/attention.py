"""Grouped-query attention with RoPE."""

from dataclasses import dataclass

from torch import Tensor

from ascend_llm.backends.interface import LayerCache, PreparedStep
from ascend_llm.models.blocks.block import Folding, LayerWeights, Mixer
from ascend_llm.models.cache import KeysAndValues
from ascend_llm.models.pieces import Pieces, Slicer, end_to_end, interleaved
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Product, Split, Tap, TapSpec, parts_of_product
from ascend_llm.models.weights import project


@dataclass(frozen=True)
class Attention(Mixer):
    name = "attn"
    input_roles = ("qkv",)

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    is_gated: bool = False  # each query is stored with a gate, whose sigmoid multiplies that head's result

    def weights(self, slicer: Slicer) -> Pieces:
        names = slicer.names
        query = slicer.head_rows(names.query, self.num_heads, self.head_size)
        key = slicer.head_rows(names.key, self.num_kv_heads, self.head_size)
        value = slicer.head_rows(names.value, self.num_kv_heads, self.head_size)
        qkv = [query, key, value]
        if names.fused_qkv:
            qkv = end_to_end(names.fused_qkv, qkv)
        if self.is_gated:
            own = slicer.rank.heads(self.num_heads)
            qkv[:1] = interleaved(names.query, self.num_heads, own, [self.head_size] * 2)
        pieces = Pieces()
        pieces.matrices["qkv"] = slicer.column_parallel(*qkv, bias=self.qkv_bias)
        pieces.matrices["output"] = slicer.row_parallel(
            names.output, query.outputs, query.own, bias=self.output_bias
        )
        if self.qk_norm:
            pieces |= slicer.norm("query_norm", names.query_norm, self.head_size)
            pieces |= slicer.norm("key_norm", names.key_norm, self.head_size)
        return pieces

    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        query = TapSpec((self.num_heads, self.head_size), Split.HEADS)
        key = TapSpec((self.num_kv_heads, self.head_size), Split.HEADS)
        norms = {"attn.q_norm": query, "attn.k_norm": key} if self.qk_norm else {}
        gate, gated = ({name: query} if self.is_gated else {} for name in ("attn.gate", "attn.gated"))
        result = "attn.gated" if self.is_gated else "attn.context"
        return {
            **parts_of_product("attn_norm", "qkv", {"attn.q": query, **gate, "attn.k": key, "attn.v": key}),
            **norms,
            "attn.q_rope": query,
            "attn.k_rope": key,
            "attn.context": query,
            **gated,
            "attn.out": TapSpec((hidden_size,), Split.SUMMED, Product(result, "output")),
        }

    def foldings(self) -> dict[str, Folding]:
        values = Folding("qkv", heads=(self.num_kv_heads, self.head_size))
        return {"qkv": Folding("attention_norm"), "output": values}

    def cache(self, rank: Rank) -> KeysAndValues:
        return KeysAndValues(len(rank.heads(self.num_kv_heads)), self.head_size)

    def can_split(self, rank: Rank) -> bool:
        ranks, kv_heads = rank.world_size, self.num_kv_heads
        return self.num_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    def working_width(self, hidden_size: int, rank: Rank) -> int:
        heads, kv_heads = len(rank.heads(self.num_heads)), len(rank.heads(self.num_kv_heads))
        return ((5 if self.is_gated else 3) * heads + 3 * kv_heads) * self.head_size

    def forward(
        self, x: Tensor, layer: LayerWeights, step: PreparedStep, cache: LayerCache, tap: Tap
    ) -> Tensor:
        backend, weights = layer.backend, layer.weights
        qkv = project(backend, x, weights["qkv"]).view(x.shape[0], -1, self.head_size)
        heads = self.num_heads // layer.rank.world_size
        gates = heads if self.is_gated else 0
        kv_heads = (qkv.shape[1] - heads - gates) // 2
        q, gate, k, v = qkv.split_with_sizes([heads, gates, kv_heads, kv_heads], 1)  # [tokens, heads, size]
        q = tap("attn.q", q)
        if self.is_gated:
            gate = tap("attn.gate", gate)
        k, v = tap("attn.k", k), tap("attn.v", v)
        if self.qk_norm:
            q = tap("attn.q_norm", layer.norm(q, "query_norm"))
            k = tap("attn.k_norm", layer.norm(k, "key_norm"))
        q, k = backend.rope(q, k, step)
        q, k = tap("attn.q_rope", q), tap("attn.k_rope", k)
        backend.write_kv(k, v, cache, step)
        context = tap("attn.context", backend.attention(q, cache, step, self.scale))
        if self.is_gated:
            context = tap("attn.gated", backend.apply_gate(context, gate, silu=False))
        return backend.linear(context.flatten(1), weights["output"])
