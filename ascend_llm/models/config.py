"""A decoder's sizes and switches, whichever family it comes from."""

from dataclasses import dataclass

from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.models.rope import Rope


@dataclass(frozen=True)
class MoeConfig:
    num_experts: int
    top_k: int
    expert_size: int
    renormalize: bool
    layers: frozenset[int]  # the others have a dense MLP


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_size: int
    max_positions: int
    norm_epsilon: float
    rope: Rope
    attention_scale: float
    tied_embeddings: bool
    moe: MoeConfig | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    # Set if a sliding window has cut max_positions short. The user must then ask for a context within it.
    window_refusal: str | None = None

    def moe_in(self, layer: int) -> MoeConfig | None:
        return self.moe if self.moe and layer in self.moe.layers else None

    def operator_shapes(self) -> OperatorShapes:
        moe = self.moe if self.moe and self.moe.layers else None
        all_moe = moe is not None and len(moe.layers) == self.num_layers
        sizes = (
            self.hidden_size,
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            0 if all_moe else self.mlp_size,
        )
        return OperatorShapes(*sizes, *((moe.num_experts, moe.top_k, moe.expert_size) if moe else ()))

    def rope_for(self, prompt_length: int) -> Rope:
        """A request keeps this for life, also when it is computed again after losing its pages."""
        return self.rope
