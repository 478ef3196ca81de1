"""What each scheme makes of a product, and the tensors in which its format stores that."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.grouped import FINE_GROUP, W4A8, W4A16, GroupedWeight, pack_nibbles
from ascend_llm.backends.w8a8 import Int8Weight
from ascend_llm.backends.weights import QuantizedWeight
from ascend_llm.checkpoint.formats.modelslim import DYNAMIC, INT4_DYNAMIC
from ascend_llm.checkpoint.formats.planned import EXPERTS_GROUP, SCHEMES, USUAL_GROUP, W8A8
from ascend_llm.errors import InvalidInputError, check_choice, check_integer
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize.four_bits import round_to_nearest
from ascend_llm.quantize.projections import Matmul, to_int8

BIAS_SLICES = 16  # of a summed projection's inputs, in ModelSlim's scale_bias

Tensors = dict[str, tuple[str, Tensor]]  # name: (its type, as ModelSlim calls it; its values)


@dataclass(frozen=True)
class Scheme:
    name: str = W8A8
    group_size: int = 0  # 0 is a scale for each output
    only_experts: bool = False  # have 4 bits, and the rest int8

    @classmethod
    def of(cls, name: str, group_size: int | None, stored: StoredModel) -> "Scheme":
        """From config.json alone."""
        check_choice("scheme", name, SCHEMES)
        if name == W8A8:
            if group_size is not None:
                raise InvalidInputError("w8a8 has no groups. Drop --group-size, or choose w4a16 or w4a8.")
            return cls()
        config = stored.config
        only_experts = name == W4A8 and bool(config.moe_layers)
        if group_size is not None:
            if check_integer("group_size", group_size, FINE_GROUP) % FINE_GROUP:
                raise InvalidInputError(f"group_size must be a multiple of {FINE_GROUP}, got {group_size}.")
            if config.hidden_size % group_size:
                raise InvalidInputError(f"group_size must divide the hidden size, {config.hidden_size}.")
            return cls(name, group_size, only_experts)
        if only_experts and config.moe:
            fits = config.hidden_size % EXPERTS_GROUP == config.moe.expert_size % EXPERTS_GROUP == 0
            return cls(name, EXPERTS_GROUP if fits else 0, True)
        widths = (config.hidden_size, config.moe.expert_size if config.moe else config.mlp_size)
        return cls(name, max(math.gcd(USUAL_GROUP, *widths), FINE_GROUP))

    def has_four_bits(self, matmul: Matmul) -> bool:
        """Otherwise it becomes int8, as does a product whose sizes the format cannot hold."""
        if self.name == W8A8 or matmul.name == "head" or (self.only_experts and not matmul.of_experts):
            return False
        return all(depth % (self.group_size or BIAS_SLICES) == 0 for depth in matmul.depths)

    def round(self, matmul: Matmul, weight: Tensor) -> QuantizedWeight:
        """Without calibration. It may overwrite `weight`."""
        if self.has_four_bits(matmul):
            return round_to_nearest(weight, matmul.name, self.name, self.group_size)
        return to_int8(weight, matmul.name)

    def int8_tensors(self, module: str, weight: Int8Weight) -> Tensors:
        scale = weight.scale[:, None]
        tensors = {"weight": weight.values, "weight_scale": scale}
        if self.name != W4A16:
            tensors["weight_offset"] = torch.zeros_like(scale)
        return {f"{module}.{name}": (DYNAMIC, tensor) for name, tensor in tensors.items()}

    def int4_tensors(self, module: str, weight: GroupedWeight, *, is_summed: bool) -> Tensors:
        """is_summed: whether ranks split its inputs."""
        if self.name == W4A16:
            packed = pack_nibbles(weight.values).view(torch.int32)
            tensors = {
                "weight_packed": packed,
                "weight_scale": weight.scale.clone(),
                "weight_shape": torch.tensor(weight.shape),
            }
        else:
            tensors = _as_modelslim(weight, BIAS_SLICES if is_summed else 1, has_groups=self.group_size > 0)
        return {f"{module}.{name}": (INT4_DYNAMIC, tensor) for name, tensor in tensors.items()}


def _as_modelslim(weight: GroupedWeight, slices: int, *, has_groups: bool) -> dict[str, Tensor]:
    signed, scale = weight.values ^ 8, weight.scale.float()
    first = scale.abs().amax(1, keepdim=True) if has_groups else scale.clone()
    tensors = {
        "weight": (signed[::2] | signed[1::2] << 4).view(torch.int8),
        "weight_scale": first,
        "weight_offset": torch.zeros_like(first),
        "scale_bias": 8 * weight.dequantized().unflatten(1, (slices, -1)).sum(2),
    }
    if has_groups:
        tensors["weight_scale_second"] = scale / first
        tensors["weight_offset_second"] = torch.zeros(scale.shape, dtype=torch.int64)
    return tensors
