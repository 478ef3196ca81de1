"""The Ascend backend: each operator in its chosen vendor form, or else as the reference backend has it."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.ascend import device, environment, graphs
from ascend_llm.backends.ascend import kernels as forms
from ascend_llm.backends.ascend.check import self_check
from ascend_llm.backends.ascend.kernels import PLAIN
from ascend_llm.backends.ascend.ops import attention, int8
from ascend_llm.backends.ascend.ops.experts import vendor_grouped_matmul, vendor_routing
from ascend_llm.backends.interface import Experts, Graph, Matrix, SelfCheck
from ascend_llm.backends.quantized import Int8Part
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.backends.reference.backend import forward_permutation
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.torch_ops.attention import PagedCache, StepViews, attend, join

logger = logging.getLogger(__name__)


class AscendBackend(ReferenceBackend):
    name = "ascend"
    page_size = forms.NPU_PAGE_SIZE

    def __init__(self, dtype: torch.dtype, place: torch.device, *, manual_finalize: bool = False) -> None:
        super().__init__(dtype, place)
        self.manual_finalize = manual_finalize
        self.forms: dict[str, str] = {}  # filled by `fit`; without it, each call takes its best form
        self._capture_stream = None

    def fit(self, shapes: OperatorShapes, check: SelfCheck = "replace") -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        candidates = forms.forms_for(shapes, dtype)
        if self.manual_finalize and shapes.experts:
            candidates["finalize"] = [PLAIN]
        if candidates["causal_attention"] == [PLAIN]:
            logger.warning(
                "Attention runs in plain PyTorch, which is slow: the vendor's takes only float16 or "
                "bfloat16, and head sizes that are multiples of 16."
            )
        if check == "off":
            self.forms = {operator: choices[0] for operator, choices in candidates.items()}
            return
        chip = torch_npu.npu.get_device_name(self.device.index)
        subject = self_check.Subject(self.device.index, chip, device.versions(), dtype, shapes, candidates)
        self.forms = self_check.choose_forms(subject, strict=check == "strict")

    def describe(self) -> dict[str, object]:
        return {**super().describe(), **device.versions(), "forms": self.forms}

    def _form(self, operator: str, head_size: int = 128) -> str:
        return self.forms.get(operator) or _best_forms(head_size, self.dtype)[operator]

    def _load_int8(self, parts: Sequence[Int8Part], bias: Tensor | None) -> Matrix:
        loaded = super()._load_int8(parts, bias)
        return int8.Int8Matrix(loaded.weight, loaded.bias, self.dtype)

    def _load_int8_experts(self, count: int, experts: Iterable[Sequence[Int8Part]]) -> Experts:
        upload = super()._load_int8
        return int8.stack(count, (upload(parts, None).weight for parts in experts), self.dtype)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix, int8.Int8Matrix):
            return functional.linear(x, matrix.weight, matrix.bias)
        if matrix.weight.static:
            values = int8.quantize_static(x, matrix, self._form("static_quant"))
            return int8.matmul(values, None, matrix, self._form("static_matmul"))
        values, row_scale = int8.quantize_dynamic(x, self._form("dynamic_quant"))
        return int8.matmul(values, row_scale, matrix, self._form("dynamic_matmul"))

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if self._form("rms_norm") == PLAIN:
            return super().rms_norm(x, weight, epsilon)
        normed: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon)[0]
        return normed

    def add_rms_norm(
        self, residual: Tensor, branch: Tensor, scale: float, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        if self._form("add_rms_norm") == PLAIN:
            return super().add_rms_norm(residual, branch, scale, weight, epsilon)
        normed, _, total = torch_npu.npu_add_rms_norm(
            residual, branch if scale == 1 else branch * scale, weight, epsilon
        )
        return normed, total

    def swiglu(self, gate_up: Tensor) -> Tensor:
        if self._form("swiglu") == PLAIN:
            return super().swiglu(gate_up)
        activated: Tensor = torch_npu.npu_swiglu(gate_up.contiguous())
        return activated

    def _rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        form = self._form("rope", query.shape[-1])
        if form == PLAIN:
            return super()._rotate(query, key, cos, sin)
        # As a batch of one, [1, tokens, heads, head_size], which every chip takes.
        query, key, cos, sin = query.contiguous()[None], key.contiguous()[None], cos[None], sin[None]
        if form == "npu_rotary_mul":
            query, key = (torch_npu.npu_rotary_mul(x, cos, sin) for x in (query, key))
        else:
            query, key = torch_npu.npu_apply_rotary_pos_emb(query, key, cos, sin)
        return query[0], key[0]

    def write_kv(self, key: Tensor, value: Tensor, cache: PagedCache, step: StepViews) -> None:
        form = self._form("kv_write")
        if form == PLAIN:
            super().write_kv(key, value, cache, step)
        elif form == "npu_scatter_nd_update_":
            for stored, new in ((cache.keys, key), (cache.values, value)):
                torch_npu.npu_scatter_nd_update_(
                    stored.flatten(0, 1), step.step.slots[:, None], new.contiguous()
                )
        else:
            # Newer releases default to a tiled layout. Older ones lack the argument, and go by the shapes.
            layout = {"cache_mode": "Norm"} if "cache_mode" in kv_write_schema() else {}
            torch_npu.npu_scatter_pa_kv_cache(
                key.contiguous(),
                value.contiguous(),
                cache.keys,
                cache.values,
                step.step.slots,
                **layout,
            )

    def attention(self, query: Tensor, cache: PagedCache, step: StepViews, scale: float) -> Tensor:
        causal, tree = (self._form(f"{kind}_attention", query.shape[-1]) for kind in ("causal", "tree"))
        parts = []
        if causal == forms.PACKED_CAUSAL and step.causal_tokens:
            parts.append(attention.attend_packed(query, cache, step, scale))
        for group in step.groups:
            form = tree if group.has_tree else causal
            if form == PLAIN:
                parts.append(attend(query, cache, step, group, scale))
            elif form != forms.PACKED_CAUSAL:
                parts.append(attention.attend_batched(query, cache, step, group, scale, form))
        return join(parts)

    def gating(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        form = self._form("gating")
        if form == PLAIN:
            return super().gating(logits, top_k, renormalize)
        if form == "npu_moe_gating_top_k_softmax_v2":
            weights, expert_ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(
                logits, k=top_k, renorm=int(renormalize)
            )
            return weights, expert_ids
        weights, expert_ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, None, top_k)
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights, expert_ids

    def init_routing(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        form, (tokens, top_k) = self._form("routing"), expert_ids.shape
        if form == "npu_moe_init_routing_v2":
            rows, row_index, counts, _ = vendor_routing(x, expert_ids, experts, own)
            # A 310P runs an older kernel, which returns int32 running sums whatever is asked for.
            return rows, row_index, _counts(counts) if counts.dtype == torch.int32 else counts
        if form == PLAIN or x.numel() >= 1 << 24:  # the older operator's limit
            return super().init_routing(x, expert_ids, experts, own)
        # This one numbers (token, slot) slot-major, both in what it takes and in what it returns.
        numbering = (
            torch.arange(tokens * top_k, dtype=torch.int32, device=x.device)
            .view(top_k, tokens)
            .T.contiguous()
        )
        rows, row_index, sorted_ids = torch_npu.npu_moe_init_routing(x, numbering, expert_ids, tokens)
        ends = torch_npu.npu_moe_compute_expert_tokens(sorted_ids, experts)
        return rows, row_index.view(top_k, tokens).T.flatten(), _counts(ends)

    def quantized_routing(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`init_routing` with int8 rows, and then their scales."""
        return vendor_routing(x, expert_ids, experts, own, quantize=True)

    def routed_matmul(
        self, x: Tensor, expert_ids: Tensor, experts: int, weights: Experts, own: range | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        is_dynamic = isinstance(weights, int8.Int8Experts) and weights.inputs is None
        if not is_dynamic or self._form("quantized_routing") != "npu_moe_init_routing_v2":
            return super().routed_matmul(x, expert_ids, experts, weights, own)
        values, row_index, counts, row_scale = self.quantized_routing(x, expert_ids, experts, own)
        return self.grouped_matmul(values, weights, counts, row_scale), row_index, counts

    def grouped_matmul(
        self, x: Tensor, experts: Experts, counts: Tensor, row_scale: Tensor | None = None
    ) -> Tensor:
        """With `row_scale`, x is quantised already."""
        if not isinstance(experts, int8.Int8Experts):
            form = self._form("grouped_matmul")
            if form == PLAIN:
                return super().grouped_matmul(x, experts, counts)
            return vendor_grouped_matmul(x, experts, counts, form)
        if experts.inputs is not None:
            x = int8.quantize_by_expert(x, experts.inputs, counts)
            return int8.grouped_matmul(x, None, experts, counts, self._form("static_grouped_matmul"))
        if row_scale is None:
            x, row_scale = int8.quantize_dynamic(x, self._form("dynamic_quant"))
        return int8.grouped_matmul(x, row_scale, experts, counts, self._form("dynamic_grouped_matmul"))

    def finalize(
        self,
        rows: Tensor,
        row_index: Tensor,
        weights: Tensor,
        expert_ids: Tensor | None = None,
        own: range | None = None,
    ) -> Tensor:
        form = PLAIN if self.manual_finalize else self._form("finalize")
        out: Tensor
        if form == "npu_moe_token_unpermute":
            if own is not None:  # it never loads a row whose weight is 0, but does not check for -1
                row_index, weights = row_index.clamp(min=0), weights * (row_index >= 0).view_as(weights)
            out = torch_npu.npu_moe_token_unpermute(rows, row_index, weights)
        elif form == "npu_moe_finalize_routing":
            # Mode 2 reads the index token-major. The default, 0, would read it slot-major.
            out = torch_npu.npu_moe_finalize_routing(rows, None, None, None, weights, row_index, None, 2)
        else:
            own_index = row_index if expert_ids is None else forward_permutation(expert_ids, own)[1]
            out = super().finalize(rows, own_index, weights, own=own)
        return out

    def can_capture(self) -> bool:
        if setting := environment.setting_against_graphs():
            logger.warning("Steps run eagerly, which is slower, because %s rules out graph replay.", setting)
        # A plain grouped product reads its counts on the host.
        return not setting and PLAIN not in map(self.forms.get, forms.GROUPED_OPERATORS)

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        stream = self._capture_stream = self._capture_stream or torch_npu.npu.Stream()
        return self._graph_pool.capture(self.device, lambda pool: graphs.capture(forward, pool, stream))


@functools.cache
def _best_forms(head_size: int, dtype: torch.dtype) -> dict[str, str]:
    shapes = OperatorShapes(hidden_size=1, heads=1, kv_heads=1, head_size=head_size, experts=1)
    candidates = forms.forms_for(forms.with_all_int8(shapes), str(dtype).removeprefix("torch."))
    return {operator: choices[0] for operator, choices in candidates.items()}


@functools.cache
def kv_write_schema() -> str:
    return str(torch.ops.npu.npu_scatter_pa_kv_cache.default._schema)


def _counts(running_sums: Tensor) -> Tensor:
    ends = running_sums.long()
    return ends - torch.cat([ends.new_zeros(1), ends[:-1]])
