"""What a run did and what it cost, as JSON and as text."""

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

from rich import filesize

from ascend_llm.checkpoint.formats.modelslim import DYNAMIC, FLOAT
from ascend_llm.quantize.quality import Quality

REPORT_FILE = "quantization_report.json"
FORMAT, VERSION = "ascend-llm-quantization", 1


@dataclass(frozen=True)
class GroupReport:
    name: str
    type: str
    smoothing: float  # the strength that did best
    error: float  # the root mean square that plain rounding adds, as a share of the residual stream


@dataclass(frozen=True)
class Report:
    model: str
    recipe: dict[str, Any]
    float_bytes: int
    bytes: int
    quality: Quality
    groups: list[GroupReport]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        quality, kept = self.quality, self.recipe["kept_float"]
        sizes = [filesize.decimal(size, precision=2) for size in (self.float_bytes, self.bytes)]
        change = f"{quality.perplexity_change:+.2%}, standard error {quality.perplexity_change_error:.2%}"
        count = f"{len(kept)} of {len(self.groups)} groups"
        int8 = [group for group in self.groups if group.type == DYNAMIC]
        int4 = [group for group in self.groups if group.type not in (DYNAMIC, FLOAT)]
        rounded = int4 or int8
        worst = sorted(rounded, key=lambda group: -group.error)[:3]
        rows = {
            "Weights": f"{sizes[0]} -> {sizes[1]} ({self.bytes / self.float_bytes:.1%})",
            "Kept in float": f"{count}: {', '.join(kept)}" if kept else count,
            **({"Kept in int8": f"{len(int8)} of {len(self.groups)} groups"} if int4 else {}),
            "Largest errors": ", ".join(f"{group.name} {group.error:.1%}" for group in worst) or "none",
            "Held-out text": f"{quality.tokens:,} tokens",
            "Perplexity": f"{quality.float_perplexity:.3f} -> {quality.perplexity:.3f} ({change})",
            "KL divergence": f"{quality.kl_divergence:.5f}",
            "Top-1 agreement": f"{quality.top1_agreement:.1%}",
        }
        return "\n".join(
            textwrap.fill(value, 100, initial_indent=f"{title:17}", subsequent_indent=" " * 17)
            for title, value in rows.items()
        )
