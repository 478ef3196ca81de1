"""The backend of the references: exact arithmetic, or correct rounding in a narrow dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ascend_llm.backends.interface import Backend
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.backends.w8a8 import DYNAMIC, STATIC
from ascend_llm.backends.weights import Weight, format_of
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.compare.run.arithmetic import EXACT, Arithmetic, Quantizer
from ascend_llm.compare.run.w8a8 import Int8Arithmetic
from ascend_llm.models.pieces import Pieces
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.weights import StoredExperts

# The formats that round their activations. All others are widened to float.
ARITHMETIC: dict[str, type[Arithmetic]] = {DYNAMIC: Int8Arithmetic, STATIC: Int8Arithmetic}


def rounds_activations(stored: StoredModel) -> bool:
    shapes = stored.operator_shapes()
    return any(name in ARITHMETIC for name in (*shapes.linear_formats, *shapes.expert_formats))


def arithmetic_of(
    weight: Weight, dtype: torch.dtype = torch.float32, quantizer: Quantizer = EXACT, slices: int = 1
) -> Arithmetic:
    return ARITHMETIC.get(format_of(weight), Arithmetic)(dtype, quantizer, slices)


@dataclass
class MappedMatrix:
    parts: Sequence[Weight]  # [out, in] each, views of the checkpoint's files
    bias: Tensor | None = None
    slices: int = 1  # of its input, each of which is quantised by itself

    def multiply(self, x: Tensor, dtype: torch.dtype = torch.float32, quantizer: Quantizer = EXACT) -> Tensor:
        """Sums are in float32 whatever `dtype` is, as they are in hardware that has 16-bit products."""
        x = x.float()
        products = [arithmetic_of(w, dtype, quantizer, self.slices).product(x, w) for w in self.parts]
        out = torch.cat(products, 1)
        return (out if self.bias is None else out + self.bias.to(dtype)).to(dtype)


class ExpertsOnDisk(StoredExperts):
    def __init__(self, shards: Shards, pieces: list[list[Piece]], slices: int = 1) -> None:
        super().__init__(shards, pieces)
        self.slices = slices
        self.width = sum(piece.sliced_shape[0] for piece in pieces[0])

    def matrix(self, expert: int) -> MappedMatrix:
        return MappedMatrix(self[expert], slices=self.slices)


class WideningBackend(ReferenceBackend):
    """Leaves its matrices on disk, because one layer of Qwen3-235B would take 9 GiB in float32."""

    def __init__(self, dtype: torch.dtype = torch.float32, quantizer: Quantizer = EXACT) -> None:
        super().__init__(dtype)
        self.quantizer = quantizer

    def load_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Any:
        return MappedMatrix(parts, bias)

    def load_wide_matrix(self, weight: Tensor) -> Any:
        return MappedMatrix([weight])

    def embed(self, table: Any, token_ids: Tensor, scale: float) -> Tensor:
        rows: Tensor = table.parts[0].index_select(0, token_ids)
        return rows.to(self.dtype) * scale

    def linear(self, x: Tensor, matrix: MappedMatrix) -> Tensor:
        return matrix.multiply(x, self.dtype, self.quantizer)

    def grouped_matmul(self, x: Tensor, experts: ExpertsOnDisk, counts: Tensor) -> Tensor:
        *groups, spare = x.split([*counts.tolist(), len(x) - int(counts.sum())])  # other ranks' rows are last
        products = [
            self.linear(rows, experts.matrix(expert)) for expert, rows in enumerate(groups) if len(rows)
        ]
        return torch.cat([*products, x.new_zeros(len(spare), experts.width, dtype=self.dtype)])


class LeftOnDisk(StoredModel):
    """A model whose experts are read each time that they are used. Views would keep every page once read."""

    def __init__(self, stored: StoredModel) -> None:
        vars(self).update(vars(stored))
        self._original = stored

    @cached_property
    def shards(self) -> Shards:
        return self._original.shards

    def load(self, pieces: Pieces, backend: Backend) -> dict[str, Any]:
        weights = super().load(Pieces(pieces.vectors, pieces.matrices), backend)
        return weights | {role: ExpertsOnDisk(self.shards, stack) for role, stack in pieces.experts.items()}
