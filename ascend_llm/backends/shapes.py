"""What a backend may know of a model."""

from dataclasses import dataclass
from typing import NamedTuple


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
    group_sizes: tuple[
        int, ...
    ] = ()  # of its grouped weight formats, as stored. 0 is a scale for each output

    @property
    def rotary_size(self) -> int:
        return self.head_size - self.unrotated_size

    @property
    def own(self) -> range | None:
        return range(self.first_expert, self.first_expert + self.own_experts) or None
