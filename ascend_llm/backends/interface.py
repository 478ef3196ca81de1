"""The seam between the model and the hardware, at the height of the vendor's fused operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from ascend_llm.backends.quantized import Part
from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.step import Step

# Each backend chooses its own layouts. Others only hand these back to it.
Matrix = Any
Experts = Any
LayerCache = Any
PreparedStep = Any

SelfCheck = Literal["replace", "strict", "off"]
SELF_CHECKS = get_args(SelfCheck)


class Graph(Protocol):
    def replay(self, step: Step) -> Tensor:
        """Runs the recorded pass on the same tensors, refilled. The result lasts until any graph runs."""

    def rerun(self) -> Tensor:
        """The same for a record without attention."""


class Backend(ABC):
    """Operations return new tensors. None may wait for the device, unless `can_capture` is false."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of the weights and the KV cache
    activation_dtype: torch.dtype
    page_size: int
    # Whether a token's logits have the same bits whatever else is in the step.
    batch_invariant = False

    def fit(self, shapes: OperatorShapes, check: SelfCheck = "replace") -> None:  # noqa: B027
        """Chooses each operator's form for a model's sizes, before its weights take up the device."""

    def activate(self) -> None:  # noqa: B027
        """Makes the device current for the calling thread."""

    def describe(self) -> dict[str, object]:
        """What speed and rounding depend on, as JSON values."""
        dtype = str(self.dtype).removeprefix("torch.")
        return {"backend": self.name, "device": str(self.device), "dtype": dtype, "torch": torch.__version__}

    # ---- memory

    @abstractmethod
    def load_vector(self, weight: Tensor) -> Tensor:
        """A norm's weight. What `load_` methods take may be a view of a mapped file: they keep none of it."""

    @abstractmethod
    def load_matrix(self, parts: Sequence[Part], bias: Tensor | None = None) -> Matrix:
        """parts: [out, in] each, joined along `out`, and alike in how they treat their input. Serves
        `linear`, `logits` and, if float, `embed`."""

    @abstractmethod
    def load_experts(self, count: int, experts: Iterable[Sequence[Part]]) -> Experts:
        """Takes one expert at a time, each as the parts of a matrix. All are of one type, but static ones
        have input scales of their own."""

    @abstractmethod
    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache: ...

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes of the device."""

    # ---- dense operations

    @abstractmethod
    def embed(self, table: Matrix, token_ids: Tensor, scale: float) -> Tensor:
        """Returns [tokens, hidden_size]."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """x: [tokens, size] or [tokens, heads, size]."""

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, branch: Tensor, scale: float, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of `residual + scale * branch`, and that sum."""

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        """Along the last axis, in place."""
        return x.add_(bias)

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[tokens, in] to [tokens, out]."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[rows, 2 * width], gate first, to [rows, width]."""

    @abstractmethod
    def logits(self, hidden: Tensor, rows: Tensor, head: Matrix, divisor: float) -> Tensor:
        """Returns float32 [len(rows), vocab_size]."""

    # ---- attention

    def prepare(self, step: Step) -> PreparedStep:
        """Derives, once for all layers, what the next three operations need from a step."""
        return step

    @abstractmethod
    def rope(self, query: Tensor, key: Tensor, step: PreparedStep) -> tuple[Tensor, Tensor]:
        """Rotates [tokens, heads, head_size] by halves and scales the query. May overwrite its inputs."""

    @abstractmethod
    def write_kv(self, key: Tensor, value: Tensor, cache: LayerCache, step: PreparedStep) -> None: ...

    @abstractmethod
    def attention(self, query: Tensor, cache: LayerCache, step: PreparedStep, scale: float) -> Tensor:
        """The cache already holds the step's own keys. Returns a contiguous tensor of query's shape."""

    @abstractmethod
    def move_kv(self, caches: Sequence[LayerCache], sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies slots. No source may be the target of an earlier pair."""

    def clear_pages(self, caches: Sequence[LayerCache], pages: Sequence[int]) -> None:  # noqa: B027
        """Removes NaNs from freed pages, for attention that multiplies unseen values by zero."""

    # ---- mixture of experts

    @abstractmethod
    def gating(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """[tokens, experts] to weights and int32 expert ids, both [tokens, top_k], heaviest first."""

    @abstractmethod
    def init_routing(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns rows sorted by expert [tokens * top_k, hidden_size], the int32 row of each (token, slot)
        in token-major order, and int64 rows for each expert.

        With `own`, only those experts get rows and counts. Other slots have the row -1, and the rows
        left over at the end hold anything."""

    @abstractmethod
    def grouped_matmul(self, x: Tensor, experts: Experts, counts: Tensor) -> Tensor: ...

    def routed_matmul(
        self, x: Tensor, expert_ids: Tensor, experts: int, weights: Experts, own: range | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`init_routing`, with its rows sent through `grouped_matmul`. A backend may fuse the two."""
        rows, row_index, counts = self.init_routing(x, expert_ids, experts, own)
        return self.grouped_matmul(rows, weights, counts), row_index, counts

    @abstractmethod
    def finalize(
        self,
        rows: Tensor,
        row_index: Tensor,
        weights: Tensor,
        expert_ids: Tensor | None = None,
        own: range | None = None,
    ) -> Tensor:
        """Sums each token's rows by weight. A backend that distrusts `row_index` can use the ids."""

    # ---- whole steps

    @abstractmethod
    def sample(self, logits: Tensor, batch: SamplingBatch) -> Sampled:
        """The one place in a step where the host waits."""

    def new_rows(self, like: Tensor, columns: int) -> Tensor:
        """An unset [len(like), columns], for `between_kernels` to fill."""
        return like.new_empty(len(like), columns)

    def between_kernels(self, action: Callable[[], None]) -> None:
        """Runs torch code that works in place, such as a collective, and keeps it in any recording."""
        action()

    def can_capture(self) -> bool:
        return False

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        """Records `forward`, and returns the record with the result of an ordinary run."""
        raise NotImplementedError(f"the {self.name} backend cannot record steps")
