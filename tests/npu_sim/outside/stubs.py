"""Lets vllm-ascend's layers be imported without vLLM, Triton or its compiled extension.

The modules in `_REAL` run unchanged. Whatever else they import is a stand-in from `_STAND_INS`, or else a
placeholder. A placeholder can be a base class, a decorator or an annotation while a module loads. Calling
it or testing it afterwards raises, so a placeholder never chooses a branch or makes a value.
"""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import dataclass
from enum import Enum
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from npu_sim import runtime

_REAL = frozenset(
    f"vllm_ascend.{name}"
    for name in """
    ascend_forward_context utils
    attention.attention_mask attention.attention_v1 attention.utils compilation.updatable_graph
    device.device_config device.device_op device.hardware device.hardware_profile device.utils
    models.common.ops.fused_norm_quant
    ops.activation ops.layernorm ops.register_custom_ops ops.rotary_embedding
    ops.fused_moe.moe_comm_method ops.fused_moe.moe_mlp ops.fused_moe.moe_utils
    ops.fused_moe.routed_experts ops.fused_moe.token_dispatcher ops.fused_moe.router.grouped_topk_router
    ops.fused_moe.dataclass.fused_experts ops.fused_moe.dataclass.moe_mlp ops.fused_moe.dataclass.moe_quant
    ops.fused_moe.dataclass.router_input ops.fused_moe.dataclass.token_dispatcher
    quantization.quant_type quantization.methods.base
    quantization.methods.w8a8.w8a8_dynamic quantization.methods.w8a8.w8a8_static
    _310p.ops.activation _310p.ops.layernorm _310p.ops.rotary_embedding
    _310p.fused_moe.fused_moe _310p.fused_moe.grouped_topk_router _310p.fused_moe.moe_comm_method
    _310p.fused_moe.token_dispatcher
    """.split()  # noqa: SIM905
)
_STUBBED_PACKAGES = ("vllm", "vllm_ascend")

#: vLLM's settings for one device. A setting that is not listed raises when it is read.
vllm_config = SimpleNamespace(
    cache_config=SimpleNamespace(kv_cache_layout="LBNHC"),
    compilation_config=SimpleNamespace(cudagraph_mode=None),
    kv_transfer_config=None,
    model_config=SimpleNamespace(dtype=torch.bfloat16, max_model_len=4096, runner_type="generate"),
    parallel_config=SimpleNamespace(
        enable_eplb=False, pcp_shard_decode_requests=False, prefill_context_parallel_size=1
    ),
    quant_config=SimpleNamespace(get_name=lambda: "ascend"),
    scheduler_config=SimpleNamespace(enable_chunked_prefill=True),
    speculative_config=None,
)
#: vllm-ascend's own settings. Its fused expert kernel is off but for one case: it compiles that itself.
ascend_config = SimpleNamespace(
    ascend_compilation_config=SimpleNamespace(fuse_norm_quant=True),
    ascend_fusion_config=SimpleNamespace(fusion_ops_gmmswigluquant=False),
    enable_fused_mc2=0,
    multistream_overlap_shared_expert=False,
    weight_nz_mode=0,
)
forward_context = SimpleNamespace(additional_kwargs={})
expert_group = SimpleNamespace(rank_in_group=0)


class _Placeholder:
    loading = 0  # how many of vllm-ascend's modules are being executed

    def __init__(self, name: str) -> None:
        self._name = name

    def _require_loading(self) -> None:
        if not _Placeholder.loading:
            raise NotImplementedError(f"vllm-ascend used {self._name}, which needs a stand-in in stubs.py.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Placeholder(f"{self._name}.{name}"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_loading()
        is_decorating = len(args) == 1 and callable(args[0]) and not isinstance(args[0], _Placeholder)
        return args[0] if is_decorating else self

    def __bool__(self) -> bool:
        self._require_loading()
        return False

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type(self._name, (), {}),)

    def __instancecheck__(self, value: Any) -> bool:
        return False

    def __getitem__(self, parameters: Any) -> _Placeholder:
        self._require_loading()
        return self

    __or__ = __ror__ = __getitem__  # for annotations such as `Config | None`


class _Activation(Enum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SITU = "situ"
    SWIGLUOAI = "swigluoai"
    SWIGLUOAI_UNINTERLEAVE = "swigluoai_uninterleave"
    SWIGLUSTEP = "swiglustep"


class _MetadataBuilder:
    def __init__(self, kv_cache_spec: Any, *others: Any) -> None:
        self.kv_cache_spec = kv_cache_spec

    def __class_getitem__(cls, metadata_type: Any) -> type:
        return cls


@dataclass
class _CommonAttentionMetadata:
    query_start_loc: torch.Tensor
    query_start_loc_cpu: torch.Tensor
    seq_lens: torch.Tensor
    num_reqs: int
    num_actual_tokens: int
    max_query_len: int
    block_table_tensor: torch.Tensor
    slot_mapping: torch.Tensor
    causal: bool = True
    is_prefilling: None = None


class _WeightLoader:
    def process_weights_after_loading(self, layer: Any) -> None:
        pass


class _UnquantizedExperts(_WeightLoader):
    def __init__(self, moe: Any) -> None:
        self.moe = moe

    def _maybe_pad_weight(self, weight: torch.Tensor) -> torch.Tensor:
        return weight


class _Norm:
    def __init__(self, hidden_size: int, epsilon: float, *others: Any) -> None:
        self.variance_epsilon = epsilon


class _Router:
    def __init__(self, top_k: int, **others: Any) -> None:
        self.top_k = top_k


class _Rotary:
    def __init__(self, is_neox_style: bool, **others: Any) -> None:
        self.is_neox_style = is_neox_style

    def _pre_process(self, x: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
        return x, cos, sin, x.shape, x.dtype

    def _post_process(self, output: Any, shape: Any, dtype: Any) -> Any:
        return output


class _QuantizedActivation(SimpleNamespace):
    pass


def _register_operator(op_name: str, op_func: Any, **options: Any) -> None:
    setattr(torch.ops.vllm, op_name, op_func)


def _device_type() -> str:
    if runtime.IS_310P:
        return "_310P"
    return "A3" if runtime.SOC.startswith("Ascend910_93") else "A2"


# By name, whichever module it is imported from. They hold settings and do no arithmetic on tensors.
_STAND_INS: dict[str, Any] = {
    "__device_type__": _device_type(),
    "ApplyRotaryEmb": _Rotary,
    "AttentionMetadataBuilder": _MetadataBuilder,
    "BaseRouter": _Router,
    "CommonAttentionMetadata": _CommonAttentionMetadata,
    "HAS_TRITON": False,
    "MoEActivation": _Activation,
    "PrepareAndFinalizeWithAllGather": lambda config: None,  # it only communicates between ranks
    "QuantizedActivation": _QuantizedActivation,
    "RMSNorm": _Norm,
    "UnquantizedFusedMoEMethod": _UnquantizedExperts,
    "VLLM_BATCH_INVARIANT": False,
    "as_quantized_activation": lambda x, key: x if isinstance(x, _QuantizedActivation) else None,
    "attention_transfer_window": mock.MagicMock(),
    "cdiv": lambda count, size: -(-count // size),
    "direct_register_custom_op": _register_operator,
    "get_ascend_config": lambda: ascend_config,
    "get_current_vllm_config": lambda: vllm_config,
    "get_current_vllm_config_or_none": lambda: vllm_config,
    "get_ep_group": lambda: expert_group,
    "get_forward_context": lambda: forward_context,
    "get_mc2_group": lambda: None,
    "has_kv_transfer_group": lambda: False,
    "has_lora": lambda context: False,
    "is_mega_moe_supported": lambda *args: False,
    "kInt8DynamicTokenSym": "dynamic",
    "kInt8StaticTensorSym": "static",
    "kv_cache_dtype_str_to_dtype": lambda name, model: model.dtype,
    "logger": mock.Mock(),
    "refill_derived": setattr,
    "replace_parameter": setattr,
}


class _StubModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _STAND_INS:
            return _STAND_INS[name]
        if name.startswith("__"):
            raise AttributeError(name)
        if f"{self.__name__}.{name}" in _REAL or name in ("envs", "_build_info"):
            return importlib.import_module(f"{self.__name__}.{name}")
        return vars(self).setdefault(name, _Placeholder(f"{self.__name__}.{name}"))


class _RealLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _Placeholder.loading += 1
        try:
            super().exec_module(module)
        finally:
            _Placeholder.loading -= 1


@dataclass
class _Finder:
    folder: Path

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _REAL:
            file = self.folder.joinpath(*name.split(".")).with_suffix(".py")
            return importlib.util.spec_from_loader(name, _RealLoader(name, str(file)))
        if name.partition(".")[0] in _STUBBED_PACKAGES:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install(folder: Path) -> None:
    """folder: holds the `vllm_ascend` package."""
    sys.meta_path.insert(0, _Finder(folder))
    theirs("utils")._CUSTOM_OP_ENABLED = False  # as when its compiled extension fails to load
    torch.npu.set_device(0)
    torch.npu.config.allow_internal_format = True  # as its worker does
    theirs("ops.register_custom_ops")


def theirs(name: str) -> Any:
    """One of vllm-ascend's own modules."""
    assert f"vllm_ascend.{name}" in _REAL
    return importlib.import_module(f"vllm_ascend.{name}")
