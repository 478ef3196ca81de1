"""GPTQ: eight inputs in each int32. With `desc_act`, a group's inputs are scattered."""

import math
from dataclasses import dataclass

from torch import Tensor

from ascend_llm.backends.grouped import WORD, unpack_nibbles
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats.base import QuantConfig, Table, beside, refusal
from ascend_llm.checkpoint.formats.declared import OneFormat, choice, group_size
from ascend_llm.checkpoint.formats.grouped import TYPICAL_SCALE, GroupedFormat, in_words
from ascend_llm.checkpoint.shards import Piece, Shards


@dataclass(frozen=True)
class Gptq(GroupedFormat):
    zeros_less: int = 1  # the first version stores each zero less 1

    def tensors(self, piece: Piece) -> list[Piece]:
        (outputs, inputs), groups = piece.shape, self.groups(piece)
        zeros, middles = (groups, math.ceil(outputs / WORD)), 0x77777777 if self.zeros_less else -0x77777778
        return [
            Piece(beside(piece, "qweight"), (math.ceil(inputs / WORD), outputs), stored_as=("I32",)),
            Table(beside(piece, "scales"), (groups, outputs), typical=TYPICAL_SCALE),
            Table(beside(piece, "qzeros"), zeros, stored_as=("I32",), typical=middles),
            *self._index(piece),
        ]

    def spare_names(self, piece: Piece) -> list[str]:
        return [beside(piece, "g_idx")]

    def _values(self, shards: Shards, piece: Piece, rows: slice, columns: slice) -> Tensor:
        return unpack_nibbles(shards.read(self.tensors(piece)[0])[in_words(columns), rows].T)

    def _scales(self, shards: Shards, piece: Piece) -> tuple[Tensor, Tensor | None]:
        stored_scales, stored_zeros = self.tensors(piece)[1:3]
        # A stored 15 can only be a zero of 0 that has wrapped: no quantiser chooses 16.
        zeros = (unpack_nibbles(shards.read(stored_zeros))[:, : piece.shape[0]].T + self.zeros_less) & 15
        if not self.has_zeros and (zeros != 8).any():
            raise refusal(
                shards, stored_zeros, 'is not symmetric. Check "sym" and "checkpoint_format" in config.json.'
            )
        return shards.read(stored_scales).T, zeros if self.has_zeros else None


def read_config(section: Fields) -> QuantConfig:
    choice(section, "bits", [4], "GPTQ")
    choice(section, "pack_dtype", ["int32"], "GPTQ")
    choice(section, "is_marlin_format", [False], "GPTQ")
    key = "checkpoint_format" if section.has("checkpoint_format") else "format"
    zeros_less = int(choice(section, key, ["gptq", "gptq_v2"], "GPTQ") == "gptq")
    rules = section.section("dynamic").values
    if changed := next(
        (rule for rule, settings in rules.items() if settings and not rule.startswith("-:")), None
    ):
        raise section.error(
            f"GPTQ with other settings for {changed!r:.60} is not supported. Use one kind for all."
        )
    size = group_size(section)
    is_shuffled = section.flag("desc_act") and size > 0
    form = Gptq(size, not section.flag("sym", default=True), is_shuffled, zeros_less=zeros_less)
    return OneFormat(section, form, "qweight", [rule[2:] for rule in rules if rule.startswith("-:")])
