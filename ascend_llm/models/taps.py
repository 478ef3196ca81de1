"""Named points at which an observer sees, and may replace, the decoder's intermediates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from torch import Tensor

# Called with a name such as "layers.7.moe.topk_idx". It returns a replacement of the same shape, dtype and
# device, or None. To keep the tensor it must copy it: a later operation may work in place.
Observer = Callable[[str, Tensor], Tensor | None]
Tap = Callable[[str, Tensor], Tensor]


class Split(Enum):
    """What each rank has of a tap."""

    COPIED = "copied"  # all of it
    HEADS = "heads"  # its own heads, along the first axis after the token's
    WIDTH = "width"  # its share of the last axis
    GATE_UP = "gate_up"  # its share of each half of the last axis
    TERMS = "terms"  # one term of a sum over the ranks
    SUMMED = "summed"  # all of it, after an all-reduce


class Product(NamedTuple):
    """The matrix product that computes a tap."""

    source: str  # the tap that is its input
    role: str  # of its weight
    parts: slice = slice(None)  # of that weight, if it joins several projections


@dataclass(frozen=True)
class TapSpec:
    shape: tuple[int, ...]  # for one token, in the whole model
    split: Split = Split.COPIED
    product: Product | None = None


def parts_of_product(source: str, role: str, taps: dict[str, TapSpec]) -> dict[str, TapSpec]:
    """Declares that the taps are, in order, the results of the projections that one weight joins."""
    return {
        name: replace(spec, product=Product(source, role, slice(part, part + 1)))
        for part, (name, spec) in enumerate(taps.items())
    }


def untapped(name: str, tensor: Tensor) -> Tensor:
    return tensor


def tap_for(observer: Observer | None, prefix: str = "") -> Tap:
    if observer is None:
        return untapped

    def tap(name: str, tensor: Tensor) -> Tensor:
        replacement = observer(prefix + name, tensor)
        return tensor if replacement is None else replacement

    return tap
