"""Common mistakes in RoPE. Where the rotated values cannot be seen, they show in attention's output."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.compare.explain.evidence import Evidence, Mistakes
from ascend_llm.models.rope import Rope
from ascend_llm.models.stored import StoredModel

STAGES = ("attn.q_rope", "attn.k_rope", "attn.context")


class Rotation:
    """Computes the faulty stage again, with RoPE done in some other way."""

    def __init__(self, evidence: Evidence, stored: StoredModel) -> None:
        self._evidence, self._scale = evidence, stored.config.attention_scale
        self._rope = stored.config.rope_for(len(evidence.workload.prompt))
        frequencies = self._rope.frequencies.astype(np.float64)
        self.base = float(f"{(frequencies[0] / frequencies[:2][-1]) ** len(frequencies):.4g}")

    def output(self, *, paired: bool = False, sign: int = 1, shift: int = 0, base: float = 0) -> Tensor:
        """sign: 0 leaves RoPE out."""
        known, workload, frequencies = self._evidence.known, self._evidence.workload, self._rope.frequencies
        slowing = (self.base / (base or self.base)) ** (np.arange(len(frequencies)) / len(frequencies))
        rope = Rope(sign * frequencies * slowing, self._rope.magnitude)
        cos, sin = torch.from_numpy(rope.cos_sin([at + shift for at in workload.positions]))[:, :, None]

        def rotated(name: str) -> Tensor:
            turning, rest = known.get(f"{name}_norm", known[name]).tensor_split([2 * len(frequencies)], -1)
            first, second = (turning[..., ::2], turning[..., 1::2]) if paired else turning.chunk(2, -1)
            halves = [first * cos - second * sin, second * cos + first * sin]
            return torch.cat([torch.stack(halves, -1 if paired else -2).flatten(-2), rest], -1)

        if self._evidence.stage != "attn.context":
            return rotated(self._evidence.stage.removesuffix("_rope"))
        query, key, value = (
            x.transpose(0, 1) for x in (rotated("attn.q"), rotated("attn.k"), known["attn.v"])
        )
        return functional.scaled_dot_product_attention(
            query, key, value, workload.visible, scale=self._scale, enable_gqa=True
        ).transpose(0, 1)

    def likeliest_base(self) -> float:
        """By a search that narrows, from 100 to 100 million."""
        power = 5.0
        for reach in (3, 0.25, 0.02):
            powers = np.linspace(power - reach, power + reach, 25).tolist()
            power = min(powers, key=lambda each: self._evidence.unexplained(self.output(base=10**each)))
        return float(f"{10**power:.2g}")


def in_rope(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if evidence.stage not in STAGES:
        return
    rotation = Rotation(evidence, stored)
    paired = rotation.output(paired=True)
    yield "RoPE pairs neighbouring channels (interleaved), but this model pairs the two halves.", paired
    yield "RoPE is not applied.", rotation.output(sign=0)
    yield "RoPE turns the wrong way.", rotation.output(sign=-1)
    yield "RoPE counts positions from 1.", rotation.output(shift=1)
    base = rotation.likeliest_base()
    yield (
        f"RoPE's base, rope_theta, is about {base:,.0f}, not {rotation.base:,.0f}.",
        rotation.output(base=base),
    )
