"""Compares two traces. With no model there is no isolated error, and no routing can be replayed."""

import functools

import torch
from torch import Tensor

from ascend_llm.compare.explain.ranks import ranks_in_trace
from ascend_llm.compare.formats.trace_folder import Trace
from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import row_errors
from ascend_llm.compare.judge.tolerance import Precision, coarsest, in_order_of
from ascend_llm.compare.judge.verdicts import Judge, Observed, Run
from ascend_llm.compare.report.report import Report
from ascend_llm.compare.run.split import Split
from ascend_llm.compare.stages import EMBED, EXPERT_IDS, EXPERT_ROWS, EXPERT_WEIGHTS, Taps
from ascend_llm.errors import InvalidInputError


def compare_traces(
    tested: Trace, reference: Trace, layer: int | None, tolerance: float | None, notes: list[str]
) -> Report:
    _check_comparable(tested, reference)
    notes += reference.notes_beside(tested.is_quantized)
    workload, judged_parts, parts = reference.workload, reference.parts(layer), reference.parts(None)
    parts = parts[: parts.index(judged_parts[-1]) + 1]  # the earlier ones say which tokens were rerouted
    tested.check_files(parts)
    read_reference = reference.as_reference(None).read
    precision = Precision(coarsest(tested.dtype, reference.dtype))
    judge = Judge(reference.sizes, workload, precision, tolerance)
    split = Split(tested.sizes, workload, tested.ranks, tested.splits_experts)
    rerouted = torch.zeros(len(workload), dtype=torch.bool)
    for part in parts:
        wanted = read_reference(part)
        own = in_order_of(tested.read(part), wanted, (EXPERT_WEIGHTS, *EXPERT_ROWS))
        if part in judged_parts:
            other = reference.read_rounding(part)
            rounding = {
                stage: errors.maximum(other[stage]) for stage, errors in tested.read_rounding(part).items()
            }
            if part != EMBED and rerouted.any():
                growth = _growth(part.entry, own, wanted, rounding, rerouted, workload.visible)
                rounding = {stage: errors * growth for stage, errors in rounding.items()}
            seen = Observed(part, wanted, Run(own, rounding))
            judge.add(
                seen,
                functools.partial(ranks_in_trace, split, tested, reference, seen)
                if tested.ranks > 1
                else None,
            )
        if EXPERT_IDS in own:
            rerouted |= routing.differs(own[EXPERT_IDS], wanted[EXPERT_IDS])
    if rerouted.any():
        notes.append(
            f"{int(rerouted.sum())} of {len(workload)} tokens took other experts in some layer, and from "
            "there on their tolerances follow their input's error. A comparison with the model is sharper."
        )
    return Report(judge.findings(tested.model, tested.description, reference.description, {}, notes))


def _check_comparable(tested: Trace, reference: Trace) -> None:
    reference.check_fits(tested.sizes, str(tested.folder))
    if reference.workload != tested.workload:
        raise InvalidInputError(
            f"{tested.folder} and {reference.folder} were recorded on other tokens, "
            f"{tested.workload.tokens!s:.60} and {reference.workload.tokens!s:.60}. Use one prompt for both."
        )
    if tested.layer != reference.layer:
        own, other = ("all layers" if t.layer is None else f"layer {t.layer}" for t in (tested, reference))
        raise InvalidInputError(
            f"{tested.folder} holds {own} and {reference.folder} {other}. Record both with the same --layer."
        )


def _growth(entry: str, own: Taps, wanted: Taps, rounding: Taps, rerouted: Tensor, visible: Tensor) -> Tensor:
    """[tokens, 1]: by how much more than rounding the inputs that each token attends to already differ.

    Other experts change a token for good, and with it every token that sees it.
    """
    excess = (row_errors(entry, own[entry], wanted[entry]) / rounding[entry])[:, 0].nan_to_num(1, 1)
    disturbed = (visible & rerouted).any(1)
    return (excess * (visible & disturbed)).amax(1, keepdim=True).clamp(min=1)
