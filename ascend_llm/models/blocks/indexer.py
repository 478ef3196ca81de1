"""Chooses the keys that a token attends to in sparse latent attention. Every rank has all of it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ascend_llm.backends.interface import LayerCache, PreparedStep
from ascend_llm.backends.shapes import IndexerShape
from ascend_llm.models.blocks.block import LayerWeights
from ascend_llm.models.pieces import Pieces, Rows, Slicer
from ascend_llm.models.taps import Product, Tap, TapSpec, parts_of_product
from ascend_llm.models.weights import project

EPSILON = 1e-6


@dataclass(frozen=True)
class Indexer:
    """The published scores also have two positive factors, which change no choice."""

    shape: IndexerShape
    is_interleaved: bool  # whether its RoPE pairs neighbours, which it need not do when attention's does
    is_shared: bool = False  # it has no weights, and takes the choice of the last layer that has

    @property
    def working_width(self) -> int:
        return 3 * self.shape.heads * self.shape.size + 4 * self.shape.top_k

    def weights(self, slicer: Slicer, query_rank: int) -> Pieces:
        if self.is_shared:
            return Pieces()
        slicer, (heads, size, _) = replace(slicer, prefix=f"{slicer.prefix}indexer."), self.shape
        return Pieces(
            vectors={
                "index_norm": slicer.tensor("k_norm.weight", (size,)),
                "index_norm_bias": slicer.tensor("k_norm.bias", (size,)),
            },
            matrices={
                "index_in": slicer.column_parallel(Rows("wk", size), Rows("weights_proj", heads)),
                "index_query": replace(slicer, hidden_size=query_rank).column_parallel(
                    Rows("wq_b", heads * size)
                ),
            },
        )

    def taps(self) -> dict[str, TapSpec]:
        heads, size, top_k = self.shape
        key, query, selected = TapSpec((size,)), TapSpec((heads, size)), {"mla.selected": TapSpec((top_k,))}
        if self.is_shared:
            return selected
        return {
            **parts_of_product(
                "attn_norm", "index_in", {"mla.index_k": key, "mla.index_w": TapSpec((heads,))}
            ),
            "mla.index_q": replace(query, product=Product("mla.q_norm", "index_query")),
            "mla.index_k_norm": key,
            "mla.index_q_rope": query,
            "mla.index_k_rope": key,
            **selected,
        }

    def select(
        self,
        x: Tensor,
        low_query: Tensor,
        layer: LayerWeights,
        step: PreparedStep,
        cache: LayerCache,
        tap: Tap,
    ) -> Tensor:
        backend, weights, (heads, size, top_k) = layer.backend, layer.weights, self.shape
        if self.is_shared:
            selected = _first_keys(step.step.positions, top_k) if step.selected is None else step.selected
            return tap("mla.selected", selected)
        key, shares = project(backend, x, weights["index_in"]).tensor_split([size], 1)
        key, shares = tap("mla.index_k", key), tap("mla.index_w", shares)
        query = tap("mla.index_q", backend.linear(low_query, weights["index_query"]).view(-1, heads, size))
        key = backend.layer_norm(key, weights["index_norm"], EPSILON, weights.get("index_norm_bias"))
        key = tap("mla.index_k_norm", key)
        query = tap("mla.index_q_rope", backend.rotate(query, step, interleaved=self.is_interleaved))
        key = tap(
            "mla.index_k_rope", backend.rotate(key[:, None], step, interleaved=self.is_interleaved)[:, 0]
        )
        backend.write_latent([None, None, key], cache, step)
        step.selected = selected = tap("mla.selected", backend.select_keys(query, shares, cache, step, top_k))
        return selected


def _first_keys(positions: Tensor, count: int) -> Tensor:
    """For a layer that is run by itself, without the one whose choice it shares."""
    first = torch.arange(count, dtype=torch.int32, device=positions.device)
    return torch.where(first <= positions[:, None], first, -1)
