"""Checkpoints as Ascend's ModelSlim exports them. A description file gives each tensor's type."""

import bisect
import sys
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ascend_llm.backends.grouped import W4A8, W4A16, W8A16
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats.base import QuantConfig, QuantizedPiece, WeightFormat
from ascend_llm.checkpoint.formats.modelslim_grouped import ModelSlimGrouped
from ascend_llm.checkpoint.formats.w8a8 import DynamicInt8, StaticInt8
from ascend_llm.checkpoint.shards import SINGLE_FILE, Piece, Shards
from ascend_llm.errors import CheckpointError

DESCRIPTION_FILE = "quant_model_description.json"
DESCRIPTION_PATTERN = "quant_model_description*.json"
WEIGHTS_FILE = "quant_model_weights.safetensors"
FLOAT, DYNAMIC, STATIC, MIX = "FLOAT", "W8A8_DYNAMIC", "W8A8", "W8A8_MIX"
INT4_DYNAMIC = "W4A8_DYNAMIC"
GROUPED_TYPES = {INT4_DYNAMIC: W4A8, "W4A16": W4A16, "W8A16": W8A16}
TYPES = (DYNAMIC, STATIC, MIX, *GROUPED_TYPES, FLOAT)
ADVICE = f"Use a checkpoint of the types {', '.join(TYPES)}, or make one with `ascend-llm quantize`."


@dataclass(frozen=True)
class NormPiece(Piece):
    """Older exports store a smoothed norm twice: under `.module` for int8 projections, and under its own
    name for float ones. In the oldest, the latter and the float projections are as before smoothing."""

    twin: str = ""  # the other copy, as a module
    serves_both: bool = False  # which is right only if the copies are equal

    @property
    def spare_names(self) -> list[str]:
        return [f"{self.twin}.weight", f"{self.twin}.bias"]


class Description(QuantConfig):
    def __init__(self, path: Path) -> None:
        self.path, fields = path, Fields.read(path)
        self.types = {name: kind for name, kind in fields.values.items() if "." in name}
        self._names = sorted(self.types)
        self._layer_keys: dict[str, str] = {}
        self._model_type = fields.values.get("model_quant_type")
        for name, kind in self.types.items():
            if kind not in TYPES:
                raise fields.error(f"{name} has the type {kind!s:.40}, which is not supported. {ADVICE}")
            if name.endswith(".div.mul_scale"):
                raise fields.error(f"{name} smooths an input at run time, which is not supported. {ADVICE}")
        if kind := fields.values.get("reduce_quant_type"):
            raise fields.error(f"reduce_quant_type is {kind!s:.40}, but ranks exchange floats. {ADVICE}")
        for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"):
            if kind := fields.values.get(key):
                raise fields.error(f"{key} is {kind!s:.40}, but attention cannot be quantised. {ADVICE}")
        self._group_size = max(0, fields.integer("group_size", default=0, low=-1))
        self._states_groups = fields.has("group_size")
        if self._group_size and GROUPED_TYPES.keys().isdisjoint(self.types.values()):
            raise fields.error(
                f"group_size is {self._group_size}, but W8A8's scales must be per channel. {ADVICE}"
            )
        metadata = fields.values.get("metadata")
        if isinstance(metadata, dict) and metadata.get("quarot"):
            raise fields.error(f"it needs QuaRot rotations at run time, which are not supported. {ADVICE}")
        self.is_rotated = fields.flag("is_rot_used") or fields.section("optional").has("quarot")
        if not self.types:
            raise fields.error("it describes no tensors. Download it again.")

    @classmethod
    def find(cls, folder: Path) -> "Description | None":
        """Older exports put the type in their file names, and users often add a copy under the new name."""
        paths = sorted(folder.glob(DESCRIPTION_PATTERN))
        if len(paths) > 1 and paths[0].name != DESCRIPTION_FILE:
            raise CheckpointError(
                f"{folder} holds several exports ({paths[0].name}, {paths[1].name}). Keep only one."
            )
        return cls(paths[0]) if paths else None

    def format_of(self, module: str) -> WeightFormat | None:
        """W8A8_MIX runs as dynamic, the more exact of its two ways, so that prefill and decode agree."""
        kind = self.types.get(f"{module}.weight", FLOAT)
        if kind == FLOAT:
            return None
        if kind == INT4_DYNAMIC:
            has_groups = f"{module}.weight_scale_second" in self.types
            size = self._group_size if self._states_groups else 256  # as vllm-ascend assumes
            return ModelSlimGrouped(size if has_groups else 0, name=W4A8, has_second_scale=has_groups)
        if kind in GROUPED_TYPES:
            return ModelSlimGrouped(
                self._group_size, has_zeros=True, name=GROUPED_TYPES[kind], states_size=self._states_groups
            )
        return StaticInt8() if kind == STATIC else DynamicInt8(f"{module}.weight_offset" in self.types)

    def listed_tensors(self) -> Collection[str]:
        return self.types

    def layer_key(self, prefix: str) -> str:
        """The names that follow the prefix, which ends in a dot, with their types. As a kept string it is
        cheap to hash again: a large model's description has over 100,000 entries."""
        if prefix not in self._layer_keys:
            start, end = (bisect.bisect(self._names, border) for border in (prefix, prefix[:-1] + "/"))
            entries = (f"{name[len(prefix) :]} {self.types[name]}" for name in self._names[start:end])
            self._layer_keys[prefix] = sys.intern("\n".join(entries))
        return self._layer_keys[prefix]

    def weights_files(self) -> list[str]:
        """A hub model's weights are not in the folder yet, so the exporter's usual names are among them."""
        own = self.path.stem.removeprefix("quant_model_description")
        kinds = sorted(TYPES[:-1], key=lambda kind: kind != self._model_type)
        older = [f"quant_model_weight{end}.safetensors" for end in (own, *(f"_{k.lower()}" for k in kinds))]
        usual = [older[0], WEIGHTS_FILE, *older[1:]] if own else [WEIGHTS_FILE, *older[1:], older[0]]
        paths = self.path.parent.glob("quant_model_weight*")
        found = {path.name.removesuffix(".index.json") for path in paths}
        here = sorted(name for name in found if name.endswith(".safetensors") and "-of-" not in name)
        if not here and any(self.path.parent.glob("model*.safetensors")):  # an index alone may be left over
            here = [SINGLE_FILE]
        names = [*(name for name in usual if name in here), *here, *usual, SINGLE_FILE]
        return list(dict.fromkeys(names))

    def norm(self, module: str, size: int, readers: Sequence[Piece], stored: Container[str]) -> Piece:
        twin = f"{module}.module"
        if f"{twin}.weight" not in stored:
            return Piece(f"{module}.weight", (size,))
        has_both = f"{module}.weight" in stored
        is_quantized = [isinstance(reader, QuantizedPiece) for reader in readers]
        if any(is_quantized) or not has_both:
            module, twin = twin, module
        serves_both = has_both and any(is_quantized) and not all(is_quantized)
        return NormPiece(f"{module}.weight", (size,), twin=twin, serves_both=serves_both)

    def adds_bias(self, name: str, stored: Container[str]) -> bool:
        return name in stored  # smoothing can give one to a norm or a projection

    def check(self, shards: Shards, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, NormPiece) and piece.serves_both:
                twin = Piece(f"{piece.twin}.weight", piece.shape)
                shards.check([twin])
                if not torch.equal(shards.read(piece).float(), shards.read(twin).float()):
                    raise CheckpointError(
                        f"{twin.name} in {shards.path(twin.name)} differs from {piece.name}: this old "
                        "export needs one for float projections and the other for int8 ones beside them, "
                        "which is not supported. Export it again with a current ModelSlim."
                    )
