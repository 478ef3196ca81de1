"""The report as plain text. The page uses the same sentences."""

from collections.abc import Sequence

from ascend_llm.compare.judge.metrics import LogitAgreement
from ascend_llm.compare.report.results import (
    ConditionResult,
    Findings,
    LayerLoss,
    Loss,
    MoeDiagnosis,
    TapResult,
)
from ascend_llm.util.table import table

COLUMNS = ("tap", "verdict", "isolated", "rounding", "accumulated", "max abs", "at", "1-cosine", "of limit")
CONDITION_COLUMNS = ("condition", "verdict", "tokens", "error", "rounding", "of limit")
REPRODUCTION_TITLE = "To reproduce it"
LOSS_TITLE = "Quantisation loss, which has no part in the verdict"
LOSS_HINT = "Isolated: fed the float model's stream. Accumulated: fed the quantised model's own."
LOSS_COLUMNS = ("layer", "isolated", "of its branch", "accumulated", "worst token", "rerouted", "projections")
FORMAT_WORDS = {"dynamic": "dynamic int8", "static": "static int8", "widened": "mixed, run in float"}
SHOWN_FAULTS = 4
SHOWN_ITEMS = 16
SHOWN_LAYERS = 8


def render(findings: Findings, every_tap: bool) -> str:
    blocks = [[verdict(findings), *details(findings)], [table(facts(findings))]]
    if findings.conditions:
        blocks.append([table([CONDITION_COLUMNS, *map(condition_row, findings.conditions)])])
    if findings.reproduction:
        blocks.append([f"{REPRODUCTION_TITLE}:", findings.reproduction])
    taps = findings.taps if every_tap else worst_of_each_stage(findings)
    heading = ["Each stage's first fault, or else its worst layer:"] if len(taps) < len(findings.taps) else []
    if taps:
        blocks.append([*heading, table([COLUMNS, *map(tap_row, taps)])])
    for moe in findings.moe if every_tap else relevant_diagnoses(findings):
        blocks.append([f"MoE diagnosis of layer {moe.layer}, in prefill:", table(moe_rows(moe))])
    if findings.loss:
        blocks += _loss_blocks(findings.loss, every_tap)
    return "\n\n".join("\n".join(block) for block in blocks)


def _loss_blocks(loss: Loss, every_layer: bool) -> list[list[str]]:
    blocks = [[f"{LOSS_TITLE}:", table(loss_facts(loss))]]
    if shown := loss.layers if every_layer else loss.layers[:SHOWN_LAYERS]:
        rows = [row for layer in shown for row in loss_rows(layer)]
        ranking = f"The {len(shown)} of {len(loss.layers)} layers that lose most. "
        heading = ranking + LOSS_HINT if len(loss.layers) > 1 else LOSS_HINT
        blocks.append([heading, table([LOSS_COLUMNS, *rows])])
    return blocks


def verdict(findings: Findings) -> str:
    if findings.faults:
        return f"FAIL: first divergence at {findings.faults[0].name}{_on_ranks(findings.faults[0])}"
    if isinstance(fault := findings.first_fault, ConditionResult):
        onset = "" if fault.from_position is None else f", from position {fault.from_position} on"
        return f"FAIL: first divergence in {fault.name}{onset}"
    if not findings.passed:
        return f"FAIL: no {'token' if findings.conditions else 'tap'} could be compared"
    if findings.conditions:
        passed = sum(condition.verdict == "ok" for condition in findings.conditions)
        return f"PASS: {passed} of {len(findings.conditions)} conditions were checked, and are right"
    limit = "rounding" if findings.tolerance is None else f"{findings.tolerance:g}"
    return f"PASS: {sum(tap.verdict == 'ok' for tap in findings.taps)} taps agree within {limit}"


def details(findings: Findings) -> list[str]:
    """The lines under the verdict."""
    seen = findings.sensitivity
    if not (findings.passed and seen):
        faulty = (condition for condition in findings.conditions if condition.verdict == "fault")
        return _fault_lines(findings) + [f"  {condition.name}: {condition.cause}" for condition in faulty]
    if findings.conditions:
        limits = f"Logprobs must be off by {seen.usual:.2g} in general, or by {seen.worst:.2g} once, to fail."
    else:
        usual, worst = (f"{100 * share:.2g}%" if share < 1 else "100%" for share in (seen.usual, seen.worst))
        limits = f"An error must reach about {usual} of a tap to fail, and {worst} at {seen.worst_at}."
    return [f"  {limits}", f"  {seen.to_see_more}"]


def _fault_lines(findings: Findings) -> list[str]:
    """A faulty operator is faulty in every layer, so each stage is told once."""
    by_stage: dict[str, list[TapResult]] = {}
    for tap in findings.faults:
        by_stage.setdefault(tap.stage, []).append(tap)
    lines = []
    for first, *others in list(by_stage.values())[:SHOWN_FAULTS]:
        lines.append(f"  {first.name}{_on_ranks(first)}: {_where(first)}")
        if first.cause:
            lines.append(f"    likely cause: {first.cause}")
        if first.operators:
            lines.append(f"    computed by {' and '.join(first.operators)}")
        if first.values:
            got, expected = _distinct_lists(first.values, first.expected_values)
            lines.append(f"    values from index {first.values_at}: {got}, expected {expected}")
        if others:
            lines.append(f"    also in layers {_list([tap.layer for tap in others])}")
    if len(by_stage) > SHOWN_FAULTS:
        lines.append(f"  and {len(by_stage) - SHOWN_FAULTS} more stages")
    return lines


def _on_ranks(tap: TapResult) -> str:
    noun = "ranks" if len(tap.ranks) > 1 else "rank"
    return f" on {noun} {', '.join(map(str, tap.ranks))}" if tap.ranks else ""


def _where(tap: TapResult) -> str:
    parts = [f"wrong in {', '.join(tap.phases)}" if tap.phases else "wrong weights"]
    if tap.token_error is not None:
        parts.append(
            f"token {tap.token} is off by {tap.token_error:.1e}, rounding explains {tap.token_rounding:.1e}"
        )
    if tap.experts:
        parts.append(f"experts {_list(tap.experts)}")
    return "; ".join(parts)


def facts(findings: Findings) -> list[tuple[str, str]]:
    rows = [("model", findings.model), ("tested", findings.tested), ("reference", findings.reference)]
    rows.append(("tokens", ", ".join(f"{count} {phase}" for phase, count in findings.phases.items())))
    skipped = (condition for condition in findings.conditions if condition.verdict == "skipped")
    rows += [("not checked", f"{condition.name}: {condition.cause}") for condition in skipped]
    if routing := findings.routing:
        ties, faults = sum(layer.near_ties for layer in routing), sum(layer.faults for layer in routing)
        flips = sum(layer.accumulated_flips for layer in routing)
        choices = len(routing) * sum(findings.phases.values())
        line = f"of {choices} choices, {faults} wrong, {ties} near-ties, {flips} moved by accumulated error"
        rows.append(("routing", line))
    if logits := findings.logits:
        line = _agreement(logits)
        if logits.first_differing_token is not None:
            line += f"; first differs after token {logits.first_differing_token}: {logits.predicted}, not "
            line += f"{logits.expected}, which the reference prefers by {logits.expected_lead:.2g}"
        rows.append(("logits", line))
    return rows + [("note", note) for note in findings.notes]


def worst_of_each_stage(findings: Findings) -> list[TapResult]:
    def badness(tap: TapResult) -> float:
        return float("inf") if tap.verdict == "fault" else tap.tolerance_used

    stages = findings.stages
    return [max((tap for tap in findings.taps if tap.stage == stage), key=badness) for stage in stages]


def tap_row(tap: TapResult) -> tuple[str, ...]:
    judged = tap.isolated or tap.accumulated
    mark = tap.verdict.replace("fault", "FAULT") + _on_ranks(tap)
    used = _share(tap.tolerance_used)
    if judged is None or tap.accumulated is None:
        return (tap.name, mark, *["-"] * 6, used)
    if judged.nans or judged.infs:
        mark += f" ({judged.nans} NaN, {judged.infs} Inf)"
    isolated = tap.isolated.relative_l2 if tap.isolated else None
    rounding = tap.isolated_rounding or tap.accumulated_rounding
    errors = map(_number, (isolated, rounding, tap.accumulated.relative_l2, judged.max_abs))
    return (tap.name, mark, *errors, ",".join(map(str, judged.max_at)), f"{1 - judged.cosine:.0e}", used)


def condition_row(condition: ConditionResult) -> tuple[str, ...]:
    mark, errors = condition.verdict.replace("fault", "FAULT"), (condition.error, condition.rounding)
    used = _share(condition.tolerance_used) if condition.tokens else "-"
    return (condition.name, mark, str(condition.tokens), *map(_number, errors), used)


def _share(used: float) -> str:
    return f"{used:.0%}" if used < 10 else f"{used:.0f}x" if used < float("inf") else "-"


def relevant_diagnoses(findings: Findings) -> list[MoeDiagnosis]:
    """That of the only MoE layer, or of the first one with a fault among its experts."""
    faulty = next((tap.layer for tap in findings.faults if tap.stage.startswith("moe.")), None)
    return [diagnosis for diagnosis in findings.moe if len(findings.moe) == 1 or diagnosis.layer == faulty]


def moe_rows(moe: MoeDiagnosis) -> list[tuple[str, str]]:
    index = f"{'a' if moe.index_is_permutation else 'NO'} permutation, {moe.index_out_of_range} out of range"
    counts = f"sum {moe.counts_sum} of {moe.rows}, {sum(map(bool, moe.counts))} non-zero"
    counts += f", largest {max(moe.counts)}, last {_list(moe.counts[-4:])}"
    found = f"{moe.rows - len(moe.missing_pairs)} of {moe.rows} equal their token in every channel"
    found += f"; missing (token, expert): {_list(moe.missing_pairs)}" if moe.missing_pairs else ""
    plain = f"token 0 through expert {moe.plain_expert} by plain matmuls on the weights on disk"
    rows = [
        ("row index", f"{index}; {moe.index_convention or 'NO known convention'}"),
        ("", _list(moe.row_index)),
        ("counts", f"{moe.counts_form or 'NO known form'}; {counts}"),
        ("expanded rows", found),
        ("", f"tokens {_list(moe.row_tokens)}"),
        ("one expert", f"{plain}: error {moe.plain_expert_error:.1e}"),
    ]
    for stage, stack in moe.stacks.items():
        differing = f"{stack.bit_mismatches} of {stack.values} sampled values differ from the disk"
        rows.append((f"{stage} stack", f"{stack.stored_bytes / 2**20:.1f} MiB; {differing}"))
        if stack.wrong_experts:
            values = f"{_list(stack.corner[0])} for {_list(stack.corner_on_disk[0])}"
            rows.append(("", f"in experts {_list(stack.wrong_experts)}; the first has {values}"))
    rows.append(("finalize", f"error {moe.finalize_error:.1e} against the manual one, from the ids alone"))
    for reading, error in moe.finalize_error_by_reading.items():
        rows.append(("", f"error {error:.1e} against the index read as {reading}"))
    if moe.manual_finalize_error is not None:
        rows.append(("", f"the manual one has error {moe.manual_finalize_error:.1e} against the reference"))
    terms = " + ".join(f"{weight:.3g} * {value:.3g}" for value, weight in moe.first_terms)
    total = sum(value * weight for value, weight in moe.first_terms)
    return [*rows, ("token 0, channel 0", f"{terms} = {total:.4g}; the backend has {moe.first_sum:.4g}")]


def loss_facts(loss: Loss) -> list[tuple[str, str]]:
    rows = [("float model", loss.float_model), ("tokens", str(loss.tokens))]
    if loss.logits:
        rows.append(("logits", _agreement(loss.logits)))
    if loss.head and (kind := loss.head.projections["head"]) != "float":
        rows.append(("head alone", f"{_agreement(loss.head.isolated)}; {FORMAT_WORDS.get(kind, kind)}"))
    return rows + [("note", note) for note in loss.notes]


def _agreement(logits: LogitAgreement) -> str:
    return f"KL {logits.mean_kl:.1e} (at most {logits.max_kl:.1e}), top-1 agrees {logits.top1_agreement:.0%}"


def loss_rows(layer: LayerLoss) -> list[tuple[str, ...]]:
    """Its own row, and one for each block."""
    rerouted = "" if layer.rerouted is None else str(layer.rerouted)
    worst = f"{layer.worst_token}: {_number(layer.worst_error)}"
    isolated, accumulated = _number(layer.isolated), _number(layer.accumulated)
    rows: list[tuple[str, ...]] = [(f"layers.{layer.layer}", isolated, "", accumulated, worst, rerouted, "")]
    for block in layer.blocks:
        errors = map(_number, (block.of_stream, block.isolated, block.accumulated))
        rows.append((f"  {block.name.replace('_', '-')}", *errors, "", "", _projections(block.projections)))
    return rows


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def _projections(kinds: dict[str, str]) -> str:
    return "; ".join(
        f"{' '.join(name for name in kinds if kinds[name] == kind)}: {FORMAT_WORDS.get(kind, kind)}"
        for kind in dict.fromkeys(kinds.values())
    )


def _distinct_lists(own: Sequence[float], other: Sequence[float]) -> tuple[str, str]:
    """With enough digits for the first numbers to differ."""
    digits = next((count for count in range(4, 9) if f"{own[0]:.{count}g}" != f"{other[0]:.{count}g}"), 9)
    return _list(own, digits), _list(other, digits)


def _list(items: Sequence[object], digits: int = 4) -> str:
    shown = [f"{item:.{digits}g}" if isinstance(item, float) else str(item) for item in items[:SHOWN_ITEMS]]
    return f"[{', '.join(shown)}{', ...' if len(items) > SHOWN_ITEMS else ''}]"
