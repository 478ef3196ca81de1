"""The backend that stands for exact arithmetic, and for honest rounding in a narrower dtype."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.interface import Backend
from ascend_llm.backends.quantized import Int8Part, Part
from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.models.pieces import Pieces
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.weights import StoredExperts

CHUNK_ELEMENTS = 1 << 19  # a widened chunk is still in the cache when it is multiplied


@dataclass
class MappedMatrix:
    parts: Sequence[Part]  # [out, in] each, views of the checkpoint's files
    bias: Tensor | None = None
    slices: int = 1  # of its input, each with a dynamic scale of its own


class ExpertsOnDisk:
    def __init__(self, shards: Shards, pieces: list[list[Piece]], slices: int = 1) -> None:
        self._experts, self._slices = StoredExperts(shards, pieces), slices
        self.width = sum(piece.sliced_shape[0] for piece in pieces[0])

    def __len__(self) -> int:
        return len(self._experts)

    def read(self, expert: int) -> MappedMatrix:
        return MappedMatrix(self._experts[expert], slices=self._slices)


class WideningBackend(ReferenceBackend):
    """The reference backend with its matrices left on disk, and widened to float32 a chunk at a time.

    One layer of Qwen3-235B would take 9 GiB in float32. Sums are in float32 whatever `dtype` is, as they are
    in the hardware that has 16-bit products.
    """

    def __init__(self, dtype: torch.dtype = torch.float32, quantizer: Quantizer | None = None) -> None:
        super().__init__(dtype)
        self.quantizer = quantizer or Quantizer()

    def load_matrix(self, parts: Sequence[Part], bias: Tensor | None = None) -> Any:
        return MappedMatrix(parts, bias)

    def embed(self, table: Any, token_ids: Tensor, scale: float) -> Tensor:
        rows: Tensor = table.parts[0].index_select(0, token_ids)
        return rows.to(self.dtype) * scale

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        wide = x.float()
        out = torch.cat([self._product(wide, part, matrix.slices) for part in matrix.parts], 1)
        return (out if matrix.bias is None else out + matrix.bias.to(self.dtype)).to(self.dtype)

    def _product(self, x: Tensor, part: Part, slices: int) -> Tensor:
        if isinstance(part, Int8Part):
            # The vendor's products take scales with a mantissa as short as the result's.
            mantissa, exponent = part.scale.frexp()
            scale = mantissa.to(self.dtype).float().ldexp(exponent)
            return self.quantizer.product(x, dataclasses.replace(part, scale=scale), slices)
        chunks = part.split(max(1, CHUNK_ELEMENTS // x.shape[1]))
        return torch.cat([functional.linear(x, chunk.to(self.dtype).float()) for chunk in chunks], 1)

    def grouped_matmul(self, x: Tensor, experts: Any, counts: Tensor) -> Tensor:
        *groups, spare = x.split([*counts.tolist(), len(x) - int(counts.sum())])  # other ranks' rows are last
        products = [
            self.linear(rows, experts.read(expert)) for expert, rows in enumerate(groups) if len(rows)
        ]
        return torch.cat([*products, x.new_zeros(len(spare), experts.width, dtype=self.dtype)])


class LeftOnDisk(StoredModel):
    """A model as that backend loads it. Views of the experts would keep every page that was read."""

    def __init__(self, stored: StoredModel) -> None:
        vars(self).update(vars(stored), shards=stored.shards)

    def load(self, pieces: Pieces, backend: Backend) -> dict[str, Any]:
        assert isinstance(backend, WideningBackend)
        weights, slices = (
            super().load(Pieces(pieces.vectors, pieces.matrices), backend),
            backend.quantizer.slices,
        )
        for role, matrix in weights.items():
            if isinstance(matrix, MappedMatrix):
                matrix.slices = slices(role, False)
        stacks = pieces.experts.items()
        return weights | {
            role: ExpertsOnDisk(self.shards, stack, slices(role, True)) for role, stack in stacks
        }


def plain_product(x: Tensor, matrix: MappedMatrix, quantizer: Quantizer | None = None) -> Tensor:
    return WideningBackend(quantizer=quantizer).linear(x, matrix)
