"""What a backend may know of a model."""

from dataclasses import dataclass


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

    @property
    def own(self) -> range | None:
        return range(self.first_expert, self.first_expert + self.own_experts) or None
