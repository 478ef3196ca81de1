"""Decides which kernel this device may use for each operator, by trying them."""

import dataclasses
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from ascend_llm.backends.ascend.child import Child, ChildLostError
from ascend_llm.backends.ascend.environment import likely_cause
from ascend_llm.backends.ascend.kernels import Choices, tentative
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.errors import DeviceError, seconds_from_environment
from ascend_llm.util.result_cache import CachedResult

logger = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "ASCEND_LLM_CHECK_TIMEOUT"
START_SECONDS = 180  # importing torch and opening a device
BACKENDS_FOLDER = Path(__file__).parents[2]  # the calls, their probes and their references all lie here

# The kernels that were tried, in order, each with its problem or None for a pass.
Trials = dict[str, str | None]
Verdict = dict[str, Trials]  # by operator


@dataclass(frozen=True)
class Setup:
    """All that a verdict depends on, beside our code."""

    index: int
    chip: str
    versions: dict[str, str | None]
    dtype: str
    shapes: OperatorShapes
    candidates: dict[str, list[str]]

    def cached_result(self) -> CachedResult:
        code = b"".join(source.read_bytes() for source in sorted(BACKENDS_FOLDER.rglob("*.py")))
        return CachedResult(
            "self-check", {**dataclasses.asdict(self), "code": hashlib.sha256(code).hexdigest()}
        )

    def describe(self) -> str:
        versions = ", ".join(f"{name} {version or 'unknown'}" for name, version in self.versions.items())
        return f"[{self.chip}, {self.dtype}, {versions}]"


def choose_kernels(setup: Setup, *, strict: bool) -> Choices:
    kept = setup.cached_result()
    verdict: Verdict = kept.read() or run_trials(setup)
    chosen, replaced, fatal = Choices(), [], []
    for operator, trials in verdict.items():
        kernel, failures = passing_kernel(trials), describe_failures(trials, setup.shapes)
        if kernel is None or (strict and failures):
            fatal.append(f"{operator}: {failures}")
            continue
        chosen[operator] = kernel
        if failures:
            replaced.append(f"{operator}: {failures}. Using {kernel} instead.")
    if fatal:
        problems = ". ".join(fatal)
        fix = 'Use self_check="replace" to run without what fails.' if strict else likely_cause(problems)
        raise DeviceError(f"The self-check failed on npu:{setup.index}. {problems}. {setup.describe()} {fix}")
    for message in replaced:
        logger.warning("%s %s To check again, delete %s.", message, setup.describe(), kept.path)
    return chosen


def passing_kernel(trials: Trials) -> str | None:
    return next((kernel for kernel, problem in trials.items() if problem is None), None)


def describe_failures(trials: Trials, shapes: OperatorShapes) -> str:
    excused = tentative(shapes)
    return "; ".join(
        f"{name} {problem}" for name, problem in trials.items() if problem and name not in excused
    )


def run_trials(setup: Setup) -> Verdict:
    """A trial that ends or hangs the child counts against its kernel, and a new child takes up the rest."""
    logger.info("Checking the operators on npu:%d. The result is kept for later runs.", setup.index)
    verdict: Verdict = {operator: {} for operator in setup.candidates}
    while _untried(setup, verdict):
        _run_child(setup, verdict)
    # A device or a host that is full, or cannot run at all, may be well tomorrow with the same versions.
    was_full = any(sign in str(verdict).lower() for sign in ("out of memory", "(signal 9,"))
    if all(map(passing_kernel, verdict.values())) and not was_full:
        setup.cached_result().write(verdict)
    return verdict


def _run_child(setup: Setup, verdict: Verdict) -> None:
    """Adds to the verdict until it is complete or the child is lost."""
    timeout = seconds_from_environment(TIMEOUT_VARIABLE, 60)
    passed = {operator: kernel for operator in verdict if (kernel := passing_kernel(verdict[operator]))}
    job = dataclasses.asdict(setup) | {"candidates": _untried(setup, verdict), "passed": passed}
    with Child(f"{__package__}.trials", job) as child:
        try:
            child.receive(START_SECONDS)
        except ChildLostError as lost:
            raise DeviceError(
                f"The self-check could not start on npu:{setup.index}: it {lost}. "
                f'{likely_cause(str(lost))} To run unchecked, pass self_check="off".'
            ) from None
        while untried := _untried(setup, verdict):
            operator = next(iter(untried))  # the child goes through them in the same order
            kernel = untried[operator][0]
            try:
                verdict[operator][kernel] = child.receive(timeout)
            except ChildLostError as lost:
                verdict[operator][kernel] = str(lost)
                return


def _untried(setup: Setup, verdict: Verdict) -> dict[str, list[str]]:
    """The kernels left for each operator that has no passing one yet."""
    return {
        operator: setup.candidates[operator][len(trials) :]
        for operator, trials in verdict.items()
        if not passing_kernel(trials) and len(trials) < len(setup.candidates[operator])
    }
