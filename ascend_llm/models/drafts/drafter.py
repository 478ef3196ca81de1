"""What all trained drafters share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.backends.step import Step
from ascend_llm.models.decoder import Decoder, EmbeddingAndHead, Hidden, Layer
from ascend_llm.models.stored import StoredModel


class Drafter(ABC):
    method: ClassVar[str]
    layers: Sequence[Layer]
    input_tokens: int  # the size of its embedding

    def __init__(self, stored: StoredModel, backend: Backend) -> None:
        self.config, self.backend = stored.config, backend

    @abstractmethod
    def forward(
        self, step: Step, caches: Sequence[LayerCache], features: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns logits for the step's rows and, from a head, the features that follow each token."""

    def target_ids(self, ids: Tensor) -> Tensor:
        """Of int64 columns of the logits."""
        return ids


class DraftModel(Drafter):
    method = "draft_model"

    def __init__(self, stored: StoredModel, backend: Backend, group: ProcessGroup) -> None:
        super().__init__(stored, backend)
        self._decoder = Decoder(stored, backend, group=group)
        self.layers, self.input_tokens = self._decoder.layers, stored.config.vocab_size

    def forward(
        self, step: Step, caches: Sequence[LayerCache], features: Tensor | None
    ) -> tuple[Tensor, None]:
        return self._decoder.forward({self.backend: step}, caches), None


class Head(Drafter):
    """One layer, whose row t takes the target's features of token t, and the embedding of token t + 1.

    Features are [tokens, hidden_size]. To guess further, the head takes its own in place of the target's.
    """

    target_layers: Sequence[int] = ()  # the features come from the streams that enter these

    def __init__(self, stored: StoredModel, backend: Backend, group: ProcessGroup, target: Decoder) -> None:
        super().__init__(stored, backend)
        self.ends, self.layers = EmbeddingAndHead(stored, backend, group), [Layer(stored, 0, backend, group)]
        self.input_tokens = target.config.vocab_size
        self._embedder = self.ends if "embedding" in self.ends.weights else target.ends
        self._scorer = self.ends if "head" in self.ends.weights else target.ends

    @abstractmethod
    def features(self, streams: list[Hidden], normed: Tensor) -> Tensor:
        """From what a `StateReader` gets, as a part of the target's step."""


class StoredHead(StoredModel):
    """A head counts as a model of one layer, so it is checked, sized and loaded like any other."""

    @abstractmethod
    def load_head(self, backend: Backend, group: ProcessGroup, target: Decoder) -> Head: ...

    def _refuse_false_tie(self) -> None:
        """A head's embedding and output layer are never one matrix."""
