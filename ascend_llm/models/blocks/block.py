"""What a block declares. Loading, `plan`, `quantize`, `trace` and `compare` know it through this alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ascend_llm.backends.interface import Backend, LayerCache, PreparedStep
from ascend_llm.models.cache import LayerSpec
from ascend_llm.models.pieces import Pieces, Slicer
from ascend_llm.models.rank import Rank
from ascend_llm.models.taps import Tap, TapSpec


@dataclass(frozen=True)
class LayerWeights:
    """A layer's weights on their backend, by role."""

    backend: Backend
    weights: dict[str, Any]
    rank: Rank
    norm_epsilon: float

    def norm(self, x: Tensor, role: str, epsilon: float | None = None) -> Tensor:
        weights = self.weights
        return self.backend.rms_norm(
            x, weights[role], epsilon or self.norm_epsilon, weights.get(f"{role}_bias")
        )


class Folding(NamedTuple):
    """`quantize` divides each channel of a product's input, by dividing the weight that makes it."""

    into: str  # that weight's role: a norm, or a matrix whose last projection gives the channels
    heads: tuple[int, int] | None = None  # (heads, head size), if each of its heads feeds several heads


class Block(ABC):
    """A branch of a layer. Subclasses are frozen dataclasses of the whole model's sizes, and hold no tensors.

    `forward` takes the normed stream, [tokens, hidden_size], and returns this rank's term of the branch in
    the same shape. The layer sums the terms, and taps the sum as "NAME.out". With a single input role and no
    observer, the stream may come quantised for that matrix: it then has only a `shape`, and its product.
    """

    name: ClassVar[str]  # starts the name of each of its taps
    input_roles: ClassVar[tuple[str, ...]]  # the weights that multiply the normed stream

    @abstractmethod
    def weights(self, slicer: Slicer) -> Pieces:
        """One rank's weights. The two blocks of a layer must use different roles."""

    @abstractmethod
    def taps(self, hidden_size: int) -> dict[str, TapSpec]:
        """In the order in which they are computed, ending with "NAME.out"."""

    def foldings(self) -> dict[str, Folding]:
        """By role, the weights that `quantize` may round. The rest stay float."""
        return {}

    @abstractmethod
    def can_split(self, rank: Rank) -> bool: ...

    @abstractmethod
    def working_width(self, hidden_size: int, rank: Rank) -> int:
        """About how many numbers `forward` holds at once for each token, for estimates of memory."""


class Mixer(Block):
    """The block in which a token reads earlier tokens. Its input is the tap "attn_norm"."""

    @abstractmethod
    def cache(self, rank: Rank) -> LayerSpec: ...

    @abstractmethod
    def forward(
        self, x: Tensor, layer: LayerWeights, step: PreparedStep, cache: LayerCache, tap: Tap
    ) -> Tensor: ...


class FeedForward(Block):
    """The block that takes each token by itself. Its input is the tap "ffn_norm"."""

    @abstractmethod
    def forward(self, x: Tensor, layer: LayerWeights, tap: Tap) -> Tensor: ...
