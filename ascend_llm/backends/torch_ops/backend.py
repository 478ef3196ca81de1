"""What backends share if their weights and caches are torch tensors on a device."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_llm.backends.graphs import GraphPool
from ascend_llm.backends.interface import Backend, DeltaTokens, Matrix
from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.backends.shapes import DeltaShape, LatentShape, SigmoidRouting
from ascend_llm.backends.step import Step
from ascend_llm.backends.torch_ops import attention, delta_rule, dense, latent, moe, sampler, states
from ascend_llm.backends.torch_ops.attention import PagedCache, StepViews
from ascend_llm.backends.torch_ops.dense import Linear, WideLinear
from ascend_llm.backends.torch_ops.latent import LatentCache
from ascend_llm.backends.torch_ops.loading import upload
from ascend_llm.backends.torch_ops.states import States
from ascend_llm.util.host import cpu_name, host_memory

_thread = threading.local()


class TorchBackend(Backend):
    """The device's housekeeping, and the operators for which no backend has a kernel of its own.

    A loaded matrix has a `weight` [out, in], and is called with x. Float experts are one tensor
    [experts, in, out], and others are called with x and the counts.
    """

    apply_gate = staticmethod(dense.apply_gate)
    add_gated = staticmethod(dense.add_gated)
    l2_norm = staticmethod(dense.l2_norm)
    layer_norm = staticmethod(dense.layer_norm)
    head_linear = staticmethod(dense.head_linear)
    delta_gates = staticmethod(delta_rule.gates)
    commit_drafts = staticmethod(states.commit_drafts)

    def __init__(
        self, dtype: torch.dtype, device: torch.device | str = "cpu", state_dtype: torch.dtype = torch.float32
    ) -> None:
        self.dtype = self.activation_dtype = dtype
        self.state_dtype = state_dtype
        self.device = torch.device(device)
        self._graph_pool = GraphPool()

    def activate(self) -> None:
        if self.device.type not in ("cuda", "npu"):
            return
        module = torch.get_device_module(self.device)
        # A new thread has no device context on an NPU, whatever `current_device` says.
        if not hasattr(_thread, self.device.type) or module.current_device() != self.device.index:
            module.set_device(self.device.index)
            setattr(_thread, self.device.type, True)

    def describe(self) -> dict[str, object]:
        if self.device.type == "cpu":
            return {**super().describe(), "chip": cpu_name(), "threads": torch.get_num_threads()}
        name_of = getattr(torch.get_device_module(self.device), "get_device_name", str)
        return {**super().describe(), "chip": name_of(self.device)}

    def memory(self) -> tuple[int, int]:
        if self.device.type == "cpu":
            return host_memory()
        module = torch.get_device_module(self.device)
        module.empty_cache()
        free, total = module.mem_get_info(self.device)
        return free, total

    def load_vector(self, weight: Tensor, *, wide: bool = False) -> Tensor:
        return upload([weight], torch.float32 if wide else self.dtype, self.device)

    def load_wide_matrix(self, weight: Tensor) -> Matrix:
        return WideLinear(self.load_vector(weight, wide=True), None)

    def load_heads(self, weight: Tensor) -> Tensor:
        return self.load_vector(weight.mT)

    def new_caches(self, layers: int, pages: int, kv_heads: int, head_size: int) -> list[PagedCache]:
        keys, values = (self._new_pool(layers, pages, kv_heads, head_size) for _ in range(2))
        return [PagedCache(keys, values, layer) for layer in range(layers)]

    def new_latent_caches(self, layers: int, pages: int, shape: LatentShape) -> list[LatentCache]:
        pools = [self._new_pool(layers, pages, 1, size) for size in shape if size]
        return [LatentCache(pools, layer) for layer in range(layers)]

    def _new_pool(self, layers: int, pages: int, heads: int, size: int) -> Tensor:
        allocate = torch.empty if self.device.type == "cpu" else torch.zeros  # untouched host pages are free
        return allocate(layers, pages, self.page_size, heads, size, dtype=self.dtype, device=self.device)

    def move_kv(self, caches: Sequence[PagedCache], moves: Tensor) -> None:
        layers, pages = caches[0].key_pool.shape[:2]
        first_slots = torch.arange(layers, device=self.device) * (pages * self.page_size)
        sources, targets = (moves.long()[:, None] + first_slots[:, None]).flatten(1)  # [layers * count]
        for pool in caches[0].pools:
            slots = pool.flatten(0, 2)
            slots.index_copy_(0, targets, slots.index_select(0, sources))

    def clear_pages(self, caches: Sequence[PagedCache], pages: Sequence[int]) -> None:
        layers, each = caches[0].key_pool.shape[:2]
        index = (torch.arange(layers)[:, None] * each + torch.tensor(pages)).flatten().to(self.device)
        for pool in caches[0].pools:
            pool.flatten(0, 1).index_fill_(0, index, 0)

    def rotate(self, x: Tensor, step: StepViews, *, interleaved: bool) -> Tensor:
        cos, sin = step.rotation
        return self._rotate(attention.deinterleave(x, cos.shape[-1]) if interleaved else x, cos, sin)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return attention.rotate(x, cos, sin)

    def write_latent(self, parts: Sequence[Tensor | None], cache: LatentCache, step: StepViews) -> None:
        latent.write(parts, cache, step)

    def select_keys(
        self, query: Tensor, weights: Tensor, cache: LatentCache, step: StepViews, top_k: int
    ) -> Tensor:
        return attention.join(
            [latent.select_keys(query, weights, cache, step, batch, top_k) for batch in step.batches]
        )

    def latent_attention(
        self,
        query: Tensor,
        rotary_query: Tensor,
        cache: LatentCache,
        step: StepViews,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        parts = [
            latent.attend(query, rotary_query, cache, step, batch, scale, selected) for batch in step.batches
        ]
        return attention.join(parts)

    def sigmoid_gating(
        self, logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, routing: SigmoidRouting
    ) -> tuple[Tensor, Tensor]:
        weights, expert_ids = moe.sigmoid_gating(logits, bias, top_k, renormalize, routing)
        return weights.to(self.dtype), expert_ids

    def new_states(self, shape: DeltaShape, slots: int, log_rows: int) -> States:
        return States.of(shape, slots, log_rows, self.state_dtype, self.device)

    def convolve(self, x: Tensor, weight: Tensor, cache: States, step: StepViews) -> Tensor:
        return states.convolve(x, weight, cache, step)

    def delta_rule(
        self, tokens: DeltaTokens, cache: States, step: StepViews, *, with_updates: bool
    ) -> tuple[Tensor, Tensor | None]:
        return states.run_delta_rule(tokens, cache, step, with_updates, *self._delta_kernels())

    def _delta_kernels(self) -> tuple[states.Take, states.Take]:
        """For runs of one token, and for longer ones."""
        return delta_rule.take_one, delta_rule.take_many

    def prepare(self, step: Step) -> StepViews:
        return StepViews(step, self.page_size, self.dtype)

    def embed(self, table: Linear, token_ids: Tensor, scale: float) -> Tensor:
        rows = table.weight.index_select(0, token_ids)
        return rows if scale == 1 else rows * scale

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        product: Tensor = matrix(x)
        return product

    def logits(self, hidden: Tensor, rows: Tensor, head: Matrix, divisor: float) -> Tensor:
        if not len(rows):  # a prompt's early chunks; vendor operators refuse empty tensors
            return torch.empty(0, len(head.weight), dtype=torch.float32, device=self.device)
        logits = self.linear(hidden.index_select(0, rows), head).float()
        return logits if divisor == 1 else logits / divisor

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Sampled:
        return sampler.sample(logits, batch)
