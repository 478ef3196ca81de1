"""Compares two traces. With no model there is no isolated error, and no routing can be replayed."""

import functools
import shlex

import torch
from torch import Tensor

from ascend_llm.compare.explain.ranks import ranks_in_trace
from ascend_llm.compare.formats.trace_folder import Trace
from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import row_errors
from ascend_llm.compare.judge.rounding import Precision, coarsest
from ascend_llm.compare.judge.verdicts import Judge, Observation, Run
from ascend_llm.compare.report.results import Findings
from ascend_llm.compare.run.arithmetic import EXACT
from ascend_llm.compare.run.sharding import Sharding
from ascend_llm.compare.stages import CHOICES, EXPERT_ROWS, EXPERT_WEIGHTS, SELECTED, Taps
from ascend_llm.errors import InvalidInputError
from ascend_llm.runtime.layerwise import EMBED, Section


def compare_traces(tested: Trace, reference: Trace, layer: int | None, tolerance: float | None) -> Findings:
    _check_comparable(tested, reference)
    workload, judged = reference.workload, reference.architecture.select(reference.layer_to_compare(layer))
    # The sections before a judged one say which tokens were rerouted.
    sections = reference.sections[: reference.sections.index(judged[-1]) + 1]
    tested.check_files(sections)
    reference.check_files(reference.sections)
    findings = Findings(tested.model, tested.description, reference.description, tested.facts, tolerance)
    findings.notes = reference.notes
    judge = Judge(findings, workload, Precision(coarsest(tested.dtype, reference.dtype)), None, EXACT)
    rerouted = torch.zeros(len(workload), dtype=torch.bool)
    for section in sections:
        expected = reference.read(section)
        own = routing.in_order_of(tested.read_as_recorded(section), expected, (EXPERT_WEIGHTS, *EXPERT_ROWS))
        if section in judged:
            ours, theirs = tested.read_rounding(section), reference.read_rounding(section)
            rounding = {stage: errors.maximum(theirs[stage]) for stage, errors in ours.items()}
            if section != EMBED and rerouted.any():
                growth = _growth(own, expected, rounding, rerouted, workload.visible)
                rounding = {stage: errors * growth for stage, errors in rounding.items()}
            seen = Observation(
                section, expected, Run(own, rounding), absent=_reselected(section, own, expected)
            )
            sharding = Sharding(section, workload, tested.parallelism)
            ranks_of = functools.partial(ranks_in_trace, sharding, tested, reference, seen)
            judge.add(seen, ranks_of if len(sharding.ranks) > 1 else None)
        for stage in own.keys() & CHOICES:
            rerouted |= routing.differs(own[stage], expected[stage])
    command = shlex.join(["ascend-llm", "compare", reference.model, "--dump", str(tested.folder)])
    judge.finish(f"`{command}` judges each operator by itself, and so sees smaller errors.")
    if rerouted.any():
        findings.notes.append(
            f"{int(rerouted.sum())} of {len(workload)} tokens took other experts or keys in some layer. "
            "From there on their tolerances follow their input's error. Comparing with the model is sharper."
        )
    return findings


def _reselected(section: Section, own: Taps, expected: Taps) -> Taps:
    """For each stage after an indexer, bool [tokens]: those that attended to other keys, and must differ."""
    stages = list(section.taps)
    if SELECTED not in stages:
        return {}
    return dict.fromkeys(
        stages[stages.index(SELECTED) + 1 :], routing.differs(own[SELECTED], expected[SELECTED])
    )


def _check_comparable(tested: Trace, reference: Trace) -> None:
    reference.check_fits(tested, str(tested.folder))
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


def _growth(own: Taps, expected: Taps, rounding: Taps, rerouted: Tensor, visible: Tensor) -> Tensor:
    """[tokens, 1]: by how much more than rounding the inputs that each token attends to already differ.

    Other experts change a token for good, and with it every token that sees it.
    """
    entry = "input" if "input" in own else "final_input"
    excess = (row_errors(entry, own[entry], expected[entry]) / rounding[entry])[:, 0].nan_to_num(1, 1)
    disturbed = (visible & rerouted).any(1)
    return (excess * (visible & disturbed)).amax(1, keepdim=True).clamp(min=1)
