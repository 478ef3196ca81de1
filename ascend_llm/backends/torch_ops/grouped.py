"""Grouped integer weights on a torch device, packed as the vendor's weight-only operators take them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.grouped import W8A16, WORD, GroupedWeight, of_one_shape, pack_nibbles
from ascend_llm.backends.interface import Backend
from ascend_llm.backends.torch_ops.loading import upload
from ascend_llm.backends.torch_ops.moe import expert_loop

WIDENED_AT_ONCE = 1 << 22


class GroupedStack:
    """Matrices of one shape. Each weight is (value + offset) * scale, with a signed value."""

    def __init__(
        self,
        backend: Backend,
        count: int,
        experts: Iterable[Sequence[GroupedWeight]],
        dtype: torch.dtype | None = None,
    ) -> None:
        """dtype: of the scales and offsets. By default they stay as they are stored."""
        self.backend, device = backend, backend.device
        for index, weight in enumerate(of_one_shape(experts)):
            values = _signed_values(weight)
            if index == 0:
                self.kind, self.outputs, self.group_size = weight.kind, len(weight), weight.group_size
                shape, dtype = (count, *weight.scale.shape[::-1]), dtype or weight.scale.dtype
                # int8 [matrices, depth, outputs], or int32 with eight outputs in each, the first lowest
                self.values = torch.empty(count, *values.shape, dtype=values.dtype, device=device)
                self.scale = torch.empty(shape, dtype=dtype, device=device)  # [matrices, groups, outputs]
                self.offset = None if weight.zero is None else torch.empty_like(self.scale)
                self.order = None  # [matrices + 1, depth]: the last is for rows that belong to no expert
                if weight.order is not None:
                    self.order = torch.zeros(count + 1, len(weight.order), dtype=torch.int64, device=device)
            self.values[index].copy_(values)
            self.scale[index].copy_(weight.scale.T.to(self.scale.dtype).contiguous())
            if self.offset is not None:
                self.offset[index].copy_((weight.middle - weight.zeros.T.to(self.scale.dtype)).contiguous())
            if self.order is not None and weight.order is not None:
                self.order[index].copy_(weight.order)

    def __len__(self) -> int:
        return self.outputs

    def in_order(self, x: Tensor, index: int = 0) -> Tensor:
        return x if self.order is None else x.index_select(1, self.order[index])

    def product(self, x: Tensor, index: int = 0) -> Tensor:
        """In plain PyTorch, widening a few outputs at a time. Returns float32."""
        x, per_entry, columns = self.in_order(x, index).float(), 1 if self.kind == W8A16 else WORD, []
        step = max(1, WIDENED_AT_ONCE // x.shape[1] // WORD) * WORD
        for start in range(0, self.outputs, step):
            values = self.values[index, :, start // per_entry : (start + step) // per_entry]
            scale = self.scale[index, :, None, start : start + step]
            if self.kind != W8A16:
                pairs = values.contiguous().view(torch.int8).float()
                high = (pairs / 16).floor()
                values = torch.stack([(pairs + 8).remainder(16) - 8, high], 2).flatten(1)[:, : scale.shape[2]]
            groups = values.float().unflatten(0, (-1, self.group_size))
            if self.offset is not None:
                groups = groups + self.offset[index, :, None, start : start + step]
            columns.append(x @ (groups * scale).flatten(0, 1))
        return torch.cat(columns, 1)

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        out = x.new_zeros(len(x), self.outputs)
        return expert_loop(out, counts, lambda expert, rows: self.product(x[rows], expert).to(x.dtype))


def _signed_values(weight: GroupedWeight) -> Tensor:
    signed = (weight.values ^ weight.middle).T.contiguous()  # two's complement
    if weight.kind == W8A16:
        return signed.view(torch.int8)
    return pack_nibbles(functional.pad(signed, (0, -len(weight) % WORD))).view(torch.int32)


class GroupedLinear:
    def __init__(
        self,
        backend: Backend,
        parts: Sequence[GroupedWeight],
        bias: Tensor | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.weight = GroupedStack(backend, 1, [parts], dtype)
        self.bias = None if bias is None else upload([bias], torch.float32, backend.device)

    def __call__(self, x: Tensor) -> Tensor:
        product = self.weight.product(x)
        return (product if self.bias is None else product + self.bias).to(x.dtype)
