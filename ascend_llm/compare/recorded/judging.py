"""Judges a recording. Float32 computes each of its taps again, from the recorded taps before it."""

import torch

from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.rounding import Baseline, Precision
from ascend_llm.compare.judge.verdicts import Judge, Observation, Run
from ascend_llm.compare.recorded.recording import Recording
from ascend_llm.compare.report.results import Findings
from ascend_llm.compare.run.prompts import check_memory
from ascend_llm.compare.run.runner import stream_after
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_ROWS, EXPERT_WEIGHTS, ROW_INDEX, Taps
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.decoder import Hidden
from ascend_llm.runtime.layerwise import Section, with_progress


def judge_recording(model: ModelUnderTest, recording: Recording, tolerance: float | None) -> Findings:
    """With `model.layer`, the layers before that one run too, but are not judged."""
    sections, tokens = model.architecture.sections, recording.workload.tokens
    if not 0 <= min(tokens) <= max(tokens) < model.stored.config.vocab_size:
        raise InvalidInputError(f"The token ids are outside the vocabulary of {model.name}. Use their model.")
    check_memory(model.architecture, len(tokens))
    model.check_files(sections)
    reference = "our reference backend, float32"
    findings = Findings(model.name, recording.description, reference, recording.facts, tolerance)
    comparison = _Comparison(model, recording, findings)
    for section in with_progress("Comparing", sections[: sections.index(model.sections[-1]) + 1]):
        seen = comparison.observe(section)
        if section in model.sections:
            comparison.judge.add(seen)
    advice = [] if recording.dtype == torch.float32 else ["run the model in float32 and use --dtype float32"]
    if len(findings.taps) < 4 * len(model.sections):
        advice.append("record more taps, because an error fades in the stages after it")
    more = f"For smaller errors, {', or '.join(advice)}. " if advice else ""
    comparison.judge.finish(f"{more}For batches and long prompts, serve the model and use --server.")
    findings.notes = list(dict.fromkeys(recording.notes)) + findings.notes
    return findings


class _Comparison:
    def __init__(self, model: ModelUnderTest, recording: Recording, findings: Findings) -> None:
        stored, workload, quantizer = model.stored, recording.workload, model.quantizer(recording.dtype)
        precision = Precision(recording.dtype)
        self.judge = Judge(findings, workload, precision, stored, quantizer)
        self._baseline = Baseline(stored, workload, precision, quantizer, quantizer)
        self._recording, self._experts = recording, model.architecture.sizes["num_experts"]
        self._hidden: Hidden | None = None  # follows the recording wherever that has a tap
        self._knows_stream = True  # whether the recording has the stream that enters the next section

    def observe(self, section: Section) -> Observation:
        baseline, got = self._baseline, self._read(section)
        feed = {stage: tap for stage, tap in got.items() if stage != "logits"}
        if EXPERT_IDS in feed and not routing.is_valid(feed[EXPERT_IDS], self._experts).all():
            del feed[EXPERT_IDS]
        if EXPERT_IDS not in feed:  # these are in the order of the ids
            for stage in got.keys() & {EXPERT_WEIGHTS, *EXPERT_ROWS}:
                del got[stage], feed[stage]
        baseline.load(section)
        is_moe = EXPERT_IDS in section.taps
        if is_moe and EXPERT_IDS not in feed and feed.keys() & {"moe.out", "output"}:
            feed[EXPERT_IDS] = baseline.infer_routing(self._hidden, feed)
        exact = baseline.exact.run(self._hidden, feed)
        rounding = baseline.isolated(self._hidden, feed, exact)
        replay = {EXPERT_IDS: feed[EXPERT_IDS]} if EXPERT_IDS in feed else {}
        unfed = baseline.exact.advance(replay)
        if is_moe and not replay:  # nothing shows which experts ran, so the limits allow for any near-tie
            replay = {EXPERT_IDS: baseline.unluckiest_routing(unfed)}
        accumulated = baseline.accumulated(replay, unfed)
        if not (self._knows_stream or got.keys() & {"input", "final_input"}):
            rounding = self._with_unseen_layers(section, got, rounding, accumulated)
        self._knows_stream = bool(got.keys() & {"embed", "output"})
        self._hidden = (
            Hidden(got["output"].float()) if "output" in got else stream_after(section, exact | feed)
        )

        exact = {stage: tap for stage, tap in exact.items() if stage not in (COUNTS, ROW_INDEX)}
        exact, unfed = routing.in_order_of(exact, got), routing.in_order_of(unfed, got)
        absent = self._fill_logits(got, exact) if "logits" in got else {}
        expected = {stage: exact[stage] for stage in got}
        runs = Run(got, accumulated), Run(got, rounding)
        return Observation(section, expected, *runs, exact, unfed=unfed, absent=absent)

    def _read(self, section: Section) -> Taps:
        taps = self._recording.read(section)
        return {stage: tap for stage, tap in taps.items() if stage not in (COUNTS, ROW_INDEX)}

    @staticmethod
    def _with_unseen_layers(section: Section, got: Taps, isolated: Taps, accumulated: Taps) -> Taps:
        """The stream brings in their rounding. Only a product of a recorded input is free of it."""
        free = {stage for stage, product in section.products.items() if product.source in got}
        return {
            stage: errors if stage in free else errors.maximum(accumulated[stage])
            for stage, errors in isolated.items()
        }

    def _fill_logits(self, got: Taps, exact: Taps) -> Taps:
        """Gives the recording a row for every token, and returns which of them it lacked."""
        tokens = len(exact["logits"])
        if len(got["logits"]) == tokens:
            return {}
        rows = torch.tensor(self._recording.logit_rows)
        got["logits"] = exact["logits"].index_put((rows,), got["logits"].float())
        return {"logits": torch.ones(tokens, dtype=torch.bool).index_fill(0, rows, False)}
