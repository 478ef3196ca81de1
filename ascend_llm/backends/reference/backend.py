"""The reference backend: plain PyTorch on any device, rounding where transformers does."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.ascend.device import activate_npu
from ascend_llm.backends.extension import stack_experts
from ascend_llm.backends.graphs import GraphPool, capture_cuda
from ascend_llm.backends.interface import Backend, Experts, Graph, Matrix, SelfCheck
from ascend_llm.backends.quantized import Int8Part, Part, floats, int8_product, int8s
from ascend_llm.backends.sampling import Sampled, SamplingBatch
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.step import Step
from ascend_llm.backends.torch_ops import sampler
from ascend_llm.backends.torch_ops.attention import PagedCache, StepViews, attend, join
from ascend_llm.util.host import cpu_name, host_memory


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None


@dataclass(frozen=True)
class Int8Linear:
    weight: Int8Part
    bias: Tensor | None  # float32


def forward_permutation(expert_ids: Tensor, own: range | None = None) -> tuple[Tensor, Tensor]:
    """The flat (token, slot) of each expanded row, and its inverse, the row of each (token, slot)."""
    # An NPU sorts integers on its slow control CPU. float32 holds these exactly.
    keys = expert_ids.flatten().float()
    elsewhere = None if own is None else (keys < own.start) | (keys >= own.stop)
    order = (keys if elsewhere is None else keys.masked_fill(elsewhere, math.inf)).sort(stable=True).indices
    rows = torch.arange(len(order), dtype=torch.int32, device=order.device)
    row_index = torch.empty_like(rows).scatter_(0, order, rows)
    return order, row_index if elsewhere is None else row_index.masked_fill(elsewhere, -1)


def has_grouped_kernel(device: torch.device) -> bool:
    """Elsewhere torch's grouped product is a loop that reads its offsets on the host."""
    is_new_enough = hasattr(torch, "_grouped_mm") and torch.__version__ >= "2.9"
    return device.type == "cuda" and is_new_enough and torch.cuda.get_device_capability(device)[0] in (9, 10)


class ReferenceBackend(Backend):
    name = "reference"
    page_size = 16

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = self.activation_dtype = dtype
        self.device = torch.device(device)
        self._has_experts = True
        self._groups_on_device = False  # whether the experts' product can run without reading counts back
        self._graph_pool = GraphPool()

    def fit(self, shapes: OperatorShapes, check: SelfCheck = "replace") -> None:
        self._has_experts = shapes.experts > 0
        aligned = shapes.hidden_size % 8 == shapes.expert_size % 8 == 0
        is_bfloat16 = self.dtype == torch.bfloat16 and not (shapes.dynamic_experts or shapes.static_experts)
        self._groups_on_device = aligned and is_bfloat16 and has_grouped_kernel(self.device)

    def activate(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        elif self.device.type == "npu":
            activate_npu(self.device.index)

    def describe(self) -> dict[str, object]:
        if self.device.type == "cpu":
            return {**super().describe(), "chip": cpu_name(), "threads": torch.get_num_threads()}
        name_of = getattr(torch.get_device_module(self.device), "get_device_name", str)
        return {**super().describe(), "chip": name_of(self.device)}

    def load_vector(self, weight: Tensor) -> Tensor:
        return self._upload([weight])

    def load_matrix(self, parts: Sequence[Part], bias: Tensor | None = None) -> Matrix:
        if quantized := int8s(parts):
            return self._load_int8(quantized, bias)
        return Linear(self._upload(floats(parts)), None if bias is None else self._upload([bias]))

    def load_experts(self, count: int, experts: Iterable[Sequence[Part]]) -> Experts:
        rest = iter(experts)
        first = next(rest)
        experts = itertools.chain([first], rest)
        if int8s(first):
            return self._load_int8_experts(count, map(int8s, experts))
        return self._load_float_experts(count, map(floats, experts))

    def _load_int8(self, parts: Sequence[Int8Part], bias: Tensor | None) -> Matrix:
        biases = [part.integer_bias for part in parts if part.integer_bias is not None]
        joined = Int8Part(
            self._upload([part.values for part in parts], torch.int8),
            self._upload([part.scale for part in parts], torch.float32),
            parts[0].static,
            self._upload(biases, torch.int32) if biases else None,
        )
        return Int8Linear(joined, None if bias is None else self._upload([bias], torch.float32))

    def _load_int8_experts(self, count: int, experts: Iterable[Sequence[Int8Part]]) -> Experts:
        return [ReferenceBackend._load_int8(self, parts, None) for parts in experts]

    def _load_float_experts(self, count: int, experts: Iterable[Sequence[Tensor]]) -> Tensor:
        """Returns [experts, in, out]."""
        if self.device.type == "cpu":
            return stack_experts(count, experts, self.dtype)
        stack = None
        for expert, parts in enumerate(experts):  # the host holds one expert at a time
            staged = stack_experts(1, [parts], self.dtype)[0]
            if stack is None:
                stack = torch.empty(count, *staged.shape, dtype=self.dtype, device=self.device)
            stack[expert].copy_(staged)
        assert stack is not None
        return stack

    def _upload(self, parts: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """Joins the parts on the device. Copies straight from a file mapping can hang an NPU, so they
        pass through ordinary memory, 64 MiB at a time."""
        dtype = dtype or self.dtype
        joined = torch.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype, device=self.device)
        row = 0
        for part in parts:
            for chunk in part.split(max(1, (64 << 20) // (part[0].numel() * dtype.itemsize))):
                joined[row : row + len(chunk)].copy_(chunk.to(dtype, copy=self.device.type != "cpu"))
                row += len(chunk)
        return joined

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> PagedCache:
        shape = (pages, self.page_size, kv_heads, head_size)
        allocate = torch.empty if self.device.type == "cpu" else torch.zeros  # untouched host pages are free
        return PagedCache(*(allocate(shape, dtype=self.dtype, device=self.device) for _ in range(2)))

    def memory(self) -> tuple[int, int]:
        if self.device.type == "cpu":
            return host_memory()
        module = torch.get_device_module(self.device)
        module.empty_cache()
        free, total = module.mem_get_info(self.device)
        return free, total

    def embed(self, table: Linear, token_ids: Tensor, scale: float) -> Tensor:
        rows = table.weight.index_select(0, token_ids)
        return rows if scale == 1 else rows * scale

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)

    def add_rms_norm(
        self, residual: Tensor, branch: Tensor, scale: float, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        total = torch.add(residual, branch, alpha=scale)
        return self.rms_norm(total, weight, epsilon), total

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, Int8Linear):
            product = int8_product(x, matrix.weight)
            return (product if matrix.bias is None else product + matrix.bias).to(x.dtype)
        return functional.linear(x, matrix.weight, matrix.bias)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up

    def logits(self, hidden: Tensor, rows: Tensor, head: Matrix, divisor: float) -> Tensor:
        if not len(rows):  # a prompt's early chunks; vendor operators refuse empty tensors
            return torch.empty(0, len(head.weight), dtype=torch.float32, device=self.device)
        logits = self.linear(hidden.index_select(0, rows), head).float()
        return logits if divisor == 1 else logits / divisor

    def prepare(self, step: Step) -> StepViews:
        return StepViews(step, self.page_size, self.dtype)

    def rope(self, query: Tensor, key: Tensor, step: StepViews) -> tuple[Tensor, Tensor]:
        query, key = self._rotate(query, key, *step.rotation)
        scale = step.step.query_scale
        return query if scale is None else (query * scale[:, None, None]).to(query.dtype), key

    def _rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        return rotate(query), rotate(key)

    def write_kv(self, key: Tensor, value: Tensor, cache: PagedCache, step: StepViews) -> None:
        cache.keys.flatten(0, 1).index_copy_(0, step.slots, key)
        cache.values.flatten(0, 1).index_copy_(0, step.slots, value)

    def attention(self, query: Tensor, cache: PagedCache, step: StepViews, scale: float) -> Tensor:
        return join([attend(query, cache, step, group, scale) for group in step.groups])

    def move_kv(self, caches: Sequence[PagedCache], sources: Sequence[int], targets: Sequence[int]) -> None:
        source_slots, target_slots = torch.tensor([sources, targets]).to(self.device)
        for cache in caches:
            for stored in (cache.keys.flatten(0, 1), cache.values.flatten(0, 1)):
                stored.index_copy_(0, target_slots, stored.index_select(0, source_slots))

    def clear_pages(self, caches: Sequence[PagedCache], pages: Sequence[int]) -> None:
        index = torch.tensor(pages).to(self.device)
        for cache in caches:
            cache.keys.index_fill_(0, index, 0)
            cache.values.index_fill_(0, index, 0)

    def gating(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        # Unlike topk, a stable sort gives ties to the lower id, as the vendor's operator does.
        expert_ids = logits.float().sort(dim=-1, descending=True, stable=True).indices[:, :top_k]
        weights = logits.float().softmax(-1).gather(1, expert_ids)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights.to(logits.dtype), expert_ids.int()

    def init_routing(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        order, row_index = forward_permutation(expert_ids, own)
        own = own or range(experts)
        # bincount would wait for the device.
        counts = (expert_ids.reshape(-1, 1) == torch.arange(own.start, own.stop, device=x.device)).sum(0)
        return x.index_select(0, order // expert_ids.shape[1]), row_index, counts

    def grouped_matmul(self, x: Tensor, experts: Experts, counts: Tensor) -> Tensor:
        is_float = isinstance(experts, Tensor)
        if self._groups_on_device and is_float:
            return torch._grouped_mm(x, experts, offs=counts.cumsum(0, dtype=torch.int32))
        out = x.new_zeros(len(x), experts.shape[2] if is_float else len(experts[0].weight))
        row = 0
        for expert, count in enumerate(counts.tolist()):
            if count:
                rows, weight = x[row : row + count], experts[expert]
                out[row : row + count] = rows @ weight if is_float else self.linear(rows, weight)
            row += count
        return out

    def finalize(
        self,
        rows: Tensor,
        row_index: Tensor,
        weights: Tensor,
        expert_ids: Tensor | None = None,
        own: range | None = None,
    ) -> Tensor:
        if own is None:
            gathered = rows.index_select(0, row_index)
        else:
            gathered = rows.index_select(0, row_index.clamp(min=0)).masked_fill(row_index[:, None] < 0, 0)
        gathered = gathered.view(*weights.shape, -1)  # [tokens, top_k, hidden_size]
        return (gathered.float() * weights[..., None]).sum(1).to(rows.dtype)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Sampled:
        return sampler.sample(logits, batch)

    def can_capture(self) -> bool:
        return self.device.type == "cuda" and (self._groups_on_device or not self._has_experts)

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        return self._graph_pool.capture(self.device, lambda pool: capture_cuda(forward, pool))
