"""Decides which form of each operator this device may use, by trying them."""

import dataclasses
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from ascend_llm.backends.ascend.child import Child, ChildLostError
from ascend_llm.backends.ascend.environment import likely_cause
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.errors import DeviceError, seconds_from_environment
from ascend_llm.util.result_cache import KeptResult

logger = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "ASCEND_LLM_CHECK_TIMEOUT"
START_SECONDS = 180  # importing torch and opening a device

# For each operator, the forms that were tried, in order, each with its problem or None for a pass.
Verdict = dict[str, dict[str, str | None]]


@dataclass(frozen=True)
class Subject:
    """All that a verdict depends on."""

    index: int
    chip: str
    versions: dict[str, str | None]
    dtype: str
    shapes: OperatorShapes
    candidates: dict[str, list[str]]

    def kept(self) -> KeptResult:
        sources = sorted(Path(__file__).parents[2].rglob("*.py"))  # all of backends/
        code = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
        return KeptResult("self-check", {**dataclasses.asdict(self), "code": code})


def choose_forms(subject: Subject, *, strict: bool) -> dict[str, str]:
    kept = subject.kept()
    verdict: Verdict = kept.read() or run_trials(subject)
    versions = ", ".join(f"{name} {version or 'unknown'}" for name, version in subject.versions.items())
    setting = f"[{subject.chip}, {subject.dtype}, {versions}]"
    failures = {
        operator: describe_failures(trials) for operator, trials in verdict.items() if any(trials.values())
    }
    if fatal := [f"{op}: {failures[op]}" for op in failures if strict or passing_form(verdict[op]) is None]:
        fix = (
            'Use self_check="replace" to run without what fails.' if strict else likely_cause(" ".join(fatal))
        )
        raise DeviceError(
            f"The self-check failed on npu:{subject.index}. {'. '.join(fatal)}. {setting} {fix}"
        )
    for operator, failure in failures.items():
        logger.warning(
            "%s: %s. Using %s instead. %s To check again, delete %s.",
            *(operator, failure, passing_form(verdict[operator]), setting, kept.path),
        )
    return {operator: form for operator, trials in verdict.items() if (form := passing_form(trials))}


def passing_form(trials: dict[str, str | None]) -> str | None:
    return next((form for form, problem in trials.items() if problem is None), None)


def describe_failures(trials: dict[str, str | None]) -> str:
    return "; ".join(f"{form} {problem}" for form, problem in trials.items() if problem)


def run_trials(subject: Subject) -> Verdict:
    """A trial that ends or hangs the child counts against its form, and a new child takes up the rest."""
    logger.info("Checking the operators on npu:%d. The result is kept for later runs.", subject.index)
    timeout = seconds_from_environment(TIMEOUT_VARIABLE, 60)
    verdict: Verdict = {operator: {} for operator in subject.candidates}
    while untried := _untried(subject, verdict):
        with Child(f"{__package__}.trials", dataclasses.asdict(subject) | {"candidates": untried}) as child:
            try:
                child.receive(START_SECONDS)
            except ChildLostError as lost:
                raise DeviceError(
                    f"The self-check could not start on npu:{subject.index}: it {lost}. "
                    f'{likely_cause(str(lost))} To run unchecked, pass self_check="off".'
                ) from None
            while untried := _untried(subject, verdict):
                operator, (form, *_) = next(iter(untried.items()))
                try:
                    verdict[operator][form] = child.receive(timeout)
                except ChildLostError as lost:
                    verdict[operator][form] = str(lost)
                    break
    # A device or a host that is full, or cannot run at all, may be well tomorrow with the same versions.
    was_full = any(sign in str(verdict).lower() for sign in ("out of memory", "(signal 9,"))
    if all(map(passing_form, verdict.values())) and not was_full:
        subject.kept().write(verdict)
    return verdict


def _untried(subject: Subject, verdict: Verdict) -> dict[str, list[str]]:
    rest = {operator: forms[len(verdict[operator]) :] for operator, forms in subject.candidates.items()}
    return {
        operator: forms for operator, forms in rest.items() if forms and not passing_form(verdict[operator])
    }
