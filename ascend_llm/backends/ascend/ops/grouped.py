"""4-bit and weight-only 8-bit products on an NPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.ascend.kernels import BY_COUNTS, INT8_ROWS, OFFSETS_APART, PLAIN
from ascend_llm.backends.ascend.ops import moe
from ascend_llm.backends.ascend.ops.int8 import BLOCK_OUTPUTS, quantize_dynamic
from ascend_llm.backends.grouped import W4A8, W8A16, WORD, GroupedWeight, joined
from ascend_llm.backends.torch_ops.grouped import GroupedLinear, GroupedStack

if TYPE_CHECKING:
    from ascend_llm.backends.ascend.backend import AscendBackend


class WeightOnlyLinear:
    """Also for W4A8, whose dense layers vllm-ascend runs in the same way."""

    def __init__(self, backend: "AscendBackend", parts: Sequence[GroupedWeight], bias: Tensor | None) -> None:
        whole = joined(parts)
        self._kernel = backend.kernels["w8a16_matmul" if whole.kind == W8A16 else "w4a16_matmul"]
        self.weight = range(len(whole))  # others ask only for its length
        self._blocks = []
        for start in range(0, len(whole), BLOCK_OUTPUTS):
            rows = slice(start, start + BLOCK_OUTPUTS)
            spare = -len(self.weight[rows]) % WORD  # outputs that fill the last int32

            def cut(tensor: Tensor, rows: slice = rows, spare: int = spare) -> Tensor:
                return functional.pad(tensor[rows], (0, 0, 0, spare))

            zero = None if whole.zero is None else cut(whole.zero)
            own = replace(whole, values=cut(whole.values), scale=cut(whole.scale), zero=zero)
            block = GroupedLinear(
                backend, [own], None if bias is None else cut(bias[:, None])[:, 0], backend.dtype
            )
            if block.bias is not None and backend.dtype == torch.float16:  # the operator's rule
                block.bias = block.bias.half()
            self._blocks.append(block)

    def __call__(self, x: Tensor) -> Tensor:
        columns = [block(x) if self._kernel == PLAIN else self._product(x, block) for block in self._blocks]
        out = columns[0] if len(columns) == 1 else torch.cat(columns, 1)
        return out if out.shape[1] == len(self.weight) else out[:, : len(self.weight)].contiguous()

    @staticmethod
    def _product(x: Tensor, block: GroupedLinear) -> Tensor:
        stack = block.weight
        out: Tensor = torch_npu.npu_weight_quant_batchmatmul(
            stack.in_order(x),
            stack.values[0],
            stack.scale[0],
            None if stack.offset is None else stack.offset[0],
            bias=block.bias,
            antiquant_group_size=stack.group_size if stack.scale.shape[1] > 1 else 0,
        )
        return out


class GroupedExperts:
    def __init__(
        self, backend: "AscendBackend", count: int, experts: Iterable[Sequence[GroupedWeight]]
    ) -> None:
        self._backend, sums = backend, list[Tensor]()

        def with_sums() -> Iterator[Sequence[GroupedWeight]]:
            for parts in experts:
                if parts[0].kind == W4A8 and backend.kernels["w4a8_grouped_matmul"] == INT8_ROWS:
                    sums.append(torch.cat([part.dequantized().sum(1) for part in parts]))
                yield parts

        self._stack = stack = GroupedStack(backend, count, with_sums(), torch.float32)
        operator = "asymmetric" if stack.offset is not None and stack.kind != W8A16 else stack.kind
        self._kernel = backend.kernels[f"{operator}_grouped_matmul"]
        if self._kernel == INT8_ROWS:
            # The operator splits an int8 into two int4 by taking 8 off it, and this puts that back.
            self._bias = (8 * torch.stack(sums)).to(backend.device)
            stack.scale = (stack.scale.cpu().view(torch.int32).long() & 0xFFFFFFFF).to(backend.device)
            return
        stack.scale = stack.scale.to(backend.dtype)
        stack.offset = None if stack.offset is None else stack.offset.to(backend.dtype)
        if self._kernel == OFFSETS_APART and stack.offset is not None:
            self._shifts, stack.offset = stack.offset * stack.scale, None
        if self._kernel != PLAIN and stack.offset is None:  # the operator demands one
            stack.offset = torch.zeros_like(stack.scale)

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        stack, backend = self._stack, self._backend
        if self._kernel == PLAIN:
            return stack(x, counts)
        if stack.order is not None:
            x = x.gather(1, stack.order.index_select(0, moe.expert_of_each_row(len(x), counts)))
        if self._kernel == INT8_ROWS:
            rows = quantize_dynamic(x, backend.kernels["dynamic_quant"])
            scales = {"scale": [stack.scale], "per_token_scale": [rows.scale], "bias": [self._bias]}
            return moe.grouped_matmul(
                rows.values, stack.values, counts, BY_COUNTS, output_dtype=x.dtype, **scales
            )
        assert stack.offset is not None
        scale, offset = (each[:, 0] if each.shape[1] == 1 else each for each in (stack.scale, stack.offset))
        out = moe.grouped_matmul(
            x, stack.values, counts, BY_COUNTS, antiquant_scale=[scale], antiquant_offset=[offset]
        )
        if self._kernel == OFFSETS_APART:
            group_sums = x.unflatten(1, (-1, stack.group_size)).sum(2)
            out = out + moe.grouped_matmul(group_sums, self._shifts, counts, BY_COUNTS)
        return out
