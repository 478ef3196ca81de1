"""Makes the tensors of one layer of the quantised model, or of its embedding and head.

Each product's columns are multiplied by its divisors, and whatever makes its input is divided by them: a
norm, the value rows or the up rows. In float the model would compute what it did before.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_llm.backends.grouped import W4A16, GroupedWeight
from ascend_llm.checkpoint.formats.modelslim import FLOAT
from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.taps import Split
from ascend_llm.quantize.four_bits import round_calibrated
from ascend_llm.quantize.projections import Projection, head_matmul, layer_matmuls, to_int8
from ascend_llm.quantize.schemes import Scheme, Tensors
from ascend_llm.quantize.smoothing import Smoothing, divided_norm

ROUNDED_AT_ONCE = 1 << 23  # weights


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme
    smoothings: Mapping[str, Smoothing]  # by name, of the products that do not stay float
    four_bits: Container[str] = ()  # those among them that do not become int8


class Module(NamedTuple):
    """One stored projection, with its divisors folded in."""

    name: str
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # as it was stored


def layer_tensors(
    stored: StoredModel, index: int, recipe: Recipe, inputs: Mapping[str, list[Tensor]]
) -> Tensors:
    """inputs: by role, what the calibration text gives each product that gets 4 bits."""
    smoothings, scheme = recipe.smoothings, recipe.scheme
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
    for role, matmul in matmuls.items():  # so must a product that stays float beside another of its input
        if matmul.folding and not matmul.folding.heads and matmul.folding.into in rows:
            columns.setdefault(role, rows[matmul.folding.into])

    def divisors(by_role: dict[str, Smoothing], role: str, expert: int = 0) -> Tensor | None:
        return by_role[role].of(expert) if role in by_role else None

    norms = stored.layout.layer(index).vectors
    tensors = {
        piece.name: (FLOAT, _divided(shards, piece, divisors(rows, role))) for role, piece in norms.items()
    }
    taps = stored.config.layer_taps(index).values()
    summed = {tap.product.role for tap in taps if tap.product and tap.split in (Split.TERMS, Split.SUMMED)}
    for role, matmul in matmuls.items():
        is_float, experts = matmul.name not in smoothings, range(len(matmul.stack))
        count = max(1, ROUNDED_AT_ONCE * len(experts) // matmul.weights)
        for some in (experts[start : start + count] for start in experts[::count]):
            stack = [
                _modules(
                    shards,
                    matmul.stack[each],
                    divisors(columns, role, each),
                    divisors(rows, role, each),
                    is_float,
                )
                for each in some
            ]
            if matmul.name in recipe.four_bits:
                own = some if len(inputs[role]) > 1 else [0]
                seen = [inputs[role][each] / columns[role].of(each) for each in own]
                tensors |= _in_four_bits(scheme, stack, seen, is_summed=role in summed)
            else:
                tensors |= _wide(scheme, [module for modules in stack for module in modules], is_float)
    shards.unmap()
    return tensors


def end_tensors(stored: StoredModel, scheme: Scheme, head_smoothing: Smoothing | None) -> Tensors:
    """The head becomes int8 if it has a smoothing."""
    shards, source, names = stored.shards, stored.layout.ends(), stored.layout.names
    divisors = head_smoothing.of(0) if head_smoothing else None
    norm, embedding = source.vectors["final_norm"], source.matrices["embedding"].parts[0]
    tensors = {
        norm.name: (FLOAT, _divided(shards, norm, divisors)),
        f"{names.embedding}.weight": (FLOAT, _divided(shards, embedding, None)),
    }
    if head_smoothing or "head" in source.matrices:
        head = _modules(shards, head_matmul(stored).stack[0], divisors, None, not head_smoothing)
        tensors |= _wide(scheme, head, not head_smoothing)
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


def _modules(
    shards: Shards, parts: list[Projection], columns: Tensor | None, last_rows: Tensor | None, is_float: bool
) -> list[Module]:
    """Multiplies all parts by `columns`, and divides the last one's outputs by `last_rows`."""
    modules = []
    for module, same in groupby(parts, lambda part: part.module):
        own = [(part, last_rows if part is parts[-1] else None) for part in same]
        dtype = shards.dtype(own[0][0].weight.name)
        if is_float and columns is None and last_rows is None:  # a large head is never widened
            weight = torch.cat([shards.read(part.weight) for part, _ in own])
        else:
            scaled = [_scaled(part.read(shards), columns, rows) for part, rows in own]
            weight = torch.cat(scaled) if len(scaled) > 1 else scaled[0]
        order = _stored_order([part.weight for part, _ in own])
        biases = [
            shards.read(part.bias).float() / (1 if rows is None else rows) for part, rows in own if part.bias
        ]
        modules.append(Module(module, weight[order], torch.cat(biases)[order] if biases else None, dtype))
    return modules


def _wide(scheme: Scheme, modules: list[Module], is_float: bool) -> Tensors:
    """In float or in int8."""
    tensors: Tensors = {}
    for module in modules:
        if is_float:
            tensors[f"{module.name}.weight"] = (FLOAT, module.weight.to(module.dtype))
        else:
            tensors |= scheme.int8_tensors(module.name, to_int8(module.weight, module.name))
        tensors |= _bias(scheme, module, is_float)
    return tensors


def _in_four_bits(
    scheme: Scheme, stack: list[list[Module]], inputs: list[Tensor], *, is_summed: bool
) -> Tensors:
    """inputs: for each expert, or one for all."""
    modules = [module for modules in stack for module in modules]
    weights = torch.cat([module.weight for module in modules]).unflatten(0, (len(inputs), -1))
    dtype = modules[0].dtype if scheme.name == W4A16 else torch.float32
    rounded = round_calibrated(weights, inputs, modules[0].name, scheme.group_size, dtype)
    values, scales = (
        each.flatten(0, 1).split([len(module.weight) for module in modules]) for each in rounded
    )
    tensors: Tensors = {}
    for module, own_values, scale in zip(modules, values, scales, strict=True):
        weight = GroupedWeight(scheme.name, own_values, scale)
        tensors |= scheme.int4_tensors(module.name, weight, is_summed=is_summed)
        tensors |= _bias(scheme, module, is_float=False)
    return tensors


def _bias(scheme: Scheme, module: Module, is_float: bool) -> Tensors:
    """ModelSlim's exporter writes a quantised projection's in float32."""
    dtype = module.dtype if is_float or scheme.name == W4A16 else torch.float32
    return {} if module.bias is None else {f"{module.name}.bias": (FLOAT, module.bias.to(dtype))}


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
