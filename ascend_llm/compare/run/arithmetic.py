"""How a reference multiplies by a stored matrix, and the choices that a run has in doing so."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.grouped import GroupedWeight
from ascend_llm.backends.weights import Weight, as_float
from ascend_llm.compare.run.sharding import Parallelism
from ascend_llm.compare.stages import EXPERT_ROWS, Taps
from ascend_llm.runtime.layerwise import Section

CHUNK_ELEMENTS = 1 << 19  # a widened chunk is still in the cache when it is multiplied
ONE_RANK = Parallelism()


@dataclass(frozen=True)
class Quantizer:
    """The choices of a run that quantises activations. Each rounds some of them to another integer."""

    dtype: torch.dtype = torch.float32  # activations are rounded to it first
    parallelism: Parallelism = ONE_RANK  # each rank scales its own slice of a summed product's input
    tie_margin: float = 0.0  # a quotient this near a tie, relative to its size, is rounded the wrong way

    def flipping(self, dtype: torch.dtype) -> "Quantizer":
        """Flips every near-tie that a correct kernel of that dtype might. Dividing by a scale and multiplying
        by its inverse differ in the last bits, and a 16-bit kernel may pass the quotient through float16."""
        return replace(self, tie_margin=2.0**-21 if dtype == torch.float32 else 2.0**-11)

    def drifting(self) -> "Quantizer":
        """Each flip causes more in the next product, until two runs differ by the integers' own noise. This
        margin is wide enough to reach that state."""
        return replace(self, tie_margin=2.0**-9)

    def narrow(self, x: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return x
        narrow = x.to(self.dtype)
        return torch.where(narrow.isinf(), x, narrow)  # an overflow is the tested side's fault alone

    def feed(self, section: Section, taps: Taps) -> Taps:
        """With the products' inputs as they were quantised, so that whoever is fed gets the same integers."""
        inputs = {product.source for product in section.products.values()}
        return {stage: self.narrow(tap) if stage in inputs else tap for stage, tap in taps.items()}

    def slices(self, section: Section) -> dict[str, int]:
        """For the role of each matrix whose input the ranks divide: into how many slices."""
        whole = EXPERT_ROWS if self.parallelism.splits_experts else ()
        sliced = [stage for stage in section.products if section.is_summed(stage) and stage not in whole]
        return {section.products[stage].role: self.parallelism.world_size for stage in sliced}


EXACT = Quantizer()  # as the formats define it


@dataclass(frozen=True)
class Arithmetic:
    """Widens the weights to float. Only a format that also rounds its activations needs a subclass."""

    dtype: torch.dtype  # of the result
    quantizer: Quantizer
    slices: int  # of the input, each of which is quantised by itself

    def product(self, x: Tensor, weight: Weight) -> Tensor:
        """Float32 [rows, in] to float32 [rows, out]."""
        if isinstance(weight, GroupedWeight) and self.dtype != torch.float32:
            x = weight.rounded_inputs(x)  # a backend may, so that counts as rounding
        chunks = as_float(weight).split(max(1, CHUNK_ELEMENTS // x.shape[1]))
        return torch.cat([functional.linear(x, chunk.to(self.dtype).float()) for chunk in chunks], 1)

    def transposed(self, weight: Weight) -> Weight:
        """What results if [out, in] is read as [in, out]."""
        return as_float(weight).reshape(weight.shape[::-1]).T

    def mistakes(self) -> Iterator[tuple[str, Callable[[Tensor, Weight], Tensor]]]:
        """Those that are particular to the format, each described, and as a function like `product`."""
        yield from ()

    def scales(self, weight: Weight) -> Tensor:
        """[out]: a factor on each output that is stored apart from the weights."""
        return torch.ones(len(weight))

    def probe(self, weight: Weight, inputs: Tensor) -> Tensor:
        """[len(inputs), in]: each row is zero but in one of those inputs, so it reads one column back."""
        return functional.one_hot(inputs, weight.shape[1]).float()

    def probe_results(self, weight: Weight, inputs: Tensor, probe: Tensor) -> list[Tensor]:
        """Each result that a correct kernel may give for the probe, the usual one first."""
        return [as_float(weight)[:, inputs].T.to(self.dtype).float()]
