"""A decoder's sizes and switches, and the blocks that they make, whichever family it comes from."""

from dataclasses import dataclass, replace
from functools import cached_property

from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.blocks.attention import Attention
from ascend_llm.models.blocks.block import Block, FeedForward, Mixer
from ascend_llm.models.blocks.delta import GatedDelta
from ascend_llm.models.blocks.latent import LatentAttention
from ascend_llm.models.blocks.mlp import Mlp
from ascend_llm.models.blocks.moe import Moe
from ascend_llm.models.blocks.sigmoid_moe import SigmoidMoe
from ascend_llm.models.cache import StateSpec
from ascend_llm.models.rank import Rank
from ascend_llm.models.rope import Rope
from ascend_llm.models.taps import Product, TapSpec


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
    moe: Moe | None = None
    moe_layers: frozenset[int] = frozenset()  # the others have a dense MLP
    delta: GatedDelta | None = None
    delta_layers: frozenset[int] = frozenset()  # the others have attention
    latent: LatentAttention | None = None  # in place of attention. `head_size` is then its rotary size
    shared_index_layers: frozenset[int] = frozenset()  # they take an earlier layer's choice of keys
    mtp_layers: int = 0  # stored for drafting
    gated_attention: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    # Set if a sliding window has cut max_positions short. The user must then ask for a context within it.
    window_refusal: str | None = None

    def blocks(self, layer: int) -> tuple[Mixer, FeedForward]:
        attention = self._latent_in(layer) or Attention(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            self.attention_scale,
            self.qk_norm,
            self.qkv_bias,
            self.output_bias,
            self.gated_attention,
        )
        mixer = self.delta if self.delta and layer in self.delta_layers else attention
        return mixer, self.moe_in(layer) or Mlp(self.mlp_size, self.mlp_bias)

    def _latent_in(self, layer: int) -> LatentAttention | None:
        if self.latent and self.latent.indexer and layer in self.shared_index_layers:
            return replace(self.latent, indexer=replace(self.latent.indexer, is_shared=True))
        return self.latent

    def moe_in(self, layer: int) -> Moe | None:
        return self.moe if layer in self.moe_layers else None

    @cached_property
    def distinct_blocks(self) -> set[Block]:
        return {block for layer in range(self.num_layers) for block in self.blocks(layer)}

    @cached_property
    def has_states(self) -> bool:
        """Whether any layer is recurrent."""
        mixers = (block for block in self.distinct_blocks if isinstance(block, Mixer))
        return any(isinstance(mixer.cache(Rank()), StateSpec) for mixer in mixers)

    def rope_for(self, prompt_length: int) -> Rope:
        """A request keeps this for life, also when it is computed again after losing its pages."""
        return self.rope

    def layer_taps(self, layer: int) -> dict[str, TapSpec]:
        """In the order in which they are computed."""
        mixer, feed_forward = self.blocks(layer)
        stream = TapSpec((self.hidden_size,))
        return {
            "input": stream,
            "attn_norm": stream,
            **mixer.taps(self.hidden_size),
            "ffn_input": stream,
            "ffn_norm": stream,
            **feed_forward.taps(self.hidden_size),
        }

    def head_taps(self) -> dict[str, TapSpec]:
        stream = TapSpec((self.hidden_size,))
        logits = TapSpec((self.vocab_size,), product=Product("final_norm", "head"))
        return {"final_input": stream, "final_norm": stream, "logits": logits}

    def can_split(self, rank: Rank) -> bool:
        return all(block.can_split(rank) for block in self.distinct_blocks)

    def legal_world_sizes(self, *, splits_experts: bool) -> list[int]:
        sizes = range(1, self.hidden_size + 1)  # each rank needs a column of the embedding
        return [size for size in sizes if self.can_split(Rank(0, size, splits_experts))]

    def check_split(self, rank: Rank) -> None:
        if rank.splits_experts and not self.moe:
            raise InvalidInputError("This model has no experts. Drop enable_expert_parallel.")
        if not self.can_split(rank):
            linear = f", {self.delta.shape.key_heads} linear key heads" if self.delta else ""
            experts = f" and {self.moe.num_experts} experts" if self.moe and rank.splits_experts else ""
            sizes = self.legal_world_sizes(splits_experts=rank.splits_experts)
            raise InvalidInputError(
                f"Cannot split {self.num_heads} query heads{linear} and {self.num_kv_heads} KV heads"
                f"{experts} over {rank.world_size} ranks. Use one of {sizes}."
            )

    def operator_shapes(self, rank: Rank = Rank()) -> OperatorShapes:  # noqa: B008
        has_mlp = len(self.moe_layers) < self.num_layers
        shapes = OperatorShapes(
            hidden_size=self.hidden_size,
            heads=len(rank.heads(self.num_heads)),
            kv_heads=len(rank.heads(self.num_kv_heads)),
            head_size=self.head_size,
            mlp_size=rank.width(self.mlp_size) if has_mlp else 0,
            unrotated_size=self.head_size - 2 * len(self.rope.frequencies),
            delta=tuple(self.delta.own_shape(rank)) if self.delta else (),
            latent_size=self.latent.latent_size if self.latent else 0,
            indexer=tuple(self.latent.indexer.shape) if self.latent and self.latent.indexer else (),
        )
        if self.moe is None:
            return shapes
        own = self.moe.own_experts(rank) or range(0)
        return replace(
            shapes,
            experts=self.moe.num_experts,
            top_k=self.moe.top_k,
            expert_size=self.moe.own_width(rank),
            first_expert=own.start,
            own_experts=len(own),
            sigmoid_routing=tuple(self.moe.routing) if isinstance(self.moe, SigmoidMoe) else (),
        )
