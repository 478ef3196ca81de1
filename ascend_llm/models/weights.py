"""Hands a checkpoint's pieces to a backend, and multiplies by what comes back."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_llm.backends.interface import Backend, Experts, Matrix
from ascend_llm.backends.weights import Weight, as_float
from ascend_llm.checkpoint.formats.base import join_key, read_weight
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.models.pieces import MatrixPieces, Pieces, has_one_format

logger = logging.getLogger(__name__)


class MixedMatrix(list[Matrix]):
    """Projections of one input that are quantised differently, such as an int8 query beside a float key."""


def load_weights(shards: Shards, pieces: Pieces, backend: Backend) -> dict[str, Any]:
    weights = {
        role: _load_vector(shards, piece, backend)
        for role, piece in pieces.vectors.items()
        # ModelSlim's smoothing gives every norm a bias, often of zeros, and adding one costs a kernel.
        if not role.endswith("_bias") or shards.read(piece).any()
    }
    weights |= {role: _load_matrix(shards, matrix, backend) for role, matrix in pieces.matrices.items()}
    weights |= {role: _load_experts(shards, stack, backend) for role, stack in pieces.experts.items()}
    shards.unmap()
    return weights


def project(backend: Backend, x: Tensor, matrix: Matrix) -> Tensor:
    """`backend.linear` for a matrix that joins several projections."""
    if type(matrix) is not MixedMatrix:
        return backend.linear(x, matrix)
    return side_by_side(backend, [backend.linear(x, each) for each in matrix])


def side_by_side(backend: Backend, parts: list[Tensor]) -> Tensor:
    columns = sum(part.shape[1] for part in parts)
    return backend.run_torch(lambda out: torch.cat(parts, 1, out=out), parts[0], columns)


def _load_vector(shards: Shards, piece: Piece, backend: Backend) -> Tensor:
    if piece.offset:  # 16 bits would lose the stored weight's last digits in the sum
        return backend.load_vector(shards.read(piece).float() + piece.offset, wide=backend.takes_wide_norms)
    return backend.load_vector(shards.read(piece), wide=piece.is_wide)


def _load_matrix(shards: Shards, pieces: MatrixPieces, backend: Backend) -> Matrix:
    if pieces.heads:
        first, *others = (
            as_float(read_weight(shards, part)).unflatten(0, (pieces.heads, -1)) for part in pieces.parts
        )
        return [backend.load_heads(each) for each in (first.mT, *others)]
    if pieces.parts[0].is_wide:
        return backend.load_wide_matrix(as_float(read_weight(shards, pieces.parts[0])))
    matrices = MixedMatrix()
    with_biases = itertools.zip_longest(pieces.parts, pieces.biases)
    for _, run in itertools.groupby(with_biases, lambda pair: join_key(shards, pair[0])):
        parts, biases = zip(*run, strict=True)
        weights = [read_weight(shards, part) for part in parts]
        matrices.append(backend.load_matrix(weights, _joined_bias(shards, weights, biases)))
    return matrices[0] if len(matrices) == 1 else matrices


def _joined_bias(shards: Shards, weights: Sequence[Weight], biases: Sequence[Piece | None]) -> Tensor | None:
    if not any(biases):
        return None
    parts = [
        shards.read(bias).float() if bias else torch.zeros(len(weight))
        for weight, bias in zip(weights, biases, strict=True)
    ]
    return torch.cat(parts)


class StoredExperts(Sequence[list[Weight]]):
    """Reads an expert when it is asked for. One grouped product takes one format, so a stack that mixes
    formats is widened to float."""

    def __init__(self, shards: Shards, stack: list[list[Piece]]) -> None:
        self._shards, self._stack = shards, stack
        self.is_widened = not has_one_format(stack) or any(
            len({join_key(shards, piece) for piece in parts}) > 1 for parts in stack
        )

    def __len__(self) -> int:
        return len(self._stack)

    def __getitem__(self, expert: Any) -> Any:
        parts = [read_weight(self._shards, piece) for piece in self._stack[expert]]
        return [as_float(part) for part in parts] if self.is_widened else parts


def _load_experts(shards: Shards, stack: list[list[Piece]], backend: Backend) -> Experts:
    experts = StoredExperts(shards, stack)
    if experts.is_widened:
        logger.warning("The experts beside %s differ in type, so all run in float.", stack[0][0].name)
    return backend.load_experts(len(experts), iter(experts))
