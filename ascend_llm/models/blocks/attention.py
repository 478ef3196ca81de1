"""Grouped-query attention with RoPE."""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from ascend_llm.backends.interface import LayerCache, PreparedStep
from ascend_llm.models.blocks.block import Folding, LayerWeights, Mixer
from ascend_llm.models.cache import KeysAndValues
from ascend_llm.models.pieces import Pieces, Rows, Slicer
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Product, Split, Tap, TapSpec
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

    def weights(self, slicer: Slicer) -> Pieces:
        names = slicer.names
        query = self._head_rows(names.query, self.num_heads, slicer.rank)
        key = self._head_rows(names.key, self.num_kv_heads, slicer.rank)
        value = self._head_rows(names.value, self.num_kv_heads, slicer.rank)
        qkv = [query, key, value]
        if names.fused_qkv:
            *starts, total = accumulate((rows.outputs for rows in qkv), initial=0)
            qkv = [
                Rows(names.fused_qkv, total, slice(start + rows.own.start, start + rows.own.stop))
                for start, rows in zip(starts, qkv, strict=True)
            ]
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
        return {
            "attn.q": TapSpec(query.shape, Split.HEADS, Product("attn_norm", "qkv", slice(0, 1))),
            "attn.k": TapSpec(key.shape, Split.HEADS, Product("attn_norm", "qkv", slice(1, 2))),
            "attn.v": TapSpec(key.shape, Split.HEADS, Product("attn_norm", "qkv", slice(2, 3))),
            **norms,
            "attn.q_rope": query,
            "attn.k_rope": key,
            "attn.context": query,
            "attn.out": TapSpec((hidden_size,), Split.SUMMED, Product("attn.context", "output")),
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
        return 3 * (len(rank.heads(self.num_heads)) + len(rank.heads(self.num_kv_heads))) * self.head_size

    def forward(
        self, x: Tensor, layer: LayerWeights, step: PreparedStep, cache: LayerCache, tap: Tap
    ) -> Tensor:
        backend, weights = layer.backend, layer.weights
        qkv = project(backend, x, weights["qkv"]).view(x.shape[0], -1, self.head_size)
        heads = self.num_heads // layer.rank.world_size
        kv_heads = (qkv.shape[1] - heads) // 2
        q, k, v = qkv.split_with_sizes([heads, kv_heads, kv_heads], 1)  # [tokens, heads, head_size]
        q, k, v = tap("attn.q", q), tap("attn.k", k), tap("attn.v", v)
        if self.qk_norm:
            q = tap("attn.q_norm", layer.norm(q, "query_norm"))
            k = tap("attn.k_norm", layer.norm(k, "key_norm"))
        q, k = backend.rope(q, k, step)
        q, k = tap("attn.q_rope", q), tap("attn.k_rope", k)
        backend.write_kv(k, v, cache, step)
        context = tap("attn.context", backend.attention(q, cache, step, self.scale))
        return backend.linear(context.flatten(1), weights["output"])

    def _head_rows(self, module: str, heads: int, rank: Rank) -> Rows:
        own, size = rank.heads(heads), self.head_size
        return Rows(module, heads * size, slice(own.start * size, own.stop * size))
