"""Turns each section's taps into verdicts."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ascend_llm.compare.explain.causes import likely_cause
from ascend_llm.compare.explain.evidence import Evidence
from ascend_llm.compare.explain.operators import vendor_operators
from ascend_llm.compare.judge import routing, selection
from ascend_llm.compare.judge.metrics import difference, logit_agreement, rms, row_errors
from ascend_llm.compare.judge.rounding import OVERALL_MARGIN, Precision, tolerance_used
from ascend_llm.compare.report.results import (
    Findings,
    MoeDiagnosis,
    RoutingResult,
    Sensitivity,
    StackCheck,
    TapResult,
)
from ascend_llm.compare.run.arithmetic import Quantizer
from ascend_llm.compare.run.runner import StageError
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import (
    EXPERT_IDS,
    EXPERT_ROWS,
    EXPERT_WEIGHTS,
    GROUP_LEAD,
    ROUTED,
    ROUTER_LOGITS,
    SELECTED,
    Taps,
)
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.layerwise import Section

AFTER_ROUTING = (EXPERT_WEIGHTS, *EXPERT_ROWS, ROUTED, "moe.out", "output")
# Layers amplify an error by an amount that depends on its direction, so the accumulated one varies more.
ACCUMULATED_MARGIN = 4.0


@dataclass(frozen=True)
class Run:
    """The tested side's taps, with its slots in the reference's order, and the rounding to expect."""

    taps: Taps
    rounding: Taps


@dataclass(frozen=True)
class Observation:
    section: Section
    reference: Taps
    accumulated: Run
    isolated: Run | None = None  # needs the model
    exact: Taps = field(default_factory=dict)  # plain float32 on the isolated run's inputs
    given: str | None = None  # the input that both sides were handed, which proves nothing
    moe: MoeDiagnosis | None = None
    # For a recording, whose reference is fed its values: the run that was not, and rows that it lacks.
    unfed: Taps = field(default_factory=dict)
    absent: Taps = field(default_factory=dict)  # bool [tokens]

    @property
    def judged(self) -> Run:
        return self.isolated or self.accumulated

    @property
    def known(self) -> Taps:
        """The right value of every stage, as far as anyone has it."""
        return self.exact | self.reference


class Judge:
    """Takes the sections in order, and fills in `findings`."""

    def __init__(
        self,
        findings: Findings,
        workload: Workload,
        precision: Precision,
        stored: StoredModel | None,
        quantizer: Quantizer,
    ) -> None:
        """stored, quantizer: of the tested side. Without its weights, fewer causes can be named."""
        self.findings, self.workload, self.precision = findings, workload, precision
        self.stored, self.quantizer = stored, quantizer
        findings.token_ids = workload.tokens
        findings.phases = {phase: rows.stop - rows.start for phase, rows in workload.steps.items()}

    def add(self, seen: Observation, ranks_of: Callable[[TapResult], list[int]] | None = None) -> None:
        """ranks_of: finds the ranks that a fault comes from, if several ran."""
        section, own = seen.section, seen.judged.taps
        # An isolated run follows the reference's experts. A trace followed its own.
        dispatch = routing.dispatch_faults(own, seen.reference if seen.isolated else own, self.workload)
        for stage, causes in routing.dispatch_faults(seen.reference, seen.reference, self.workload).items():
            dispatch[stage] = dispatch[stage] or {key: f"In the reference: {c}" for key, c in causes.items()}
        stacks = seen.moe.stacks if seen.moe else {}
        for stage in section.taps:
            result = TapResult(section.prefix + stage, section.layer, stage)
            if stage in dispatch:
                if causes := dispatch[stage]:
                    result.verdict, result.tolerance_used = "fault", torch.inf
                    result.phases, result.cause = list(causes), next(iter(causes.values()))
            elif stage == EXPERT_IDS and stage in own:
                self._judge_routing(result, seen)
            elif stage == SELECTED:
                if stage not in own or not set(selection.INPUTS) <= seen.known.keys():
                    continue
                self._judge_selection(result, seen)
            elif stage in seen.reference and stage != seen.given:
                self._judge_values(result, seen)
            elif stage not in stacks:
                continue
            if result.verdict == "fault" and ranks_of:
                result.ranks = ranks_of(result)
            if stage in stacks:
                _judge_stack(result, stacks[stage])
            if result.verdict == "fault":
                result.operators = vendor_operators(section, stage, self.findings.backend)
            if result.verdict == "fault" and not seen.isolated and self.findings.faults:
                # Without an isolated run, a later fault cannot be told from the first one's effects.
                result.verdict, result.cause, result.ranks = "inherited", None, []
            self.findings.taps.append(result)
        if seen.moe:
            self.findings.moe.append(seen.moe)
        if "logits" in own:
            got, expected = seen.accumulated.taps["logits"], (seen.unfed or seen.reference)["logits"]
            rows = ~seen.absent["logits"] if "logits" in seen.absent else slice(None)
            self.findings.logits = logit_agreement(got[rows], expected[rows])

    def finish(self, to_see_more: str) -> None:
        """Says how small an error would have been found."""
        limits = {
            tap.name: self.findings.tolerance or OVERALL_MARGIN * rounding
            for tap in self.findings.taps
            if tap.verdict != "skipped" and (rounding := tap.isolated_rounding or tap.accumulated_rounding)
        }
        if limits:
            worst = max(limits, key=limits.__getitem__)
            usual = statistics.median(limits.values())
            self.findings.sensitivity = Sensitivity(usual, limits[worst], worst, to_see_more)

    def add_error(self, section: Section, error: StageError) -> None:
        result = TapResult(section.prefix + error.stage, section.layer, error.stage, "fault", torch.inf)
        result.phases, result.cause = [error.phase], f"The operator raised {error.reason}"
        result.ranks = error.ranks
        result.operators = vendor_operators(section, error.stage, self.findings.backend)
        self.findings.taps.append(result)
        self.findings.notes.append(
            f"The comparison ended in {section.name}, whose other stages were not judged."
        )

    def _judge_routing(self, result: TapResult, seen: Observation) -> None:
        own, expected = seen.judged.taps[EXPERT_IDS], seen.reference[EXPERT_IDS]
        accumulated, logits = seen.accumulated.taps[EXPERT_IDS], seen.known[ROUTER_LOGITS]
        slack = self.precision.router_slack(logits, seen.judged.rounding[ROUTER_LOGITS])
        gaps, experts = routing.flip_gaps(own, expected, routing.ranking(seen.known), slack), logits.shape[1]
        if GROUP_LEAD in seen.known:  # a near-tie of two groups changes any of the experts
            of_groups = 2 * seen.known[GROUP_LEAD][:, 0] / slack
            gaps = torch.where(routing.is_valid(own, experts), gaps.minimum(of_groups), gaps)
        gaps = gaps.masked_fill(seen.absent.get(EXPERT_IDS, torch.tensor(False)), 0)
        wrong = gaps > 1
        result.tolerance_used = float(gaps.max())
        if wrong.any():
            token = result.token = int(gaps.argmax())
            result.verdict, result.phases = "fault", self.workload.phases_of(wrong)
            reason = "no near-tie" if routing.is_valid(own, experts)[token] else "repeated or out of range"
            result.cause = (
                f"Token {token} goes to experts {sorted(own[token].tolist())} instead of "
                f"{sorted(expected[token].tolist())}, which is {reason}."
            )
        assert seen.section.layer is not None
        self.findings.routing.append(
            RoutingResult(
                seen.section.layer,
                near_ties=int((routing.differs(own, expected) & ~wrong).sum()),
                faults=int(wrong.sum()),
                accumulated_flips=int(routing.differs(accumulated, expected).sum()),
                slot_mismatches=int((own != expected).sum()),
                load=routing.expert_counts(accumulated, experts).tolist(),
                reference_load=routing.expert_counts(expected, experts).tolist(),
            )
        )

    def _judge_selection(self, result: TapResult, seen: Observation) -> None:
        gaps = selection.gaps(seen.judged.taps[SELECTED], seen.known, seen.judged.rounding, self.workload)
        result.tolerance_used = float(gaps.max())
        if result.tolerance_used > 1:
            result.verdict, result.token = "fault", int(gaps.argmax())
            result.phases = self.workload.phases_of(gaps > 1)
            reason = "keys with lower scores than some that it leaves out, which is no near-tie"
            if result.tolerance_used == torch.inf:
                reason = "too few or too many keys, a key twice, or one that it cannot see"
            result.cause = f"For token {result.token}, the indexer chooses {reason}."

    def _judge_values(self, result: TapResult, seen: Observation) -> None:
        stage, run = result.stage, seen.judged
        expected, rounding = seen.reference[stage], run.rounding[stage]
        errors = row_errors(stage, run.taps[stage], expected)
        unfed = seen.unfed.get(stage, expected)
        accumulated = row_errors(stage, seen.accumulated.taps[stage], unfed)
        result.accumulated = difference(seen.accumulated.taps[stage], unfed, self.workload)
        result.accumulated_error = rms(accumulated)
        result.accumulated_rounding = rms(seen.accumulated.rounding[stage])
        if seen.isolated:
            result.isolated = difference(run.taps[stage], expected, self.workload)
            result.isolated_rounding = rms(rounding)

        judged = ~(self._rerouted(seen, stage, errors) | seen.absent.get(stage, False))
        if not judged.any():
            result.verdict = "skipped"
            return
        limit = self.findings.tolerance
        if limit is None:
            result.tolerance_used, wrong = tolerance_used(errors, rounding, judged)
        else:
            result.tolerance_used = self._worst_phase(run.taps[stage], expected, judged) / limit
            wrong = ~(errors <= limit) & judged[:, None]  # a NaN is wrong too
        if result.tolerance_used > 1:
            self._mark_fault(result, errors, rounding, wrong)
            _show_values(result, run.taps[stage], expected)
            if stage in EXPERT_ROWS:
                result.experts = seen.known[EXPERT_IDS][wrong].unique().tolist()
            # A faulty operator is faulty in every layer, and an explanation reads weights again.
            if not any(tap.stage == stage and tap.cause for tap in self.findings.taps):
                result.cause = likely_cause(self._evidence(seen, stage, wrong), self.stored)
        elif seen.isolated:
            self._judge_drift(result, seen, accumulated, judged)

    def _worst_phase(self, got: Tensor, expected: Tensor, judged: Tensor) -> float:
        """The largest relative L2 error of a step, counting only the judged tokens' errors."""
        got = got.float().clone()
        got[~judged] = expected[~judged].float()
        by_phase = torch.tensor(list(difference(got, expected, self.workload).by_phase.values()))
        return float(by_phase.nan_to_num(torch.inf, torch.inf).max())

    def _judge_drift(self, result: TapResult, seen: Observation, errors: Tensor, judged: Tensor) -> None:
        """Small errors that pass one by one may still add up."""
        rounding = seen.accumulated.rounding[result.stage]
        used, wrong = tolerance_used(errors, ACCUMULATED_MARGIN * rounding, judged)
        result.accumulated_tolerance_used = used
        if used > 1 and self.findings.faults:
            result.verdict = "inherited"
        elif used > 1 and (self.findings.tolerance is None or used == torch.inf):
            self._mark_fault(result, errors, rounding, wrong)
            expected = seen.unfed.get(result.stage, seen.reference[result.stage])
            _show_values(result, seen.accumulated.taps[result.stage], expected)
            result.tolerance_used = used
            result.cause = (
                "Each stage so far passes alone, but the accumulated error does not. Look for a small bias "
                "that repeats, or an operator that changes its inputs or is not repeatable."
            )

    def _rerouted(self, seen: Observation, stage: str, errors: Tensor) -> Tensor:
        """Bool [tokens]: those that went through other experts, so that this stage must differ."""
        own, replayed = seen.judged.taps, seen.isolated and stage != EXPERT_WEIGHTS
        if stage not in AFTER_ROUTING or EXPERT_IDS not in own or replayed:
            return torch.zeros(len(errors), dtype=torch.bool)
        return routing.differs(own[EXPERT_IDS], seen.reference[EXPERT_IDS]) & errors.isfinite().all(1)

    def _mark_fault(self, result: TapResult, errors: Tensor, rounding: Tensor, wrong: Tensor) -> None:
        worst = (errors / rounding).masked_fill(~wrong, 0).argmax()
        result.verdict, result.token = "fault", int(worst) // errors.shape[1]
        result.token_error = float(errors.flatten()[worst])
        result.token_rounding = float(rounding.expand_as(errors).flatten()[worst])
        result.phases = self.workload.phases_of(wrong)

    def _evidence(self, seen: Observation, stage: str, wrong: Tensor) -> Evidence:
        return Evidence(
            section=seen.section,
            stage=stage,
            got=seen.judged.taps[stage].float(),
            wrong=wrong,
            known={name: tap.float() if tap.is_floating_point() else tap for name, tap in seen.known.items()},
            exact=seen.exact.get(stage),
            workload=self.workload,
            dtype=self.precision.dtype,
            quantizer=self.quantizer,
        )


def _show_values(result: TapResult, got: Tensor, expected: Tensor) -> None:
    """Those of the worst token, from its largest error on."""
    assert result.token is not None
    own, other = got[result.token].float(), expected[result.token].float()
    worst = (own - other).abs().argmax()
    result.values_at = [result.token, *map(int, torch.unravel_index(worst, own.shape))]
    result.values, result.expected_values = (x.flatten()[worst : worst + 4].tolist() for x in (own, other))


def _judge_stack(result: TapResult, stack: StackCheck) -> None:
    if not stack.wrong_experts:
        return
    result.ranks = sorted({*result.ranks, *stack.ranks})
    if result.verdict != "fault":  # no token of this prompt chose them
        result.verdict, result.tolerance_used = "fault", torch.inf
    if stack.holds[0] is not None or stack.scales_of[0] is not None or not result.cause:
        result.cause, result.experts = stack.cause(), stack.wrong_experts
