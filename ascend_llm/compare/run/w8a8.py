"""All that a comparison knows about W8A8: how its activations may round, and its usual mistakes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_llm.backends.w8a8 import Int8Weight, StaticInput, quantize_rows, scaled_sums
from ascend_llm.compare.run.arithmetic import Arithmetic
from ascend_llm.models.rank import Rank

# What `quantize_rows` does, or a way to get it wrong. Returns the integers and, unless static, their scales.
ToIntegers = Callable[[Tensor, StaticInput | None], tuple[Tensor, Tensor | None]]


class Int8Arithmetic(Arithmetic):
    """Every `weight` here is an Int8Weight."""

    def product(self, x: Tensor, weight: Any, to_integers: ToIntegers | None = None) -> Tensor:
        # The vendor's products take scales with a mantissa as short as the result's.
        mantissa, exponent = weight.scale.frexp()
        scale = mantissa.to(self.dtype).float().ldexp(exponent)
        x, to_integers = self.quantizer.narrow(x), to_integers or self._to_integers
        if weight.static or self.slices == 1:
            return scaled_sums(*to_integers(x, weight.static), replace(weight, scale=scale))
        shares = [Rank(index, self.slices).share(x.shape[1]) for index in range(self.slices)]
        slices = [(x[:, at], Int8Weight(weight.values[:, at], scale)) for at in shares]
        terms = [scaled_sums(*to_integers(own, None), columns) for own, columns in slices]
        return torch.stack(terms).sum(0)

    def _to_integers(self, x: Tensor, static: StaticInput | None) -> tuple[Tensor, Tensor | None]:
        values, row_scale = quantize_rows(x, static)
        if self.quantizer.tie_margin:
            exact = unrounded(x, static, row_scale)
            size = exact.abs().maximum((exact - static.offset).abs()) if static else exact.abs()
            rest = exact - values
            is_near_tie = 0.5 - rest.abs() <= self.quantizer.tie_margin * size
            values = (values + rest.sign() * is_near_tie).clamp(-128, 127)
        return values, row_scale

    def transposed(self, weight: Any) -> Any:
        return replace(weight, values=weight.values.reshape(weight.shape[::-1]).T)

    def mistakes(self) -> Iterator[tuple[str, Callable[[Tensor, Any], Tensor]]]:
        """A mistake of static products leaves a dynamic one right, and the other way round."""

        def without_scales(x: Tensor, weight: Int8Weight) -> Tensor:
            return self.product(x, replace(weight, scale=torch.ones_like(weight.scale)))

        def with_bias_times(factor: int, x: Tensor, weight: Int8Weight) -> Tensor:
            if weight.integer_bias is not None:
                weight = replace(weight, integer_bias=factor * weight.integer_bias)
            return self.product(x, weight)

        yield "The weights' scales are not applied.", without_scales
        for description, to_integers in INPUT_MISTAKES.items():
            yield description, partial(self.product, to_integers=to_integers)
        yield "The integer bias (quant_bias) is not added.", partial(with_bias_times, 0)
        yield "The integer bias (quant_bias) is added twice.", partial(with_bias_times, 2)

    def scales(self, weight: Any) -> Any:
        return weight.scale

    def probe(self, weight: Any, inputs: Tensor) -> Tensor:
        one_hot = super().probe(weight, inputs)
        if not weight.static:
            return one_hot
        # About 32 steps, in both directions: 1 may be far outside the calibrated range, or round to 0.
        signs = (-1) ** torch.arange(len(inputs))[:, None]
        return one_hot * signs * math.pow(2, round(math.log2(32 * weight.static.scale)))

    def probe_results(self, weight: Any, inputs: Tensor, probe: Tensor) -> list[Tensor]:
        if not weight.static:
            return [Int8Weight(weight.values[:, inputs], weight.scale).dequantized().T]
        ways = (self.quantizer, self.quantizer.flipping(self.dtype))  # a near-tie may round either way
        return [Int8Arithmetic(torch.float32, way, 1).product(probe, weight) for way in ways]


def unrounded(x: Tensor, static: StaticInput | None, row_scale: Tensor | None) -> Tensor:
    """What `quantize_rows` rounds."""
    if static:
        return x.float() / static.scale + static.offset
    assert row_scale is not None
    return x.float() / row_scale.clamp(min=torch.finfo(torch.float32).tiny)


def _rounded_by(rounding: Callable[[Tensor], Tensor]) -> ToIntegers:
    def to_integers(x: Tensor, static: StaticInput | None) -> tuple[Tensor, Tensor | None]:
        _, row_scale = quantize_rows(x, static)
        return rounding(unrounded(x, static, row_scale)).clamp(-128, 127), row_scale

    return to_integers


def _offset_times(factor: int) -> ToIntegers:
    return lambda x, static: quantize_rows(x, static and StaticInput(static.scale, factor * static.offset))


INPUT_MISTAKES: dict[str, ToIntegers] = {
    "Activations are truncated to int8, not rounded.": _rounded_by(torch.trunc),
    "Activations are rounded down to int8, not to the nearest.": _rounded_by(torch.floor),
    "Activations are not rounded to int8: only the weights are quantised.": _rounded_by(torch.clone),
    "The tokens' scales are not applied to the sums.": lambda x, static: (quantize_rows(x, static)[0], None),
    "The input offset is ignored.": _offset_times(0),
    "The input offset is subtracted, not added.": _offset_times(-1),
}
