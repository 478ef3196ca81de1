"""The Ascend backend: each operator on the best kernel that passed the self-check, or in plain PyTorch."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_llm.backends.ascend import device, environment, graphs, kernels
from ascend_llm.backends.ascend.check import self_check
from ascend_llm.backends.ascend.kernels import PLAIN
from ascend_llm.backends.ascend.ops import attention, delta_rule, grouped, int8, latent, moe
from ascend_llm.backends.grouped import GROUPED_FORMATS
from ascend_llm.backends.interface import Experts, FormatKernels, Graph, Matrix, SelfCheck
from ascend_llm.backends.shapes import OperatorShapes, SigmoidRouting
from ascend_llm.backends.torch_ops import dense
from ascend_llm.backends.torch_ops.attention import PagedCache, StepViews, with_unrotated
from ascend_llm.backends.torch_ops.backend import TorchBackend
from ascend_llm.backends.torch_ops.latent import LatentCache
from ascend_llm.backends.torch_ops.loading import FLOAT_KERNELS
from ascend_llm.backends.torch_ops.states import Take
from ascend_llm.backends.w8a8 import DYNAMIC, STATIC
from ascend_llm.backends.weights import FLOAT

logger = logging.getLogger(__name__)

FORMATS = {
    FLOAT: FLOAT_KERNELS,
    DYNAMIC: FormatKernels(int8.Int8Linear, int8.Int8Experts),
    STATIC: FormatKernels(int8.Int8Linear, int8.Int8Experts),
    **dict.fromkeys(GROUPED_FORMATS, FormatKernels(grouped.WeightOnlyLinear, grouped.GroupedExperts)),
}


class AscendBackend(TorchBackend):
    name = "ascend"
    page_size = kernels.NPU_PAGE_SIZE
    formats = FORMATS
    takes_wide_norms = False

    def __init__(
        self,
        dtype: torch.dtype,
        place: torch.device,
        state_dtype: torch.dtype = torch.float32,
        *,
        manual_finalize: bool = False,
    ) -> None:
        super().__init__(dtype, place, state_dtype)
        self._dtype_name = str(dtype).removeprefix("torch.")
        self._manual_finalize = manual_finalize
        self._capture_stream = None
        # Each operator's kernel. Until there is a model to choose for, it is the best, untried.
        self.kernels = kernels.first_choices(self._candidates(kernels.QWEN3_30B), kernels.QWEN3_30B)

    def choose_kernels(self, shapes: OperatorShapes, check: SelfCheck = "replace") -> None:
        shapes = dataclasses.replace(shapes, state_dtype=str(self.state_dtype).removeprefix("torch."))
        candidates = self._candidates(shapes)
        if any(
            candidates.get(name) == [PLAIN]
            for name in ("causal_attention", "latent_attention", "sparse_attention")
        ):
            logger.warning(
                "Attention runs in plain PyTorch, which is slow: the vendor's takes only float16 or "
                "bfloat16, and head sizes that are multiples of 16, or latents of 512 and 64."
            )
        if check == "off":
            self.kernels = kernels.first_choices(candidates, shapes)
            return
        index = self.device.index
        chip = torch_npu.npu.get_device_name(index)
        setup = self_check.Setup(index, chip, device.versions(), self._dtype_name, shapes, candidates)
        self.kernels = self_check.choose_kernels(setup, strict=check == "strict")

    @property
    def has_slow_trees(self) -> bool:  # type: ignore[override]
        return self.kernels.get("tree_attention", PLAIN) == PLAIN

    def _candidates(self, shapes: OperatorShapes) -> dict[str, list[str]]:
        candidates = kernels.candidates_for(shapes, self._dtype_name)
        if self._manual_finalize and shapes.experts:
            candidates["finalize"] = [PLAIN]
        if environment.setting_against_graphs():
            candidates.pop("graph_update", None)
        return candidates

    def describe(self) -> dict[str, object]:
        return {**super().describe(), **device.versions(), "forms": dict(self.kernels)}

    @property
    def can_capture(self) -> bool:  # type: ignore[override]
        if setting := environment.setting_against_graphs():
            logger.warning("Steps run eagerly, which is slower, because %s rules out graph replay.", setting)
            return False
        # A plain grouped product reads its counts on the host.
        return PLAIN not in (kernel for name, kernel in self.kernels.items() if "grouped_matmul" in name)

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        stream = self._capture_stream = self._capture_stream or torch_npu.npu.Stream()
        overlaps = self.kernels["graph_update"] == kernels.UPDATE_DURING_REPLAY
        record = functools.partial(graphs.capture, forward, stream=stream, overlaps_updates=overlaps)
        return self._graph_pool.capture(self.device, record)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Tensor:
        if self.kernels["rms_norm"] == PLAIN:
            return dense.rms_norm(x, weight, epsilon, bias)
        normed: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon)[0]
        return normed if bias is None else normed.add_(bias)

    def add_rms_norm(
        self,
        residual: Tensor,
        branch: Tensor,
        scale: float,
        weight: Tensor,
        epsilon: float,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if self.kernels["add_rms_norm"] == PLAIN:
            return super().add_rms_norm(residual, branch, scale, weight, epsilon, bias)
        scaled = branch if scale == 1 else branch * scale
        normed, _, total = torch_npu.npu_add_rms_norm(residual, scaled, weight, epsilon)
        return normed if bias is None else normed.add_(bias), total

    def add_rms_norm_for(self, reader: Matrix, *arguments: Any) -> tuple[Tensor, Tensor]:
        # A format's matrix may know how to quantise its input as it is normed.
        fused = getattr(reader, "add_rms_norm", None)
        return (fused(*arguments) if fused else None) or self.add_rms_norm(*arguments)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        if self.kernels["swiglu"] == PLAIN:
            return dense.swiglu(gate_up)
        activated: Tensor = torch_npu.npu_swiglu(gate_up.contiguous())
        return activated

    def rope(self, query: Tensor, key: Tensor, step: StepViews) -> tuple[Tensor, Tensor]:
        return attention.rope(query, key, step, self.kernels["rope"])

    def write_kv(self, key: Tensor, value: Tensor, cache: PagedCache, step: StepViews) -> None:
        attention.write_kv(key, value, cache, step, self.kernels["kv_write"])

    def attention(self, query: Tensor, cache: PagedCache, step: StepViews, scale: float) -> Tensor:
        causal, tree = self.kernels["causal_attention"], self.kernels["tree_attention"]
        return attention.attend(query, cache, step, scale, causal, tree)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.kernels["rotate"] == PLAIN:
            return super()._rotate(x, cos, sin)
        turned = torch_npu.npu_rotary_mul(x[..., : cos.shape[-1]].contiguous()[None], cos[None], sin[None])
        return with_unrotated(turned[0], x)

    def write_latent(self, parts: Sequence[Tensor | None], cache: LatentCache, step: StepViews) -> None:
        (super().write_latent if self.kernels["latent_write"] == PLAIN else latent.write)(parts, cache, step)

    def store_latent(
        self, x: Tensor, weight: Tensor, epsilon: float, cache: LatentCache, step: StepViews
    ) -> None:
        store = super().store_latent if self.kernels["latent_store"] == PLAIN else latent.store
        store(x, weight, epsilon, cache, step)

    def select_keys(
        self, query: Tensor, weights: Tensor, cache: LatentCache, step: StepViews, top_k: int
    ) -> Tensor:
        select = super().select_keys if self.kernels["indexer"] == PLAIN else latent.select_keys
        return select(query, weights, cache, step, top_k)

    def latent_attention(
        self,
        query: Tensor,
        rotary_query: Tensor,
        cache: LatentCache,
        step: StepViews,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        if self.kernels["latent_attention" if selected is None else "sparse_attention"] == PLAIN:
            return super().latent_attention(query, rotary_query, cache, step, scale, selected)
        if selected is None:
            return latent.attend(query, rotary_query, cache, step, scale)
        return latent.attend_sparsely(query, rotary_query, cache, step, scale, selected)

    def _delta_kernels(self) -> tuple[Take, Take]:
        take_one, take_many = super()._delta_kernels()
        return (
            take_one if self.kernels["delta_step"] == PLAIN else delta_rule.take_one,
            take_many if self.kernels["delta_chunks"] == PLAIN else delta_rule.take_many,
        )

    def gating(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        return moe.gating(logits, top_k, renormalize, self.kernels["gating"])

    def sigmoid_gating(
        self, logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, routing: SigmoidRouting
    ) -> tuple[Tensor, Tensor]:
        if self.kernels["sigmoid_gating"] == PLAIN or not renormalize:
            return super().sigmoid_gating(logits, bias, top_k, renormalize, routing)
        weights, expert_ids = moe.sigmoid_gating(logits, bias, top_k, routing)
        return weights.to(self.dtype), expert_ids

    def init_routing(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None = None, reader: Experts = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # A format's experts may know how to quantise their rows as they are sorted.
        route = getattr(reader, "route", None)
        routed = route(x, expert_ids, experts, own) if route else None
        return routed or moe.init_routing(x, expert_ids, experts, own, self.kernels["routing"])

    def grouped_matmul(self, x: Tensor, experts: Experts, counts: Tensor) -> Tensor:
        if isinstance(experts, Tensor):
            return moe.grouped_matmul(x, experts, counts, self.kernels["grouped_matmul"])
        product: Tensor = experts(x, counts)
        return product

    def grouped_swiglu(self, x: Tensor, gate_up: Experts, counts: Tensor, reader: Experts) -> Tensor:
        fused = getattr(gate_up, "swiglu", None)
        rows: Tensor | None = fused(x, counts, reader) if fused else None
        return super().grouped_swiglu(x, gate_up, counts, reader) if rows is None else rows

    def finalize(
        self,
        rows: Tensor,
        row_index: Tensor,
        weights: Tensor,
        expert_ids: Tensor | None = None,
        own: range | None = None,
    ) -> Tensor:
        return moe.finalize(rows, row_index, weights, expert_ids, own, self.kernels["finalize"])
