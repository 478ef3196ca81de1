"""Makes the tensors of one part of the quantised model.

Each group's columns are multiplied by its divisors, and whatever makes its input is divided by them: a norm,
the value rows or the up rows. In float the model would compute what it did before.
"""

from collections.abc import Collection, Mapping
from itertools import groupby

import torch
from torch import Tensor

from ascend_llm.checkpoint.formats.modelslim import DYNAMIC, FLOAT
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize.projections import (
    HEAD,
    NORM_BEFORE,
    Projection,
    head_group,
    layer_groups,
    to_int8,
    written_layout,
)
from ascend_llm.quantize.smoothing import Smoothing

Tensors = dict[str, tuple[str, Tensor]]  # name: (its type in the description, its values)
FEEDS = {"qkv": "output", "gate_up": "down"}  # the last part of each makes the other's input


def layer_tensors(
    stored: StoredModel, index: int, smoothings: Mapping[str, Smoothing], in_float: Collection[str]
) -> Tensors:
    """`smoothings` is by group name, and may leave out groups that stay float."""
    shards, config, groups = stored.shards, stored.config, layer_groups(stored, index)
    source, target = stored.layout.layer(index), written_layout(stored).layer(index)

    def divisors(role: str | None, expert: int = 0) -> Tensor | None:
        smoothing = smoothings.get(groups[role].name) if role else None
        return smoothing.of(expert) if smoothing else None

    after_norm = {norm: role for role, norm in NORM_BEFORE.items()}
    tensors = {
        piece.name: (FLOAT, _divided(shards, piece, divisors(after_norm.get(norm))))
        for norm, piece in source.vectors.items()
    }
    if "router" in source.matrices:  # it reads the same norm as the experts
        module = target.matrices["router"].parts[0].name.removesuffix(".weight")
        router = Projection(module, source.matrices["router"].parts[0])
        tensors |= _projections(shards, [router], divisors("gate_up"), None, is_float=True)
    for role, group in groups.items():
        for expert, parts in enumerate(group.stack):
            rows = divisors(FEEDS.get(role), expert)
            if rows is not None and role == "qkv":  # query heads that share a value head have equal divisors
                rows = rows.view(config.num_kv_heads, -1, config.head_size)[:, 0].flatten()
            tensors |= _projections(shards, parts, divisors(role, expert), rows, group.name in in_float)
    shards.unmap()
    return tensors


def end_tensors(stored: StoredModel, head_smoothing: Smoothing | None) -> Tensors:
    """The head becomes int8 if it has a smoothing."""
    shards, source, names = stored.shards, stored.layout.ends(), stored.family.names
    divisors = head_smoothing.of(0) if head_smoothing else None
    norm, embedding = source.vectors[NORM_BEFORE[HEAD]], source.matrices["embedding"].parts[0]
    tensors = {
        norm.name: (FLOAT, _divided(shards, norm, divisors)),
        f"{names.embedding}.weight": (FLOAT, _divided(shards, embedding, None)),
    }
    if head_smoothing or HEAD in source.matrices:
        tensors |= _projections(shards, head_group(stored).stack[0], divisors, None, not head_smoothing)
    shards.unmap()
    return tensors


def _divided(shards: Shards, piece: Piece, divisors: Tensor | None) -> Tensor:
    values = shards.read(piece)
    return values.clone() if divisors is None else (values.float() / divisors).to(values.dtype)


def _projections(
    shards: Shards, parts: list[Projection], columns: Tensor | None, last_rows: Tensor | None, is_float: bool
) -> Tensors:
    """Multiplies all parts by `columns`, and divides the last one's outputs by `last_rows`."""
    tensors: Tensors = {}
    for module, same in groupby(parts, lambda part: part.module):
        own = [(part, last_rows if part is parts[-1] else None) for part in same]
        dtype = shards.dtype(own[0][0].weight.name)
        if is_float and columns is None and last_rows is None:  # a large head is never widened
            weight = torch.cat([shards.read(part.weight) for part, _ in own])
        else:
            scaled = [_scaled(part.read(shards), columns, rows) for part, rows in own]
            weight = torch.cat(scaled) if len(scaled) > 1 else scaled[0]
        if is_float:
            tensors[f"{module}.weight"] = (FLOAT, weight.to(dtype))
        else:
            rounded = to_int8(weight, module)
            scale = rounded.scale[:, None]
            values = {
                "weight": rounded.values,
                "weight_scale": scale,
                "weight_offset": torch.zeros_like(scale),
            }
            tensors |= {f"{module}.{kind}": (DYNAMIC, tensor) for kind, tensor in values.items()}
        biases = [
            shards.read(part.bias).float() / (1 if rows is None else rows) for part, rows in own if part.bias
        ]
        if biases:  # the exporter writes an int8 projection's bias in float32
            tensors[f"{module}.bias"] = (FLOAT, torch.cat(biases).to(dtype if is_float else torch.float32))
    return tensors


def _scaled(weight: Tensor, columns: Tensor | None, rows: Tensor | None) -> Tensor:
    if columns is not None:
        weight *= columns
    if rows is not None:
        weight /= rows[:, None]
    return weight
