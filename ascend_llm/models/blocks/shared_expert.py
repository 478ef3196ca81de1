"""A mixture of experts beside one expert that every token uses."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ascend_llm.models.blocks.block import Folding, LayerWeights
from ascend_llm.models.blocks.moe import Moe
from ascend_llm.models.pieces import Pieces, Rows, Slicer
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Product, Split, Tap, TapSpec
from ascend_llm.models.weights import project


@dataclass(frozen=True)
class MoeWithSharedExpert(Moe):
    """The shared expert may be weighted by a sigmoid gate. Ranks split it by width, like an MLP."""

    input_roles: ClassVar[tuple[str, ...]] = (*Moe.input_roles, "shared_gate_up", "shared_gate")

    shared_size: int

    @property
    def _has_gate(self) -> bool:
        return "shared_gate" in self.input_roles

    def weights(self, slicer: Slicer) -> Pieces:
        names, size, own = slicer.names, self.shared_size, slicer.rank.share(self.shared_size)
        gate, up, down = map(names.shared_expert.format, ("gate", "up", "down"))
        matrices = {
            "shared_gate_up": slicer.column_parallel(Rows(gate, size, own), Rows(up, size, own)),
            "shared_down": slicer.row_parallel(down, size, own),
        }
        if self._has_gate:
            matrices["shared_gate"] = slicer.column_parallel(Rows(names.shared_expert_gate, 1))
        return super().weights(slicer) | Pieces(matrices=matrices)

    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        taps, size = super().taps(hidden_size), self.shared_size
        out = taps.pop("moe.out")
        gate = {"moe.shared.gate": TapSpec((1,), product=Product("ffn_norm", "shared_gate"))}
        return taps | {
            "moe.routed": TapSpec(out.shape, Split.TERMS),
            "moe.shared.gate_up": TapSpec((2 * size,), Split.GATE_UP, Product("ffn_norm", "shared_gate_up")),
            "moe.shared.act": TapSpec((size,), Split.WIDTH),
            "moe.shared.down": TapSpec(out.shape, Split.TERMS, Product("moe.shared.act", "shared_down")),
            **(gate if self._has_gate else {}),
            "moe.out": out,
        }

    def foldings(self) -> dict[str, Folding]:
        shared = {"shared_gate_up": Folding("ffn_norm"), "shared_down": Folding("shared_gate_up")}
        return super().foldings() | shared

    def can_split(self, rank: Rank) -> bool:
        return super().can_split(rank) and rank.world_size <= self.shared_size

    def working_width(self, hidden_size: int, rank: Rank) -> int:
        return max(super().working_width(hidden_size, rank), 3 * (hidden_size + rank.width(self.shared_size)))

    def forward(self, x: Tensor, layer: LayerWeights, tap: Tap) -> Tensor:
        backend, weights = layer.backend, layer.weights
        routed = tap("moe.routed", super().forward(x, layer, tap))
        gate_up = tap("moe.shared.gate_up", project(backend, x, weights["shared_gate_up"]))
        activated = tap("moe.shared.act", backend.swiglu(gate_up))
        shared = tap("moe.shared.down", backend.linear(activated, weights["shared_down"]))
        if not self._has_gate:
            return backend.add_gated(routed, shared, None)
        gate = tap("moe.shared.gate", backend.linear(x, weights["shared_gate"]))  # [tokens, 1]
        return backend.add_gated(routed, shared, gate)
