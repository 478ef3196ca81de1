"""The reference backend: plain PyTorch on any device, rounding where transformers does."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ascend_llm.backends.graphs import capture_cuda
from ascend_llm.backends.grouped import GROUPED_FORMATS
from ascend_llm.backends.interface import Backend, Experts, FormatKernels, Graph, SelfCheck
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.torch_ops import attention, dense, moe
from ascend_llm.backends.torch_ops.attention import PagedCache, StepViews
from ascend_llm.backends.torch_ops.backend import TorchBackend
from ascend_llm.backends.torch_ops.grouped import GroupedLinear, GroupedStack
from ascend_llm.backends.torch_ops.loading import FLOAT_KERNELS, upload, upload_int8
from ascend_llm.backends.w8a8 import DYNAMIC, STATIC, Int8Weight
from ascend_llm.backends.weights import FLOAT, Weight


class Int8Linear:
    def __init__(self, backend: Backend, parts: Sequence[Int8Weight], bias: Tensor | None) -> None:
        self.weight = upload_int8(parts, backend.device)
        self.bias = None if bias is None else upload([bias], torch.float32, backend.device)

    def __call__(self, x: Tensor) -> Tensor:
        product = self.weight.product(x)
        return (product if self.bias is None else product + self.bias).to(x.dtype)


class SeparateExperts:
    """A matrix for each expert, which suits any format."""

    def __init__(self, backend: Backend, count: int, experts: Iterable[Sequence[Weight]]) -> None:
        self.matrices = [backend.load_matrix(parts) for parts in experts]

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        out = x.new_zeros(len(x), len(self.matrices[0].weight))
        return moe.expert_loop(out, counts, lambda expert, rows: self.matrices[expert](x[rows]))


FORMATS = {
    FLOAT: FLOAT_KERNELS,
    DYNAMIC: FormatKernels(Int8Linear, SeparateExperts),
    STATIC: FormatKernels(Int8Linear, SeparateExperts),
    **dict.fromkeys(GROUPED_FORMATS, FormatKernels(GroupedLinear, GroupedStack)),
}


def has_grouped_kernel(device: torch.device) -> bool:
    """Elsewhere torch's grouped product is a loop that reads its offsets on the host."""
    is_new_enough = hasattr(torch, "_grouped_mm") and torch.__version__ >= "2.9"
    return device.type == "cuda" and is_new_enough and torch.cuda.get_device_capability(device)[0] in (9, 10)


class ReferenceBackend(TorchBackend):
    name = "reference"
    page_size = 16
    formats = FORMATS
    _groups_on_device = False  # whether the experts' product can run without reading counts back

    rms_norm = staticmethod(dense.rms_norm)
    swiglu = staticmethod(dense.swiglu)
    gating = staticmethod(moe.gating)
    init_routing = staticmethod(moe.init_routing)
    finalize = staticmethod(moe.finalize)

    def choose_kernels(self, shapes: OperatorShapes, check: SelfCheck = "replace") -> None:
        aligned = shapes.hidden_size % 8 == shapes.expert_size % 8 == 0
        is_bfloat16 = self.dtype == torch.bfloat16 and not shapes.expert_formats
        self._groups_on_device = aligned and is_bfloat16 and has_grouped_kernel(self.device)
        self.can_capture = self.device.type == "cuda" and (self._groups_on_device or not shapes.experts)

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        return self._graph_pool.capture(self.device, lambda pool: capture_cuda(forward, pool))

    def rope(self, query: Tensor, key: Tensor, step: StepViews) -> tuple[Tensor, Tensor]:
        query, key = attention.rotate(query, *step.rotation), attention.rotate(key, *step.rotation)
        return attention.scale_query(query, step.step), key

    def write_kv(self, key: Tensor, value: Tensor, cache: PagedCache, step: StepViews) -> None:
        attention.write_kv(key, value, cache, step)

    def attention(self, query: Tensor, cache: PagedCache, step: StepViews, scale: float) -> Tensor:
        return attention.join([attention.attend(query, cache, step, batch, scale) for batch in step.batches])

    def grouped_matmul(self, x: Tensor, experts: Experts, counts: Tensor) -> Tensor:
        if not isinstance(experts, Tensor):
            product: Tensor = experts(x, counts)
            return product
        if self._groups_on_device:
            return torch._grouped_mm(x, experts, offs=counts.cumsum(0, dtype=torch.int32))
        return moe.grouped_matmul(x, experts, counts)
