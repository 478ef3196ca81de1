"""Checks a routing operator's counts and row index against the expert ids that it was given."""

import torch
from torch import Tensor

from ascend_llm.compare.judge import routing
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, ROW_INDEX, Taps


def is_permutation(index: Tensor) -> bool:
    return torch.equal(index.flatten().long().sort().values, torch.arange(index.numel()))


def out_of_range(index: Tensor) -> int:
    return int(((index < 0) | (index >= index.numel())).sum())


def index_convention(index: Tensor, expert_ids: Tensor) -> str | None:
    """With one token or one slot several conventions fit, and the interface's is named."""
    if not is_permutation(index):
        return None
    rows = routing.expanded_rows(expert_ids)
    return next((name for name, read in routing.readings(index).items() if torch.equal(read, rows)), None)


def counts_form(counts: Tensor, expert_ids: Tensor) -> str | None:
    right = routing.expert_counts(expert_ids, len(counts))
    forms = {"counts": right, "running sums": right.cumsum(0), "start offsets": right.cumsum(0) - right}
    return next((name for name, form in forms.items() if torch.equal(counts.long(), form)), None)


def _index_fault(index: Tensor, expert_ids: Tensor) -> str | None:
    convention = index_convention(index, expert_ids)
    if convention == routing.INTERFACE_READING:
        return None
    if convention:
        return f"The row index is {convention}, but finalize reads it as {routing.INTERFACE_READING}."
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
