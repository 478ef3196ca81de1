"""All that is known about a faulty stage."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import Taps
from ascend_llm.models.pieces import Pieces
from ascend_llm.models.stored import StoredModel

Mistakes = Iterator[tuple[str, Tensor]]  # a description, and the output that it would give


@dataclass(frozen=True)
class Evidence:
    stage: str
    layer: int | None
    got: Tensor
    wrong: Tensor  # bool [tokens, rows for each]
    known: Taps  # the right values of the part's stages
    exact: Tensor | None  # this stage in plain float32, from the model's files
    workload: Workload
    dtype: torch.dtype
    stored: StoredModel | None
    quantizer: Quantizer  # the tested side's

    @property
    def expected(self) -> Tensor:
        return self.known[self.stage]

    @property
    def wrong_rows(self) -> tuple[Tensor, Tensor]:
        """What was found and what was expected, [rows, width] each."""
        got, expected = (x.reshape(*self.wrong.shape, -1)[self.wrong] for x in (self.got, self.expected))
        return got, expected

    def pieces(self, stored: StoredModel) -> Pieces:
        return stored.layout.ends() if self.layer is None else stored.layout.layer(self.layer)

    def miscounted(self, bias: Tensor, name: str) -> Mistakes:
        """bias: as it shows in the output, to whose shape it broadcasts."""
        bias = bias.expand_as(self.got)
        extra = float((((self.got - self.expected) * bias).sum() / bias.square().sum()).nan_to_num(0, 0, 0))
        yield f"{name} is not added.", self.expected - bias
        if (times := round(extra) + 1) > 1:
            words = "twice" if times == 2 else f"{times} times"
            yield f"{name} is added {words}.", self.expected + (times - 1) * bias
