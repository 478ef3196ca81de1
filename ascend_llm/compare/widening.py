"""The backend that stands for exact arithmetic, and for honest rounding in a narrower dtype."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.reference import ReferenceBackend
from ascend_llm.checkpoint.shards import Piece, Shards

CHUNK_ELEMENTS = 1 << 19  # a widened chunk is still in the cache when it is multiplied


@dataclass(frozen=True)
class MappedMatrix:
    parts: Sequence[Tensor]  # [out, in] each, views of the checkpoint's files
    bias: Tensor | None = None


@dataclass(frozen=True)
class ExpertsOnDisk:
    shards: Shards
    pieces: list[list[Piece]]

    def __len__(self) -> int:
        return len(self.pieces)

    def read(self, expert: int) -> MappedMatrix:
        return MappedMatrix([self.shards.read(piece) for piece in self.pieces[expert]])


class WideningBackend(ReferenceBackend):
    """The reference backend with its matrices left on disk, and widened to float32 a chunk at a time.

    One layer of Qwen3-235B would take 9 GiB in float32. Sums are in float32 whatever `dtype` is, as they are
    in the hardware that has 16-bit products.
    """

    def load_matrix(self, parts: Sequence[Tensor], bias: Tensor | None = None) -> Any:
        return MappedMatrix(parts, bias)

    def load_experts(self, count: int, experts: Iterable[Sequence[Tensor]]) -> Any:
        """Nothing: views would keep every page that was read in memory. The runner sets `ExpertsOnDisk`."""

    def embed(self, table: Any, token_ids: Tensor, scale: float) -> Tensor:
        rows: Tensor = table.parts[0].index_select(0, token_ids)
        return rows.to(self.dtype) * scale

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        wide, rows = x.float(), max(1, CHUNK_ELEMENTS // x.shape[1])
        chunks = (chunk for part in matrix.parts for chunk in part.split(rows))
        out = torch.cat([functional.linear(wide, chunk.to(self.dtype).float()) for chunk in chunks], 1)
        return (out if matrix.bias is None else out + matrix.bias.to(self.dtype)).to(self.dtype)

    def grouped_matmul(self, x: Tensor, experts: Any, counts: Tensor) -> Tensor:
        *groups, spare = x.split([*counts.tolist(), len(x) - int(counts.sum())])  # other ranks' rows are last
        products = [
            self.linear(rows, experts.read(expert)) for expert, rows in enumerate(groups) if len(rows)
        ]
        width = sum(piece.sliced_shape[0] for piece in experts.pieces[0])
        return torch.cat([*products, x.new_zeros(len(spare), width, dtype=self.dtype)])


def plain_product(x: Tensor, matrix: MappedMatrix) -> Tensor:
    return WideningBackend(torch.float32).linear(x, matrix)
