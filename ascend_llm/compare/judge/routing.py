"""Host arithmetic on expert ids, which are [tokens, top_k] throughout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.errors import InvalidInputError

INTERFACE_READING = "gather, token-major"


def expanded_order(expert_ids: Tensor) -> Tensor:
    """The flat (token, slot) of each row, once the rows are sorted by expert and then by token."""
    return expert_ids.flatten().argsort(stable=True)


def expanded_rows(expert_ids: Tensor) -> Tensor:
    """The inverse: the sorted row of each (token, slot)."""
    return expanded_order(expert_ids).argsort().view(expert_ids.shape)


def expert_counts(expert_ids: Tensor, experts: int) -> Tensor:
    return (expert_ids.reshape(-1, 1) == torch.arange(experts)).sum(0)


def is_among(expert_ids: Tensor, own: range) -> Tensor:
    return (expert_ids >= own.start) & (expert_ids < own.stop)


def narrowed(expert_ids: Tensor, own: range) -> Tensor:
    """Ids that count from a rank's first expert. Other ranks' experts sort after its last."""
    return (expert_ids - own.start).masked_fill(~is_among(expert_ids, own), len(own))


def dispatch(expert_ids: Tensor, own: range) -> tuple[Tensor, Tensor]:
    """The counts and the row index of a rank with those experts."""
    ids = narrowed(expert_ids, own)
    return expert_counts(ids, len(own)), expanded_rows(ids).masked_fill(ids == len(own), -1)


def readings(index: Tensor) -> dict[str, Tensor]:
    """The row of each (token, slot), under each convention that a row index may follow.

    A gather index holds the row of each pair, and a scatter index the pair of each row. Pairs are
    numbered token * top_k + slot (token-major) or slot * tokens + token (slot-major).
    """
    tokens, top_k = index.shape
    flat, found = index.flatten().long(), {}
    for direction, rows in (("gather", flat), ("scatter", flat.argsort())):
        found[f"{direction}, token-major"] = rows.view(tokens, top_k)
        found[f"{direction}, slot-major"] = rows.view(top_k, tokens).T
    return found


def manual_finalize(rows: Tensor, weights: Tensor) -> Tensor:
    """[tokens, top_k, hidden_size] and [tokens, top_k] to [tokens, hidden_size]."""
    return (rows.float() * weights.float()[..., None]).sum(1)


def matching_slots(own: Tensor, other: Tensor) -> Tensor:
    """For each of `other`'s slots, the slot of `own` that has the same expert.

    Experts that only one side chose are paired in order. After a near-tie their weights are nearly equal.
    """
    same = other[:, :, None] == own[:, None, :]  # [tokens, other's slot, own slot]
    lone_other, lone_own = ~same.any(2), ~same.any(1)
    ranks_agree = lone_other.cumsum(1)[:, :, None] == lone_own.cumsum(1)[:, None, :]
    return (same | (lone_other[:, :, None] & lone_own[:, None, :] & ranks_agree)).int().argmax(2)


def is_valid(expert_ids: Tensor, experts: int) -> Tensor:
    """Bool [tokens]: the ids are in range and distinct."""
    ordered = expert_ids.sort(1).values
    return (ordered[:, 0] >= 0) & (ordered[:, -1] < experts) & (ordered.diff(dim=1) > 0).all(1)


def check_valid(expert_ids: Tensor, experts: int, origin: object) -> None:
    """A reference's routing is replayed, so it must be a possible one."""
    for token in (~is_valid(expert_ids, experts)).nonzero().flatten().tolist():
        raise InvalidInputError(
            f"{origin} sends token {token} to experts {expert_ids[token].tolist()}, but a reference needs "
            f"distinct int32 ids from 0 to {experts - 1}. Check the program that wrote it."
        )


def differs(own: Tensor, other: Tensor) -> Tensor:
    """Bool [tokens]: the sets of experts differ."""
    return (own.sort(1).values != other.sort(1).values).any(1)


@dataclass(frozen=True)
class Scores:
    """The router's logits, and how far apart rounding can put two of a token's."""

    logits: Tensor  # [tokens, experts]
    slack: Tensor  # [tokens]

    def flip_gaps(self, own: Tensor, other: Tensor) -> Tensor:
        """[tokens]: the spread of the experts that only one side chose, over the slack. Up to 1 is a tie."""
        experts = self.logits.shape[1]
        chosen = [(ids[..., None] == torch.arange(experts)).any(1) for ids in (own, other)]
        agreed = chosen[0] == chosen[1]
        spread = self.logits.masked_fill(agreed, -torch.inf).amax(1)
        spread = spread - self.logits.masked_fill(agreed, torch.inf).amin(1)
        gaps = (spread / self.slack).masked_fill(agreed.all(1), 0).nan_to_num(torch.inf, torch.inf)
        return gaps.masked_fill(~is_valid(own, experts), torch.inf)
