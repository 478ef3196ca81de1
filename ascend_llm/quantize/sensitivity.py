"""Runs the calibration text through the float model, and measures what rounding would do to each product."""

import statistics
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from ascend_llm.backends.interface import Backend, Experts, Matrix
from ascend_llm.backends.weights import QuantizedWeight
from ascend_llm.errors import CheckpointError
from ascend_llm.models.blocks.block import Block, FeedForward, Folding, Mixer
from ascend_llm.quantize.projections import Matmul, head_matmul, layer_matmuls
from ascend_llm.quantize.schemes import Scheme
from ascend_llm.quantize.smoothing import ChannelPower, Smoothing, choose_smoothing, relative_error
from ascend_llm.runtime.cache import Cache
from ascend_llm.runtime.layerwise import LayerwiseModel, Prefill

# A float product doubles the bytes that each token reads of it. That pays only if it removes this many times
# the error that as many bytes would remove in the median product.
LEAST_GAIN = 8
# Int8 in place of 4 bits is judged by the bytes that are stored, against the mean of the whole model.
LEAST_GAIN_OF_INT8 = 2


@dataclass(frozen=True)
class Sensitivity:
    name: str
    weights: int
    weights_read: float  # by one token
    smoothing: Smoothing
    error: float  # squared, that this product alone adds to the residual stream, as a share of the stream
    experts: str | None = None  # names the experts that it is a product of


def choose_float(measured: list[Sensitivity], budget: float, named: Collection[str]) -> set[str]:
    """`budget` is a share of all the products' weights. Those that the user `named` are kept beside it."""
    return _choose_wider(measured, budget, named, lambda gains: LEAST_GAIN * statistics.median(gains))


def choose_int8(measured: list[Sensitivity], budget: float) -> set[str]:
    def least(_: object) -> float:
        mean = sum(each.error for each in measured) / max(1, sum(each.weights for each in measured))
        return LEAST_GAIN_OF_INT8 * mean

    return _choose_wider([replace(each, weights_read=each.weights) for each in measured], budget, (), least)


def _choose_wider(
    measured: list[Sensitivity],
    budget: float,
    named: Collection[str],
    least_gain: Callable[[Iterable[float]], float],
) -> set[str]:
    """A layer's experts are spared whole or not at all: vllm-ascend refuses mixed types there."""
    units: dict[str, list[Sensitivity]] = {}
    for each in measured:
        units.setdefault(each.experts or each.name, []).append(each)

    def gain(unit: list[Sensitivity]) -> float:
        return sum(each.error for each in unit) / sum(each.weights_read for each in unit)

    least = least_gain(map(gain, units.values()))
    room, kept = budget * sum(each.weights for each in measured), set[str]()
    for unit in sorted(units.values(), key=gain, reverse=True):
        names, weights = {each.name for each in unit}, sum(each.weights for each in unit)
        if not names.isdisjoint(named):
            kept |= names
        elif gain(unit) > least and weights <= room:
            kept |= names
            room -= weights
    return kept


def measure_layer(model: LayerwiseModel, scheme: Scheme, batches: list[Prefill]) -> list[Sensitivity]:
    """Advances the batches through the loaded layer.

    The first tests what the others' statistics suggest.
    """
    stored, index = model.stored, model.section.layer
    assert index is not None
    matmuls, norms = layer_matmuls(stored, index), stored.layout.layer(index).vectors
    blocks = {role: block for block in model.layer.blocks for role in block.foldings()}
    trial = _Trial(model, batches[0])
    inputs = {role: trial.inputs(block, role) for role, block in blocks.items()}
    power = {role: ChannelPower(len(rows), rows[0].shape[1]) for role, rows in inputs.items()}
    for batch in batches[1:]:
        other = _Trial(model, batch)
        for role, block in blocks.items():
            for expert, rows in enumerate(other.inputs(block, role)):
                power[role].add(expert, rows)

    measured, moe = [], stored.config.moe_in(index)
    smoothings: dict[Folding | None, Smoothing] = {}  # the readers of one norm have to share its divisors
    for role, block in blocks.items():
        matmul = matmuls[role]
        smoothing = smoothings.get(matmul.folding)
        smoothing = smoothing or choose_smoothing(
            stored.shards, scheme, matmul, norms, power[role], inputs[role]
        )
        smoothings[matmul.folding] = smoothing
        read = matmul.weights * (moe.top_k / moe.num_experts) if moe and matmul.of_experts else matmul.weights
        error = trial.error(block, role, trial.load(scheme, matmul, smoothing), smoothing)
        experts = f"layers.{index}.experts" if matmul.of_experts else None
        measured.append(Sensitivity(matmul.name, matmul.weights, read, smoothing, error, experts))
    return measured


def collect_inputs(model: LayerwiseModel, batches: list[Prefill]) -> dict[str, list[Tensor]]:
    """Advances the batches through the loaded layer. For each role, as `_Trial.inputs` has them."""
    trials = [_Trial(model, batch) for batch in batches]
    return {
        role: list(map(torch.cat, zip(*(trial.inputs(block, role) for trial in trials), strict=True)))
        for block in model.layer.blocks
        for role in block.foldings()
    }


def smooth_head(model: LayerwiseModel, batches: list[Prefill]) -> Smoothing:
    stored = model.stored
    first, *others = (batch.advance(model, ["final_norm"])["final_norm"] for batch in batches)
    power = ChannelPower(1, stored.config.hidden_size)
    for rows in others:
        power.add(0, rows)
    return choose_smoothing(
        stored.shards, Scheme(), head_matmul(stored), stored.layout.ends().vectors, power, [first]
    )


def _input_tap(block: Block) -> str:
    return "attn_norm" if isinstance(block, Mixer) else "ffn_norm"


class _DividingBackend:
    """Stands in for a backend, and divides the input of one weight."""

    def __init__(self, backend: Backend, weight: object, divisors: Tensor) -> None:
        self._backend, self._weight, self._divisors = backend, weight, divisors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._backend.linear(x / self._divisors if matrix is self._weight else x, matrix)

    def grouped_matmul(self, x: Tensor, experts: Experts, counts: Tensor) -> Tensor:
        return self._backend.grouped_matmul(
            x / self._divisors if experts is self._weight else x, experts, counts
        )


class _Trial:
    """Takes a batch through the float layer. It can then repeat a block with a single product rounded."""

    def __init__(self, model: LayerwiseModel, batch: Prefill) -> None:
        self._model, self._batch = model, batch
        self._sources = {product.role: product.source for product in model.section.products.values()}
        kept = {*self._sources.values(), "moe.counts", *(f"{block.name}.out" for block in model.layer.blocks)}
        self._taps = batch.advance(model, kept - {"moe.expanded_x"})
        assert batch.hidden is not None
        self._stream, self._branch = batch.hidden
        if not all(part is None or part.sum().isfinite() for part in batch.hidden):
            raise CheckpointError(
                f"{model.stored.source.hub_name or model.stored.source.folder} gives numbers that are not "
                f"finite in {model.section.name}, before any quantising. Download it again."
            )

    def inputs(self, block: Block, role: str) -> list[Tensor]:
        """[tokens, in] for each expert, or one entry if all have the same input."""
        if role in block.input_roles:
            return [self._taps[_input_tap(block)]]
        rows = self._taps[self._sources[role]].flatten(1)
        is_by_expert = self._sources[role] == "moe.act"
        return list(rows.split(self._taps["moe.counts"].tolist())) if is_by_expert else [rows]

    def error(self, block: Block, role: str, weight: object, smoothing: Smoothing) -> float:
        """The routing stays as it was, because the router's input is not divided."""
        layer, batch, divisors = self._model.layer, self._batch, smoothing.divisors
        if len(divisors) > 1:  # the rows are sorted by expert
            divisors = divisors.repeat_interleave(self._taps["moe.counts"], 0)

        def tap(name: str, rows: Tensor) -> Tensor:  # with any tap, a block fuses no products
            return rows

        x = self._taps[_input_tap(block)]
        backend = cast(Backend, _DividingBackend(layer.backend, weight, divisors))
        changed = replace(layer.loaded, backend=backend, weights=layer.weights | {role: weight})
        if isinstance(block, Mixer):
            result = block.forward(x, changed, batch.prepared, Cache([layer], batch.pages).tensors[0], tap)
        else:
            assert isinstance(block, FeedForward)
            result = block.forward(x, changed, tap)
        assert self._branch is not None
        scale, exact = layer.config.residual_scale, self._taps[f"{block.name}.out"]
        return scale**2 * relative_error(result, exact, self._stream + scale * self._branch)

    def load(self, scheme: Scheme, matmul: Matmul, smoothing: Smoothing) -> object:
        shards, backend = self._model.stored.shards, self._model.backend

        def parts(expert: int) -> list[QuantizedWeight]:
            divisors = smoothing.of(expert)
            return [scheme.round(matmul, part.read(shards).mul_(divisors)) for part in matmul.stack[expert]]

        if matmul.of_experts:
            return backend.load_experts(len(matmul.stack), map(parts, range(len(matmul.stack))))
        biases = [shards.read(part.bias).float() for part in matmul.stack[0] if part.bias]
        return backend.load_matrix(parts(0), torch.cat(biases) if biases else None)
