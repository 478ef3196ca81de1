"""What a backend may know of a model."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class DeltaShape(NamedTuple):
    """Of a gated delta layer. Consecutive value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a token's queries, keys and values. In this order they are the convolution's channels."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return sum(self.widths)


class LatentShape(NamedTuple):
    """The numbers that a layer with latent attention keeps of a token."""

    latent: int
    rotary_key: int
    index_key: int = 0


class IndexerShape(NamedTuple):
    heads: int
    size: int
    top_k: int  # keys that a token attends to


class SigmoidRouting(NamedTuple):
    """An expert's share is the sigmoid of its logit, and its score is that plus its bias. A group scores the
    sum of its two best experts. The best experts of the best groups are chosen, and weigh their shares."""

    groups: int
    top_groups: int
    scale: float  # on the weights, after any renormalising


@dataclass(frozen=True)
class OperatorShapes:
    """The sizes at which a model calls a backend. An operator can be right at one and wrong at another."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int = 0  # 0 if every layer has experts
    experts: int = 0
    top_k: int = 0
    expert_size: int = 0
    first_expert: int = 0  # with expert parallelism, this rank's run of experts
    own_experts: int = 0  # 0 if it has them all
    # The quantised weight formats of its dense matrices, and of its experts.
    linear_formats: tuple[str, ...] = ()
    expert_formats: tuple[str, ...] = ()
    uses_graphs: bool = False
    unrotated_size: int = 0  # the end of each head, which RoPE leaves alone
    delta: tuple[int, ...] = ()  # the fields of a DeltaShape, if the model has such layers
    state_dtype: str = "float32"
    # Of its grouped weight formats, as stored. 0 is a scale for each output.
    group_sizes: tuple[int, ...] = ()
    latent_size: int = 0  # with latent attention, where `head_size` is that of the rotary key
    indexer: tuple[int, ...] = ()  # the fields of an IndexerShape
    sigmoid_routing: tuple[Any, ...] = ()  # and those of a SigmoidRouting

    @property
    def rotary_size(self) -> int:
        return self.head_size - self.unrotated_size

    @property
    def own(self) -> range | None:
        return range(self.first_expert, self.first_expert + self.own_experts) or None
