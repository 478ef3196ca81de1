"""The seam between the model and the hardware, at the height of the vendor's fused operators."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.backends.shapes import DeltaShape, LatentShape, OperatorShapes, SigmoidRouting
from ascend_llm.backends.step import BareStep, Step
from ascend_llm.backends.weights import FLOAT, Weight, as_float, format_of

# Each backend chooses its own layouts. Others only hand these back to it.
Matrix = Any
Experts = Any
LayerCache = Any
PreparedStep = Any  # a `BareStep`, or a subclass that holds what the backend derives from the step

SelfCheck = Literal["replace", "strict", "off"]
SELF_CHECKS = get_args(SelfCheck)


class DeltaTokens(NamedTuple):
    query: Tensor  # [tokens, key_heads, key_size]
    key: Tensor
    value: Tensor  # [tokens, value_heads, value_size]
    beta: Tensor  # [tokens, value_heads]
    log_decay: Tensor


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
    def apply_gate(self, x: Tensor, gate: Tensor, *, silu: bool) -> Tensor:
        """x times the SiLU, or else the sigmoid, of gate. Each is [tokens, heads, size]."""

    @abstractmethod
    def add_gated(self, x: Tensor, addend: Tensor, gate: Tensor | None) -> Tensor:
        """x + sigmoid(gate) * addend, with gate [tokens, 1]. Without one, x + addend."""

    @abstractmethod
    def logits(self, hidden: Tensor, rows: Tensor, head: Matrix, divisor: float) -> Tensor:
        """Returns float32 [len(rows), vocab_size]."""

    # ---- attention

    @abstractmethod
    def rope(self, query: Tensor, key: Tensor, step: PreparedStep) -> tuple[Tensor, Tensor]:
        """Rotates by halves as much of [tokens, heads, head_size] as the step has angles for, and scales the
        query. May overwrite its inputs."""

    @abstractmethod
    def write_kv(self, key: Tensor, value: Tensor, cache: LayerCache, step: PreparedStep) -> None: ...

    @abstractmethod
    def attention(self, query: Tensor, cache: LayerCache, step: PreparedStep, scale: float) -> Tensor:
        """The cache already holds the step's own keys. Returns a contiguous tensor of query's shape."""

    # ---- latent attention

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None) -> Tensor:
        """x: [tokens, size]."""

    @abstractmethod
    def head_linear(self, x: Tensor, heads: Matrix) -> Tensor:
        """[tokens, heads, in] to [tokens, heads, out], by a matrix for each head."""

    @abstractmethod
    def rotate(self, x: Tensor, step: PreparedStep, *, interleaved: bool) -> Tensor:
        """RoPE on the start of each head of [tokens, heads, size]. If `interleaved`, it pairs neighbours, and
        the result has the first of each pair in its first half."""

    @abstractmethod
    def write_latent(self, parts: Sequence[Tensor | None], cache: LayerCache, step: PreparedStep) -> None:
        """parts: [tokens, size] each, in the order of a LatentShape. One that is None is left alone."""

    def store_latent(
        self, x: Tensor, weight: Tensor, epsilon: float, cache: LayerCache, step: PreparedStep
    ) -> None:
        """Norms the start of x [tokens, size], rotates the interleaved rest, and writes both."""
        latent = self.rms_norm(x[:, : len(weight)], weight, epsilon)
        rotary_key = self.rotate(x[:, None, len(weight) :], step, interleaved=True)[:, 0]
        self.write_latent([latent, rotary_key], cache, step)

    @abstractmethod
    def select_keys(
        self, query: Tensor, weights: Tensor, cache: LayerCache, step: PreparedStep, top_k: int
    ) -> Tensor:
        """A cached index key scores the sum over heads of weight * relu(query * key).

        Returns int32 [tokens, top_k]: the positions of each token's best keys in its own text, and then -1.
        """

    @abstractmethod
    def latent_attention(
        self,
        query: Tensor,
        rotary_query: Tensor,
        cache: LayerCache,
        step: PreparedStep,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        """A key is a latent and its rotary key, and the latent is also the value. Returns query's shape."""

    # ---- gated delta layers

    @abstractmethod
    def convolve(self, x: Tensor, weight: Tensor, cache: LayerCache, step: PreparedStep) -> Tensor:
        """The SiLU of the causal convolution of each channel of x [tokens, channels] with float32 weight
        [channels, width]. Keeps each run's last inputs in its state."""

    @abstractmethod
    def l2_norm(self, x: Tensor, epsilon: float) -> Tensor:
        """x / sqrt(sum(x * x) + epsilon), for each head of [tokens, heads, size]."""

    @abstractmethod
    def delta_gates(self, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
        """beta = sigmoid(b), and in float32 log_decay = -exp(a_log) * softplus(a + dt_bias)."""

    @abstractmethod
    def delta_rule(
        self, tokens: DeltaTokens, cache: LayerCache, step: PreparedStep, *, with_updates: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Takes each token into its state S, [value_size, key_size] for each value head:

            S *= exp(log_decay);  update = beta * (value - S key);  S += outer(update, key)

        Returns S query / sqrt(key_size) and, if asked, the updates. Each is contiguous, in value's shape.
        """

    # ---- mixture of experts

    @abstractmethod
    def gating(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """[tokens, experts] to weights and int32 expert ids, both [tokens, top_k], heaviest first."""

    @abstractmethod
    def sigmoid_gating(
        self, logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, routing: SigmoidRouting
    ) -> tuple[Tensor, Tensor]:
        """As `gating`, from a float32 bias and logits. The expert with the best score comes first."""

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
    state_dtype = torch.float32  # of the matrices in recurrent states
    takes_wide_norms = True  # whether a norm's weight may be float32 when the activations are not
    page_size: int
    # Whether a token's logits have the same bits whatever else is in the step.
    batch_invariant = False
    can_capture = False  # settled by `choose_kernels`
    has_slow_trees = False  # likewise: whether a tree of guesses costs much more than a chain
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
    def load_vector(self, weight: Tensor, *, wide: bool = False) -> Tensor:
        """A tensor that keeps its layout, such as a norm's weight: in `activation_dtype`, or in float32."""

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

    @abstractmethod
    def load_wide_matrix(self, weight: Tensor) -> Matrix:
        """One by which `linear` computes, and returns, float32."""

    @abstractmethod
    def load_heads(self, weight: Tensor) -> Matrix:
        """[heads, out, in], for `head_linear`."""

    # ---- the KV cache

    @abstractmethod
    def new_caches(self, layers: int, pages: int, kv_heads: int, head_size: int) -> Sequence[LayerCache]:
        """A pool, with a cache for each layer. `move_kv` and `clear_pages` take a whole pool."""

    @abstractmethod
    def new_latent_caches(self, layers: int, pages: int, shape: LatentShape) -> Sequence[LayerCache]:
        """Such a pool, too."""

    @abstractmethod
    def move_kv(self, caches: Sequence[LayerCache], moves: Tensor) -> None:
        """Copies slots: int32 [2, count], sources and then targets. No source may be an earlier target."""

    def clear_pages(self, caches: Sequence[LayerCache], pages: Sequence[int]) -> None:
        """Removes NaNs from freed pages, for attention that multiplies unseen values by zero."""

    # ---- recurrent states

    @abstractmethod
    def new_states(self, shape: DeltaShape, slots: int, log_rows: int) -> LayerCache:
        """One layer's states and its log of drafts. The blank slot and the blank row are zero."""

    @abstractmethod
    def commit_drafts(self, cache: LayerCache, commits: Tensor) -> None:
        """Takes logged drafts into states. No source may be an earlier commit's target.

        commits: int32 [commits, 3 + width]: the source slot, the target slot, the number of drafts, and their
        log rows followed by blank ones. A graph may record this call.
        """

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
