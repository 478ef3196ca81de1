"""Checks an engine's choice of tokens: greedy, at a temperature, and under top_p."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ascend_llm.compare.engines.limits import Limits
from ascend_llm.compare.engines.probes import TEMPERATURE, TOP_P
from ascend_llm.compare.engines.scoring import Row

TIE = 1e-3  # logprobs this close may be printed in either order
MOST_DEVIATIONS = 5.0  # a sound sampler goes beyond this about once in a million runs
MOST_OUTSIDE = 2  # tokens, which a token that magnifies rounding may explain


class Check(NamedTuple):
    used: float  # above 1 is a fault
    finding: str
    row: Row
    needs_right_logits: bool = True


def checks(
    greedy: Sequence[Row], drawn: Sequence[Row], limits: Limits, spell: Callable[[int], str]
) -> list[Check]:
    tempered = [row for row in drawn if row.exchange.reply.request.top_p == 1]
    cut = [row for row in drawn if row.exchange.reply.request.top_p < 1]
    found = [_greedy(row, limits, spell) for row in greedy]
    found += [_temperature(tempered, limits)] if tempered else []
    return found + ([_top_p(cut, limits)] if cut else [])


def _greedy(row: Row, limits: Limits, spell: Callable[[int], str]) -> Check:
    """By the engine's own logprobs, if it lists more than the chosen one."""
    is_listed = len(row.reported) > 1
    logprobs, slack = (row.reported, TIE) if is_listed else (row.expected, 2 * limits.for_one(row))
    best = max(logprobs, key=logprobs.__getitem__)
    lead = logprobs[best] - logprobs[row.token]
    finding = (
        f"At temperature 0 it chose {spell(row.token)}, although {spell(best)} is likelier by {lead:.2g}. "
        "Suspect the sampler, or a penalty that is on by default."
    )
    return Check(lead / slack if lead > 0 else 0, finding, row, not is_listed)


def _temperature(rows: Sequence[Row], limits: Limits) -> Check:
    """The drawn tokens' logprobs must add up to about what that temperature gives."""
    surprise = sum(row.expected[row.token] - row.mean for row in rows)
    spread = math.sqrt(sum(row.variance + (limits.rounding(row) / TEMPERATURE) ** 2 for row in rows))
    finding = (
        f"At temperature {TEMPERATURE}, its tokens are {'more' if surprise > 0 else 'less'} likely than they "
        f"should be, by {abs(surprise) / spread:.1f} standard deviations."
    )
    return Check(abs(surprise) / spread / MOST_DEVIATIONS, finding, rows[0])


def _top_p(rows: Sequence[Row], limits: Limits) -> Check:
    """Rounding can swap two tokens, so one that is nearly as likely as the likeliest never counts."""

    def is_outside(row: Row) -> bool:
        slack = 4 * limits.rounding(row)
        lead = row.expected[row.best] - row.expected[row.token]
        return lead > slack and row.mass_before > min(TOP_P * math.exp(slack), 0.9)

    outside = list(filter(is_outside, rows))
    finding = f"With top_p {TOP_P}, it drew {len(outside)} of {len(rows)} tokens from outside that share."
    return Check(len(outside) / MOST_OUTSIDE, finding, (outside or rows)[0])
