"""The result of a comparison."""

import dataclasses
import json
from typing import Any

from ascend_llm.compare.report import page, plain
from ascend_llm.compare.report.results import Findings

FORMAT, VERSION = "ascend-llm-comparison", 1


class Report:
    """True if the comparison passed. `str(report)` is the table that the command prints."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def passed(self) -> bool:
        return self._findings.passed

    @property
    def first_divergence(self) -> str | None:
        """The first faulty tap, such as "layers.7.moe.gate_up", or condition, such as "decode"."""
        fault = self._findings.first_fault
        return fault.name if fault else None

    @property
    def cause(self) -> str | None:
        """Of the first divergence, if a known mistake explains it."""
        fault = self._findings.first_fault
        return fault.cause if fault else None

    @property
    def ranks(self) -> list[int]:
        """Those that differ at the first divergence. Empty on one rank, or if no rank's own work is wrong."""
        return next((tap.ranks for tap in self._findings.faults), [])

    def assert_passed(self) -> None:
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON values: a number that is not finite is None."""
        verdict = {key: getattr(self, key) for key in ("passed", "first_divergence", "cause", "ranks")}
        report = {"format": FORMAT, "version": VERSION, **verdict, **dataclasses.asdict(self._findings)}
        return dict(json.loads(json.dumps(report), parse_constant=lambda _: None))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def to_text(self, *, every_tap: bool = False) -> str:
        """With `every_tap`, a row for each tap instead of each stage's worst, and nothing else left out."""
        return plain.render(self._findings, every_tap)

    def to_html(self) -> str:
        """One page that needs no other file, script or network."""
        return page.render(self._findings)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Report {plain.verdict(self._findings)}>"
