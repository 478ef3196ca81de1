"""The matrices that can become int8, grouped by the input that they share."""

import math
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from ascend_llm.backends.quantized import Int8Weight
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.errors import CheckpointError
from ascend_llm.models.layout import Layout
from ascend_llm.models.pieces import Pieces
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel

ROLES = ("qkv", "output", "gate_up", "down")
HEAD = "head"
NORM_BEFORE = {"qkv": "attention_norm", "gate_up": "ffn_norm", HEAD: "final_norm"}


@dataclass(frozen=True)
class Projection:
    module: str  # as it will be written; Qwen-1's query, key and value share one
    weight: Piece
    bias: Piece | None = None

    def read(self, shards: Shards, rows: slice = slice(None)) -> Tensor:
        """A float32 copy."""
        return shards.read(self.weight)[rows].to(torch.float32, copy=True)


@dataclass(frozen=True)
class Group:
    """Projections that one matmul computes, and so are all int8 or all float."""

    name: str  # such as "layers.7.down"
    role: str
    stack: list[list[Projection]]  # each expert's parts, or those of one dense matrix
    share_read: float = 1.0  # by one token

    @property
    def weights(self) -> int:
        return len(self.stack) * sum(math.prod(part.weight.sliced_shape) for part in self.stack[0])


def written_layout(stored: StoredModel) -> Layout:
    """The names that tensors have in a quantised checkpoint, where no experts are fused."""
    return Layout(stored.config, stored.family.names, (), Rank())


def group_name(layer: int, role: str) -> str:
    return f"layers.{layer}.{role}"


def layer_groups(stored: StoredModel, index: int) -> dict[str, Group]:
    source, target = stored.layout.layer(index), written_layout(stored).layer(index)
    moe, groups = stored.config.moe_in(index), {}
    for role in ROLES:
        share = moe.top_k / moe.num_experts if moe and role in source.experts else 1.0
        groups[role] = Group(group_name(index, role), role, _stack(source, target, role), share)
    return groups


def head_group(stored: StoredModel) -> Group:
    matrices = stored.layout.ends().matrices
    weight = matrices.get(HEAD, matrices["embedding"]).parts[0]
    return Group(HEAD, HEAD, [[Projection(stored.family.names.head, weight)]])


def _stack(source: Pieces, target: Pieces, role: str) -> list[list[Projection]]:
    def joined(weights: list[Piece], names: list[Piece], biases: list[Piece | None]) -> list[Projection]:
        return [
            Projection(named.name.removesuffix(".weight"), weight, bias)
            for (weight, named), bias in zip_longest(zip(weights, names, strict=True), biases)
        ]

    if role in source.experts:
        return [joined(*pair, []) for pair in zip(source.experts[role], target.experts[role], strict=True)]
    matrix = source.matrices[role]
    return [joined(matrix.parts, target.matrices[role].parts, matrix.biases)]


def to_int8(weight: Tensor, module: str) -> Int8Weight:
    """Symmetric, with a scale for each output. Overwrites `weight`, which is float32 [out, in]."""
    peaks = torch.maximum(weight.amax(1), -weight.amin(1))
    if not peaks.isfinite().all():
        raise CheckpointError(f"{module} has weights that are not finite. Download the model again.")
    # Padding rows are all zero. Runtimes may hold a scale in 16 bits or divide by it, so theirs is 1.
    scale = torch.where(peaks > 1e-30, peaks / 127, 1.0)
    return Int8Weight(weight.div_(scale[:, None]).round_().to(torch.int8), scale)
