"""Judges the keys that an indexer chose. Selections are [tokens, top_k]: positions in any order, and -1."""

import torch
from torch import Tensor

from ascend_llm.compare.judge.metrics import TINY, rms
from ascend_llm.compare.judge.rounding import TOKEN_MARGIN
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import Taps

INPUTS = ("mla.index_q_rope", "mla.index_k_rope", "mla.index_w")


def places(selected: Tensor, workload: Workload) -> Tensor:
    """Bool [tokens, tokens]: the tokens that each attends to."""
    chosen = torch.zeros(len(workload), len(workload) + 2, dtype=torch.bool)
    chosen.scatter_(1, selected.long().clamp(-1, len(workload)) + 1, True)
    return workload.visible & chosen[:, torch.tensor(workload.positions) + 1]


def gaps(selected: Tensor, known: Taps, rounding: Taps, workload: Workload) -> Tensor:
    """[tokens]: how far the best key that was left out leads the worst that was chosen, in units of what
    rounding can do. Up to 1 is a near-tie."""
    query, keys, weights = (known[stage].float() for stage in INPUTS)
    error, chosen = sum(rms(rounding[stage]) for stage in INPUTS), places(selected, workload)
    wanted = workload.visible.sum(1).clamp(max=selected.shape[1])
    found = torch.zeros(len(selected))
    for token in (wanted < workload.visible.sum(1)).nonzero().flatten().tolist():
        terms = weights[token, :, None] * (query[token] @ keys.T).relu()  # [heads, tokens]
        scores, others = terms.sum(0), workload.visible[token] & ~chosen[token]
        if chosen[token].any() and others.any():
            slack = TOKEN_MARGIN * error * rms(terms.norm(dim=0)) + TINY
            found[token] = (scores[others].max() - scores[chosen[token]].min()).clamp(min=0) / slack
    is_whole = (chosen.sum(1) == wanted) & ((selected >= 0).sum(1) == wanted)
    return found.nan_to_num(torch.inf).masked_fill(~is_whole, torch.inf)
