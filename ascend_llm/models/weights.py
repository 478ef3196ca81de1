"""Hands a checkpoint's pieces to a backend, and multiplies by what comes back."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_llm.backends.interface import Backend, Experts, Matrix
from ascend_llm.backends.quantized import Part, as_float, like_runs
from ascend_llm.checkpoint.formats.modelslim import read_part, static_input
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.models.pieces import MatrixPieces, Pieces, is_uniform

logger = logging.getLogger(__name__)


class UnlikeMatrices(list[Matrix]):
    """Projections of one input that are quantised differently, such as an int8 query beside a float key."""


def load_weights(shards: Shards, pieces: Pieces, backend: Backend) -> dict[str, Any]:
    weights = {
        role: backend.load_vector(shards.read(piece))
        for role, piece in pieces.vectors.items()
        # ModelSlim's smoothing gives every norm a bias, often of zeros, and adding one costs a kernel.
        if not role.endswith("_bias") or shards.read(piece).any()
    }
    weights |= {role: _load_matrix(shards, matrix, backend) for role, matrix in pieces.matrices.items()}
    weights |= {role: _load_experts(shards, stack, backend) for role, stack in pieces.experts.items()}
    shards.unmap()
    return weights


def project(backend: Backend, x: Tensor, matrix: Matrix) -> Tensor:
    if type(matrix) is not UnlikeMatrices:
        return backend.linear(x, matrix)
    products = [backend.linear(x, each) for each in matrix]
    joined = backend.new_rows(products[0], sum(product.shape[1] for product in products))

    def join() -> None:
        torch.cat(products, 1, out=joined)

    backend.between_kernels(join)
    return joined


def _load_matrix(shards: Shards, pieces: MatrixPieces, backend: Backend) -> Matrix:
    parts = [read_part(shards, piece) for piece in pieces.parts]
    matrices = [
        backend.load_matrix(parts[run], _joined_bias(shards, parts[run], pieces.biases[run]))
        for run in like_runs(parts)
    ]
    return matrices[0] if len(matrices) == 1 else UnlikeMatrices(matrices)


def _joined_bias(shards: Shards, parts: Sequence[Part], biases: Sequence[Piece | None]) -> Tensor | None:
    if not any(biases):
        return None
    return torch.cat(
        [
            shards.read(bias).float() if bias else torch.zeros(len(part))
            for part, bias in zip(parts, biases, strict=True)
        ]
    )


class StoredExperts(Sequence[list[Part]]):
    """Reads an expert when it is asked for. One grouped product takes one type, so a stack that mixes types
    is widened to float."""

    def __init__(self, shards: Shards, stack: list[list[Piece]]) -> None:
        self._shards, self._stack = shards, stack
        self.is_widened = not is_uniform(stack) or any(
            len({static_input(shards, piece) for piece in parts}) > 1 for parts in stack
        )

    def __len__(self) -> int:
        return len(self._stack)

    def __getitem__(self, expert: Any) -> Any:
        parts = [read_part(self._shards, piece) for piece in self._stack[expert]]
        return [as_float(part) for part in parts] if self.is_widened else parts


def _load_experts(shards: Shards, stack: list[list[Piece]], backend: Backend) -> Experts:
    experts = StoredExperts(shards, stack)
    if experts.is_widened:
        logger.warning("The experts beside %s differ in type, so all run in float.", stack[0][0].name)
    return backend.load_experts(len(experts), iter(experts))
