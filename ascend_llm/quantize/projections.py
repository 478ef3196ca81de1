"""The matrices that can be quantised, as the blocks declare them."""

import math
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from ascend_llm.backends.w8a8 import Int8Weight
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.errors import CheckpointError
from ascend_llm.models.blocks.block import Folding
from ascend_llm.models.layout import Layout
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel


@dataclass(frozen=True)
class Projection:
    module: str  # as it will be written; Qwen-1's query, key and value share one
    weight: Piece
    bias: Piece | None = None

    def read(self, shards: Shards, rows: slice = slice(None)) -> Tensor:
        """A float32 copy."""
        return shards.read(self.weight)[rows].to(torch.float32, copy=True)


@dataclass(frozen=True)
class Matmul:
    """The projections that one product computes, which all get one type. Reports call it a group."""

    name: str  # such as "layers.7.down"
    stack: list[list[Projection]]  # each expert's parts, or those of one dense matrix
    folding: Folding | None  # None if it must stay float
    of_experts: bool = False
    # Its number of inputs and, since experts share one type, their other product's.
    depths: tuple[int, ...] = ()

    @property
    def weights(self) -> int:
        return len(self.stack) * sum(math.prod(part.weight.sliced_shape) for part in self.stack[0])


def layer_matmuls(stored: StoredModel, index: int) -> dict[str, Matmul]:
    """By role. Projections get the names that they have in a checkpoint without fused experts."""
    source = stored.layout.layer(index)
    target = Layout(stored.config, stored.layout.names, (), Rank()).layer(index)

    def projections(weights: list[Piece], names: list[Piece], biases: list[Piece | None]) -> list[Projection]:
        modules = [piece.name.removesuffix(".weight") for piece in names]
        return [Projection(*fields) for fields in zip_longest(modules, weights, biases)]

    stacks = {
        role: [projections(matrix.parts, target.matrices[role].parts, matrix.biases)]
        for role, matrix in source.matrices.items()
    }
    for role, experts in source.experts.items():
        stacks[role] = [projections(*pair, []) for pair in zip(experts, target.experts[role], strict=True)]
    mixer, feed_forward = stored.config.blocks(index)
    foldings = mixer.foldings() | feed_forward.foldings()
    depths = {role: stack[0][0].weight.sliced_shape[1] for role, stack in stacks.items()}
    matmuls = {}
    for role, stack in stacks.items():
        of_experts = role in source.experts
        own = tuple(depths[each] for each in (source.experts if of_experts else [role]))
        matmuls[role] = Matmul(f"layers.{index}.{role}", stack, foldings.get(role), of_experts, own)
    return matmuls


def head_matmul(stored: StoredModel) -> Matmul:
    matrices = stored.layout.ends().matrices
    weight = matrices.get("head", matrices["embedding"]).parts[0]
    return Matmul("head", [[Projection(stored.layout.names.head, weight)]], Folding("final_norm"))


def to_int8(weight: Tensor, module: str) -> Int8Weight:
    """Symmetric, with a scale for each output. Overwrites `weight`, which is float32 [out, in]."""
    peaks = torch.maximum(weight.amax(1), -weight.amin(1))
    if not peaks.isfinite().all():
        raise CheckpointError(f"{module} has weights that are not finite. Download the model again.")
    # Padding rows are all zero. Runtimes may hold a scale in 16 bits or divide by it, so theirs is 1.
    scale = torch.where(peaks > 1e-30, peaks / 127, 1.0)
    return Int8Weight(weight.div_(scale[:, None]).round_().to(torch.int8), scale)
