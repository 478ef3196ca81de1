"""The seam between the model and the hardware, at the height of the vendor's fused operators."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.step import BareStep, Step
from ascend_llm.backends.weights import FLOAT, Weight, as_float, format_of

# Each backend chooses its own layouts. Others only hand these back to it.
Matrix = Any
Experts = Any
LayerCache = Any
PreparedStep = Any  # a `BareStep`, or a subclass that holds what the backend derives from the step

SelfCheck = Literal["replace", "strict", "off"]
SELF_CHECKS = get_args(SelfCheck)


class Operators(ABC):
    """All that a forward pass may call, beside taking views of tensors. Results are new tensors.

    No operator may wait for the device, unless the backend's `can_capture` is false.
    """

    @abstractmethod
    def embed(self, table: Matrix, token_ids: Tensor, scale: float) -> Tensor:
        """Returns [tokens, hidden_size]."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Tensor:
        """x: [tokens, size] or [tokens, heads, size]."""

    def add_rms_norm(
        self,
        residual: Tensor,
        branch: Tensor,
        scale: float,
        weight: Tensor,
        epsilon: float,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of `residual + scale * branch`, and that sum."""
        total = torch.add(residual, branch, alpha=scale)
        return self.rms_norm(total, weight, epsilon, bias), total

    def add_rms_norm_for(self, reader: Matrix, *arguments: Any) -> tuple[Tensor, Tensor]:
        """`add_rms_norm`, whose norm serves only `linear` by `reader`, and may be quantised for it."""
        return self.add_rms_norm(*arguments)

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

    @abstractmethod
    def rope(self, query: Tensor, key: Tensor, step: PreparedStep) -> tuple[Tensor, Tensor]:
        """Rotates [tokens, heads, head_size] by halves and scales the query. May overwrite its inputs."""

    @abstractmethod
    def write_kv(self, key: Tensor, value: Tensor, cache: LayerCache, step: PreparedStep) -> None: ...

    @abstractmethod
    def attention(self, query: Tensor, cache: LayerCache, step: PreparedStep, scale: float) -> Tensor:
        """The cache already holds the step's own keys. Returns a contiguous tensor of query's shape."""

    # ---- mixture of experts

    @abstractmethod
    def gating(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """[tokens, experts] to weights and int32 expert ids, both [tokens, top_k], heaviest first."""

    @abstractmethod
    def init_routing(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None = None, reader: Experts = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns rows sorted by expert [tokens * top_k, hidden_size], the int32 row of each (token, slot)
        in token-major order, and int64 rows for each expert.

        With `own`, only those experts get rows and counts. Other slots have the row -1, and the rows
        left over at the end hold anything.

        With `reader`, the rows serve only `grouped_matmul` by those experts, and may be quantised for them.
        """

    @abstractmethod
    def grouped_matmul(self, x: Tensor, experts: Experts, counts: Tensor) -> Tensor: ...

    def grouped_swiglu(self, x: Tensor, gate_up: Experts, counts: Tensor, reader: Experts) -> Tensor:
        """The result serves only `grouped_matmul` by `reader`, and may be quantised for it."""
        return self.swiglu(self.grouped_matmul(x, gate_up, counts))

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

    # ---- anything else

    def run_torch(self, action: Callable[[Tensor], object], x: Tensor, columns: int | None = None) -> Tensor:
        """Runs torch code, such as a collective, so that a replay of the step runs it again.

        `action(out)` writes the result: into x itself or, given `columns`, into an unset [len(x), columns].
        """
        out = x if columns is None else x.new_empty(len(x), columns)
        action(out)
        return out


class Graph(Protocol):
    def replay(self, step: Step) -> Tensor:
        """Starts the recorded pass on the same tensors, refilled. The result lasts until any graph runs."""

    def wait(self) -> None:
        """Until the replay has finished. Raises DeviceError if it takes too long."""


class FormatKernels(NamedTuple):
    """How one backend runs one weight format. Each function takes the backend, and then the arguments of its
    method of the same name. What it returns knows which kernel multiplies by it."""

    load_matrix: Callable[..., Matrix]
    load_experts: Callable[..., Experts]


class Backend(Operators):
    """The operators on one device, and what the runtime needs around them."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of the weights and the KV cache
    activation_dtype: torch.dtype
    page_size: int
    # Whether a token's logits have the same bits whatever else is in the step.
    batch_invariant = False
    can_capture = False  # settled by `choose_kernels`
    # By the name of the weight format. Weights of any other format are widened to float as they load.
    formats: ClassVar[dict[str, FormatKernels]]

    # ---- the device

    def activate(self) -> None:
        """Makes the device current for the calling thread."""

    def describe(self) -> dict[str, object]:
        """What speed and rounding depend on, as JSON values."""
        dtype = str(self.dtype).removeprefix("torch.")
        return {"backend": self.name, "device": str(self.device), "dtype": dtype, "torch": torch.__version__}

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    # ---- loading. Arguments may be views of a mapped file, so none of them is kept.

    def choose_kernels(self, shapes: OperatorShapes, check: SelfCheck = "replace") -> None:
        """For a model's sizes, before its weights take up the device."""

    @abstractmethod
    def load_vector(self, weight: Tensor) -> Tensor:
        """A tensor that keeps its layout, such as a norm's weight, in `activation_dtype`."""

    def load_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """parts: [out, in] each, joined along `out`, and alike in how they treat their input. Serves
        `linear`, `logits` and, if float, `embed`."""
        if kernels := self.formats.get(format_of(parts[0])):
            return kernels.load_matrix(self, parts, bias)
        return self.formats[FLOAT].load_matrix(self, [as_float(part) for part in parts], bias)

    def load_experts(self, count: int, experts: Iterable[Sequence[Weight]]) -> Experts:
        """Takes one expert at a time, each as the parts of a matrix. All have the same format."""
        rest = iter(experts)
        first = next(rest)
        experts = itertools.chain([first], rest)
        if kernels := self.formats.get(format_of(first[0])):
            return kernels.load_experts(self, count, experts)
        widened = ([as_float(part) for part in parts] for parts in experts)
        return self.formats[FLOAT].load_experts(self, count, widened)

    # ---- the KV cache

    @abstractmethod
    def new_caches(self, layers: int, pages: int, kv_heads: int, head_size: int) -> Sequence[LayerCache]:
        """A pool, with a cache for each layer. The next two methods take a whole pool."""

    @abstractmethod
    def move_kv(self, caches: Sequence[LayerCache], moves: Tensor) -> None:
        """Copies slots: int32 [2, count], sources and then targets. No source may be an earlier target."""

    def clear_pages(self, caches: Sequence[LayerCache], pages: Sequence[int]) -> None:
        """Removes NaNs from freed pages, for attention that multiplies unseen values by zero."""

    # ---- whole steps

    def prepare(self, step: Step) -> PreparedStep:
        """Derives, once for all layers, what the operators of attention need from a step."""
        return BareStep(step)

    @abstractmethod
    def sample(self, logits: Tensor, batch: SamplingBatch) -> Sampled:
        """The one place in a step where the host waits."""

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        """Records `forward`, and returns the record with the result of an ordinary run."""
        raise NotImplementedError(f"the {self.name} backend cannot record steps")
