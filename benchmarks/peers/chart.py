"""Draws the results of the `peers` case. To draw saved ones again:

python -m benchmarks.peers.chart RESULTS.json CHART.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {
    "ascend-llm": "#c7254e",
    "llama.cpp": "#56708a",
    "ik_llama.cpp": "#8fa6bd",
    "transformers": "#b9c2cc",
}
# Text stays text, which keeps the file small, and the salt makes its ids repeatable.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "peers", "font.size": 9, "font.family": "sans-serif"}


def draw(report: dict[str, Any], path: Path) -> None:
    """A panel for each model. The cases' rates differ a hundredfold, so each is scaled to its fastest."""
    models = report["models"]
    rows = max(map(len, models.values()))
    with rc_context(STYLE):
        figure = Figure((1.8 + 3.4 * len(models), 1.1 + 0.62 * rows), layout="constrained", facecolor="white")
        panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
        legend = {}
        for panel, (model, cases) in zip(panels, models.items(), strict=True):
            for row, case in enumerate(cases.values()):
                rates = case["tokens_per_second"]
                fastest = max(rate["median"] for rate in rates.values())
                for place, (side, rate) in enumerate(rates.items()):
                    y = row + 0.81 / len(rates) * (place - (len(rates) - 1) / 2)
                    low, median, high = (rate[key] / fastest for key in ("low", "median", "high"))
                    legend[side] = panel.barh(y, median, 0.72 / len(rates), color=COLOURS[side])
                    panel.hlines(y, low, high, color="#222222", linewidth=0.7)
                    digits = 1 if rate["median"] < 100 else 0
                    label = f"{rate['median']:,.{digits}f}"
                    panel.text(high + 0.015, y, label, va="center_baseline", fontsize=8)
            panel.set_title(Path(model).name, loc="left", fontsize=10, fontweight="bold")
            panel.set_yticks(range(len(cases)), [case["title"] for case in cases.values()])
            panel.set(xticks=[], xlim=(0, panel.dataLim.x1 + 0.18), ylim=(rows - 0.5, -0.5))
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
        figure.supxlabel(
            f"Tokens a second with {report.get('bits', 16)}-bit weights: median and range. "
            f"Rounds: {report['rounds']}.\n"
            f"{report['cpu']}, {report['instruction_set']}, {report['threads']} threads.",
            fontsize=8,
            color="#555555",
        )
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.results.read_text()), arguments.chart)
