"""Host arithmetic on expert ids, which are [tokens, top_k] throughout, and checks of a backend's dispatch."""

import torch
from torch import Tensor

from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import (
    COUNTS,
    EXPERT_IDS,
    EXPERT_WEIGHTS,
    ROUTER_LOGITS,
    ROW_INDEX,
    SCORES,
    Taps,
)
from ascend_llm.errors import InvalidInputError

OUR_CONVENTION = "gather, token-major"  # of the row index, in the backend interface


def expanded_order(expert_ids: Tensor) -> Tensor:
    """The flat (token, slot) of each row, once the rows are sorted by expert and then by token."""
    return expert_ids.flatten().argsort(stable=True)


def expanded_rows(expert_ids: Tensor) -> Tensor:
    """The inverse: the sorted row of each (token, slot)."""
    return expanded_order(expert_ids).argsort().view(expert_ids.shape)


def sorted_by_expert(rows: Tensor, expert_ids: Tensor) -> Tensor:
    """[tokens, top_k, width] to [tokens * top_k, width], in the order that a backend has them."""
    return rows.flatten(0, 1)[expanded_order(expert_ids)]


def expert_counts(expert_ids: Tensor, experts: int) -> Tensor:
    return (expert_ids.reshape(-1, 1) == torch.arange(experts)).sum(0)


def is_among(expert_ids: Tensor, own: range) -> Tensor:
    return (expert_ids >= own.start) & (expert_ids < own.stop)


def local_ids(expert_ids: Tensor, own: range) -> Tensor:
    """Ids that count from a rank's first expert. Other ranks' experts sort after its last."""
    return (expert_ids - own.start).masked_fill(~is_among(expert_ids, own), len(own))


def dispatch(expert_ids: Tensor, own: range) -> Taps:
    """The counts [1, experts] and the row index [tokens, top_k] of one step, on a rank with those experts."""
    ids = local_ids(expert_ids, own)
    row_index = expanded_rows(ids).masked_fill(ids == len(own), -1)
    return {COUNTS: expert_counts(ids, len(own))[None], ROW_INDEX: row_index}


def by_convention(index: Tensor) -> dict[str, Tensor]:
    """The row of each (token, slot), under each convention that a row index may follow.

    A gather index holds the row of each pair, and a scatter index the pair of each row. Pairs are
    numbered token * top_k + slot (token-major) or slot * tokens + token (slot-major).
    """
    tokens, top_k = index.shape
    flat = index.flatten().long()
    found = {}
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
    only_other, only_own = ~same.any(2), ~same.any(1)
    same_turn = only_other.cumsum(1)[:, :, None] == only_own.cumsum(1)[:, None, :]
    return (same | (only_other[:, :, None] & only_own[:, None, :] & same_turn)).int().argmax(2)


def in_order_of(taps: Taps, other: Taps, stages: tuple[str, ...] = (EXPERT_WEIGHTS,)) -> Taps:
    """`taps`, with those stages' slots in the order of the other side's experts."""
    if EXPERT_IDS not in taps or EXPERT_IDS not in other:
        return taps
    slots = matching_slots(taps[EXPERT_IDS], other[EXPERT_IDS])
    tokens = torch.arange(len(slots))[:, None]
    return taps | {stage: taps[stage][tokens, slots] for stage in stages if stage in taps}


def is_valid(expert_ids: Tensor, experts: int) -> Tensor:
    """Bool [tokens]: the ids are in range and distinct."""
    ordered = expert_ids.sort(1).values
    return (ordered[:, 0] >= 0) & (ordered[:, -1] < experts) & (ordered.diff(dim=1) > 0).all(1)


def check_valid(expert_ids: Tensor, experts: int, origin: object) -> None:
    """A reference's routing is replayed, so it must be a possible one."""
    if invalid := (~is_valid(expert_ids, experts)).nonzero().flatten().tolist():
        raise InvalidInputError(
            f"{origin} sends token {invalid[0]} to experts {expert_ids[invalid[0]].tolist()}, but a "
            f"reference needs distinct int32 ids from 0 to {experts - 1}. Check the program that wrote it."
        )


def differs(own: Tensor, other: Tensor) -> Tensor:
    """Bool [tokens]: the sets of experts differ."""
    return (own.sort(1).values != other.sort(1).values).any(1)


def ranking(taps: Taps) -> Tensor:
    """[tokens, experts]: what the experts are chosen by, on about the scale of the logits."""
    if SCORES not in taps:
        return taps[ROUTER_LOGITS]
    return 4 * taps[SCORES]  # a sigmoid's slope is at most a quarter


def within_reach(taps: Taps) -> Tensor:
    """The ranking, less the experts that only their groups have kept from being chosen."""
    scores, ids = ranking(taps), taps[EXPERT_IDS].long()
    chosen = scores.gather(1, ids)
    return scores.masked_fill(scores > chosen.amin(1, keepdim=True), -torch.inf).scatter(1, ids, chosen)


def flip_gaps(own: Tensor, other: Tensor, logits: Tensor, slack: Tensor) -> Tensor:
    """[tokens]: the gap between the logits of the experts that only one side chose, in units of `slack`.

    `slack` is how far rounding can move two of a token's logits apart, so a result up to 1 is a near-tie.
    """
    logits, experts = logits.double(), logits.shape[1]
    chosen = [(ids[..., None] == torch.arange(experts)).any(1) for ids in (own, other)]
    agreed = chosen[0] == chosen[1]  # [tokens, experts]
    spread = logits.masked_fill(agreed, -torch.inf).amax(1) - logits.masked_fill(agreed, torch.inf).amin(1)
    gaps = (spread / slack).masked_fill(agreed.all(1), 0).nan_to_num(torch.inf, torch.inf)
    return gaps.masked_fill(~is_valid(own, experts), torch.inf)


def is_permutation(index: Tensor) -> bool:
    return torch.equal(index.flatten().long().sort().values, torch.arange(index.numel()))


def out_of_range(index: Tensor) -> int:
    return int(((index < 0) | (index >= index.numel())).sum())


def index_convention(index: Tensor, expert_ids: Tensor) -> str | None:
    """With one token or one slot several conventions fit, and the interface's is named."""
    if not is_permutation(index):
        return None
    rows = expanded_rows(expert_ids)
    return next((name for name, read in by_convention(index).items() if torch.equal(read, rows)), None)


def counts_form(counts: Tensor, expert_ids: Tensor) -> str | None:
    right = expert_counts(expert_ids, len(counts))
    forms = {"counts": right, "running sums": right.cumsum(0), "start offsets": right.cumsum(0) - right}
    return next((name for name, form in forms.items() if torch.equal(counts.long(), form)), None)


def _index_fault(index: Tensor, expert_ids: Tensor) -> str | None:
    convention = index_convention(index, expert_ids)
    if convention == OUR_CONVENTION:
        return None
    if convention:
        return f"The row index is {convention}, but finalize reads it as {OUR_CONVENTION}."
    if is_permutation(index):
        return "The row index is a permutation, but in no convention does it sort by expert and then token."
    return (
        f"The row index is no permutation of 0 to {index.numel() - 1} ({out_of_range(index)} out of range)."
    )


def _counts_fault(counts: Tensor, expert_ids: Tensor) -> str | None:
    form = counts_form(counts, expert_ids)
    if form == "counts":
        return None
    if form:
        return f"The experts' sizes are {form}, but the grouped product reads them as counts."
    return f"The counts do not follow from the ids. They sum to {int(counts.sum())} of {expert_ids.numel()}."


def dispatch_faults(own: Taps, routed_by: Taps, workload: Workload) -> dict[str, dict[str, str]]:
    """For each of the two stages that `own` has, what is wrong in which phase."""
    faults: dict[str, dict[str, str]] = {}
    for stage, check in ((COUNTS, _counts_fault), (ROW_INDEX, _index_fault)):
        if stage not in own or EXPERT_IDS not in routed_by:
            continue
        faults[stage] = {}
        for step, (phase, rows) in enumerate(workload.steps.items()):
            if fault := check(own[stage][step if stage == COUNTS else rows], routed_by[EXPERT_IDS][rows]):
                faults[stage][phase] = fault
    return faults
