"""Probes of the W8A8 operators. Each is reached through a product whose other stages are plain.

No input lies near a tie between two int8 values, so a right device quantises exactly as the CPU does.
"""

from functools import partial

import torch
from torch import Tensor

from ascend_llm.backends.ascend.check.probes import TOKEN_COUNTS, Probes
from ascend_llm.backends.interface import Experts
from ascend_llm.backends.w8a8 import Int8Weight, StaticInput

STEP = 2**-4  # between neighbouring int8 values of a static input
NARROW = 32
WIDER_THAN_ONE_CALL = 66000  # as a vocabulary is


class Int8Probes(Probes):
    """The float probes too."""

    def dynamic_quant(self) -> list[Tensor]:
        depths = {depth for depth, _ in self._projections()} | {self.shapes.expert_size} - {0}
        return self._products([(depth, NARROW) for depth in sorted(depths)], None)

    def static_quant(self) -> list[Tensor]:
        return self._products([(depth, NARROW) for depth, _ in self._projections()], StaticInput(STEP, 3))

    def dynamic_matmul(self) -> list[Tensor]:
        return self._products([*self._projections(), (NARROW, WIDER_THAN_ONE_CALL)], None)

    def static_matmul(self) -> list[Tensor]:
        return self._products([*self._projections(), (NARROW, WIDER_THAN_ONE_CALL)], StaticInput(STEP, -9))

    def dynamic_grouped_matmul(self) -> list[Tensor]:
        return self._grouped_products(self._experts, self._rows)

    def static_grouped_matmul(self) -> list[Tensor]:
        return self._grouped_products(partial(self._experts, static=True), partial(self._rows, static=True))

    def quantized_routing(self) -> list[Tensor]:
        depth = self.shapes.hidden_size
        return self._route(lambda tokens: self._rows(tokens, depth), self._experts(depth, NARROW))

    def _projections(self) -> list[tuple[int, int]]:
        """(in, out) of each."""
        shapes, hidden = self.shapes, self.shapes.hidden_size
        attention = [
            (hidden, (shapes.heads + 2 * shapes.kv_heads) * shapes.head_size),
            (shapes.heads * shapes.head_size, hidden),
        ]
        mlp = [(hidden, 2 * shapes.mlp_size), (shapes.mlp_size, hidden)]
        return attention + mlp if shapes.mlp_size else attention

    def _products(self, sizes: list[tuple[int, int]], static: StaticInput | None) -> list[Tensor]:
        outputs = []
        for index, (depth, width) in enumerate(sizes):
            bias = self._host_noise(width) / 16 if index % 2 == 0 and not static else None
            matrix = self.backend.load_matrix([self._part(self._weights(depth, width), static)], bias)
            for tokens in TOKEN_COUNTS[: 2 if width == WIDER_THAN_ONE_CALL else None]:
                outputs.append(self.backend.linear(self._rows(tokens, depth, bool(static)), matrix))
        return outputs

    def _experts(self, depth: int, width: int, static: bool = False) -> Experts:
        count = self.own_experts
        weights = self._weights(depth, width + count)  # each expert starts a row later
        inputs = [StaticInput(STEP / 4 ** (e % 2), e % 7 - 3) if static else None for e in range(count)]
        return self.backend.load_experts(
            count, ([self._part(weights[e : e + width], inputs[e])] for e in range(count))
        )

    def _weights(self, depth: int, width: int) -> Tensor:
        """Drawing them all would be slow. The period is a prime, so that no tile meets its like."""
        drawn = torch.randint(-128, 128, (min(width, 251), depth), dtype=torch.int8, generator=self.generator)
        return drawn[torch.arange(width) % len(drawn)]

    def _part(self, values: Tensor, static: StaticInput | None) -> Int8Weight:
        scale = (0.5 + torch.rand(len(values), generator=self.generator)) / (256 * values.shape[1] ** 0.5)
        if not static:
            return Int8Weight(values, scale)
        # About as large as the sum of a quiet row.
        bias = torch.randn(len(values), generator=self.generator) / (16 * scale * static.scale)
        return Int8Weight(values, scale * static.scale, static, bias.int())

    def _rows(self, count: int, depth: int, static: bool = False) -> Tensor:
        """Within a quarter of a whole step, so that truncation shows, above all in the quiet rows."""
        spread = torch.where(torch.arange(count) % 4 == 2, 3, 20)[:, None]
        steps = (torch.randn(count, depth, generator=self.generator) * spread).round().clamp(-63, 63)
        steps += torch.randint(-1, 2, steps.shape, generator=self.generator) / 4
        steps[:, depth // 3] = 127
        steps[1::2] *= -1
        steps[5::64] = 0  # its dynamic scale is 0
        size = STEP if static else STEP * 2.0 ** (torch.arange(count)[:, None] % 3 - 1)
        return self._on_device((steps * size).to(self.backend.dtype))
