"""Chooses the groups that stay in float."""

import statistics
from collections.abc import Collection

from ascend_llm.quantize.sensitivity import Finding

# A float group doubles the bytes that each token reads of it. That pays only if it removes this many times
# the error that as many bytes would remove in the median group.
WORTH = 8


def choose_float(findings: list[Finding], budget: float, named: Collection[str]) -> set[str]:
    """`budget` is a share of all the groups' weights. Those that the user `named` are kept beside it."""

    def worth(finding: Finding) -> float:
        return finding.error / finding.weights_read

    least = WORTH * statistics.median(map(worth, findings))
    room, kept = budget * sum(finding.weights for finding in findings), set(named)
    for finding in sorted(findings, key=worth, reverse=True):
        if finding.name not in kept and worth(finding) > least and finding.weights <= room:
            kept.add(finding.name)
            room -= finding.weights
    return kept
