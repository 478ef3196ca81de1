"""vllm-ascend's W8A8 linear layers, norms, activation and rotary embeddings."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from npu_sim import runtime
from npu_sim.outside.base import Case, Pairs, int8_weight, random
from npu_sim.outside.stubs import theirs
from torch import Tensor

TOKENS, HIDDEN, OUTPUTS = 7, 256, 96
EPSILON = 1e-2  # large enough to show in the result
# The scale is a power of two, so that it is exact in 16 bits and both sides round the same numbers.
INPUT_SCALE, INPUT_OFFSET = 1 / 32, 9


def _layer(method: Any, dtype: torch.dtype, **tensors: Tensor) -> SimpleNamespace:
    """Loads a checkpoint's tensors into the parameters that vllm-ascend declares, with its types."""
    declared = method.get_weight(HIDDEN, OUTPUTS, dtype)
    declared |= method.get_pertensor_param(dtype) | method.get_perchannel_param(OUTPUTS, dtype)
    loaded = {name: empty.copy_(tensors.get(name, 0)).npu() for name, empty in declared.items()}
    layer = SimpleNamespace(**loaded, params_dtype=dtype, quant_method=SimpleNamespace(quant_method=method))
    method.process_weights_after_loading(layer)
    return layer


class DynamicLinear:
    def __init__(self, dtype: torch.dtype) -> None:
        values, scales = int8_weight(OUTPUTS, HIDDEN, dtype=dtype)
        self.weight, self.bias = values.double() * scales.double(), random(OUTPUTS, dtype=dtype)
        self.method = theirs("quantization.methods.w8a8.w8a8_dynamic").AscendW8A8DynamicLinearMethod()
        self.layer = _layer(self.method, dtype, weight=values, weight_scale=scales)

    def actual(self, x: Any) -> Tensor:
        return self.method.apply(self.layer, x, self.bias.npu())

    def expected(self, x: Tensor) -> Tensor:
        step = x.abs().amax(-1, keepdim=True) / 127
        return ((x / step).round() * step) @ self.weight.T + self.bias


class StaticLinear:
    """Its tensors follow ModelSlim, which folds the input's offset into an integer bias."""

    def __init__(self, dtype: torch.dtype) -> None:
        values, scales = int8_weight(OUTPUTS, HIDDEN, dtype=dtype)
        self.weight = values.double() * scales.double()
        product_scale = scales.float().flatten() * INPUT_SCALE
        integer_bias = torch.randint(-20000, 20000, (OUTPUTS,))
        self.bias = integer_bias * product_scale.double()
        self.method = theirs("quantization.methods.w8a8.w8a8_static").AscendW8A8LinearMethod()
        self.layer = _layer(
            self.method,
            dtype,
            weight=values,
            input_scale=torch.tensor(INPUT_SCALE),
            input_offset=torch.tensor(INPUT_OFFSET),
            # For float16, an int64 holds the bits of the float32.
            deq_scale=product_scale if dtype == torch.bfloat16 else product_scale.view(torch.int32),
            quant_bias=integer_bias - INPUT_OFFSET * values.sum(1),
        )

    def actual(self, x: Any) -> Tensor:
        return self.method.apply(self.layer, x)

    def expected(self, x: Tensor) -> Tensor:
        rounded = (x / INPUT_SCALE + INPUT_OFFSET).round().clamp(-128, 127)
        return ((rounded - INPUT_OFFSET) * INPUT_SCALE) @ self.weight.T + self.bias


def _product(linear: DynamicLinear | StaticLinear, dtype: torch.dtype) -> Pairs:
    x = random(TOKENS, HIDDEN, dtype=dtype, scale=1.5)  # a few values exceed the static range
    return [(linear.actual(x.npu()), linear.expected(x.double()))]


def _dynamic(dtype: torch.dtype) -> Pairs:
    return _product(DynamicLinear(dtype), dtype)


def _static(dtype: torch.dtype) -> Pairs:
    return _product(StaticLinear(dtype), dtype)


def _norm(size: int, dtype: torch.dtype) -> Any:
    if runtime.IS_310P:
        norm = theirs("_310p.ops.layernorm").AscendRMSNorm310(size, EPSILON)
    else:
        norm = theirs("ops.layernorm").AscendRMSNorm(size, EPSILON)
    norm.weight = (0.5 + torch.rand(size)).to(dtype).npu()
    return norm


def _normalised(x: Tensor, norm: Any) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * norm.weight.cpu().double()


def _norms(dtype: torch.dtype) -> Pairs:
    norm = _norm(HIDDEN, dtype)
    x, residual = random(2, TOKENS, HIDDEN, dtype=dtype, scale=0.2)
    heads = random(TOKENS, 4, HIDDEN, dtype=dtype, scale=0.2)
    total = x.double() + residual.double()
    normed, new_residual = norm.forward_oot(x.npu(), residual.npu())
    return [
        (norm.forward_oot(heads.npu()), _normalised(heads.double(), norm)),
        (normed, _normalised(total, norm)),
        (new_residual, total),
    ]


def _fused_norm(kind: type[DynamicLinear | StaticLinear], dtype: torch.dtype) -> Pairs:
    linear, norm = kind(dtype), _norm(HIDDEN, dtype)
    norm.bias, norm.bias_loaded = random(HIDDEN, dtype=dtype, scale=0.3).npu(), True
    x, residual = random(2, TOKENS, HIDDEN, dtype=dtype, scale=0.2)
    fuse = theirs("models.common.ops.fused_norm_quant").maybe_fused_add_norm_quant
    rows, new_residual = fuse(x.npu(), residual.npu(), norm, linear.layer)
    total = x.double() + residual.double()
    expected = linear.expected(_normalised(total, norm) + norm.bias.cpu().double())
    return [(linear.actual(rows), expected), (new_residual, total)]


def _activation(dtype: torch.dtype) -> Pairs:
    x = random(TOKENS, 2 * HIDDEN, dtype=dtype)
    if runtime.IS_310P:
        out = theirs("_310p.ops.activation").AscendSiluAndMul310().forward(x.npu())
    else:
        out = theirs("ops.activation").AscendSiluAndMul().forward_oot(x.npu())
    gate, up = x.double().chunk(2, dim=-1)
    return [(out, gate * gate.sigmoid() * up)]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x: [..., tokens, heads, size], in real and imaginary halves. cos: [tokens, size / 2]."""
    turned = torch.complex(*x.double().chunk(2, dim=-1)) * torch.complex(cos.double(), sin.double())[:, None]
    return torch.cat([turned.real, turned.imag], dim=-1)


def _rotary(dtype: torch.dtype) -> Pairs:
    angles = torch.rand(TOKENS, 40) * 6
    x, cos, sin = random(1, TOKENS, 4, 80, dtype=dtype), angles.cos().to(dtype), angles.sin().to(dtype)
    out = theirs("ops.rotary_embedding").AscendApplyRotaryEmb().forward_oot(x.npu(), cos.npu(), sin.npu())
    return [(out, _rotated(x, cos, sin))]


def _rotary_on_310p(dtype: torch.dtype) -> Pairs:
    module = theirs("_310p.ops.rotary_embedding")
    angles, positions = torch.rand(50, 64) * 6, torch.randperm(50)[:TOKENS]
    table = torch.cat([angles.cos(), angles.sin()], dim=-1).to(dtype)
    query, key = (random(TOKENS, heads, 128, dtype=dtype) for heads in (4, 2))
    rotary = module.AscendMRotaryEmbedding310()
    rotary.is_neox_style, rotary.head_size, rotary.rotary_dim = True, 128, 128
    module.set_mrope_apply_rotary_slices(table.npu(), positions.npu())
    outputs = rotary.forward_oot(positions.npu(), query.npu(), key.npu())
    cos, sin = table[positions].chunk(2, dim=-1)
    return [(out, _rotated(x, cos, sin)) for out, x in zip(outputs, (query, key), strict=True)]


_DYNAMIC = ("npu_dynamic_quant", "npu_quant_matmul")
_ON_EVERY_CHIP = [
    Case("norms", _norms, ("npu_rms_norm", "npu_add_rms_norm")),
    Case("SwiGLU", _activation, ("npu_swiglu",)),
]
CASES = [
    Case("W8A8 dynamic linear", _dynamic, _DYNAMIC, ("quantizers_truncate",), (torch.bfloat16,)),
    # Users report code 161002 for this on A2: https://github.com/vllm-project/vllm-ascend/issues/12907
    Case("W8A8 dynamic linear", _dynamic, _DYNAMIC, dtypes=(torch.float16,), refusal="161002: scale must be"),
    Case(
        "W8A8 static linear",
        _static,
        ("npu_quantize", "npu_quant_matmul"),
        ("quantizers_truncate", "no_integer_bias"),
    ),
    *(
        Case(
            f"norm fused with W8A8 {name} linear",
            partial(_fused_norm, kind),
            (operator, "npu_quant_matmul"),
            ("quantizers_truncate", "norms_drop_beta"),
            (torch.bfloat16,),  # its float16 scales are refused by cards (dynamic) or undocumented (static)
        )
        for name, kind, operator in (
            ("dynamic", DynamicLinear, "npu_add_rms_norm_dynamic_quant"),
            ("static", StaticLinear, "npu_add_rms_norm_quant"),
        )
    ),
    *_ON_EVERY_CHIP,
    Case("rotary embedding", _rotary, ("npu_rotary_mul",)),
]
CASES_310P = [*_ON_EVERY_CHIP, Case("rotary embedding", _rotary_on_310p, ("npu_apply_rotary_pos_emb",))]
