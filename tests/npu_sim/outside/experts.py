"""vllm-ascend's mixture of experts: dispatch, the experts' MLP and combine, in floats and in int8."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch_npu
from npu_sim import runtime
from npu_sim.outside import stubs
from npu_sim.outside.base import Case, Pairs, int8_weight, random
from npu_sim.outside.stubs import theirs
from torch import Tensor

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 9, 128, 64, 12, 3
# The last four experts get no tokens, so one of three ranks has nothing to do.
CHOSEN_EXPERTS = 8


def _mixture(x: Tensor, shares: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """gate_up: [experts, 2 * width, hidden]. down: [experts, hidden, width]. All in float64."""
    gate, up = torch.einsum("th,tkoh->tko", x, gate_up[ids]).chunk(2, dim=-1)
    return torch.einsum("tk,tki,tkhi->th", shares, gate * gate.sigmoid() * up, down[ids])


def _float_weights(dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    gate_up = random(EXPERTS, 2 * WIDTH, HIDDEN, dtype=dtype, scale=HIDDEN**-0.5)
    down = random(EXPERTS, HIDDEN, WIDTH, dtype=dtype, scale=WIDTH**-0.5)
    return {"w13_weight": gate_up, "w2_weight": down}, gate_up.double(), down.double()


def _int8_weights(dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    tensors, widened = {}, []
    for name, shape in (("w13_weight", (2 * WIDTH, HIDDEN)), ("w2_weight", (HIDDEN, WIDTH))):
        values, scales = int8_weight(EXPERTS, *shape, dtype=dtype)
        tensors |= {name: values, f"{name}_scale": scales, f"{name}_offset": torch.zeros_like(scales)}
        widened.append(values.double() * scales.double())
    return tensors, *widened


def _implementation(config: Any, is_int8: bool) -> tuple[Any, Any]:
    """The object that dispatches and combines, and the one that computes the experts."""
    if runtime.IS_310P:
        dispatcher = theirs("_310p.fused_moe.moe_comm_method").AllGatherCommImpl310(config)
        return dispatcher, theirs("_310p.fused_moe.fused_moe").AscendUnquantizedFusedMoEMethod310(config)
    dispatcher = theirs("ops.fused_moe.moe_comm_method").AllGatherCommImpl(config)
    if is_int8:
        return dispatcher, theirs("quantization.methods.w8a8.w8a8_dynamic").AscendW8A8DynamicFusedMoEMethod()
    return dispatcher, theirs("ops.fused_moe.routed_experts").AscendUnquantizedFusedMoEMethod(config)


def _experts(dtype: torch.dtype, *, ranks: int = 1, is_int8: bool = False) -> Pairs:
    """Runs each rank in turn. Its partial sum is compared with the share of its own experts."""
    tensors, gate_up, down = (_int8_weights if is_int8 else _float_weights)(dtype)
    # Rows differ in size, so that a row's int8 scale fits no other row.
    x = random(TOKENS, HIDDEN, dtype=dtype) * torch.linspace(0.5, 2, TOKENS, dtype=dtype)[:, None]
    shares, ids = torch.randn(TOKENS, CHOSEN_EXPERTS).softmax(-1).topk(TOP_K)
    shares = shares.to(dtype)
    local = EXPERTS // ranks
    config = SimpleNamespace(
        experts_per_token=TOP_K,
        num_experts=EXPERTS,
        num_local_experts=local,
        has_bias=False,
        activation_situ_beta=None,
        activation_situ_linear_beta=None,
    )
    pairs = []
    for rank in range(ranks):
        own = slice(rank * local, (rank + 1) * local)
        expert_map = torch.full((EXPERTS,), -1, dtype=torch.int32)
        expert_map[own] = torch.arange(local)
        layer = SimpleNamespace(
            **{name: tensor[own].npu() for name, tensor in tensors.items()},
            activation="silu",
            apply_router_weight_on_input=False,
            ascend_expert_map=expert_map.npu() if ranks > 1 else None,
            ascend_mc2_mask=None,
            ascend_pertoken_scale=None,
            global_redundant_expert_num=0,
        )
        dispatcher, method = _implementation(config, is_int8)
        stubs.expert_group.rank_in_group = rank
        method.process_weights_after_loading(layer)
        with mock.patch.dict(stubs.forward_context.additional_kwargs, moe_comm_method=dispatcher):
            out = method.apply(layer, x.npu(), shares.npu(), ids.int().npu(), None, None).routed_out
        own_shares = shares.double() * (expert_map[ids] >= 0)
        pairs.append((out, _mixture(x.double(), own_shares, ids, gate_up, down)))
    return pairs


def _fused_experts(dtype: torch.dtype) -> Pairs:
    """vllm-ascend compiles its own variant of the fused SwiGLU. The vendor's gets its arguments here."""

    def vendors(*, swiglu_limit: float, **arguments: Any) -> Any:
        assert not swiglu_limit
        return torch_npu.npu_grouped_matmul_swiglu_quant(**arguments)

    with (
        mock.patch.object(
            theirs("ops.fused_moe.dataclass.moe_mlp"), "enable_fusion_gmmswigluquant", lambda: True
        ),
        mock.patch.object(torch.ops._C_ascend, "grouped_matmul_swiglu_quant_weight_nz", vendors, create=True),
    ):
        return _experts(dtype, ranks=3, is_int8=True)


def _gating_on_310p(dtype: torch.dtype) -> Pairs:
    """On A2, vllm-ascend chooses experts with an operator that it compiles itself."""
    module = theirs("_310p.fused_moe.grouped_topk_router")
    # It splits this many tokens into two calls. No two logits of a token are equal.
    logits = (torch.rand(1030, EXPERTS).argsort(-1) / 4).to(dtype)
    pairs = []
    for renormalize in (False, True):
        router = module.AscendGroupedTopKRouter310(TOP_K, EXPERTS, None, None, renormalize=renormalize)
        shares, ids = router._compute_routing(None, logits.npu(), None)
        best, best_ids = logits.double().softmax(-1).topk(TOP_K)
        pairs += [(shares, best / best.sum(-1, keepdim=True) if renormalize else best)]
        pairs += [(ids, best_ids.double())]
    return pairs


_FLOAT = ("npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_swiglu", "npu_moe_token_unpermute")
_INT8 = {
    "operators": (*_FLOAT, "npu_dynamic_quant", "npu_format_cast"),
    "faults": ("slot_major", "unsorted_scales"),
    "dtypes": (torch.bfloat16,),  # in float16 it passes float16 scales, which cards refuse
    "limit": 0.04,  # the reference does not round the activations to int8, as the layer does twice
}
_FUSED = {
    "operators": (
        *(name for name in _FLOAT if name != "npu_swiglu"),
        "npu_format_cast",
        "npu_grouped_matmul_swiglu_quant",
    ),
    "faults": ("cast_keeps_nd",),
}
CASES = [
    Case("experts: all on one rank", _experts, _FLOAT, ("slot_major",)),
    Case("experts: a range on each of three ranks", partial(_experts, ranks=3), _FLOAT, ("slot_major",)),
    Case("int8 experts: all on one rank", partial(_experts, is_int8=True), **_INT8),
    Case("int8 experts: a range on each of three ranks", partial(_experts, ranks=3, is_int8=True), **_INT8),
    Case("int8 experts: fused SwiGLU, the vendor's in place of its own", _fused_experts, **_INT8 | _FUSED),
]
CASES_310P = [
    Case("gating", _gating_on_310p, ("npu_moe_gating_top_k_softmax",)),
    Case("experts: all on one rank", _experts, (*_FLOAT, "npu_format_cast"), ("slot_major",)),
]
