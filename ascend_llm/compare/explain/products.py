"""Common mistakes in a matrix product, computed on purpose from the weights on disk."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ascend_llm.backends.weights import Weight, as_float
from ascend_llm.checkpoint.formats.base import read_weight
from ascend_llm.compare.explain.evidence import Evidence, Mistakes
from ascend_llm.compare.run.arithmetic import Arithmetic
from ascend_llm.compare.run.widening import ExpertsOnDisk, arithmetic_of
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_ROWS
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.taps import Product

TOO_LARGE = (*EXPERT_ROWS, "logits")  # their weights, to be widened whole


def in_products(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if evidence.product is None:
        return
    weights = _Weights(evidence, evidence.product, stored)
    for name, output in transpositions(evidence, stored):
        yield f"The weight {name} is transposed.", output
    if evidence.stage not in TOO_LARGE:
        yield from evidence.bias_mistakes(weights.bias(), f"The bias that goes with {weights.name}")
    for arithmetic in {weights.arithmetic(part) for _, parts in weights.groups() for part in parts}:
        if mistakes := list(arithmetic.mistakes()):
            of_other_parts = evidence.expected - weights.apply(arithmetic.product, arithmetic)
            for description, wrong_product in mistakes:
                yield description, of_other_parts + weights.apply(wrong_product, arithmetic)


def transpositions(evidence: Evidence, stored: StoredModel) -> Mistakes:
    """The weight's name, and the output, for each way in which its two axes can be confused."""
    if evidence.product and evidence.stage not in TOO_LARGE:
        weights = _Weights(evidence, evidence.product, stored)
        for change in (_read_transposed, _written_transposed):
            yield weights.name, evidence.expected + weights.apply(change)


class _Weights:
    """Those of one stage, each with the rows that it multiplies."""

    def __init__(self, evidence: Evidence, product: Product, stored: StoredModel) -> None:
        self._evidence, self._shards = evidence, stored.shards
        self._divisor = stored.config.logits_divisor if evidence.stage == "logits" else 1
        self._slices = evidence.quantizer.slices(evidence.section).get(product.role, 1)
        pieces, x = evidence.section.pieces(stored), evidence.known[product.source]
        self._stack = pieces.experts.get(product.role)
        self._x = x.flatten(0, 1) if self._stack else x.flatten(1)
        if not self._stack:
            matrix = pieces.matrices.get(product.role) or pieces.matrices["embedding"]  # a tied head
            self._pieces, self._biases = matrix.parts[product.parts], matrix.biases[product.parts]
            self.name = " and ".join(piece.name for piece in self._pieces)

    def arithmetic(self, part: Weight) -> Arithmetic:
        return arithmetic_of(part, torch.float32, self._evidence.quantizer, self._slices)

    def groups(self) -> Iterator[tuple[Tensor | slice, list[Weight]]]:
        if not self._stack:
            yield slice(None), [read_weight(self._shards, piece) for piece in self._pieces]
            return
        ids, experts = self._evidence.known[EXPERT_IDS].flatten(), ExpertsOnDisk(self._shards, self._stack)
        for expert in ids.unique().tolist():
            yield ids == expert, experts[expert]

    def apply(self, product: Callable[[Tensor, Weight], Tensor], only: Arithmetic | None = None) -> Tensor:
        """In the stage's shape. With `only`, the outputs of parts in another format are zero."""

        def of_part(x: Tensor, part: Weight) -> Tensor:
            is_chosen = only is None or only == self.arithmetic(part)
            return product(x, part) if is_chosen else x.new_zeros(len(x), len(part))

        got = self._evidence.got
        out = torch.zeros(len(self._x), got.numel() // len(self._x))
        for rows, parts in self.groups():
            out[rows] = torch.cat([of_part(self._x[rows], part) for part in parts], 1)
        return out.view(got.shape) / self._divisor

    def bias(self) -> Tensor:
        """Some formats hold a bias in their own tensors, which shows as the product of a row of zeros."""
        within = self.apply(lambda x, part: arithmetic_of(part).product(torch.zeros_like(x), part))
        beside = [
            self._shards.read(bias).float() if bias else torch.zeros(piece.sliced_shape[0])
            for piece, bias in zip(self._pieces, self._biases or [None] * len(self._pieces), strict=True)
        ]
        return within + torch.cat(beside).view(self._evidence.got.shape[1:])


def _read_transposed(x: Tensor, part: Weight) -> Tensor:
    """What reading [out, in] as [in, out] adds to the result."""
    arithmetic = arithmetic_of(part)
    return arithmetic.product(x, arithmetic.transposed(part)) - arithmetic.product(x, part)


def _written_transposed(x: Tensor, part: Weight) -> Tensor:
    """The same, for the inverse mistake."""
    return x @ as_float(part).float().T.reshape(part.shape).T - x @ as_float(part).float().T
