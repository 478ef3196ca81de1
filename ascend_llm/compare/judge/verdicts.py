"""Turns one part's taps into verdicts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ascend_llm.compare.explain.causes import likely_cause
from ascend_llm.compare.explain.evidence import Evidence
from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.dispatch import dispatch_faults
from ascend_llm.compare.judge.metrics import LogitAgreement, difference, logit_agreement, row_errors, typical
from ascend_llm.compare.judge.tolerance import Precision, tolerance_used
from ascend_llm.compare.report.results import Findings, MoeDiagnosis, RoutingResult, StackCheck, TapResult
from ascend_llm.compare.run.runner import StageError
from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import (
    AFTER_ROUTING,
    EXPERT_IDS,
    EXPERT_ROWS,
    EXPERT_WEIGHTS,
    INTEGER_STAGES,
    ROUTER_LOGITS,
    Part,
    Sizes,
    Taps,
)
from ascend_llm.models.stored import StoredModel

# Layers amplify an error by an amount that depends on its direction, so the accumulated one varies more.
ACCUMULATED_MARGIN = 4.0


@dataclass(frozen=True)
class Run:
    """The tested side's taps, with its slots in the reference's order, and the rounding to expect."""

    taps: Taps
    rounding: Taps


@dataclass(frozen=True)
class Observed:
    part: Part
    reference: Taps
    accumulated: Run
    isolated: Run | None = None  # needs the model
    exact: Taps = field(default_factory=dict)  # plain float32 on the isolated run's inputs
    given: str | None = None  # the input that both sides were handed, which proves nothing
    moe: MoeDiagnosis | None = None

    @property
    def judged(self) -> Run:
        return self.isolated or self.accumulated

    @property
    def known(self) -> Taps:
        """The right value of every stage, as far as anyone has it."""
        return self.exact | self.reference


class Judge:
    """Takes the parts in order, and collects the results."""

    def __init__(
        self,
        sizes: Sizes,
        workload: Workload,
        precision: Precision,
        fixed_tolerance: float | None,
        stored: StoredModel | None = None,
        quantizer: Quantizer | None = None,
    ) -> None:
        self.sizes, self.workload, self.precision = sizes, workload, precision
        self.fixed_tolerance, self.stored = fixed_tolerance, stored
        self.quantizer = quantizer or Quantizer()
        self.taps: list[TapResult] = []
        self.routing: list[RoutingResult] = []
        self.moe: list[MoeDiagnosis] = []
        self.logits: LogitAgreement | None = None
        self.notes: list[str] = []

    @property
    def found_fault(self) -> bool:
        return any(tap.verdict == "fault" for tap in self.taps)

    def findings(
        self, model: str, tested: str, reference: str, backend: dict[str, object], notes: list[str]
    ) -> Findings:
        return Findings(
            model=model,
            tested=tested,
            reference=reference,
            backend=backend,
            tolerance=self.fixed_tolerance,
            token_ids=self.workload.tokens,
            phases={phase: rows.stop - rows.start for phase, rows in self.workload.steps.items()},
            notes=notes + self.notes,
            logits=self.logits,
            taps=self.taps,
            routing=self.routing,
            moe=self.moe,
        )

    def add(self, seen: Observed, ranks_of: Callable[[TapResult], list[int]] | None = None) -> None:
        part, own = seen.part, seen.judged.taps
        dispatch = dispatch_faults(own, seen.reference if seen.isolated else own, self.workload)
        for stage, causes in dispatch_faults(seen.reference, seen.reference, self.workload).items():
            dispatch[stage] = dispatch[stage] or {key: f"In the reference: {c}" for key, c in causes.items()}
        stacks = seen.moe.stacks if seen.moe else {}
        for stage in self.sizes.shapes(part, 0):
            result = TapResult(part.prefix + stage, part.layer, stage)
            if stage in dispatch:
                if causes := dispatch[stage]:
                    result.verdict, result.tolerance_used = "fault", torch.inf
                    result.phases, result.cause = list(causes), next(iter(causes.values()))
            elif stage == EXPERT_IDS:
                self._judge_routing(result, seen)
            elif stage in seen.reference and stage != seen.given:
                self._judge_values(result, seen)
            elif stage not in stacks:
                continue
            if result.verdict == "fault" and ranks_of:
                result.ranks = ranks_of(result)
            if stage in stacks:
                _judge_stack(result, stacks[stage])
            if result.verdict == "fault" and not seen.isolated and self.found_fault:
                result.verdict, result.cause, result.ranks = "inherited", None, []
            self.taps.append(result)
        if seen.moe:
            self.moe.append(seen.moe)
        if "logits" in own:
            self.logits = logit_agreement(seen.accumulated.taps["logits"], seen.reference["logits"])

    def add_error(self, part: Part, error: StageError) -> None:
        result = TapResult(part.prefix + error.stage, part.layer, error.stage, "fault", torch.inf)
        result.phases, result.cause = [error.phase], f"The operator raised {error.reason}"
        result.ranks = error.ranks
        self.taps.append(result)
        self.notes.append(f"The comparison ended in {part.name}, whose other stages were not judged.")

    def _judge_routing(self, result: TapResult, seen: Observed) -> None:
        own, wanted = seen.judged.taps[EXPERT_IDS], seen.reference[EXPERT_IDS]
        accumulated, experts = seen.accumulated.taps[EXPERT_IDS], self.sizes.num_experts
        scores = self.precision.scores(seen.known[ROUTER_LOGITS], seen.judged.rounding[ROUTER_LOGITS])
        gaps = scores.flip_gaps(own, wanted)
        wrong = gaps > 1
        result.tolerance_used = float(gaps.max())
        if wrong.any():
            token = result.token = int(gaps.argmax())
            result.verdict, result.phases = "fault", self.workload.phases_of(wrong)
            reason = "no near-tie" if routing.is_valid(own, experts)[token] else "repeated or out of range"
            result.cause = (
                f"Token {token} goes to experts {sorted(own[token].tolist())} instead of "
                f"{sorted(wanted[token].tolist())}, which is {reason}."
            )
        assert seen.part.layer is not None
        self.routing.append(
            RoutingResult(
                seen.part.layer,
                near_ties=int((routing.differs(own, wanted) & ~wrong).sum()),
                faults=int(wrong.sum()),
                accumulated_flips=int(routing.differs(accumulated, wanted).sum()),
                slot_mismatches=int((own != wanted).sum()),
                load=routing.expert_counts(accumulated, experts).tolist(),
                reference_load=routing.expert_counts(wanted, experts).tolist(),
            )
        )

    def _judge_values(self, result: TapResult, seen: Observed) -> None:
        stage, run = result.stage, seen.judged
        expected, rounding = seen.reference[stage], run.rounding[stage]
        errors = row_errors(stage, run.taps[stage], expected)
        accumulated = row_errors(stage, seen.accumulated.taps[stage], expected)
        result.accumulated = difference(seen.accumulated.taps[stage], expected, self.workload)
        result.accumulated_error = typical(accumulated)
        result.accumulated_rounding = typical(seen.accumulated.rounding[stage])
        if seen.isolated:
            result.isolated = difference(run.taps[stage], expected, self.workload)
            result.isolated_rounding = typical(rounding)

        judged = ~self._rerouted(seen, stage, errors)
        if not judged.any():
            result.verdict = "skipped"
            return
        result.tolerance_used, wrong = self._weigh(stage, run, expected, errors, judged)
        if result.tolerance_used > 1:
            self._blame(result, errors, rounding, wrong)
            if stage in EXPERT_ROWS:
                result.experts = seen.known[EXPERT_IDS][wrong].unique().tolist()
            # A faulty operator is faulty in every layer, and an explanation reads weights again.
            if not any(tap.stage == stage and tap.cause for tap in self.taps):
                result.cause = likely_cause(self._evidence(seen, stage, wrong))
        elif seen.isolated:
            self._judge_accumulated(result, seen, accumulated, judged)

    def _weigh(
        self, stage: str, run: Run, expected: Tensor, errors: Tensor, judged: Tensor
    ) -> tuple[float, Tensor]:
        if self.fixed_tolerance is None:
            return tolerance_used(errors, run.rounding[stage], judged)
        got = run.taps[stage].float().clone()
        got[~judged] = expected[~judged].float()
        by_phase = torch.tensor(list(difference(got, expected, self.workload).by_phase.values()))
        wrong = ~(errors <= self.fixed_tolerance) & judged[:, None]
        return float(by_phase.nan_to_num(torch.inf, torch.inf).max()) / self.fixed_tolerance, wrong

    def _judge_accumulated(self, result: TapResult, seen: Observed, errors: Tensor, judged: Tensor) -> None:
        """Small errors that pass one by one may still add up."""
        rounding = seen.accumulated.rounding[result.stage]
        used, wrong = tolerance_used(errors, ACCUMULATED_MARGIN * rounding, judged)
        result.accumulated_tolerance_used = used
        if used > 1 and self.found_fault:
            result.verdict = "inherited"
        elif used > 1 and (self.fixed_tolerance is None or used == torch.inf):
            self._blame(result, errors, rounding, wrong)
            result.tolerance_used = used
            result.cause = (
                "Each stage so far passes alone, but the accumulated error does not. Look for a small bias "
                "that repeats, or an operator that changes its inputs or is not repeatable."
            )

    def _rerouted(self, seen: Observed, stage: str, errors: Tensor) -> Tensor:
        """Bool [tokens]: those that went through other experts, so that this stage must differ."""
        own, replayed = seen.judged.taps, seen.isolated and stage != EXPERT_WEIGHTS
        if stage not in AFTER_ROUTING or EXPERT_IDS not in own or replayed:
            return torch.zeros(len(errors), dtype=torch.bool)
        return routing.differs(own[EXPERT_IDS], seen.reference[EXPERT_IDS]) & errors.isfinite().all(1)

    def _blame(self, result: TapResult, errors: Tensor, rounding: Tensor, wrong: Tensor) -> None:
        worst = (errors / rounding).masked_fill(~wrong, 0).argmax()
        result.verdict, result.token = "fault", int(worst) // errors.shape[1]
        result.token_error = float(errors.flatten()[worst])
        result.token_rounding = float(rounding.expand_as(errors).flatten()[worst])
        result.phases = self.workload.phases_of(wrong)

    def _evidence(self, seen: Observed, stage: str, wrong: Tensor) -> Evidence:
        return Evidence(
            stage=stage,
            layer=seen.part.layer,
            got=seen.judged.taps[stage].float(),
            wrong=wrong,
            known={name: tap if name in INTEGER_STAGES else tap.float() for name, tap in seen.known.items()},
            exact=seen.exact.get(stage),
            workload=self.workload,
            dtype=self.precision.dtype,
            stored=self.stored,
            quantizer=self.quantizer,
        )


def _judge_stack(result: TapResult, stack: StackCheck) -> None:
    if not stack.wrong_experts:
        return
    result.ranks = sorted({*result.ranks, *stack.ranks})
    if result.verdict != "fault":  # no token of this prompt chose them
        result.verdict, result.tolerance_used = "fault", torch.inf
    if stack.holds[0] is not None or stack.scales_of[0] is not None or not result.cause:
        result.cause, result.experts = stack.cause(), stack.wrong_experts
