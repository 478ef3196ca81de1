"""Runs a backend against a reference, a part at a time."""

from ascend_llm.compare.explain.moe import diagnose
from ascend_llm.compare.explain.ranks import Suspects
from ascend_llm.compare.judge.rounding import Yardstick
from ascend_llm.compare.judge.tolerance import Precision, coarsest, in_order_of
from ascend_llm.compare.judge.verdicts import Judge, Observed, Run
from ascend_llm.compare.progress import with_progress
from ascend_llm.compare.report.results import Findings
from ascend_llm.compare.run.parallel import TeamRunner, open_runner
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.runner import Runner, StageError, Stream, stream_after
from ascend_llm.compare.run.tested import Subject, describe_split
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_ROWS, Part
from ascend_llm.models.decoder import Hidden

FLIPS = (
    "One activation that rounds to another int8 value makes more do so, until the accumulated errors and the "
    "KL are as large as quantisation's own noise. The isolated errors are the sharp ones."
)


def compare_with_reference(subject: Subject, reference: Reference, tolerance: float | None) -> Findings:
    choice = subject.choice
    with open_runner(subject, reference.parts, reference.workload) as runner:
        ranks = max(choice.tensor_parallel_size, reference.ranks)
        precision = Precision(coarsest(runner.dtype, reference.dtype), ranks)
        quantizer = subject.quantizer(runner.dtype)
        judge = Judge(subject.sizes, reference.workload, precision, tolerance, subject.stored, quantizer)
        bench = _Bench(subject, runner, reference, precision)
        for part in with_progress(reference.parts, "Comparing"):
            try:
                seen, suspects = bench.observe(part)
            except StageError as error:
                judge.add_error(part, error)
                break
            judge.add(seen, suspects.ranks_of if suspects else None)
        facts = runner.describe()
    tested = f"{facts['backend']} backend on {facts['device']}, {facts['dtype']}"
    tested += describe_split(choice.tensor_parallel_size, choice.enable_expert_parallel)
    notes = [*reference.notes, FLIPS] if subject.is_quantized else reference.notes
    return judge.findings(subject.name, tested, reference.description, facts, notes)


class _Bench:
    def __init__(
        self, subject: Subject, runner: Runner | TeamRunner, reference: Reference, precision: Precision
    ) -> None:
        self._reference, self._moe_layers = reference, subject.sizes.moe_layers
        self._tested = Stream(runner)
        self._quantizer = tested = subject.quantizer(runner.dtype)
        self._their_quantizer = theirs = reference.follow(tested)
        self._yardstick = Yardstick(subject.stored, reference.workload, precision, tested, theirs)
        self._entering: Hidden | None = None  # the reference's stream

    def observe(self, part: Part) -> tuple[Observed, Suspects | None]:
        reference, yardstick, runner = self._reference, self._yardstick, self._tested.runner
        wanted = reference.read(part)
        given = reference.given if part == reference.parts[0] else None
        if given:
            self._entering = self._tested.hidden = Hidden(wanted[given])
            yardstick.start_from(self._entering)
        entering, is_moe, is_exact = (
            self._entering,
            part.layer in self._moe_layers,
            reference.kind == "reference",
        )
        yardstick.load(part)
        if is_moe and EXPERT_IDS not in wanted:
            wanted = wanted | {EXPERT_IDS: yardstick.infer_routing(entering, wanted)}
            reference.notes.append("The folder has no topk_idx.bin, so its experts are inferred in float32.")
        exact = wanted if is_exact else yardstick.exact(entering, wanted)
        if is_moe and reference.kind == "transformers":
            # Its experts show nothing of their insides. Its moe.out vouches for ours.
            wanted = wanted | {stage: exact[stage] for stage in EXPERT_ROWS}
        replay = {stage: wanted[stage] for stage in (given, EXPERT_IDS) if stage and stage in wanted}
        feed = self._their_quantizer.feed(wanted)
        isolated_rounding = yardstick.isolated(entering, feed, exact)
        accumulated_rounding = yardstick.accumulated(replay, exact if is_exact else None)
        self._entering = stream_after(wanted)

        runner.load(part)
        isolated = runner.run(entering, feed)
        rank_taps = runner.rank_taps if isinstance(runner, TeamRunner) else []
        accumulated = self._tested.advance(replay)
        isolated, accumulated = in_order_of(isolated, wanted), in_order_of(accumulated, wanted)
        seen = Observed(
            part,
            wanted,
            accumulated=Run(accumulated, accumulated_rounding),
            isolated=Run(isolated, isolated_rounding),
            exact={} if is_exact else exact,
            given=given,
            moe=diagnose(runner, accumulated, wanted, self._quantizer) if is_moe else None,
        )
        if not isinstance(runner, TeamRunner):
            return seen, None
        return seen, Suspects(runner.split, rank_taps, runner.stored, reference, entering, feed, seen)
