"""Integer weights with a scale, and perhaps a zero, for each group of inputs: w = (value - zero) * scale.

The product is that of those float weights. In 16 bits a backend may first round the activations to int8: in
blocks of up to 128 for W4A16 and W8A16, or with one scale for each token for W4A8.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.weights import QuantizedWeight

W4A16, W4A8, W8A16 = "w4a16", "w4a8", "w8a16"
GROUPED_FORMATS = (W4A16, W4A8, W8A16)
WORD = 8  # 4-bit values in an int32
LONGEST_BLOCK = 128  # of activations with one scale
FINE_GROUP = 32  # the vendor's groups are multiples of this
FINEST_GROUP = 8  # and those of our kernels of this


@dataclass(frozen=True)
class GroupedWeight(QuantizedWeight):
    """On the host a value takes a byte. Backends pack them as they load."""

    kind: str  # one of GROUPED_FORMATS
    values: Tensor  # uint8 [out, depth]
    scale: Tensor  # [out, groups], in any float type
    zero: Tensor | None = None  # uint8 [out, groups]. Without it, the zero is `middle`
    # The input that each column takes, if not its own. Columns that only fill a group have weights of 0.
    order: Tensor | None = None  # int64 [depth]
    inputs: int = 0  # with `order`

    @property
    def format(self) -> str:
        return self.kind

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.values), self.inputs or self.values.shape[1]))

    @property
    def middle(self) -> int:
        return 128 if self.kind == W8A16 else 8

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scale.shape[1]

    @property
    def zeros(self) -> Tensor:
        return (
            torch.full(self.scale.shape, self.middle, dtype=torch.uint8) if self.zero is None else self.zero
        )

    def dequantized(self) -> Tensor:
        groups = torch.unflatten(self.values, 1, (-1, self.group_size)).float()
        columns = groups.sub_(self.zeros[..., None]).mul_(self.scale[..., None]).flatten(1)
        return columns if self.order is None else torch.zeros(self.shape).index_add_(1, self.order, columns)

    def rounded_inputs(self, x: Tensor) -> Tensor:
        """As coarsely as a backend may round float32 [rows, in]."""
        size = x.shape[1] if self.kind == W4A8 else min(self.group_size, LONGEST_BLOCK)
        blocks = functional.pad(x, (0, -x.shape[1] % size)).reshape(
            len(x), math.ceil(x.shape[1] / size), size
        )
        step = (blocks.abs().amax(2, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        return ((blocks / step).round() * step).flatten(1)[:, : x.shape[1]]


def in_equal_groups(
    weight: GroupedWeight, group_of: Tensor, step: int, *, is_shuffled: bool, is_slice: bool
) -> GroupedWeight:
    """`weight` has any columns, and all the stored groups. `group_of` [columns] says which is in which.

    A rank's slice may cut groups, and GPTQ may scatter them. Repeating a scale splits a group exactly. Where
    that would leave no multiple of `step`, groups are filled up.
    """
    used, counts = group_of.unique(return_counts=True)
    size = math.gcd(*counts.tolist())
    # A rank's share of scattered groups differs between experts, and all must get the same size.
    if (is_shuffled and is_slice) or size % (FINEST_GROUP if len(used) == 1 else step):
        size, is_shuffled = step, True
    repeats = (counts + size - 1) // size
    groups = used.repeat_interleave(repeats)
    zero = None if weight.zero is None else weight.zero[:, groups]
    weight = replace(weight, scale=weight.scale[:, groups], zero=zero)
    if not is_shuffled:
        return weight
    padded = repeats * size
    owner = torch.arange(len(used)).repeat_interleave(padded)
    within = torch.arange(len(owner)) - (padded.cumsum(0) - padded)[owner]
    is_filler = within >= counts[owner]
    order = group_of.argsort(stable=True)[(counts.cumsum(0) - counts)[owner] + within * ~is_filler]
    values = torch.where(is_filler, weight.zeros.repeat_interleave(size, 1), weight.values[:, order])
    return replace(weight, values=values, order=order, inputs=len(group_of))


def joined(parts: Sequence[GroupedWeight]) -> GroupedWeight:
    """Along the outputs. The parts have the same groups and order."""
    if len(parts) == 1:
        return parts[0]
    values, scale = (torch.cat([getattr(part, name) for part in parts]) for name in ("values", "scale"))
    zero = None if parts[0].zero is None else torch.cat([part.zeros for part in parts])
    return replace(parts[0], values=values, scale=scale, zero=zero)


def of_one_shape(experts: Iterable[Sequence[GroupedWeight]]) -> Iterator[GroupedWeight]:
    """Scattered groups give each expert another depth on a rank, so those are all read before the first."""
    rest = map(joined, experts)
    first = next(rest)
    if first.order is None or first.group_size > FINE_GROUP:
        return chain([first], rest)
    stack = [first, *rest]
    depth = max(weight.values.shape[1] for weight in stack)
    return (_with_depth(weight, depth) for weight in stack)


def _with_depth(weight: GroupedWeight, depth: int) -> GroupedWeight:
    """The new groups have the scale 0."""
    assert weight.order is not None
    columns = depth - weight.values.shape[1]
    groups = (0, columns // weight.group_size)
    values, order = functional.pad(weight.values, (0, columns)), functional.pad(weight.order, (0, columns))
    zero = None if weight.zero is None else functional.pad(weight.zero, groups)
    return replace(weight, values=values, scale=functional.pad(weight.scale, groups), zero=zero, order=order)


def pack_nibbles(values: Tensor) -> Tensor:
    """uint8 [..., 2n] from 0 to 15, to [..., n] with the even one in the low half."""
    pairs = values.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def as_bytes(words: Tensor) -> Tensor:
    """[rows, n] to uint8 [rows, n * the size of one]."""
    return words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """The inverse, for any integer type. Its lowest four bits come first."""
    pairs = as_bytes(packed).to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
