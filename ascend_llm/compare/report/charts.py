"""The page's charts, as inline SVG. Each is empty if there is nothing to draw."""

import bisect
import math
from html import escape

from ascend_llm.compare.judge.rounding import OVERALL_MARGIN
from ascend_llm.compare.report import plain
from ascend_llm.compare.report.results import Findings, Loss, TapResult

WIDTH, LEFT, TOP, ROW = 1100, 130, 22, 17
FAULT, INHERITED, SKIPPED, LINE = "#c62828", "#f6d9a8", "#d5d8dd", "#245a9c"
SHARE_STEPS = (0.01, 0.1, 0.4, 0.7)  # rounding alone takes about a third
SHARE_COLOURS = ("#edf3fa", "#cfe0f2", "#a3c4e6", "#6b9fd4", "#2f6db3")
BLOCKS = {"attention": LINE, "feed_forward": "#d9892b"}
LEGEND = {
    **dict(zip(("under 1%", "to 10%", "to 40%", "to 70%", "to 100%"), SHARE_COLOURS, strict=True)),
    "fault": FAULT,
    "inherited": INHERITED,
    "skipped": SKIPPED,
}


def heat_map(findings: Findings) -> str:
    def column_of(tap: TapResult) -> str:
        if tap.layer is None:
            return "in" if tap.stage == "embed" else "out"
        return str(tap.layer)

    if not findings.taps:
        return ""
    columns, stages = list(dict.fromkeys(map(column_of, findings.taps))), findings.stages
    width = min(60, (WIDTH - LEFT) / len(columns))
    shapes = [_label(LEFT - 8, TOP + ROW * row + 12, stage, "end") for row, stage in enumerate(stages)]
    shapes += _axis("layer", columns, width, TOP - 8)
    for tap in findings.taps:
        x, y = LEFT + width * columns.index(column_of(tap)), TOP + ROW * stages.index(tap.stage)
        colour = LEGEND.get(tap.verdict) or SHARE_COLOURS[bisect.bisect(SHARE_STEPS, tap.tolerance_used)]
        numbers = [f"{name}: {cell}" for name, cell in zip(plain.COLUMNS, plain.tap_row(tap), strict=True)]
        shapes.append(_cell(x, y, width, ROW, colour, "\n".join(numbers)))
    y = TOP + ROW * len(stages) + 12
    shapes += _legend(LEGEND, y)
    return _svg("Share of the tolerance by layer and stage", y + 20, shapes)


def error_against_depth(findings: Findings) -> str:
    """Along each layer's output, or along the stages if there is one layer."""
    taps = [tap for tap in findings.taps if tap.accumulated_rounding]
    outputs = [tap for tap in taps if tap.stage == "output"]
    by_layer = len(outputs) > 1
    taps = outputs if by_layer else taps
    if not taps:
        return ""
    errors = [tap.accumulated_error or 0 for tap in taps]
    bands = [tap.accumulated_rounding or 0 for tap in taps]
    values = [*(error for error in errors if 0 < error < math.inf), *bands, OVERALL_MARGIN * max(bands)]
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    height, width = 220, (WIDTH - LEFT) / len(taps)

    def y_of(value: float) -> float:
        power = math.log10(max(value, 10.0**low)) if math.isfinite(value) else high
        return TOP + height * (high - power) / (high - low)

    def points(series: list[float]) -> list[str]:
        return [f"{LEFT + width * (index + 0.5):.1f},{y_of(value):.1f}" for index, value in enumerate(series)]

    shapes = []
    for power in range(low, high + 1, math.ceil((high - low) / 10)):
        shapes += _grid_line(y_of(10.0**power), f"1e{power}")
    outline = points([0] * len(bands)) + points([OVERALL_MARGIN * band for band in bands])[::-1]
    shapes.append(f'<polygon points="{" ".join(outline)}" fill="#1a7f4b" opacity=".13"/>')
    dashed, solid = 'stroke="#1a7f4b" stroke-dasharray="5 4"', f'stroke="{LINE}" stroke-width="2"'
    for series, style in ((bands, dashed), (errors, solid)):
        shapes.append(f'<polyline points="{" ".join(points(series))}" fill="none" {style}/>')
    faulty_layers, bottom = {tap.layer for tap in findings.faults}, TOP + height + 18
    for index, (tap, error, band) in enumerate(zip(taps, errors, bands, strict=True)):
        x = LEFT + width * (index + 0.5)
        faulty = tap.layer in faulty_layers if by_layer else tap.verdict == "fault"
        radius, colour = (5, FAULT) if faulty else (3, LINE)
        shapes.append(
            f'<circle cx="{x:.1f}" cy="{y_of(error):.1f}" r="{radius}" fill="{colour}">'
            f"<title>{escape(tap.name)}: {error:.1e}, rounding {band:.1e}</title></circle>"
        )
        if not by_layer:
            label = _label(x, bottom, tap.stage, "end")
            shapes.append(f'<g transform="rotate(-40 {x:.1f} {bottom})">{label}</g>')
    if by_layer:
        shapes += _axis("layer", [str(tap.layer) for tap in taps], width, bottom)
    return _svg("Accumulated error against depth", bottom + (8 if by_layer else 76), shapes)


def expert_load(findings: Findings) -> str:
    layers = findings.routing
    if not layers:
        return ""
    experts, most = len(layers[0].load), max(1, *(max(layer.load) for layer in layers))
    width, height = min(60, (WIDTH - LEFT) / experts), ROW if len(layers) > 4 else 2 * ROW
    shapes = _axis("expert", [str(expert) for expert in range(experts)], width, TOP - 8)
    for row, layer in enumerate(layers):
        y = TOP + height * row
        shapes.append(_label(LEFT - 8, y + height / 2 + 4, f"layer {layer.layer}", "end"))
        for expert, (load, expected) in enumerate(zip(layer.load, layer.reference_load, strict=True)):
            x, colour = LEFT + width * expert, f"hsl(262 45% {97 - 55 * load / most:.0f}%)"
            title = f"expert {expert}: {load}, reference {expected}"
            shapes.append(_cell(x, y, width, height, colour, title))
            if load != expected:
                centre = f'cx="{x + width / 2:.1f}" cy="{y + height / 2}"'
                shapes.append(f'<circle {centre} r="2" pointer-events="none"/>')
    y = TOP + height * len(layers) + 18
    shapes.append(_label(LEFT, y, f"darkest: {most} tokens", "start"))
    return _svg("Tokens for each expert", y + 6, shapes)


def loss_by_layer(loss: Loss) -> str:
    layers = sorted(loss.layers, key=lambda layer: layer.layer)
    errors = [block.of_stream for layer in layers for block in layer.blocks]
    most = max(filter(math.isfinite, errors), default=0)
    if not most:
        return ""
    height, width = 180, min(60, (WIDTH - LEFT) / len(layers))
    bottom, shapes = TOP + height, []
    for share in (0, 0.5, 1):
        shapes += _grid_line(bottom - share * height, f"{share * most:.1e}" if share else "0")
    for column, layer in enumerate(layers):
        for side, block in enumerate(layer.blocks):
            bar = 1 + height * (block.of_stream / most if block.of_stream <= most else 1)
            x = LEFT + width * (column + 0.1 + 0.4 * side)
            title = f"layer {layer.layer}, {block.name}: {block.of_stream:.1e}"
            shapes.append(_cell(x, bottom + 1 - bar, 0.4 * width, bar, BLOCKS[block.name], title))
    shapes += _axis("layer", [str(layer.layer) for layer in layers], width, bottom + 18)
    legend = {name.replace("_", "-"): colour for name, colour in BLOCKS.items()}
    return _svg("Quantisation loss by layer", bottom + 50, [*shapes, *_legend(legend, bottom + 30)])


def _grid_line(y: float, words: str) -> list[str]:
    return [f'<path d="M{LEFT} {y:.1f}H{WIDTH}" stroke="#e0e4ea"/>', _label(LEFT - 8, y + 4, words, "end")]


def _legend(colours: dict[str, str], y: float) -> list[str]:
    shapes = []
    for index, (name, colour) in enumerate(colours.items()):
        x = LEFT + 100 * index
        shapes += [_cell(x, y, 15, 15, colour, name), _label(x + 20, y + 12, name, "start")]
    return shapes


def _axis(title: str, names: list[str], width: float, y: float) -> list[str]:
    """Labels as many of the columns as there is room for."""
    labelled = range(0, len(names), math.ceil(24 / width))
    labels = [_label(LEFT + width * (column + 0.5), y, names[column], "middle") for column in labelled]
    return [_label(LEFT - 8, y, title, "end"), *labels]


def _label(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _cell(x: float, y: float, width: float, height: float, colour: str, title: str) -> str:
    box = f'x="{x:.1f}" y="{y:.1f}" width="{width - 1:.1f}" height="{height - 1:.1f}"'
    return f'<rect {box} fill="{colour}"><title>{escape(title)}</title></rect>'


def _svg(title: str, height: float, shapes: list[str]) -> str:
    return f'<svg role="img" aria-label="{title}" width="{WIDTH}" height="{height}">{"".join(shapes)}</svg>'
