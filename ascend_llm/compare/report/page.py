"""The report as one HTML page, without scripts. All text passes through `escape`."""

from collections.abc import Iterable, Sequence
from html import escape

from ascend_llm.compare.report import charts, plain
from ascend_llm.compare.report.results import Findings, Loss

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1120px;
  margin: 24px auto; padding: 0 20px }
header { border-left: 6px solid #1a7f4b; background: #eef8f2; padding: 12px 18px; overflow-wrap: anywhere }
header.failed { border-color: #c62828; background: #fdf0ef }
header p { margin: 6px 0 0 } header p.detail { margin: 0 0 0 22px }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 17px; margin: 30px 0 2px }
p.hint { color: #566070; margin: 0 0 10px }
table { border-collapse: collapse; margin-top: 14px; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 2px 18px 2px 0 }
th { color: #566070; font-weight: 600; white-space: nowrap }
.facts td { overflow-wrap: anywhere }
.taps td { border-top: 1px solid #e6e9ee; white-space: nowrap }
tr.fault td { color: #c62828; font-weight: 600 }
tr.layer td { font-weight: 600 } tr.block td { border: 0 } tr.block td:first-child { padding-left: 16px }
.wide { overflow-x: auto } svg text { font: 12px system-ui, sans-serif; fill: #39424f }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f6f9; padding: 12px }
summary { cursor: pointer; margin-top: 14px; color: #245a9c }
"""


def render(findings: Findings) -> str:
    verdict = escape(plain.verdict(findings))
    faults = "".join(
        f'<p class="{"detail" if line.startswith("    ") else ""}">{escape(line.strip())}</p>'
        for line in plain.details(findings)
    )
    is_isolated = any(tap.isolated for tap in findings.taps)
    judged = "fed the reference's input" if is_isolated else "as it was recorded"
    body = [
        f'<header class="{"" if findings.passed else "failed"}"><h1>{verdict}</h1>{faults}</header>',
        _facts(plain.facts(findings)),
        *_conditions(findings),
        _section(
            "Layers and stages",
            f"The share of its tolerance that each stage uses, {judged}. Point at a cell for its numbers.",
            charts.heat_map(findings),
        ),
        _section(
            "Error against depth",
            "The accumulated relative error of a token. The dashed line is what rounding alone gives, "
            "and the band reaches three times that.",
            charts.error_against_depth(findings),
        ),
        _section(
            "Expert load",
            "Tokens that the tested side sends to each expert. A dot marks a load unlike the reference's.",
            charts.expert_load(findings),
        ),
    ]
    for diagnosis in plain.relevant_diagnoses(findings):
        body += [f"<h2>MoE diagnosis of layer {diagnosis.layer}</h2>", _facts(plain.moe_rows(diagnosis))]
    taps = _table(plain.COLUMNS, ((tap.verdict, plain.tap_row(tap)) for tap in findings.taps))
    if findings.taps:
        body.append(f"<details><summary>All {len(findings.taps)} taps</summary>{taps}</details>")
    if findings.loss:
        body += _loss(findings.loss)
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{verdict}</title><style>{STYLE}</style>"
    )
    opening = f'<!doctype html>\n<html lang="en"><head>{head}</head><body>'
    return "\n".join([opening, *body, "</body></html>\n"])


def _section(title: str, hint: str, chart: str) -> str:
    return f'<h2>{title}</h2><p class="hint">{hint}</p><div class="wide">{chart}</div>' if chart else ""


def _facts(rows: list[tuple[str, str]]) -> str:
    cells = "".join(f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in rows)
    return f'<table class="facts">{cells}</table>'


def _conditions(findings: Findings) -> list[str]:
    rows = [(condition.verdict, plain.condition_row(condition)) for condition in findings.conditions]
    parts = [_table(plain.CONDITION_COLUMNS, rows)] if rows else []
    if findings.reproduction:
        parts.append(f"<h2>{plain.REPRODUCTION_TITLE}</h2><pre>{escape(findings.reproduction)}</pre>")
    return parts


def _loss(loss: Loss) -> list[str]:
    rows = [
        ("block" if index else "layer", row)
        for layer in loss.layers
        for index, row in enumerate(plain.loss_rows(layer))
    ]
    return [
        f"<h2>{plain.LOSS_TITLE}</h2>{_facts(plain.loss_facts(loss))}",
        _section(
            "Loss by layer",
            "The error that each block adds to the float model's stream, relative to that stream.",
            charts.loss_by_layer(loss),
        ),
        _section("Layers that lose most", plain.LOSS_HINT, _table(plain.LOSS_COLUMNS, rows) if rows else ""),
    ]


def _table(columns: Sequence[str], classed_rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    rows = ["<tr>" + "".join(f"<th>{column}</th>" for column in columns) + "</tr>"]
    for kind, row in classed_rows:
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        rows.append(f'<tr class="{kind}">{cells}</tr>')
    return f'<div class="wide"><table class="taps">{"".join(rows)}</table></div>'
