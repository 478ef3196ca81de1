"""Makes the tensors of one layer of the quantised model, or of its embedding and head.

Each product's columns are multiplied by its divisors, and whatever makes its input is divided by them: a
norm, the value rows or the up rows. In float the model would compute what it did before.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from ascend_llm.checkpoint.formats.modelslim import DYNAMIC, FLOAT
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize.projections import Projection, head_matmul, layer_matmuls, to_int8
from ascend_llm.quantize.smoothing import Smoothing, divided_norm

Tensors = dict[str, tuple[str, Tensor]]  # name: (its type in the description, its values)


def layer_tensors(stored: StoredModel, index: int, smoothings: Mapping[str, Smoothing]) -> Tensors:
    """`smoothings` is by name, and has the products that become int8."""
    shards, matmuls = stored.shards, layer_matmuls(stored, index)
    columns: dict[str, Smoothing] = {}  # by role: what a weight's inputs are multiplied by
    rows: dict[str, Smoothing] = {}  # and what its outputs are divided by
    for role, matmul in matmuls.items():
        if matmul.folding and matmul.name in smoothings:
            into, heads = matmul.folding
            columns[role] = rows[into] = smoothing = smoothings[matmul.name]
            if heads:  # the query heads that read one value head have equal divisors
                first_of_each = smoothing.divisors.view(heads[0], -1, heads[1])[:, 0]
                rows[into] = Smoothing(smoothing.strength, first_of_each.reshape(1, -1))
    for norm, block in zip(("attention_norm", "ffn_norm"), stored.config.blocks(index), strict=True):
        if norm in rows:  # all its readers must make up for it, also a float one such as the router
            columns |= dict.fromkeys(block.input_roles, rows[norm])

    def divisors(by_role: dict[str, Smoothing], role: str, expert: int = 0) -> Tensor | None:
        return by_role[role].of(expert) if role in by_role else None

    norms = stored.layout.layer(index).vectors
    tensors = {
        piece.name: (FLOAT, _divided(shards, piece, divisors(rows, role))) for role, piece in norms.items()
    }
    for role, matmul in matmuls.items():
        for expert, parts in enumerate(matmul.stack):
            factors = divisors(columns, role, expert), divisors(rows, role, expert)
            tensors |= _projections(shards, parts, *factors, is_float=matmul.name not in smoothings)
    shards.unmap()
    return tensors


def end_tensors(stored: StoredModel, head_smoothing: Smoothing | None) -> Tensors:
    """The head becomes int8 if it has a smoothing."""
    shards, source, names = stored.shards, stored.layout.ends(), stored.layout.names
    divisors = head_smoothing.of(0) if head_smoothing else None
    norm, embedding = source.vectors["final_norm"], source.matrices["embedding"].parts[0]
    tensors = {
        norm.name: (FLOAT, _divided(shards, norm, divisors)),
        f"{names.embedding}.weight": (FLOAT, _divided(shards, embedding, None)),
    }
    if head_smoothing or "head" in source.matrices:
        tensors |= _projections(shards, head_matmul(stored).stack[0], divisors, None, not head_smoothing)
    shards.unmap()
    return tensors


def left_out_tensors(stored: StoredModel) -> Tensors:
    """As they are. Other runtimes may run the vision tower, and refuse a model that lacks it."""
    names = stored.left_out()
    stored.source.fetch(sorted({stored.shards.files[name] for name in names}))
    return {name: (FLOAT, stored.shards.read(Piece(name, ()))) for name in names}


def _divided(shards: Shards, piece: Piece, divisors: Tensor | None) -> Tensor:
    values = shards.read(replace(piece, index=()))  # in its stored shape
    return values.clone() if divisors is None else divided_norm(values, piece.offset, divisors)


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
        order = _stored_order([part.weight for part, _ in own])
        weight = weight[order]
        if is_float:
            tensors[f"{module}.weight"] = (FLOAT, weight.to(dtype))
        else:
            rounded = to_int8(weight, module)
            scale = rounded.scale[:, None]
            tensors[f"{module}.weight"] = (DYNAMIC, rounded.values)
            tensors[f"{module}.weight_scale"] = (DYNAMIC, scale)
            tensors[f"{module}.weight_offset"] = (DYNAMIC, torch.zeros_like(scale))
        biases = [
            shards.read(part.bias).float() / (1 if rows is None else rows) for part, rows in own if part.bias
        ]
        if biases:  # the exporter writes an int8 projection's bias in float32
            bias = torch.cat(biases)[order]
            tensors[f"{module}.bias"] = (FLOAT, bias.to(dtype if is_float else torch.float32))
    return tensors


def _stored_order(parts: list[Piece]) -> Tensor | slice:
    """Of the joined rows of one module's parts, which it may hold interleaved."""
    places = [part.index[0] for part in parts if part.index and isinstance(part.index[0], tuple)]
    return torch.cat(list(map(torch.tensor, places))).argsort() if places else slice(None)


def _scaled(weight: Tensor, columns: Tensor | None, rows: Tensor | None) -> Tensor:
    if columns is not None:
        weight *= columns
    if rows is not None:
        weight /= rows[:, None]
    return weight
