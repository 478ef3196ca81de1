"""A mixture of SwiGLU experts, chosen by a softmax router."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ascend_llm.checkpoint.shards import Piece
from ascend_llm.models.blocks.block import FeedForward, Folding, LayerWeights
from ascend_llm.models.names import FusedExperts
from ascend_llm.models.pieces import ALL, Pieces, Rows, Slicer
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Product, Split, Tap, TapSpec, untapped


@dataclass(frozen=True)
class Moe(FeedForward):
    name = "moe"
    input_roles: ClassVar[tuple[str, ...]] = ("router", "gate_up")

    num_experts: int
    top_k: int
    expert_size: int
    renormalize: bool

    def own_experts(self, rank: Rank) -> range | None:
        """None if the rank has a part of every expert."""
        if rank.splits_experts and rank.world_size > 1:
            return range(self.num_experts)[rank.share(self.num_experts)]
        return None

    def own_width(self, rank: Rank) -> int:
        return self.expert_size if rank.splits_experts else rank.width(self.expert_size)

    def weights(self, slicer: Slicer) -> Pieces:
        names = slicer.names
        fused = next((f for f in names.fused_experts if slicer.has(f.gate_up) or slicer.has(f.down)), None)
        router = fused.router.removesuffix(".weight") if fused else names.router
        own = self.own_experts(slicer.rank) or range(self.num_experts)
        experts = [self._expert(slicer, expert, fused) for expert in own]
        return Pieces(
            matrices={"router": slicer.column_parallel(Rows(router, self.num_experts))},
            experts={"gate_up": [parts[:2] for parts in experts], "down": [parts[2:] for parts in experts]},
        )

    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        """The four taps from "moe.expanded_x" on have a row for each of a token's experts. The decoder shows
        those rows sorted by expert. "moe.counts" has one row for a whole step."""
        top_k, size = self.top_k, self.expert_size
        return {
            "moe.router_logits": TapSpec((self.num_experts,), product=Product("ffn_norm", "router")),
            "moe.topk_idx": TapSpec((top_k,)),
            "moe.topk_w": TapSpec((top_k,)),
            "moe.counts": TapSpec((self.num_experts,)),
            "moe.row_idx": TapSpec((top_k,)),
            "moe.expanded_x": TapSpec((top_k, hidden_size)),
            "moe.gate_up": TapSpec((top_k, 2 * size), Split.GATE_UP, Product("moe.expanded_x", "gate_up")),
            "moe.act": TapSpec((top_k, size), Split.WIDTH),
            "moe.down": TapSpec((top_k, hidden_size), Split.TERMS, Product("moe.act", "down")),
            "moe.out": TapSpec((hidden_size,), Split.SUMMED),
        }

    def foldings(self) -> dict[str, Folding]:
        return {"gate_up": Folding("ffn_norm"), "down": Folding("gate_up")}

    def can_split(self, rank: Rank) -> bool:
        return rank.world_size <= (self.num_experts if rank.splits_experts else self.expert_size)

    def working_width(self, hidden_size: int, rank: Rank) -> int:
        return self.top_k * (2 * hidden_size + 3 * self.own_width(rank))

    def forward(self, x: Tensor, layer: LayerWeights, tap: Tap) -> Tensor:
        backend, weights, own = layer.backend, layer.weights, self.own_experts(layer.rank)
        logits = tap("moe.router_logits", backend.linear(x, weights["router"]))  # [tokens, experts]
        shares, expert_ids = self.choose(logits, layer, tap)  # [tokens, top_k]
        expert_ids, shares = tap("moe.topk_idx", expert_ids), tap("moe.topk_w", shares)
        # If nobody looks at the rows, the backend may quantise them as it makes them.
        reader = weights["gate_up"] if tap is untapped else None
        rows, row_index, counts = backend.init_routing(x, expert_ids, self.num_experts, own, reader)
        counts, row_index = tap("moe.counts", counts), tap("moe.row_idx", row_index)
        rows = tap("moe.expanded_x", rows)  # [tokens * top_k, hidden_size]
        if tap is untapped:
            rows = backend.grouped_swiglu(rows, weights["gate_up"], counts, weights["down"])
        else:
            rows = tap("moe.gate_up", backend.grouped_matmul(rows, weights["gate_up"], counts))
            rows = tap("moe.act", backend.swiglu(rows))
        rows = tap("moe.down", backend.grouped_matmul(rows, weights["down"], counts))
        return backend.finalize(rows, row_index, shares, expert_ids, own)

    def choose(self, logits: Tensor, layer: LayerWeights, tap: Tap) -> tuple[Tensor, Tensor]:
        return layer.backend.gating(logits, self.top_k, self.renormalize)

    def _expert(self, slicer: Slicer, expert: int, fused: FusedExperts | None) -> list[Piece]:
        """Its gate, up and down projections."""
        names, hidden, size = slicer.names, slicer.hidden_size, self.expert_size
        own = slice(0, size) if slicer.rank.splits_experts else slicer.rank.share(size)
        if fused is None:
            return [
                slicer.weight(names.expert_gate.format(expert), (size, hidden), own),
                slicer.weight(names.expert_up.format(expert), (size, hidden), own),
                slicer.weight(names.expert_down.format(expert), (hidden, size), ALL, own),
            ]
        gate_up_shape = (self.num_experts, 2 * size, hidden)
        return [
            slicer.tensor(fused.gate_up, gate_up_shape, expert, own),
            slicer.tensor(fused.gate_up, gate_up_shape, expert, slice(size + own.start, size + own.stop)),
            slicer.tensor(fused.down, (self.num_experts, hidden, size), expert, ALL, own),
        ]
