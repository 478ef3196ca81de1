"""The dense SwiGLU block."""

from dataclasses import dataclass

from torch import Tensor

from ascend_llm.models.blocks.block import FeedForward, Folding, LayerWeights
from ascend_llm.models.pieces import Pieces, Rows, Slicer
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Product, Split, Tap, TapSpec
from ascend_llm.models.weights import project


@dataclass(frozen=True)
class Mlp(FeedForward):
    name = "mlp"
    input_roles = ("gate_up",)

    size: int
    bias: bool = False

    def weights(self, slicer: Slicer) -> Pieces:
        names, own = slicer.names, slicer.rank.share(self.size)
        gate, up = Rows(names.gate, self.size, own), Rows(names.up, self.size, own)
        return Pieces(
            matrices={
                "gate_up": slicer.column_parallel(gate, up, bias=self.bias),
                "down": slicer.row_parallel(names.down, self.size, own, bias=self.bias),
            }
        )

    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        return {
            "mlp.gate_up": TapSpec((2 * self.size,), Split.GATE_UP, Product("ffn_norm", "gate_up")),
            "mlp.act": TapSpec((self.size,), Split.WIDTH),
            "mlp.out": TapSpec((hidden_size,), Split.SUMMED, Product("mlp.act", "down")),
        }

    def foldings(self) -> dict[str, Folding]:
        return {"gate_up": Folding("ffn_norm"), "down": Folding("gate_up")}

    def can_split(self, rank: Rank) -> bool:
        return rank.world_size <= self.size

    def working_width(self, hidden_size: int, rank: Rank) -> int:
        return 3 * rank.width(self.size)

    def forward(self, x: Tensor, layer: LayerWeights, tap: Tap) -> Tensor:
        backend, weights = layer.backend, layer.weights
        gate_up = tap("mlp.gate_up", project(backend, x, weights["gate_up"]))
        activated = tap("mlp.act", backend.swiglu(gate_up))
        return backend.linear(activated, weights["down"])
