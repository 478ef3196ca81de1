"""The choices that W8A8 leaves to a run, each of which rounds some activations to another integer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.quantized import Int8Part, quantize_rows, scaled_sums
from ascend_llm.compare.stages import PRODUCTS, Taps
from ascend_llm.models.rank import Rank

# What `quantize_rows` does, or a way to get it wrong.
ToIntegers = Callable[[Tensor, Int8Part], tuple[Tensor, Tensor | None]]
INPUTS = {product.source for product in PRODUCTS.values()}


@dataclass(frozen=True)
class Quantizer:
    dtype: torch.dtype = torch.float32  # activations are rounded to it first
    ranks: int = 1  # each scales its own slice of a summed product's input
    splits_experts: bool = False
    doubt: float = 0.0  # a value within this share of itself of a tie is rounded the wrong way

    def feed(self, taps: Taps) -> Taps:
        """With the products' inputs as they were quantised, so that whoever is fed gets the same integers."""
        return {stage: self._narrowed(tap) if stage in INPUTS else tap for stage, tap in taps.items()}

    def slices(self, role: str, of_experts: bool) -> int:
        return self.ranks if role in ("output", "down") and not (of_experts and self.splits_experts) else 1

    def product(self, x: Tensor, part: Int8Part, slices: int, instead: ToIntegers | None = None) -> Tensor:
        """[rows, in] to float32 [rows, out]."""
        x, to_integers = self._narrowed(x), instead or self._to_integers
        if part.static or slices == 1:
            return scaled_sums(*to_integers(x, part), part)
        shares = (Rank(index, slices).share(x.shape[1]) for index in range(slices))
        terms = [
            self.product(x[:, at], Int8Part(part.values[:, at], part.scale), 1, instead) for at in shares
        ]
        return torch.stack(terms).sum(0)

    def _narrowed(self, x: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return x
        narrow = x.to(self.dtype)
        return torch.where(narrow.isinf(), x, narrow)  # an overflow is the tested side's fault alone

    def _to_integers(self, x: Tensor, part: Int8Part) -> tuple[Tensor, Tensor | None]:
        values, row_scale = quantize_rows(x, part.static)
        if self.doubt:
            exact, offset = unrounded(x, part, row_scale), part.static.offset if part.static else 0
            rest, reach = exact - values, self.doubt * exact.abs().maximum((exact - offset).abs())
            values = (values + rest.sign() * (0.5 - rest.abs() <= reach)).clamp(-128, 127)
        return values, row_scale


def unrounded(x: Tensor, part: Int8Part, row_scale: Tensor | None) -> Tensor:
    """What `quantize_rows` rounds."""
    if part.static:
        return x.float() / part.static.scale + part.static.offset
    assert row_scale is not None
    return x.float() / row_scale.clamp(min=torch.finfo(torch.float32).tiny)


def doubt_of(dtype: torch.dtype) -> float:
    """Dividing by a scale and multiplying by its inverse differ in the last bits, and a 16-bit kernel may
    pass the quotient through float16."""
    return 2.0**-21 if dtype == torch.float32 else 2.0**-11
