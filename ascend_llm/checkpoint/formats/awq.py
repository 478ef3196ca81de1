"""AWQ's GEMM layout: eight outputs in each int32, in an order that suits CUDA."""

import torch
from torch import Tensor

from ascend_llm.backends.grouped import WORD, unpack_nibbles
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats.base import QuantConfig, Table, beside
from ascend_llm.checkpoint.formats.declared import OneFormat, choice, group_size
from ascend_llm.checkpoint.formats.grouped import TYPICAL_SCALE, GroupedFormat, in_words
from ascend_llm.checkpoint.shards import Piece, Shards

NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(GroupedFormat):
    def tensors(self, piece: Piece) -> list[Piece]:
        (outputs, inputs), groups = piece.shape, self.groups(piece)
        return [
            Piece(beside(piece, "qweight"), (inputs, outputs // WORD), stored_as=("I32",)),
            Table(beside(piece, "scales"), (groups, outputs), typical=TYPICAL_SCALE),
            Table(beside(piece, "qzeros"), (groups, outputs // WORD), stored_as=("I32",), typical=0x77777777),
        ]

    def _values(self, shards: Shards, piece: Piece, rows: slice, columns: slice) -> Tensor:
        return _by_output(shards.read(self.tensors(piece)[0])[columns, in_words(rows)])

    def _scales(self, shards: Shards, piece: Piece) -> tuple[Tensor, Tensor | None]:
        scales, zeros = map(shards.read, self.tensors(piece)[1:])
        return scales.T, _by_output(zeros)


def _by_output(words: Tensor) -> Tensor:
    nibbles: Tensor = unpack_nibbles(words).T.contiguous().unflatten(0, (-1, WORD))
    return nibbles.index_select(1, torch.tensor(NIBBLE_OF_OUTPUT)).flatten(0, 1)


def read_config(section: Fields) -> QuantConfig:
    for key, only in {"bits": 4, "w_bit": 4, "version": "gemm", "format": "gemm"}.items():
        choice(section, key, [only], "AWQ")
    return OneFormat(section, Awq(group_size(section), has_zeros=True), "qweight")
