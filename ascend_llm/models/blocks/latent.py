"""Multi-head latent attention: one small vector for each token stands for the keys and values of all heads.

The cache is never expanded. The matrix that would make a head's keys is applied to its query instead, and the
one that would make its values is applied after attention.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from ascend_llm.backends.interface import LayerCache, PreparedStep
from ascend_llm.backends.shapes import LatentShape
from ascend_llm.models.blocks.block import Folding, LayerWeights, Mixer
from ascend_llm.models.blocks.indexer import Indexer
from ascend_llm.models.cache import Latents
from ascend_llm.models.pieces import Pieces, Rows, Slicer, interleaved
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Product, Split, Tap, TapSpec, parts_of_product, untapped
from ascend_llm.models.weights import project

EPSILON = 1e-6  # of the two inner norms, whatever the config says, as in transformers


@dataclass(frozen=True)
class LatentAttention(Mixer):
    name = "mla"

    num_heads: int
    query_rank: int  # 0 if the queries come straight from the stream
    latent_size: int
    unrotated_size: int  # of a query, before its rotary part
    rotary_size: int
    value_size: int
    scale: float
    is_interleaved: bool = True  # whether RoPE pairs neighbours
    indexer: Indexer | None = None

    @property
    def input_roles(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("latent_in", "index_in") if self.indexer and not self.indexer.is_shared else ("latent_in",)

    @property
    def query_size(self) -> int:
        return self.unrotated_size + self.rotary_size

    def weights(self, slicer: Slicer) -> Pieces:
        slicer, heads = replace(slicer, prefix=slicer.prefix + slicer.names.latent), self.num_heads
        own, values = slicer.rank.heads(heads), slicer.head_rows("", heads, self.value_size)
        first, pieces = slicer.head_rows("q_proj", heads, self.query_size), Pieces()
        if self.query_rank:
            from_query = replace(slicer, hidden_size=self.query_rank)
            pieces.matrices["query_up"] = from_query.column_parallel(first._replace(module="q_b_proj"))
            pieces |= slicer.norm("query_norm", "q_a_layernorm", self.query_rank, pieces.parts_of("query_up"))
            first = Rows("q_a_proj", self.query_rank)
        expansion = interleaved("kv_b_proj", heads, own, [self.unrotated_size, self.value_size])
        kv_up = replace(
            replace(slicer, hidden_size=self.latent_size).column_parallel(*expansion), heads=len(own)
        )
        matrices = {
            "latent_in": slicer.column_parallel(
                first, Rows("kv_a_proj_with_mqa", self.latent_size + self.rotary_size)
            ),
            "kv_up": kv_up,
            "output": slicer.row_parallel("o_proj", values.outputs, values.own),
        }
        pieces = Pieces(matrices=matrices) | pieces
        pieces |= slicer.norm("latent_norm", "kv_a_layernorm", self.latent_size, kv_up.parts)
        return pieces | self.indexer.weights(slicer, self.query_rank) if self.indexer else pieces

    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        def by_head(size: int) -> TapSpec:
            return TapSpec((self.num_heads, size), Split.HEADS)

        query, low_query = by_head(self.query_size), TapSpec((self.query_rank,))
        first = {"mla.q_a": low_query} if self.query_rank else {"mla.q": query}
        taps = parts_of_product(
            "attn_norm", "latent_in", first | {"mla.kv_a": TapSpec((self.latent_size + self.rotary_size,))}
        )
        if self.query_rank:
            taps |= {
                "mla.q_norm": low_query,
                "mla.q": replace(query, product=Product("mla.q_norm", "query_up")),
            }
        return taps | {
            "mla.q_rope": by_head(self.rotary_size),
            "mla.q_latent": by_head(self.latent_size),
            "mla.latent": TapSpec((self.latent_size,)),
            "mla.k_rope": TapSpec((self.rotary_size,)),
            **(self.indexer.taps() if self.indexer else {}),
            "mla.context": by_head(self.latent_size),
            "mla.values": by_head(self.value_size),
            "mla.out": TapSpec((hidden_size,), Split.SUMMED, Product("mla.values", "output")),
        }

    def foldings(self) -> dict[str, Folding]:
        foldings = {"latent_in": Folding("attention_norm"), "output": Folding("kv_up")}
        if self.query_rank:
            foldings["query_up"] = Folding("query_norm")
        return foldings | ({"index_query": Folding("query_norm")} if "index_in" in self.input_roles else {})

    def cache(self, rank: Rank) -> Latents:
        index_size = self.indexer.shape.size if self.indexer and not self.indexer.is_shared else 0
        return Latents(LatentShape(self.latent_size, self.rotary_size, index_size))

    def can_split(self, rank: Rank) -> bool:
        return self.num_heads % rank.world_size == 0

    def working_width(self, hidden_size: int, rank: Rank) -> int:
        heads = len(rank.heads(self.num_heads))
        return heads * (self.query_size + 4 * self.latent_size) + (
            self.indexer.working_width if self.indexer else 0
        )

    def forward(
        self, x: Tensor, layer: LayerWeights, step: PreparedStep, cache: LayerCache, tap: Tap
    ) -> Tensor:
        backend, weights = layer.backend, layer.weights
        first, kv = project(backend, x, weights["latent_in"]).tensor_split(
            [-self.latent_size - self.rotary_size], 1
        )
        if self.query_rank:
            low_query, kv = tap("mla.q_a", first), tap("mla.kv_a", kv)
            low_query = tap("mla.q_norm", layer.norm(low_query, "query_norm", EPSILON))
            query = tap(
                "mla.q", backend.linear(low_query, weights["query_up"]).unflatten(1, (-1, self.query_size))
            )
        else:
            query, kv = tap("mla.q", first.unflatten(1, (-1, self.query_size))), tap("mla.kv_a", kv)
        unrotated, rotary = query.tensor_split([self.unrotated_size], 2)
        key_up, value_up = weights["kv_up"]
        rotary = tap("mla.q_rope", backend.rotate(rotary, step, interleaved=self.is_interleaved))
        query = tap("mla.q_latent", backend.head_linear(unrotated, key_up))  # [tokens, heads, latent_size]
        self._store(kv, layer, step, cache, tap)
        selected = self.indexer.select(x, low_query, layer, step, cache, tap) if self.indexer else None
        context = tap(
            "mla.context", backend.latent_attention(query, rotary, cache, step, self.scale, selected)
        )
        values = tap("mla.values", backend.head_linear(context, value_up))
        return backend.linear(values.flatten(1), weights["output"])

    def _store(
        self, kv: Tensor, layer: LayerWeights, step: PreparedStep, cache: LayerCache, tap: Tap
    ) -> None:
        backend = layer.backend
        if tap is untapped and self.is_interleaved and "latent_norm_bias" not in layer.weights:
            backend.store_latent(kv, layer.weights["latent_norm"], EPSILON, cache, step)
            return
        latent = tap("mla.latent", layer.norm(kv[:, : self.latent_size], "latent_norm", EPSILON))
        rotary_key = backend.rotate(kv[:, None, self.latent_size :], step, interleaved=self.is_interleaved)
        backend.write_latent([latent, tap("mla.k_rope", rotary_key[:, 0])], cache, step)
