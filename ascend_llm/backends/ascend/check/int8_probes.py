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

    def quantized_swiglu(self) -> list[Tensor]:
        backend, hidden, outputs = self.backend, self.shapes.hidden_size, list[Tensor]()
        gate_up, down = self._gate_up(), self._experts(self.shapes.expert_size, hidden)
        for x, counts, rows in self._groups(self._rows, hidden):
            activated = backend.grouped_swiglu(x, gate_up, counts, down)
            outputs.append(backend.grouped_matmul(activated, down, counts)[:rows])
            outputs.append(backend.grouped_matmul(x, gate_up, counts)[:rows])  # as under an observer
        return outputs

    def dynamic_norm(self) -> list[Tensor]:
        return self._norm_products(None)

    def static_norm(self) -> list[Tensor]:
        return self._norm_products(StaticInput(STEP, -9))

    def _norm_products(self, static: StaticInput | None) -> list[Tensor]:
        """The inputs are worked out backwards from the norms that they should give."""
        size, epsilon, outputs = self.shapes.hidden_size, 0.5, list[Tensor]()
        matrix = self.backend.load_matrix([self._part(self._weights(size, NARROW), static)])
        gamma = (8 + torch.randint(0, 8, (size,), generator=self.generator)).float()
        # No bias for many tokens: it would not cancel exactly in their rows of zeros.
        for tokens, scale, has_bias in ((1, 1.0, True), (4, 0.25, True), (70, 1.0, False)):
            beta = self._host_noise(size) * has_bias / 2
            unit = (self._rows(tokens, size, bool(static)).cpu().float() - beta.float()) / gamma
            total = (unit * (epsilon / (1 - unit.square().mean(1, keepdim=True))).sqrt()).to(self.dtype)
            share = torch.tensor([2, -1, 0.5])[torch.arange(size) % 3]  # both terms are exact in 16 bits
            residual, branch, weight, bias = (
                self._on_device(each.to(self.backend.dtype))
                for each in (total * share, total * (1 - share) / scale, gamma, beta)
            )
            normed, stream = self.backend.add_rms_norm_for(
                matrix, residual, branch, scale, weight, epsilon, bias if has_bias else None
            )
            outputs += [self.backend.linear(normed, matrix), stream]
        return outputs

    def _gate_up(self) -> Experts:
        """Each of `up`'s outputs is an input or a third of one, and the gate is one number or 0 in each row.
        So the activations, too, are far from ties."""
        count, depth, width = self.own_experts, self.shapes.hidden_size, self.shapes.expert_size
        peak, columns = depth // 3, torch.arange(width)  # `_rows` has its largest number there
        up_scale = torch.where(columns % 2 == 0, 1, 1 / 3) / 64

        def parts(expert: int) -> list[Int8Weight]:
            gate = torch.randint(-1, 2, (depth,), dtype=torch.int8, generator=self.generator)
            gate[peak] = 127
            sources = torch.randint(0, depth, (width,), generator=self.generator)
            sources[0] = peak
            up = torch.zeros(width, depth, dtype=torch.int8)
            up[columns, sources] = 64
            return [
                Int8Weight(gate * (columns[:, None] % 5 != 4), torch.full((width,), (4 + expert % 5) / 8192)),
                Int8Weight(up, up_scale),
            ]

        return self.backend.load_experts(count, map(parts, range(count)))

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
