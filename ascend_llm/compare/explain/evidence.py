"""All that is known about a faulty stage."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.compare.judge.metrics import row_errors
from ascend_llm.compare.run.arithmetic import Quantizer
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import Taps
from ascend_llm.models.taps import Product
from ascend_llm.runtime.layerwise import Section

Mistakes = Iterator[tuple[str, Tensor]]  # a description, and the output that it would give
# A mistake is named if, on the faulty rows, it leaves less than this share of the error unexplained.
MOST_UNEXPLAINED = 0.4
# The input of each norm, and the role of its weight.
NORMS = {
    "attn_norm": ("input", "attention_norm"),
    "ffn_norm": ("ffn_input", "ffn_norm"),
    "final_norm": ("final_input", "final_norm"),
    "attn.q_norm": ("attn.q", "query_norm"),
    "attn.k_norm": ("attn.k", "key_norm"),
    "mla.q_norm": ("mla.q_a", "query_norm"),
    "delta.norm": ("delta.context", "delta_norm"),
}


@dataclass(frozen=True)
class Evidence:
    section: Section
    stage: str
    got: Tensor
    wrong: Tensor  # bool [tokens, rows for each]
    known: Taps  # the right values of the section's stages
    exact: Tensor | None  # this stage in plain float32, from the model's files
    workload: Workload
    dtype: torch.dtype
    quantizer: Quantizer  # the tested side's

    @property
    def expected(self) -> Tensor:
        return self.known[self.stage]

    @property
    def product(self) -> Product | None:
        return self.section.taps[self.stage].product

    @property
    def wrong_rows(self) -> tuple[Tensor, Tensor]:
        """What was found and what was expected, [rows, width] each."""
        got, expected = (x.reshape(*self.wrong.shape, -1)[self.wrong] for x in (self.got, self.expected))
        return got, expected

    @property
    def gain(self) -> float:
        """The factor that best turns what was expected into what was found."""
        got, rows = self.wrong_rows
        return float(((got * rows).sum(1) / rows.square().sum(1)).median())

    def unexplained(self, output: Tensor) -> float:
        """The share of the error that is left if `output` is taken to be the right value."""
        remaining = row_errors(self.stage, output, self.got) / row_errors(self.stage, self.expected, self.got)
        return float(remaining[self.wrong].nan_to_num(1).clamp(max=1).mean())

    def best_of(self, mistakes: Iterable[tuple[str, Tensor]]) -> str | None:
        shares = ((self.unexplained(output), cause) for cause, output in mistakes)
        share, cause = min(shares, key=lambda pair: pair[0], default=(1.0, ""))
        return cause if share < MOST_UNEXPLAINED else None

    def bias_mistakes(self, bias: Tensor, name: str) -> Mistakes:
        """bias: as it shows in the output, to whose shape it broadcasts."""
        bias = bias.expand_as(self.got)
        yield f"{name} is not added.", self.expected - bias
        best_fit = ((self.got - self.expected) * bias).sum() / bias.square().sum()
        extra = round(float(best_fit.nan_to_num(0, 0, 0)))
        if extra > 0:
            words = "twice" if extra == 1 else f"{extra + 1} times"
            yield f"{name} is added {words}.", self.expected + extra * bias
