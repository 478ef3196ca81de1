"""Probes of the products with 4-bit and weight-only 8-bit weights, at the model's sizes of groups."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ascend_llm.backends.ascend.check.int8_probes import NARROW, WIDER_THAN_ONE_CALL, Int8Probes
from ascend_llm.backends.ascend.check.probes import TOKEN_COUNTS
from ascend_llm.backends.grouped import FINE_GROUP, W4A8, W4A16, W8A16, GroupedWeight, in_equal_groups
from ascend_llm.backends.interface import Experts


class GroupedProbes(Int8Probes):
    def w4a16_matmul(self) -> list[Tensor]:
        return self._dense(W4A16)

    def w8a16_matmul(self) -> list[Tensor]:
        return self._dense(W8A16)

    def w4a16_grouped_matmul(self) -> list[Tensor]:
        return self._of_experts(W4A16, has_zeros=False)

    def asymmetric_grouped_matmul(self) -> list[Tensor]:
        return self._of_experts(W4A16, has_zeros=True)

    def w8a16_grouped_matmul(self) -> list[Tensor]:
        return self._of_experts(W8A16, has_zeros=True)

    def w4a8_grouped_matmul(self) -> list[Tensor]:
        return self._of_experts(W4A8, has_zeros=False)

    def _dense(self, kind: str) -> list[Tensor]:
        outputs = []
        for group_size in self.shapes.group_sizes:
            for index, (depth, width) in enumerate(
                [*self._projections(), (2 * NARROW, WIDER_THAN_ONE_CALL + 3)]
            ):
                weight = self._grouped(kind, depth, width, group_size, has_zeros=index % 2 == 0)
                matrix = self.backend.load_matrix([weight], self._host_noise(width) if index < 2 else None)
                counts = TOKEN_COUNTS[: 2 if width > WIDER_THAN_ONE_CALL else None]
                outputs += [self.backend.linear(self._noise(tokens, depth), matrix) for tokens in counts]
        return outputs

    def _of_experts(self, kind: str, *, has_zeros: bool) -> list[Tensor]:
        def experts(group_size: int, depth: int, width: int) -> Experts:
            whole = self._grouped(kind, depth, width + self.own_experts, group_size, has_zeros=has_zeros)

            def parts(expert: int) -> list[GroupedWeight]:
                rows = slice(expert, expert + width)  # each starts a row later
                zero = None if whole.zero is None else whole.zero[rows]
                return [replace(whole, values=whole.values[rows], scale=whole.scale[rows], zero=zero)]

            return self.backend.load_experts(self.own_experts, map(parts, range(self.own_experts)))

        products = (
            self._grouped_products(partial(experts, size), self._whole_steps)
            for size in self.shapes.group_sizes
        )
        return [output for outputs in products for output in outputs]

    def _grouped(
        self, kind: str, depth: int, width: int, group_size: int, *, has_zeros: bool
    ) -> GroupedWeight:
        """Some scales are negative, as some exporters write them."""
        levels, group_of = 256 if kind == W8A16 else 16, torch.arange(depth) // (group_size or depth)
        values = self._weights(depth, width).view(torch.uint8) & levels - 1
        shape = (width, int(group_of[-1]) + 1)
        scale = (torch.randn(shape, generator=self.generator) / (levels * math.sqrt(depth))).to(self.dtype)
        zero = torch.randint(levels // 4, 3 * levels // 4, shape, dtype=torch.uint8, generator=self.generator)
        weight = GroupedWeight(kind, values, scale, zero if has_zeros else None)
        return in_equal_groups(weight, group_of, FINE_GROUP, is_shuffled=False, is_slice=False)

    def _whole_steps(self, count: int, depth: int) -> Tensor:
        """Rounding these to int8 changes nothing."""
        steps = (20 * torch.randn(count, depth, generator=self.generator)).round().clamp(-127, 127)
        steps[:, depth // 3] = 127
        sizes = 2.0 ** -(4 + torch.arange(count)[:, None] % 3)
        return self._on_device((steps * sizes).to(self.backend.dtype))
