"""Gated delta attention: in place of a KV cache, each head folds the text into one matrix."""

from dataclasses import dataclass, replace

from torch import Tensor

from ascend_llm.backends.interface import DeltaTokens, LayerCache, PreparedStep
from ascend_llm.backends.shapes import DeltaShape
from ascend_llm.models.blocks.block import Folding, LayerWeights, Mixer
from ascend_llm.models.cache import StateSpec
from ascend_llm.models.pieces import Pieces, Slicer, end_to_end, interleaved
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Product, Split, Tap, TapSpec, parts_of_product, untapped
from ascend_llm.models.weights import project

L2_EPSILON = 1e-6


@dataclass(frozen=True)
class GatedDelta(Mixer):
    """A rank has some key heads, with their value heads and their part of the state."""

    name = "delta"
    input_roles = ("delta_in", "delta_gates")

    shape: DeltaShape
    is_stored_by_key_head: bool = False  # with all projections in two modules, as in Qwen3-Next

    def own_shape(self, rank: Rank) -> DeltaShape:
        key_heads, value_heads, *sizes = self.shape
        return DeltaShape(key_heads // rank.world_size, value_heads // rank.world_size, *sizes)

    def weights(self, slicer: Slicer) -> Pieces:
        slicer = replace(slicer, prefix=slicer.prefix + slicer.names.delta)
        key_heads, value_heads, key_size, value_size, conv_width = self.shape
        keys, values = (
            slicer.head_rows("", key_heads, key_size),
            slicer.head_rows("", value_heads, value_size),
        )
        heads = slicer.head_rows("", value_heads, 1)
        qkv = end_to_end("in_proj_qkv", [keys, keys, values])
        channels = tuple(row for rows in qkv for row in rows.places)
        projections = [*qkv, values._replace(module="in_proj_z")]
        gates = [heads._replace(module=module) for module in ("in_proj_b", "in_proj_a")]
        if self.is_stored_by_key_head:
            own, each = slicer.rank.heads(key_heads), value_heads // key_heads
            widths = [key_size, key_size, each * value_size, each * value_size]
            projections = interleaved("in_proj_qkvz", key_heads, own, widths)
            gates = interleaved("in_proj_ba", key_heads, own, [each, each])
        wide = {
            "delta_conv": slicer.tensor("conv1d.weight", (self.shape.channels, 1, conv_width), channels, 0),
            "delta_a_log": slicer.tensor("A_log", (value_heads,), heads.own),
            "delta_dt_bias": slicer.tensor("dt_bias", (value_heads,), heads.own),
        }
        return Pieces(
            vectors={
                "delta_norm": slicer.tensor("norm.weight", (value_size,)),  # without the other norms' offset
                **{role: replace(piece, is_wide=True) for role, piece in wide.items()},
            },
            matrices={
                "delta_in": slicer.column_parallel(*projections),
                "delta_gates": slicer.column_parallel(*gates),
                "delta_out": slicer.row_parallel("out_proj", values.outputs, values.own),
            },
        )

    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        """A token writes "delta.update" to the state, and reads "delta.context" from it."""
        shape = self.shape
        key = TapSpec((shape.key_heads, shape.key_size), Split.HEADS)
        value = TapSpec((shape.value_heads, shape.value_size), Split.HEADS)
        gate = TapSpec((shape.value_heads,), Split.HEADS)
        projections = {"delta.q": key, "delta.k": key, "delta.v": value, "delta.z": value}
        return {
            **parts_of_product("attn_norm", "delta_in", projections),
            **parts_of_product("attn_norm", "delta_gates", {"delta.b": gate, "delta.a": gate}),
            "delta.q_conv": key,
            "delta.k_conv": key,
            "delta.v_conv": value,
            "delta.q_norm": key,
            "delta.k_norm": key,
            "delta.beta": gate,
            "delta.log_decay": gate,
            "delta.update": value,
            "delta.context": value,
            "delta.norm": value,
            "delta.gated": value,
            "delta.out": TapSpec((hidden_size,), Split.SUMMED, Product("delta.gated", "delta_out")),
        }

    def foldings(self) -> dict[str, Folding]:
        """The gates stay float: they are tiny, and their errors would add up in the state."""
        shared_norm = Folding("delta_norm", heads=(1, self.shape.value_size))
        return {"delta_in": Folding("attention_norm"), "delta_out": shared_norm}

    def cache(self, rank: Rank) -> StateSpec:
        return StateSpec(self.own_shape(rank))

    def can_split(self, rank: Rank) -> bool:
        return self.shape.key_heads % rank.world_size == 0

    def working_width(self, hidden_size: int, rank: Rank) -> int:
        shape = self.own_shape(rank)
        return 3 * shape.channels + 4 * shape.widths[2]

    def forward(
        self, x: Tensor, layer: LayerWeights, step: PreparedStep, cache: LayerCache, tap: Tap
    ) -> Tensor:
        backend, weights, shape = layer.backend, layer.weights, self.own_shape(layer.rank)
        projected = project(backend, x, weights["delta_in"])
        qkv, z = projected.split_with_sizes([shape.channels, shape.widths[2]], 1)
        for name, heads in zip(("delta.q", "delta.k", "delta.v"), _heads(qkv, shape), strict=True):
            if (observed := tap(name, heads)) is not heads:
                heads.copy_(observed)  # the convolution takes all three together
        z = tap("delta.z", z.unflatten(1, (-1, shape.value_size)))
        b, a = project(backend, x, weights["delta_gates"]).chunk(2, 1)  # [tokens, value_heads]
        b, a = tap("delta.b", b), tap("delta.a", a)

        q, k, v = _heads(backend.convolve(qkv, weights["delta_conv"], cache, step), shape)
        q, k, v = tap("delta.q_conv", q), tap("delta.k_conv", k), tap("delta.v_conv", v)
        q = tap("delta.q_norm", backend.l2_norm(q, L2_EPSILON))
        k = tap("delta.k_norm", backend.l2_norm(k, L2_EPSILON))
        beta, log_decay = backend.delta_gates(b, a, weights["delta_a_log"], weights["delta_dt_bias"])
        tokens = DeltaTokens(q, k, v, tap("delta.beta", beta), tap("delta.log_decay", log_decay))
        context, updates = backend.delta_rule(tokens, cache, step, with_updates=tap is not untapped)
        if updates is not None:
            tap("delta.update", updates)  # already in the state, so a replacement changes nothing

        normed = tap("delta.norm", layer.norm(tap("delta.context", context), "delta_norm"))
        gated = tap("delta.gated", backend.apply_gate(normed, z, silu=True))
        return backend.linear(gated.flatten(1), weights["delta_out"])


def _heads(channels: Tensor, shape: DeltaShape) -> list[Tensor]:
    """Views of the queries, keys and values, [tokens, heads, size] each."""
    sizes = shape.key_size, shape.key_size, shape.value_size
    parts = channels.split_with_sizes(shape.widths, 1)
    return [part.unflatten(1, (-1, size)) for part, size in zip(parts, sizes, strict=True)]
