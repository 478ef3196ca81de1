"""The sentences and rows of the report's section on quantisation loss."""

from ascend_llm.compare.judge.metrics import LogitAgreement
from ascend_llm.compare.report.results import LayerLoss, Loss

TITLE = "Quantisation loss, which has no part in the verdict"
HINT = "Isolated: fed the float model's stream. Accumulated: fed the quantised model's own."
COLUMNS = ("layer", "isolated", "of its branch", "accumulated", "worst token", "rerouted", "projections")


def facts(loss: Loss) -> list[tuple[str, str]]:
    rows = [("float model", loss.float_model), ("tokens", str(loss.tokens))]
    if loss.logits:
        rows.append(("logits", agreement(loss.logits)))
    if loss.head and (kind := loss.head.projections["head"]) != "float":
        rows.append(("head alone", f"{agreement(loss.head.isolated)}; {kind} int8"))
    return rows + [("note", note) for note in loss.notes]


def agreement(logits: LogitAgreement) -> str:
    return f"KL {logits.mean_kl:.1e} (at most {logits.max_kl:.1e}), top-1 agrees {logits.top1_agreement:.0%}"


def layer_rows(layer: LayerLoss) -> list[tuple[str, ...]]:
    """Its own row, and one for each block."""
    rerouted = "" if layer.rerouted is None else str(layer.rerouted)
    worst = f"{layer.worst_token}: {_error(layer.worst_error)}"
    rows: list[tuple[str, ...]] = [
        (f"layers.{layer.layer}", _error(layer.isolated), "", _error(layer.accumulated), worst, rerouted, "")
    ]
    for block in layer.blocks:
        errors = map(_error, (block.of_stream, block.isolated, block.accumulated))
        rows.append((f"  {block.name.replace('_', '-')}", *errors, "", "", _projections(block.projections)))
    return rows


def _error(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def _projections(kinds: dict[str, str]) -> str:
    words = {"dynamic": "dynamic int8", "static": "static int8", "widened": "mixed, run in float"}
    return "; ".join(
        f"{' '.join(name for name in kinds if kinds[name] == kind)}: {words.get(kind, kind)}"
        for kind in dict.fromkeys(kinds.values())
    )
