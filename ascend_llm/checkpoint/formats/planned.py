"""The formats that `quantize` would give a model, for sizing it before any such checkpoint exists."""

from dataclasses import dataclass

from ascend_llm.backends.grouped import W4A8, W4A16
from ascend_llm.checkpoint.formats.base import QuantConfig, WeightFormat
from ascend_llm.checkpoint.formats.compressed_tensors import PackedIntegers
from ascend_llm.checkpoint.formats.declared import USUALLY_FLOAT
from ascend_llm.checkpoint.formats.modelslim_grouped import ModelSlimGrouped
from ascend_llm.checkpoint.formats.w8a8 import DynamicInt8

W8A8 = "w8a8"
SCHEMES = (W8A8, W4A8, W4A16)
USUAL_GROUP, EXPERTS_GROUP = 64, 256  # the second is the only one that Ascend's W4A8 experts have


@dataclass(frozen=True)
class Planned(QuantConfig):
    """It spares no matrix for its sensitivity, which only the weights could show."""

    scheme: str
    has_experts: bool

    def format_of(self, module: str) -> WeightFormat | None:
        if USUALLY_FLOAT.match(module) or module.endswith(("lm_head", "kv_b_proj", "indexer.wk")):
            return None
        if self.scheme == W4A16:
            return PackedIntegers(USUAL_GROUP)
        if self.scheme == W8A8 or (self.has_experts and ".experts." not in module):
            return DynamicInt8()
        return ModelSlimGrouped(
            EXPERTS_GROUP if self.has_experts else USUAL_GROUP, name=W4A8, has_second_scale=True
        )

    def layer_key(self, prefix: str) -> None:
        return None
