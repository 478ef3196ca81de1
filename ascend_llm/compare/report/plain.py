"""The report as plain text. The page uses the same sentences."""

from collections.abc import Sequence

from ascend_llm.compare.report import loss_text
from ascend_llm.compare.report.results import Findings, Loss, MoeDiagnosis, TapResult

COLUMNS = ("tap", "verdict", "isolated", "rounding", "accumulated", "max abs", "at", "1-cosine", "of limit")
SHOWN_FAULTS = 4
SHOWN_ITEMS = 16
SHOWN_LAYERS = 8


def render(findings: Findings, every_tap: bool) -> str:
    blocks = [[verdict(findings), *fault_lines(findings)], _table(facts(findings))]
    taps = findings.taps if every_tap else worst_of_each_stage(findings)
    heading = (
        [] if len(taps) == len(findings.taps) else ["Each stage's first fault, or else its worst layer:"]
    )
    blocks.append([*heading, *_table([COLUMNS, *map(tap_row, taps)])])
    for diagnosis in findings.moe if every_tap else telling_diagnoses(findings):
        blocks.append(
            [f"MoE diagnosis of layer {diagnosis.layer}, in prefill:", *_table(moe_rows(diagnosis))]
        )
    if findings.loss:
        blocks += _loss_blocks(findings.loss, every_tap)
    return "\n\n".join("\n".join(block) for block in blocks)


def _loss_blocks(loss: Loss, every_layer: bool) -> list[list[str]]:
    blocks = [[f"{loss_text.TITLE}:", *_table(loss_text.facts(loss))]]
    if shown := loss.layers if every_layer else loss.layers[:SHOWN_LAYERS]:
        rows = [row for layer in shown for row in loss_text.layer_rows(layer)]
        heading = f"The {len(shown)} of {len(loss.layers)} layers that lose most. " * (len(loss.layers) > 1)
        blocks.append([heading + loss_text.HINT, *_table([loss_text.COLUMNS, *rows])])
    return blocks


def verdict(findings: Findings) -> str:
    if findings.faults:
        return f"FAIL: first divergence at {findings.faults[0].name}{_on_ranks(findings.faults[0])}"
    if not findings.passed:
        return "FAIL: no tap could be compared"
    limit = "rounding" if findings.tolerance is None else f"{findings.tolerance:g}"
    return f"PASS: {sum(tap.verdict == 'ok' for tap in findings.taps)} taps agree within {limit}"


def fault_lines(findings: Findings) -> list[str]:
    """A faulty operator is faulty in every layer, so each stage is told once."""
    by_stage: dict[str, list[TapResult]] = {}
    for tap in findings.faults:
        by_stage.setdefault(tap.stage, []).append(tap)
    lines = []
    for first, *others in list(by_stage.values())[:SHOWN_FAULTS]:
        lines.append(f"  {first.name}{_on_ranks(first)}: {_where(first)}")
        lines += [f"    likely cause: {first.cause}"] if first.cause else []
        if difference := first.isolated or first.accumulated:
            got, expected = _list(difference.first_values), _list(difference.first_expected)
            lines.append(f"    first values {got}, expected {expected}")
        lines += [f"    also in layers {_list([tap.layer for tap in others])}"] if others else []
    if len(by_stage) > SHOWN_FAULTS:
        lines.append(f"  and {len(by_stage) - SHOWN_FAULTS} more stages")
    return lines


def _on_ranks(tap: TapResult) -> str:
    return f" on rank{'s' * (len(tap.ranks) > 1)} {', '.join(map(str, tap.ranks))}" if tap.ranks else ""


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
    if routing := findings.routing:
        ties, faults = sum(layer.near_ties for layer in routing), sum(layer.faults for layer in routing)
        flips, choices = (
            sum(layer.accumulated_flips for layer in routing),
            len(routing) * sum(findings.phases.values()),
        )
        rows.append(
            (
                "routing",
                f"of {choices} choices, {faults} wrong, {ties} near-ties, {flips} moved by accumulated error",
            )
        )
    if logits := findings.logits:
        line = loss_text.agreement(logits)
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
    judged, mark = tap.isolated or tap.accumulated, tap.verdict.replace("fault", "FAULT") + _on_ranks(tap)
    used = f"{tap.tolerance_used:.0%}" if tap.tolerance_used < 10 else f"{tap.tolerance_used:.0f}x"
    used = "-" if tap.tolerance_used == float("inf") else used
    if judged is None or tap.accumulated is None:
        return (tap.name, mark, *"------", used)
    mark += f" ({judged.nans} NaN, {judged.infs} Inf)" if judged.nans or judged.infs else ""
    isolated = f"{tap.isolated.relative_l2:.1e}" if tap.isolated else "-"
    rounding = tap.isolated_rounding or tap.accumulated_rounding
    errors = (f"{value:.1e}" for value in (rounding, tap.accumulated.relative_l2, judged.max_abs))
    return (
        tap.name,
        mark,
        isolated,
        *errors,
        ",".join(map(str, judged.max_at)),
        f"{1 - judged.cosine:.0e}",
        used,
    )


def telling_diagnoses(findings: Findings) -> list[MoeDiagnosis]:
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


def _list(items: Sequence[object]) -> str:
    shown = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in items[:SHOWN_ITEMS]]
    return f"[{', '.join(shown)}{', ...' if len(items) > SHOWN_ITEMS else ''}]"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
