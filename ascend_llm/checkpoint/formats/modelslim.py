"""W8A8 checkpoints as Ascend's ModelSlim exports them. A description file gives each tensor's type."""

import bisect
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ascend_llm.backends.quantized import Int8Part, Part, StaticInput
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.shards import FLOAT_TYPES, SINGLE_FILE, Piece, Shards
from ascend_llm.errors import CheckpointError

DESCRIPTION_FILE = "quant_model_description.json"
DESCRIPTION_PATTERN = "quant_model_description*.json"
WEIGHTS_FILE = "quant_model_weights.safetensors"
FLOAT, DYNAMIC, STATIC, MIX = "FLOAT", "W8A8_DYNAMIC", "W8A8", "W8A8_MIX"
TYPES = (DYNAMIC, STATIC, MIX, FLOAT)
DYNAMIC_TENSORS = ("weight_scale", "weight_offset")
STATIC_TENSORS = ("deq_scale", "quant_bias", "input_scale", "input_offset")
ADVICE = f"Use a checkpoint of the types {', '.join(TYPES)}, or make one with `ascend-llm quantize`."


@dataclass(frozen=True)
class Scales(Piece):
    """A number for each output, or one for all. Exports differ in dtypes and in axes of length 1."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) == max(shape, default=1) in (1, math.prod(self.shape))


@dataclass(frozen=True)
class NormPiece(Piece):
    """Older exports store a smoothed norm twice: under `.module` for int8 projections, and under its own
    name for float ones. In the oldest, the latter and the float projections are as before smoothing."""

    twin: str = ""  # the other copy, as a module
    serves_both: bool = False  # which is right only if the copies are equal

    @property
    def spare_names(self) -> list[str]:
        return [f"{self.twin}.weight", f"{self.twin}.bias"]


@dataclass(frozen=True)
class Int8Piece(Piece):
    stored_as: tuple[str, ...] = ("I8",)
    static: bool = False
    has_weight_offset: bool = False

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def companions(self) -> list[Piece]:
        module, outputs = self.module, self.shape[:1]
        if not self.static:
            kinds = DYNAMIC_TENSORS[: 1 + self.has_weight_offset]
            return [Scales(f"{module}.{kind}", outputs) for kind in kinds]
        return [
            Scales(f"{module}.deq_scale", outputs, stored_as=("F32", "I64")),
            Scales(f"{module}.quant_bias", outputs, stored_as=("I32",)),
            Scales(f"{module}.input_scale", (1,)),
            Scales(f"{module}.input_offset", (1,), stored_as=(*FLOAT_TYPES, "I8", "I32")),
        ]

    @property
    def spare_names(self) -> list[str]:
        """What an export may hold beside it, for another way to the same result."""
        kinds = (*DYNAMIC_TENSORS, "bias") if self.static else STATIC_TENSORS  # quant_bias has the bias in it
        return [f"{self.module}.{kind}" for kind in kinds]


class Description:
    def __init__(self, path: Path) -> None:
        self.path, fields = path, Fields.read(path)
        self.types = {name: kind for name, kind in fields.values.items() if "." in name}
        self._names = sorted(self.types)
        self._types_under: dict[str, str] = {}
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
        if (size := fields.values.get("group_size")) not in (None, 0, -1):
            raise fields.error(f"group_size is {size!s:.40}, but scales must be per channel. {ADVICE}")
        metadata = fields.values.get("metadata")
        if isinstance(metadata, dict) and metadata.get("quarot"):
            raise fields.error(f"it needs QuaRot rotations at run time, which are not supported. {ADVICE}")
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

    def types_under(self, prefix: str) -> str:
        """The names that follow a prefix which ends in a dot, with their types. As a kept string it is cheap
        to hash again: a large model's description has over 100,000 entries."""
        if prefix not in self._types_under:
            start, end = (bisect.bisect(self._names, border) for border in (prefix, prefix[:-1] + "/"))
            entries = (f"{name[len(prefix) :]} {self.types[name]}" for name in self._names[start:end])
            self._types_under[prefix] = sys.intern("\n".join(entries))
        return self._types_under[prefix]

    def weights_files(self) -> list[str]:
        """What the one file, or the shards' index less its ending, may be called, the likeliest first. A
        hub model's weights are not in the folder yet, so the exporter's usual names are among them."""
        own = self.path.stem.removeprefix("quant_model_description")
        kinds = sorted((STATIC, DYNAMIC, MIX), key=lambda kind: kind != self._model_type)
        older = [f"quant_model_weight{end}.safetensors" for end in (own, *(f"_{k.lower()}" for k in kinds))]
        usual = [older[0], WEIGHTS_FILE, *older[1:]] if own else [WEIGHTS_FILE, *older[1:], older[0]]
        paths = self.path.parent.glob("quant_model_weight*")
        found = {path.name.removesuffix(".index.json") for path in paths}
        here = sorted(name for name in found if name.endswith(".safetensors") and "-of-" not in name)
        if not here and any(self.path.parent.glob("model*.safetensors")):  # an index alone may be left over
            here = [SINGLE_FILE]
        names = [*(name for name in usual if name in here), *here, *usual, SINGLE_FILE]
        return list(dict.fromkeys(names))

    def piece(self, module: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Piece:
        """W8A8_MIX runs as dynamic, the more exact of its two ways, so that prefill and decode agree."""
        name = f"{module}.weight"
        kind = self.types.get(name, FLOAT)
        if kind == FLOAT:
            return Piece(name, shape, index)
        has_offset = f"{module}.weight_offset" in self.types
        return Int8Piece(name, shape, index, static=kind == STATIC, has_weight_offset=has_offset)


def read_part(shards: Shards, piece: Piece) -> Part:
    """A matrix, float or not."""
    if not isinstance(piece, Int8Piece):
        return shards.read(piece)
    rows, columns = (*piece.index, slice(None), slice(None))[:2]
    scale, *others = (shards.read(each).flatten().expand(each.shape).clone() for each in piece.companions)
    if scale.dtype == torch.int64:  # the vendor's matmul takes float16 models' scales as their bits
        scale = scale.to(torch.int32).view(torch.float32)
    values, scale = shards.read(piece), scale.float()
    _require(shards, piece.companions[0], bool(scale.isfinite().all()), "is not finite. Export it again.")
    if not piece.static:
        is_symmetric = not any(offsets.any() for offsets in others)
        _require(shards, piece.companions[-1], is_symmetric, "is not zero. Export symmetric weights.")
        return Int8Part(values, scale[rows])
    static = static_input(shards, piece)
    assert static is not None
    bias = others[0][rows]
    if values.shape[1] < piece.shape[1]:
        whole = shards.read(Piece(piece.name, piece.shape, (rows,))) if not _start(columns) else None
        bias = _share_of_bias(bias, round(static.offset), values, whole)
    return Int8Part(values, scale[rows], static, bias)


def static_input(shards: Shards, piece: Piece) -> StaticInput | None:
    if not isinstance(piece, Int8Piece) or not piece.static:
        return None
    scale, offset = (float(shards.read(number).item()) for number in piece.companions[2:])
    _require(shards, piece.companions[2], 0 < scale < math.inf, f"is {scale}. Export it again.")
    _require(shards, piece.companions[3], abs(offset) < 1024, f"is {offset}. Export it again.")
    return StaticInput(scale, offset)


def _share_of_bias(bias: Tensor, offset: int, own: Tensor, whole: Tensor | None) -> Tensor:
    """For a rank with some of the columns; only the first has `whole`. The stored bias is the real one less
    the offset's product with all columns. Each rank takes off its own columns' product: left to the first,
    the results would be large numbers that cancel, which 16 bits cannot hold."""
    share = -offset * own.sum(1, dtype=torch.int32)
    return share if whole is None else share + bias + offset * whole.sum(1, dtype=torch.int32)


def _start(columns: int | slice) -> int:
    assert isinstance(columns, slice)
    return columns.start or 0


def _require(shards: Shards, piece: Piece, holds: bool, problem: str) -> None:
    if not holds:
        raise CheckpointError(f"{piece.name} in {shards.path(piece.name)} {problem}")
