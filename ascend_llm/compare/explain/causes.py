"""Names the likely cause of a fault, when a known mistake reproduces it."""

import itertools

import torch
from torch import Tensor

from ascend_llm.compare.explain import mistakes
from ascend_llm.compare.explain.evidence import Evidence
from ascend_llm.compare.judge.metrics import row_errors

# A mistake is named if, on the faulty rows, it leaves less than this share of the error unexplained.
MOST_UNEXPLAINED = 0.4


def likely_cause(evidence: Evidence) -> str | None:
    if cause := _not_finite(evidence):
        return cause
    errors = row_errors(evidence.stage, evidence.expected, evidence.got)

    def unexplained(output: Tensor) -> float:
        remaining = row_errors(evidence.stage, output, evidence.got) / errors
        return float(remaining[evidence.wrong].nan_to_num(1).clamp(max=1).mean())

    if evidence.exact is not None and unexplained(evidence.exact) < MOST_UNEXPLAINED:
        return (
            "Plain float32 on this checkpoint agrees with the backend, not with the reference: the reference "
            "has other weights or another config here, or is itself at fault."
        )
    stored = evidence.stored
    specific = [source(evidence, stored) for source in mistakes.WITH_THE_MODEL] if stored else []
    for candidates in (
        itertools.chain(*specific, mistakes.in_any_stage(evidence)),
        mistakes.in_each_channel(evidence),
    ):
        shares = {cause: unexplained(output) for cause, output in candidates}
        if min(shares.values(), default=1) < MOST_UNEXPLAINED:
            return min(shares, key=shares.__getitem__)
    return None


def _not_finite(evidence: Evidence) -> str | None:
    for side, values in (("reference", evidence.expected), ("output", evidence.got)):
        if values.isfinite().all():
            continue
        first = (~values.isfinite()).nonzero()[0].tolist()
        cause = f"The {side} has {int(values.isnan().sum())} NaN and {int(values.isinf().sum())} Inf, "
        cause += f"the first at {first}."
        largest = max(float(tap.abs().max()) for tap in evidence.known.values())
        if evidence.dtype == torch.float16 and largest > torch.finfo(torch.float16).max:
            cause += f" Values here reach {largest:.3g}, more than float16 holds: use bfloat16."
        return cause
    return None
