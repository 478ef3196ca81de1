"""Tiny quantised checkpoints, packed by each format's own exporter. The exporter also says which weights they
stand for, so the reference shares no code with the package."""

import functools
import importlib
import sys
import zlib
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn

from tests.quantized import NamedExperts
from tests.steady import write_steady
from tests.tiny import edit_json, write_tiny
from tests.vendor import installed

GROUP = 64
WIDTH = 192  # so that each of two ranks gets a group and a half
SIZES = {"hidden_size": 128, "intermediate_size": WIDTH}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": WIDTH}
FAMILIES = {
    "deepseek_v32": dict.fromkeys(("moe_intermediate_size", "kv_lora_rank", "index_head_dim"), 64)
    | dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "head_dim"), 32),
    "qwen2": {},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_5_moe_text": EXPERTS | {"linear_value_head_dim": 48, "shared_expert_intermediate_size": GROUP * 2},
}
STAY_FLOAT = ("lm_head", "mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b")


@functools.cache
def auto_round(module):
    """Its packages' own __init__ files import a training stack, which the packers do not need."""
    folder = installed("auto-round==0.16.1")
    for name in ("auto_round", "auto_round.utils", "auto_round.export", "auto_round.export.export_to_awq"):
        package = sys.modules.setdefault(name, ModuleType(name))
        package.__path__ = [str(folder.joinpath(*name.split(".")))]
    sys.modules["auto_round.utils"].get_packing_device = lambda device: torch.device("cpu")
    return importlib.import_module(module)


def compressed_tensors():
    installed("compressed-tensors==0.21.0", "loguru==0.7.3")
    return importlib.import_module("compressed_tensors")


def _grid(linear, group_size, symmetric):
    """Scales and zeros, [outputs, groups] each."""
    groups = linear.weight.unflatten(1, (-1, group_size))
    low, high = groups.amin(2), groups.amax(2)
    scales = (2 * groups.abs().amax(2) if symmetric else high - low).div(15).clamp(min=1e-4).half().float()
    return scales, torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(1, 15)


def awq(name, linear):
    exporter = auto_round("auto_round.export.export_to_awq.utils")
    scales, zeros = (each.T.contiguous() for each in _grid(linear, GROUP, symmetric=False))
    packed = exporter.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales, zeros=zeros)
    return packed.state_dict(), exporter.dequantize_gemm(packed.qweight, packed.qzeros, scales, 4, GROUP).T


def gptq(name, linear, group_size=GROUP, sym=False, desc_act=False, checkpoint_format="gptq"):
    exporter, inputs = auto_round("auto_round_extension.torch.qlinear_torch_zp"), linear.in_features
    packed = exporter.QuantLinear(4, group_size, inputs, linear.out_features, False, g_idx=True)
    packed.pack(linear, *_grid(linear, packed.group_size, sym))
    if desc_act:  # projections with one input get one order, as they do from real calibration
        generator = torch.Generator().manual_seed(zlib.crc32(name.rpartition(".")[0].encode()))
        packed.g_idx = packed.g_idx[torch.randperm(inputs, generator=generator)]
    tensors = {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
    tensors |= {} if linear.bias is None else {"bias": packed.bias}
    if checkpoint_format == "gptq_v2":  # GPTQModel's conversion
        tensors["qzeros"] = packed.qzeros + 0x11111111
    # With g_idx, its forward pass is right only for no more outputs than inputs.
    part, rows = exporter.QuantLinear(4, group_size, inputs, 32, False, g_idx=True), []
    part.g_idx = packed.g_idx
    for part.qweight, part.qzeros, part.scales in zip(
        packed.qweight.split(32, 1),
        packed.qzeros.split(4, 1),
        packed.scales.float().split(32, 1),
        strict=True,
    ):
        rows.append(part(torch.eye(inputs)).T)
    return tensors, torch.cat(rows)


def fp8(name, linear, weight_block_size):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = SimpleNamespace(weight_block_size=weight_block_size, scale_fmt="float")
    owner = SimpleNamespace(quantization_config=settings)
    values, scales = Fp8Quantize(owner).convert({"module.weight": linear.weight}).values()
    tensors = {"weight": values, "weight_scale_inv": scales}
    weight = Fp8Dequantize(owner).convert(tensors)["weight"]
    return tensors | ({} if linear.bias is None else {"bias": linear.bias.half()}), weight


def by_module(pack, declared, **settings):
    def export(model, folder):
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        for name, linear in model.named_modules():
            if isinstance(linear, nn.Linear) and not name.endswith(STAY_FLOAT):
                own, linear.weight.data = pack(name, linear, **settings)
                if linear.bias is not None:
                    linear.bias.data = own["bias"].float()
                del tensors[f"{name}.weight"]
                tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in own.items()}
        save_file(tensors, folder / "model.safetensors")
        edit_json(folder / "config.json", quantization_config=declared | settings)
        return model

    return export


def compressed(weights, inputs=None):
    def export(model, folder):
        library = compressed_tensors()
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        ignored = [name for name, _ in model.named_modules() if name.endswith(STAY_FLOAT)]
        config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignored)
        library.quantization.apply_quantization_config(model, config, show_progress=False)
        for linear in model.modules():
            if own := getattr(linear, "quantization_scheme", None):
                groups = linear.weight.unflatten(1, (-1, own.weights.group_size or linear.in_features))
                grid = calculate_qparams(groups.amin(2), groups.amax(2), own.weights)
                linear.weight_scale.data, linear.weight_zero_point.data = grid
                if inputs and not inputs["dynamic"]:
                    grid = calculate_qparams(torch.tensor([-3.0]), torch.tensor([5.0]), own.input_activations)
                    linear.input_scale.data, linear.input_zero_point.data = grid
        compressor = library.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
        compressor.update_config(folder)
        compressor.decompress_model(model)
        return model

    return export


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
INT4, INT8 = {"num_bits": 4, "strategy": "group", "group_size": GROUP}, {"num_bits": 8, "strategy": "channel"}
WEIGHT_ONLY = {
    "awq": by_module(awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "gptq": by_module(gptq, GPTQ, sym=True),
    "gptq by output": by_module(gptq, GPTQ, group_size=-1),
    "gptq_v2": by_module(gptq, GPTQ, checkpoint_format="gptq_v2"),
    "gptq desc_act": by_module(gptq, GPTQ, desc_act=True),
    "compressed int4": compressed(INT4),
    "compressed int4 with zeros": compressed(INT4 | {"symmetric": False}),
    "compressed w8a16": compressed(INT8),
    "fp8": by_module(fp8, {"quant_method": "fp8"}, weight_block_size=[32, 64]),
}
W8A8 = {
    "compressed w8a8": compressed(INT8, {"strategy": "token", "dynamic": True}),
    "compressed static w8a8": compressed(INT8, {"strategy": "tensor", "dynamic": False, "symmetric": False}),
}


def with_named_experts(model):
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = NamedExperts(layer.mlp.experts)
    return model


@torch.no_grad()
def write_exported(folder, kind, family="qwen3_moe", **overrides):
    """Returns the reference."""
    write = write_steady if "moe" in family else write_tiny
    model = with_named_experts(write(folder, family, **SIZES | FAMILIES[family] | overrides))
    return (WEIGHT_ONLY | W8A8)[kind](model, folder)
