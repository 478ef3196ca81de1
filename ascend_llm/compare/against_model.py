"""Runs a backend against a reference, a section at a time."""

import shlex

import torch

from ascend_llm.compare.explain.moe import check_stacks, diagnose
from ascend_llm.compare.explain.ranks import RankOutputs
from ascend_llm.compare.judge.rounding import Baseline, Precision, coarsest
from ascend_llm.compare.judge.routing import in_order_of
from ascend_llm.compare.judge.verdicts import Judge, Observation, Run
from ascend_llm.compare.report.results import Findings
from ascend_llm.compare.run.parallel import AnyRunner, ParallelRunner, open_runner
from ascend_llm.compare.run.references import OwnReference, Reference
from ascend_llm.compare.run.runner import StageError, stream_after
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.widening import rounds_activations
from ascend_llm.compare.stages import CHOICES, EXPERT_IDS
from ascend_llm.models.decoder import Hidden
from ascend_llm.runtime.layerwise import EMBED, Section, with_progress

NOISE_NOTE = (
    "One activation that rounds to another int8 value makes more do so, until the accumulated errors and the "
    "KL are as large as quantisation's own noise. The isolated errors are the sharp ones."
)


def compare_with_reference(model: ModelUnderTest, reference: Reference, tolerance: float | None) -> Findings:
    with open_runner(model, reference.sections, reference.workload) as runner:
        facts, split = runner.facts, model.parallelism.describe()
        tested = f"{facts['backend']} backend on {facts['device']}, {facts['dtype']}{split}"
        findings = Findings(model.name, tested, reference.description, facts, tolerance)
        comparison = _Comparison(model, runner, reference, findings)
        for section in with_progress("Comparing", reference.sections):
            try:
                comparison.add(section)
            except StageError as error:
                comparison.judge.add_error(section, error)
                break
    more = f"For batches, graphs and sampling, run `ascend-llm compare {shlex.quote(model.name)} --engine`."
    if tolerance is not None:
        more = f"For smaller errors, leave out --tolerance. {more}"
    elif coarsest(runner.dtype, reference.dtype) != torch.float32:
        sides = "" if reference.dtype == torch.float32 else " on both sides"
        more = f"For smaller errors, use --dtype float32{sides}. {more}"
    comparison.judge.finish(more)
    noise = [NOISE_NOTE] if rounds_activations(model.stored) else []
    findings.notes = reference.notes + noise + findings.notes
    return findings


class _Comparison:
    def __init__(
        self, model: ModelUnderTest, runner: AnyRunner, reference: Reference, findings: Findings
    ) -> None:
        stored, workload = model.stored, reference.workload
        ranks = max(model.parallelism.world_size, reference.parallelism.world_size)
        precision = Precision(coarsest(runner.dtype, reference.dtype), ranks)
        quantizer = model.quantizer(runner.dtype)
        self.judge = Judge(findings, workload, precision, stored, quantizer)
        self._runner, self._reference = runner, reference
        self._their_quantizer = reference.match_quantizer(quantizer)
        self._baseline = Baseline(stored, workload, precision, quantizer, self._their_quantizer)
        self._hidden: Hidden | None = None  # the reference's stream

    def add(self, section: Section) -> None:
        reference, baseline, runner = self._reference, self._baseline, self._runner
        expected = reference.read(section)
        given = reference.entry if section == reference.sections[0] and section != EMBED else None
        if given:
            self._hidden = runner.hidden = Hidden(expected[given])
            baseline.start_from(self._hidden)
        hidden, is_moe = self._hidden, EXPERT_IDS in section.taps
        is_exact = isinstance(reference, OwnReference)  # then it is the baseline's float32 run already

        baseline.load(section)
        if is_moe and EXPERT_IDS not in expected:
            expected = expected | {EXPERT_IDS: baseline.infer_routing(hidden, expected)}
            reference.notes.append("The folder has no topk_idx.bin, so its experts are inferred in float32.")
        exact = expected if is_exact else baseline.exact.run(hidden, expected)
        expected = expected | {stage: exact[stage] for stage in reference.borrowed if stage in exact}
        # The isolated run is fed every stage. The accumulated one only starts alike and follows the routing.
        feed = self._their_quantizer.feed(section, expected)
        replay = {stage: expected[stage] for stage in (given, *CHOICES) if stage and stage in expected}
        isolated_rounding = baseline.isolated(hidden, feed, exact)
        accumulated_rounding = baseline.accumulated(replay, exact if is_exact else None)
        self._hidden = stream_after(section, expected)

        runner.load(section)
        isolated = Run(in_order_of(runner.run(hidden, feed), expected), isolated_rounding)
        by_rank = runner.rank_taps if isinstance(runner, ParallelRunner) else []
        accumulated = Run(in_order_of(runner.advance(replay), expected), accumulated_rounding)
        moe = None
        if is_moe:
            stacks = runner.check_stacks() if isinstance(runner, ParallelRunner) else check_stacks(runner)
            moe = diagnose(runner, accumulated.taps, expected, self.judge.quantizer, stacks)
        seen = Observation(section, expected, accumulated, isolated, {} if is_exact else exact, given, moe)
        ranks_of = None
        if isinstance(runner, ParallelRunner):
            ranks_of = RankOutputs(runner, by_rank, reference, hidden, feed, seen).faulty_ranks
        self.judge.add(seen, ranks_of)
