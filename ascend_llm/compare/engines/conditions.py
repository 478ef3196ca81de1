"""Puts an engine's wrong logprobs under the condition that explains them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ascend_llm.compare.engines import sampling
from ascend_llm.compare.engines.limits import LEAST_GROUP, Error, Limits, Onset, root_mean_square
from ascend_llm.compare.engines.probes import (
    ALONE,
    BATCH,
    REPEATED,
    RUN_TO_RUN,
    SAMPLER,
    TEMPLATE,
    TOKENIZER,
    Exchange,
)
from ascend_llm.compare.engines.scoring import Row
from ascend_llm.compare.engines.subject import Subject
from ascend_llm.compare.judge.metrics import LogitAgreement
from ascend_llm.compare.judge.rounding import OVERALL_MARGIN
from ascend_llm.compare.report.results import ConditionResult, Findings, Sensitivity

PREFILL, DECODE = "prefill", "decode"
MEANINGS = {
    RUN_TO_RUN: "The same request gets other logprobs each time. Suspect a race, or unset memory.",
    PREFILL: "Prompts are read wrongly, even in a first request that runs alone.",
    DECODE: "The steps after a prompt are wrong, although it is not. Suspect the KV cache or graph replay.",
    BATCH: "Requests are right alone, but not beside others. Suspect padding, masks or page tables.",
    REPEATED: "Only requests that begin like an earlier one are wrong. Suspect the prefix cache.",
    TOKENIZER: "Token ids get the right answer, but their text does not. The engine splits it differently.",
    TEMPLATE: "The engine formats a conversation differently from the checkpoint's template.",
}
EVERYWHERE = "Suspect its weights, its config or an operator. If it is quantised, add --quantized."
MOST_LOSS = 1.5  # in logprobs, as a root mean square. No usable quantisation is further off
EARLY = 64  # positions, in which a quantised engine's own noise is measured


class ConditionJudge:
    def __init__(
        self, findings: Findings, subject: Subject, rows: list[Row], spell: Callable[[int], str]
    ) -> None:
        self._findings, self._subject, self._rows, self._spell = findings, subject, rows, spell
        self.limits = Limits(rows)
        self._explained: list[Callable[[Row], bool]] = []  # by the faults that have been found

    def judge(self, exchanges: Sequence[Exchange], *, allows_loss: bool) -> None:
        """In an order in which each condition builds on those before it."""
        alone, findings = self._errors(ALONE), self._findings
        prefill = [error for error in alone if not error.row.is_decode]
        decode = [error for error in alone if error.row.is_decode]
        findings.phases = {PREFILL: sum(not row.is_decode for row in self._rows)}
        findings.phases[DECODE] = len(self._rows) - findings.phases[PREFILL]
        findings.logits = _agreement([error.row for error in alone]) if alone else None
        if allows_loss and findings.logits:
            self._allow_for_loss(findings.logits, prefill, decode, self._errors(BATCH))
        misread = {name: _misreading(exchanges, name, self._spell) for name in (TOKENIZER, TEMPLATE)}
        # If every prompt is misread, that comes first: nothing else can be right.
        early = {name for name, found in misread.items() if found and found[0].traffic != name}
        for name in sorted(early):
            self._judge_text(name, misread[name])
            self._explained.append(lambda row: row.exchange.reply.prompt is None)
        self._judge(RUN_TO_RUN, self._between_runs())
        self._judge(PREFILL, prefill + self._more_prefill(prefill))
        self._judge(DECODE, decode)
        self._judge(BATCH, self._errors(BATCH))
        self._judge(REPEATED, self._errors(REPEATED))
        self._judge_sampler()
        for name in (TOKENIZER, TEMPLATE) if self._subject.tokenizes else ():
            if name not in early:
                self._judge_text(name, misread[name])
        findings.sensitivity = Sensitivity(OVERALL_MARGIN * self.limits.rounding(), self.limits.for_one())

    def _errors(self, traffic: str) -> list[Error]:
        return [Error(row, row.error()) for row in self._rows if row.exchange.traffic == traffic]

    def _allow_for_loss(self, loss: LogitAgreement, *groups: list[Error]) -> None:
        """The limits follow the engine's best condition, so a fault in any other is still found."""
        early = [[error for error in group if error.row.position < EARLY] for group in groups]
        noises = [
            root_mean_square(map(self.limits.ratio, own)) for own in early if len(own) >= 2 * LEAST_GROUP
        ]
        if noises and min(noises) * self.limits.rounding() <= MOST_LOSS:
            self.limits.widening = max(1, min(noises))
            self._findings.notes.append(
                f"The engine is quantised, and loses {loss.mean_kl:.2g} nats of KL divergence over the "
                f"reported tokens. The limits are {self.limits.widening:.1f} times as wide for that, so they "
                "cannot show a small fault that is in every condition."
            )

    def _between_runs(self) -> list[Error]:
        """Against the second run, because the first may have filled a prefix cache."""
        rows = [row for row in self._rows if row.exchange.traffic == RUN_TO_RUN]
        runs = list({id(row.exchange): row.exchange for row in rows}.values())[1:]
        standard = {row.index: row for row in rows if runs and row.exchange is runs[0]}
        errors = []
        for row in (row for row in rows if any(row.exchange is run for run in runs[1:])):
            other = standard.get(row.index)
            same_text = row.exchange.reply.tokens[: row.index] == runs[0].reply.tokens[: row.index]
            if other and same_text:
                has_shared = row.reported.keys() & other.reported.keys()
                size = row.error(other.reported) if has_shared else max(row.error(), other.error())
                # Both runs have their rounding. NaN in both is the same result.
                errors.append(Error(row, 0 if row.error() == other.error() else size / math.sqrt(2)))
        return errors

    def _more_prefill(self, prefill: list[Error]) -> list[Error]:
        """Without prompt logprobs there are few rows. If the longest is off, its prefixes say from where."""
        if not prefill or any(error.row.index < 0 for error in prefill):
            return []
        longest = max(prefill, key=lambda error: error.row.position)
        is_off = self.limits.ratio(longest) > OVERALL_MARGIN
        return [error for error in self._errors(REPEATED) if is_off and not error.row.is_decode]

    def _judge(self, name: str, errors: list[Error]) -> None:
        result, limits = ConditionResult(name, cause="The engine returned no such tokens."), self.limits
        self._findings.conditions.append(result)
        if not errors:
            return
        result.tokens, result.tolerance_used, result.cause = len(errors), limits.used(errors), None
        result.error = root_mean_square(error.size for error in errors)
        result.rounding = root_mean_square(limits.rounding(error.row) for error in errors)
        own = [error for error in errors if not any(explains(error.row) for explains in self._explained)]
        result.verdict = (
            "ok" if result.tolerance_used <= 1 else "inherited" if limits.used(own) <= 1 else "fault"
        )
        if result.verdict != "fault":
            return
        onset = limits.onset(own) if name in (PREFILL, DECODE) else None
        start = onset.last_right + 1 if onset else 0
        result.from_position = onset.first_wrong if onset else None
        where = _describe(onset) if onset else EVERYWHERE if name == PREFILL else ""
        result.cause = f"{MEANINGS[name]} {where}".strip()
        if name in (RUN_TO_RUN, PREFILL, DECODE):
            self._explained.append(lambda row: row.position >= start and (name != DECODE or row.is_decode))
        wrong = [error for error in own if error.row.position >= start]
        clear = [error for error in wrong if error.size > limits.for_one(error.row)]
        shown = min(clear, key=lambda each: each.row.position) if clear else max(wrong, key=limits.ratio)
        self._reproduce(shown.row, self._wrong_logprob(shown.row))

    def _judge_sampler(self) -> None:
        greedy = [row for row in self._rows if row.index >= 0 and row.exchange.traffic in (ALONE, BATCH)]
        drawn = [row for row in self._rows if row.exchange.traffic == SAMPLER]
        result = ConditionResult(SAMPLER, "ok", len(greedy) + len(drawn))
        self._findings.conditions.append(result)
        checks = sampling.checks(greedy, drawn, self.limits, self._spell)
        result.tolerance_used = max((check.used for check in checks), default=0)
        failed = [check for check in checks if check.used > 1]
        own = [check for check in failed if not (check.needs_right_logits and self._findings.first_fault)]
        if own:
            result.verdict, result.cause = "fault", own[0].finding
            self._reproduce(own[0].row, own[0].finding)
        elif failed:
            result.verdict = "inherited"
        elif not checks:
            result.verdict, result.cause = "skipped", "The engine returned no such tokens."

    def _judge_text(self, name: str, misreading: tuple[Exchange, str] | None) -> None:
        if misreading is None:
            self._judge(name, self._errors(name))
            if (result := self._findings.conditions[-1]).verdict == "skipped":
                result.cause = f"The server or the checkpoint lacks a {name}, or the route for it."
            return
        exchange, cause = misreading
        self._findings.conditions.append(ConditionResult(name, "fault", 0, math.inf, cause=cause))
        if self._findings.reproduction is None:
            self._findings.reproduction = f"{self._subject.reproduce(exchange.rounds[-1:])}\n# {cause}"

    def _wrong_logprob(self, row: Row) -> str:
        token = max(row.reported, key=lambda each: abs(row.reported[each] - row.expected[each]))
        return (
            f"Token {token}, {self._spell(token)}, has the logprob {row.reported[token]:.3f}. In float32 "
            f"it has {row.expected[token]:.3f}, and rounding explains about {self.limits.rounding(row):.2g}."
        )

    def _reproduce(self, row: Row, finding: str) -> None:
        """Of the first fault only. A request that runs alone is cut down to that row."""
        if self._findings.reproduction is not None:
            return
        exchange, index = row.exchange, max(row.index, 0)
        rounds, place = exchange.rounds, f"new token {index + 1}"
        if exchange.traffic == ALONE:
            request = replace(rounds[0][0], max_tokens=index + 1, scores_prompt=False)
            rounds = [
                [replace(request, prompt=request.prompt[: row.position + 1]) if row.index < 0 else request]
            ]
        elif exchange.traffic == BATCH:
            place += f" of request {exchange.number + 1}"
        elif len(rounds) > 1:
            place += " of the last request"
        self._findings.reproduction = f"{self._subject.reproduce(rounds)}\n# Look at {place}. {finding}"


def _describe(onset: Onset) -> str:
    words = f"It is right up to position {onset.last_right}, and wrong from {onset.first_wrong} on."
    nearby = range(max(onset.last_right - 1, 1), onset.first_wrong + 2)  # an error may take a token to show
    edge = max(nearby, key=lambda position: position & -position)
    return words if edge % 16 else f"{words} Look for a page, a chunk or a window that ends at {edge} tokens."


def _misreading(
    exchanges: Sequence[Exchange], name: str, spell: Callable[[int], str]
) -> tuple[Exchange, str] | None:
    """The first prompt for which the engine says that it read other tokens than the checkpoint's."""
    for exchange in exchanges:
        reply, ours = exchange.reply, exchange.reply.request.prompt
        if (name == TEMPLATE) != (reply.request.messages is not None):
            continue
        if reply.prompt not in (None, ours) and reply.prompt:
            pairs = enumerate(zip(reply.prompt, ours, strict=False))
            at = next((n for n, (own, other) in pairs if own != other), min(len(reply.prompt), len(ours)))
            theirs, right = (
                " ".join(map(spell, ids[at : at + 6])) or "nothing" for ids in (reply.prompt, ours)
            )
            return (
                exchange,
                f"From token {at} on, the engine reads {theirs}, and the checkpoint's has {right}.",
            )
        if reply.prompt_length not in (None, len(ours)):
            return (
                exchange,
                f"The engine reads {reply.prompt_length} tokens, and the checkpoint's has {len(ours)}.",
            )
    return None


def _agreement(rows: Sequence[Row]) -> LogitAgreement:
    """The KL divergence is weighted by the engine's own chances. The tokens that it left out count as one."""

    def divergence(row: Row) -> float:
        pairs = [
            (math.exp(row.expected[token]), math.exp(min(own, 0))) for token, own in row.reported.items()
        ]
        pairs.append((1 - sum(right for right, _ in pairs), 1 - sum(own for _, own in pairs)))
        return max(0, sum(own * math.log(own / max(right, 1e-9)) for right, own in pairs if own > 1e-6))

    divergences = list(map(divergence, rows))
    ranked = [row for row in rows if len(row.reported) > 1 or row.index >= 0]
    agreed = sum(max(row.reported, key=row.reported.__getitem__) == row.best for row in ranked)
    return LogitAgreement(sum(divergences) / len(rows), max(divergences), agreed / max(len(ranked), 1))
