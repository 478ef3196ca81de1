"""Experts that are chosen by biased sigmoid scores, beside a shared expert without a gate."""

from dataclasses import dataclass, replace

from torch import Tensor

from ascend_llm.backends.shapes import SigmoidRouting
from ascend_llm.backends.torch_ops.moe import group_scores
from ascend_llm.models.blocks.block import LayerWeights
from ascend_llm.models.blocks.moe import Moe
from ascend_llm.models.blocks.shared_expert import MoeWithSharedExpert
from ascend_llm.models.pieces import MatrixPieces, Pieces, Slicer
from ascend_llm.models.taps import Tap, TapSpec, untapped


@dataclass(frozen=True)
class SigmoidMoe(MoeWithSharedExpert):
    """The router computes in float32, because its biases part scores that 16 bits would round together."""

    input_roles = (*Moe.input_roles, "shared_gate_up")

    routing: SigmoidRouting

    @property
    def _drops_groups(self) -> bool:
        return self.routing.top_groups < self.routing.groups

    def weights(self, slicer: Slicer) -> Pieces:
        pieces = super().weights(slicer)
        bias = slicer.tensor(f"{slicer.names.router}.e_score_correction_bias", (self.num_experts,))
        pieces.vectors["score_offsets"] = replace(bias, is_wide=True)
        pieces.matrices["router"] = MatrixPieces([replace(pieces.parts_of("router")[0], is_wide=True)])
        return pieces

    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        """The group lead is how far the last group that is kept leads the best that is dropped."""
        logits, *others = super().taps(hidden_size).items()
        lead = {"moe.group_lead": TapSpec((1,))} if self._drops_groups else {}
        return dict([logits]) | {"moe.scores": TapSpec((self.num_experts,))} | lead | dict(others)

    def weigh(self, shares: Tensor) -> Tensor:
        """What the gating makes of the chosen experts' shares, [tokens, top_k]."""
        return self.routing.scale * (shares / shares.sum(1, keepdim=True) if self.renormalize else shares)

    def choose(self, logits: Tensor, layer: LayerWeights, tap: Tap) -> tuple[Tensor, Tensor]:
        bias, routing = layer.weights["score_offsets"], self.routing
        if tap is not untapped:  # only to show an observer how close the choice is
            scores = tap("moe.scores", logits.float().sigmoid() + bias)
            if self._drops_groups:
                ranked = group_scores(scores, routing.groups).topk(routing.top_groups + 1).values
                tap("moe.group_lead", ranked[:, -2:-1] - ranked[:, -1:])
        return layer.backend.sigmoid_gating(logits, bias, self.top_k, self.renormalize, routing)
