"""The page's charts, as inline SVG. Each is empty if there is nothing to draw."""

import bisect
import math
from html import escape

from ascend_llm.compare.judge.tolerance import OVERALL_MARGIN
from ascend_llm.compare.report import plain as text
from ascend_llm.compare.report.results import Findings, Loss, TapResult

WIDTH, LEFT, TOP, ROW = 1100, 130, 22, 17
FAULT, INHERITED, SKIPPED, LINE = "#c62828", "#f6d9a8", "#d5d8dd", "#245a9c"
SHARE_STEPS = (0.01, 0.1, 0.4, 0.7)  # honest rounding takes about a third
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
        return str(tap.layer) if tap.layer is not None else "in" if tap.stage == "embed" else "out"

    columns, stages = list(dict.fromkeys(map(column_of, findings.taps))), findings.stages
    width = min(60, (WIDTH - LEFT) / max(len(columns), 1))
    shapes = [_label(LEFT - 8, TOP + ROW * row + 12, stage, "end") for row, stage in enumerate(stages)]
    shapes += [_label(LEFT - 8, TOP - 8, "layer", "end"), *_column_labels(columns, width, TOP - 8)]
    for tap in findings.taps:
        x, y = LEFT + width * columns.index(column_of(tap)), TOP + ROW * stages.index(tap.stage)
        colour = LEGEND.get(tap.verdict) or SHARE_COLOURS[bisect.bisect(SHARE_STEPS, tap.tolerance_used)]
        numbers = "\n".join(
            f"{name}: {cell}" for name, cell in zip(text.COLUMNS, text.tap_row(tap), strict=True)
        )
        shapes.append(_cell(x, y, width, ROW, colour, numbers))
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
    errors, bands = (
        [tap.accumulated_error or 0 for tap in taps],
        [tap.accumulated_rounding or 0 for tap in taps],
    )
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
    dashed = 'fill="none" stroke="#1a7f4b" stroke-dasharray="5 4"'
    shapes.append(f'<polyline points="{" ".join(points(bands))}" {dashed}/>')
    shapes.append(
        f'<polyline points="{" ".join(points(errors))}" fill="none" stroke="{LINE}" stroke-width="2"/>'
    )
    faulty_layers, bottom = {tap.layer for tap in findings.faults}, TOP + height + 18
    for index, (tap, error, band) in enumerate(zip(taps, errors, bands, strict=True)):
        x, faulty = (
            LEFT + width * (index + 0.5),
            tap.layer in faulty_layers if by_layer else tap.verdict == "fault",
        )
        radius, colour = (5, FAULT) if faulty else (3, LINE)
        shapes.append(
            f'<circle cx="{x:.1f}" cy="{y_of(error):.1f}" r="{radius}" fill="{colour}">'
            f"<title>{escape(tap.name)}: {error:.1e}, rounding {band:.1e}</title></circle>"
        )
        if not by_layer:
            shapes.append(
                f'<g transform="rotate(-40 {x:.1f} {bottom})">{_label(x, bottom, tap.stage, "end")}</g>'
            )
    if by_layer:
        shapes += [
            _label(LEFT - 8, bottom, "layer", "end"),
            *_column_labels([str(t.layer) for t in taps], width, bottom),
        ]
    return _svg("Accumulated error against depth", bottom + (8 if by_layer else 76), shapes)


def expert_load(findings: Findings) -> str:
    layers = findings.routing
    if not layers:
        return ""
    experts, most = len(layers[0].load), max(1, *(max(layer.load) for layer in layers))
    width, height = min(60, (WIDTH - LEFT) / experts), ROW if len(layers) > 4 else 2 * ROW
    shapes = [_label(LEFT - 8, TOP - 8, "expert", "end")]
    shapes += _column_labels([str(expert) for expert in range(experts)], width, TOP - 8)
    for row, layer in enumerate(layers):
        y = TOP + height * row
        shapes.append(_label(LEFT - 8, y + height / 2 + 4, f"layer {layer.layer}", "end"))
        for expert, (load, wanted) in enumerate(zip(layer.load, layer.reference_load, strict=True)):
            x, colour = LEFT + width * expert, f"hsl(262 45% {97 - 55 * load / most:.0f}%)"
            shapes.append(_cell(x, y, width, height, colour, f"expert {expert}: {load}, reference {wanted}"))
            if load != wanted:
                shapes.append(
                    f'<circle cx="{x + width / 2:.1f}" cy="{y + height / 2}" r="2" pointer-events="none"/>'
                )
    y = TOP + height * len(layers) + 18
    return _svg(
        "Tokens for each expert", y + 6, [*shapes, _label(LEFT, y, f"darkest: {most} tokens", "start")]
    )


def loss_by_layer(loss: Loss) -> str:
    layers = sorted(loss.layers, key=lambda layer: layer.layer)
    errors = [block.of_stream for layer in layers for block in layer.blocks]
    if not (most := max(filter(math.isfinite, errors), default=0)):
        return ""
    height, width = 180, min(60, (WIDTH - LEFT) / len(layers))
    bottom, shapes = TOP + height, []
    for share in (0, 0.5, 1):
        shapes += _grid_line(bottom - share * height, f"{share * most:.1e}" if share else "0")
    for column, layer in enumerate(layers):
        for side, block in enumerate(layer.blocks):
            bar = 1 + height * (block.of_stream / most if block.of_stream <= most else 1)
            x, title = LEFT + width * (column + 0.1 + 0.4 * side), f"layer {layer.layer}, {block.name}"
            shapes.append(
                _cell(
                    x,
                    bottom + 1 - bar,
                    0.4 * width,
                    bar,
                    BLOCKS[block.name],
                    f"{title}: {block.of_stream:.1e}",
                )
            )
    shapes.append(_label(LEFT - 8, bottom + 18, "layer", "end"))
    shapes += _column_labels([str(layer.layer) for layer in layers], width, bottom + 18)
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


def _column_labels(names: list[str], width: float, y: float) -> list[str]:
    every = math.ceil(24 / width)
    return [
        _label(LEFT + width * (i + 0.5), y, name, "middle") for i, name in enumerate(names) if i % every == 0
    ]


def _label(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _cell(x: float, y: float, width: float, height: float, colour: str, title: str) -> str:
    box = f'x="{x:.1f}" y="{y:.1f}" width="{width - 1:.1f}" height="{height - 1:.1f}"'
    return f'<rect {box} fill="{colour}"><title>{escape(title)}</title></rect>'


def _svg(title: str, height: float, shapes: list[str]) -> str:
    return f'<svg role="img" aria-label="{title}" width="{WIDTH}" height="{height}">{"".join(shapes)}</svg>'
