"""compressed-tensors, as llm-compressor writes it: packed int4 or int8 weights, or W8A8."""

import math
import re
from collections.abc import Container, Sequence

from torch import Tensor

from ascend_llm.backends.grouped import W4A16, W8A16, as_bytes, unpack_nibbles
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats.base import QuantConfig, Table, WeightFormat, beside
from ascend_llm.checkpoint.formats.declared import USUALLY_FLOAT, choice, compiled
from ascend_llm.checkpoint.formats.grouped import TYPICAL_SCALE, GroupedFormat, in_words
from ascend_llm.checkpoint.formats.w8a8 import DynamicInt8, SeparateScalesInt8
from ascend_llm.checkpoint.shards import Piece, Shards

METHOD, PACKED, INTEGERS, MIXED = "compressed-tensors", "pack-quantized", "int-quantized", "mixed-precision"
ANY_LINEAR = "Linear"


class PackedIntegers(GroupedFormat):
    """Values and zeros are stored unsigned. The values are packed along the inputs, and the zeros across."""

    index_name = "weight_g_idx"

    @property
    def _per_word(self) -> int:
        return 4 if self.name == W8A16 else 8

    def tensors(self, piece: Piece) -> list[Piece]:
        (outputs, inputs), groups = piece.shape, self.groups(piece)
        words = [math.ceil(size / self._per_word) for size in (outputs, inputs)]
        zeros = Table(
            beside(piece, "weight_zero_point"), (words[0], groups), stored_as=("I32",), typical=0x77777777
        )
        return [
            Piece(beside(piece, "weight_packed"), (outputs, words[1]), stored_as=("I32",)),
            Table(beside(piece, "weight_scale"), (outputs, groups), typical=TYPICAL_SCALE),
            *([zeros] if self.has_zeros else []),
            *self._index(piece),
        ]

    def spare_names(self, piece: Piece) -> list[str]:
        return [beside(piece, name) for name in ("weight_shape", "weight_zero_point")]

    def _values(self, shards: Shards, piece: Piece, rows: slice, columns: slice) -> Tensor:
        return self._unpacked(shards.read(self.tensors(piece)[0])[rows, in_words(columns, self._per_word)])

    def _scales(self, shards: Shards, piece: Piece) -> tuple[Tensor, Tensor | None]:
        _, scales, *others = self.tensors(piece)
        zeros = self._unpacked(shards.read(others[0]).T).T[: piece.shape[0]] if self.has_zeros else None
        return shards.read(scales), zeros

    def _unpacked(self, words: Tensor) -> Tensor:
        return as_bytes(words) if self.name == W8A16 else unpack_nibbles(words)


class Targets:
    """Modules by their whole names, or by patterns that begin with "re:"."""

    def __init__(self, section: Fields, entries: Sequence[str]) -> None:
        self.names = frozenset(entries)
        self._patterns = [compiled(section, entry[3:]) for entry in entries if entry.startswith("re:")]

    def matches(self, module: str) -> bool:
        return module in self.names or any(re.match(pattern, module) for pattern in self._patterns)


class ConfigGroups(QuantConfig):
    def __init__(self, section: Fields) -> None:
        choice(section, "quantization_status", ["compressed", "frozen"], METHOD)
        for key in ("kv_cache_scheme", "transform_config"):
            if section.section(key).values:
                raise section.error(f"{METHOD} with a {key} is not supported. Use a checkpoint without one.")
        choice(section.section("sparsity_config"), "format", ["dense"], f"Sparse {METHOD}")
        groups = section.section("config_groups")
        if not groups.values:
            raise section.error(
                f"{METHOD} needs config_groups. Use the config that belongs to these weights."
            )
        self._ignored = Targets(section, section.texts("ignore"))
        self._groups = [
            (Targets(section, group.texts("targets")), _format_of_group(group, section))
            for group in map(groups.section, groups.values)
        ]

    def format_of(self, module: str) -> WeightFormat | None:
        return None if USUALLY_FLOAT.match(module) else self._targeted(module)

    def stored_format(self, module: str, stored: Container[str]) -> WeightFormat | None:
        if f"{module}.weight_scale" in stored:
            return self._targeted(module)
        return None if f"{module}.weight" in stored else self.format_of(module)

    def _targeted(self, module: str) -> WeightFormat | None:
        """A name outranks a pattern, and a pattern the class."""
        if self._ignored.matches(module):
            return None
        found = [form for targets, form in self._groups if module in targets.names]
        found += [form for targets, form in self._groups if targets.matches(module)]
        found += [form for targets, form in self._groups if ANY_LINEAR in targets.names]
        return found[0] if found else None


def _format_of_group(group: Fields, section: Fields) -> WeightFormat:
    weights, inputs = group.section("weights"), group.section("input_activations")
    choice(weights, "type", ["int"], f"{METHOD} weights")
    layout = choice(group if group.has("format") else section, "format", [PACKED, INTEGERS], METHOD)
    if group.section("output_activations").values:
        raise section.error(
            f"{METHOD} with output_activations is not supported. Use a checkpoint without them."
        )
    if layout == INTEGERS or inputs.values:
        return _w8a8(weights, inputs, layout)
    bits = choice(weights, "num_bits", [8, 4], f"{METHOD} weights")
    strategy = choice(weights, "strategy", ["group", "channel"], f"{METHOD} weights")
    size = weights.integer("group_size") if strategy == "group" else 0
    is_shuffled = weights.values.get("actorder") in ("group", "dynamic", True) and size > 0
    return PackedIntegers(
        size, not weights.flag("symmetric", default=True), is_shuffled, W4A16 if bits == 4 else W8A16
    )


def _w8a8(weights: Fields, inputs: Fields, layout: object) -> WeightFormat:
    if layout != INTEGERS or not inputs.values:
        raise weights.error(
            f"{METHOD} supports int8 activations only as {INTEGERS}. Use W8A8, W8A16 or W4A16."
        )
    is_dynamic, words = inputs.flag("dynamic"), f"{METHOD} activations"
    choice(weights, "num_bits", [8], f"{METHOD} W8A8 weights")
    choice(weights, "symmetric", [True], f"{METHOD} W8A8 weights")
    choice(weights, "strategy", ["channel", "tensor"], f"{METHOD} W8A8 weights")
    choice(inputs, "num_bits", [8], words)
    choice(inputs, "type", ["int"], words)
    choice(inputs, "strategy", ["token" if is_dynamic else "tensor"], words)
    if is_dynamic:
        choice(inputs, "symmetric", [True], f"Dynamic {words}")
        return DynamicInt8()
    return SeparateScalesInt8(not inputs.flag("symmetric", default=True))
