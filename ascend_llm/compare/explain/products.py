"""Common mistakes in a matrix product, float or int8, computed on purpose from the weights on disk."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_llm.backends.quantized import Int8Part, Part, StaticInput, int8s, quantize_rows
from ascend_llm.checkpoint.formats.modelslim import read_part
from ascend_llm.compare.explain.evidence import Evidence, Mistakes
from ascend_llm.compare.run.w8a8 import Quantizer, ToIntegers, unrounded
from ascend_llm.compare.run.widening import ExpertsOnDisk
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_ROWS, PRODUCTS
from ascend_llm.models.stored import StoredModel

Int8Product = Callable[[Tensor, Int8Part], Tensor]


def in_products(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if evidence.stage not in PRODUCTS:
        return
    product = _Product(evidence, stored)
    if evidence.stage not in (*EXPERT_ROWS, "logits"):  # the head is too large to widen whole
        yield f"The weight {product.name} is transposed.", evidence.expected + product.each(_transposition)
        yield from evidence.miscounted(product.bias(), f"The bias that goes with {product.name}")
    quantizer, slices = evidence.quantizer, product.slices
    kinds = {part.static is not None for _, parts in product.groups() for part in int8s(parts)}
    if not kinds:
        return

    def made_with(wrong: Int8Product) -> Tensor:
        def by_part(x: Tensor, part: Part) -> Tensor:
            return wrong(x, part) if isinstance(part, Int8Part) else x.new_zeros(len(x), len(part))

        return product.each(by_part)

    rest = evidence.expected - made_with(lambda x, part: quantizer.product(x, part, slices))
    for description, wrong in _int8_mistakes(quantizer, slices, kinds):
        yield description, rest + made_with(wrong)


class _Product:
    """The weights of a stage, each with the rows that it multiplies."""

    def __init__(self, evidence: Evidence, stored: StoredModel) -> None:
        source, role, chosen = PRODUCTS[evidence.stage]
        self._evidence, self._shards, pieces = evidence, stored.shards, evidence.pieces(stored)
        self._divisor = stored.config.logits_divisor if evidence.stage == "logits" else 1
        of_experts = evidence.stage in EXPERT_ROWS
        self._x = evidence.known[source].flatten(0, 1) if of_experts else evidence.known[source].flatten(1)
        self._experts = ExpertsOnDisk(stored.shards, pieces.experts[role]) if of_experts else None
        self.slices = evidence.quantizer.slices(role, of_experts)
        matrix = None if of_experts else pieces.matrices.get(role) or pieces.matrices["embedding"]
        self._pieces, self._biases = (matrix.parts[chosen], matrix.biases[chosen]) if matrix else ([], [])
        self.name = " and ".join(piece.name for piece in self._pieces)

    def groups(self) -> Iterator[tuple[Tensor | slice, list[Part]]]:
        if self._experts is None:
            yield slice(None), [read_part(self._shards, piece) for piece in self._pieces]
            return
        ids = self._evidence.known[EXPERT_IDS].flatten()
        for expert in ids.unique().tolist():
            yield ids == expert, list(self._experts.read(expert).parts)

    def each(self, change: Callable[[Tensor, Part], Tensor]) -> Tensor:
        """In the stage's shape."""
        got = self._evidence.got
        out = torch.zeros(len(self._x), got.numel() // len(self._x))
        for rows, parts in self.groups():
            out[rows] = torch.cat([change(self._x[rows], part) for part in parts], 1)
        return out.view(got.shape) / self._divisor

    def bias(self) -> Tensor:
        """What a row of zeros gives. A static product has its bias among its integers."""

        def of_zeros(x: Tensor, part: Part) -> Tensor:
            if isinstance(part, Int8Part):
                return Quantizer().product(torch.zeros_like(x[:1]), part, 1).expand(len(x), -1)
            return x.new_zeros(len(x), len(part))

        floats = [
            self._shards.read(bias).float() if bias else torch.zeros(piece.sliced_shape[0])
            for piece, bias in zip(self._pieces, self._biases or [None], strict=True)
        ]
        return self.each(of_zeros) + torch.cat(floats).view(self._evidence.got.shape[1:])


def _transposition(x: Tensor, part: Part) -> Tensor:
    """What reading [out, in] as [in, out] adds."""
    if isinstance(part, Int8Part):
        swapped = dataclasses.replace(part, values=part.values.reshape(x.shape[1], -1).T)
        return Quantizer().product(x, swapped, 1) - Quantizer().product(x, part, 1)
    weight = part.float()
    return x @ weight.reshape(x.shape[1], -1) - x @ weight.T


def _int8_mistakes(quantizer: Quantizer, slices: int, kinds: set[bool]) -> Iterator[tuple[str, Int8Product]]:
    """kinds: whether static, for each kind of product that the stage has."""

    def with_weight(change: Callable[[Int8Part], dict[str, Any]]) -> Int8Product:
        return lambda x, part: quantizer.product(x, dataclasses.replace(part, **change(part)), slices)

    def with_input(to_integers: ToIntegers) -> Int8Product:
        return lambda x, part: quantizer.product(x, part, slices, to_integers)

    def rounded_by(rounding: Callable[[Tensor], Tensor]) -> Int8Product:
        def to_integers(x: Tensor, part: Int8Part) -> tuple[Tensor, Tensor | None]:
            row_scale = quantize_rows(x, part.static)[1]
            return rounding(unrounded(x, part, row_scale)).clamp(-128, 127), row_scale

        return with_input(to_integers)

    def offset_times(factor: int) -> Int8Product:
        def to_integers(x: Tensor, part: Int8Part) -> tuple[Tensor, Tensor | None]:
            return quantize_rows(
                x, part.static and StaticInput(part.static.scale, factor * part.static.offset)
            )

        return with_input(to_integers)

    yield "The weights' scales are not applied.", with_weight(lambda p: {"scale": torch.ones_like(p.scale)})
    yield "Activations are truncated to int8, not rounded.", rounded_by(torch.trunc)
    yield "Activations are rounded down to int8, not to the nearest.", rounded_by(torch.floor)
    yield "Activations are not rounded to int8: only the weights are quantised.", rounded_by(torch.clone)
    if False in kinds:
        unscaled = with_input(lambda x, part: (quantize_rows(x, part.static)[0], None))
        yield "The tokens' scales are not applied to the sums.", unscaled
    if True in kinds:
        yield "The input offset is ignored.", offset_times(0)
        yield "The input offset is subtracted, not added.", offset_times(-1)
        for times, words in ((0, "not added"), (2, "added twice")):

            def counted(part: Int8Part, times: int = times) -> dict[str, Any]:
                return {} if part.integer_bias is None else {"integer_bias": times * part.integer_bias}

            yield f"The integer bias (quant_bias) is {words}.", with_weight(counted)
