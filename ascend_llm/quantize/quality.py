"""How far one model's predictions are from another's, on the same text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Quality:
    tokens: int  # that were predicted
    float_perplexity: float
    perplexity: float
    perplexity_change: float  # as a share
    perplexity_change_error: float  # its standard error, as if tokens were independent
    kl_divergence: float  # the mean of KL(float || quantised), in nats
    top1_agreement: float


class Tally:
    def __init__(self) -> None:
        self._rows: list[Tensor] = []  # [tokens, 4]: each side's loss, the divergence, and 1 if they agree

    def add(self, tokens: Sequence[int], float_logits: Tensor, logits: Tensor) -> None:
        """Logits are [tokens, vocab_size]. Each row but the last predicts the next token."""
        columns = (torch.tensor(tokens[1:])[:, None], float_logits[:-1], logits[:-1])
        for following, *pair in zip(*(column.split(ROWS_AT_ONCE) for column in columns), strict=True):
            exact, ours = (side.log_softmax(1) for side in pair)
            losses = [-side.gather(1, following)[:, 0] for side in (exact, ours)]
            divergence = functional.kl_div(ours, exact, reduction="none", log_target=True).sum(1)
            self._rows.append(torch.stack([*losses, divergence, exact.argmax(1) == ours.argmax(1)], 1))

    def quality(self) -> Quality:
        rows = torch.cat(self._rows).double()
        before, after, divergence, agreement = rows.mean(0).tolist()
        ratio, spread = math.exp(after - before), float((rows[:, 1] - rows[:, 0]).std())
        error = ratio * spread / math.sqrt(len(rows))
        return Quality(len(rows), math.exp(before), math.exp(after), ratio - 1, error, divergence, agreement)
