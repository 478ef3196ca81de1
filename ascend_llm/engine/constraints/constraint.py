"""Works out which tokens a completion may draw next, after its own text and after each node of a draft."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ascend_llm.backends.sampling import mask_words
from ascend_llm.lookahead.tree import ROOT, DraftTree

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.int32]  # as in `Masks`
# That the model takes the token with which the forced text ends, and not a longer one that begins so.
CHANCE_OF_PLAIN_ENDING = 0.8


def mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    flags = np.zeros(32 * mask_words(vocab_size), np.bool_)
    flags[list(tokens)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


@cache
def _all(vocab_size: int) -> Mask:
    return mask_of(range(vocab_size), vocab_size)


def _allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


@dataclass(frozen=True)
class Rules:
    """One request's, which its completions share."""

    vocab_size: int
    end_tokens: frozenset[int]
    min_tokens: int
    allowed_tokens: Sequence[int] | None
    bad_words: Sequence[Sequence[int]]
    grammar: "tuple[LLMatcher, LLTokenizer] | None"

    @cached_property
    def base(self) -> Mask:
        """What is allowed wherever it stands."""
        allowed = (
            mask_of(self.allowed_tokens, self.vocab_size) if self.allowed_tokens else _all(self.vocab_size)
        )
        return allowed & ~mask_of(self.banned_after.get((), ()), self.vocab_size)

    @cached_property
    def ends(self) -> Mask:
        return mask_of((token for token in self.end_tokens if token < self.vocab_size), self.vocab_size)

    @cached_property
    def banned_after(self) -> dict[tuple[int, ...], list[int]]:
        banned = defaultdict(list)
        for *start, last in self.bad_words:
            banned[tuple(start)].append(last)
        return dict(banned)

    @cached_property
    def longest_start(self) -> int:
        return max(map(len, self.banned_after), default=0)


class Constraint:
    """It follows the completion's own list of tokens, so neither drafts nor preemption concern it."""

    def __init__(self, rules: Rules, text: list[int]) -> None:
        self._rules, self._text = rules, text
        self._prompt_length = self._consumed = len(text)
        self._own_matcher: LLMatcher | None = None
        self._met_dead_end = False

    def masks(self, tree: DraftTree) -> list[Mask | None]:
        """For each node. None for one that its parent's mask keeps from being accepted."""
        matcher, paths, depth = self._matcher(), tree.paths(), 0
        masks: list[Mask | None] = [None] * len(tree)
        masks[ROOT] = self._mask_after((), matcher)
        for node in tree.depth_first_order()[1:]:
            token, before = tree.tokens[node], masks[tree.parents[node]]
            if before is None or not _allows(before, token) or token in self._rules.end_tokens:
                continue
            if matcher:
                matcher.rollback(depth + 1 - tree.offsets[node])
                matcher.consume_token(token)
            depth, masks[node] = tree.offsets[node], self._mask_after(paths[node], matcher)
        if matcher:
            matcher.rollback(depth)
        return masks

    def objection_to(self, token: int) -> str | None:
        """If a mask allows nothing, the sampler still draws something. That must not become output."""
        if not self._met_dead_end:
            return None
        matcher = self._matcher()
        if matcher and matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            return f"The schema or grammar could not be enforced further ({cause}). Simplify it."
        if _allows(self._mask_after((), matcher), token):
            return None
        return (
            "No token is allowed here. Check that the grammar, allowed_token_ids and bad_words fit together."
        )

    def forced_tokens(self, limit: int) -> tuple[list[int], list[float]]:
        """The tokens that the grammar leaves little or no choice about, each with its chance."""
        matcher, chain, chances, chance = self._matcher(), list[int](), list[float](), 1.0
        if matcher is None or self._rules.grammar is None:
            return [], []
        while len(chain) < limit:
            tokens = matcher.compute_ff_tokens()
            if not tokens:
                tokens = self._rules.grammar[1].tokenize_bytes(matcher.compute_ff_bytes())[:1]
                chance *= CHANCE_OF_PLAIN_ENDING
            if not tokens or not (count := matcher.try_consume_tokens(tokens[: limit - len(chain)])):
                break
            chain += tokens[:count]
            chances += [chance] * count
        matcher.rollback(len(chain))
        return chain, chances

    def count_possible(self, chain: list[int]) -> int:
        """How many of these next tokens the grammar allows."""
        matcher = self._matcher()
        return matcher.validate_tokens(chain) if matcher and chain else len(chain)

    def _matcher(self) -> "LLMatcher | None":
        """At the end of the text. A waiting completion has no copy yet, and so takes no memory."""
        if self._rules.grammar is None:
            return None
        self._own_matcher = self._own_matcher or self._rules.grammar[0].deep_copy()
        if self._consumed < len(self._text):
            self._own_matcher.consume_tokens(self._text[self._consumed :])
            self._consumed = len(self._text)
        return self._own_matcher

    def _mask_after(self, draft: Sequence[int], matcher: "LLMatcher | None") -> Mask:
        """The matcher has taken that draft."""
        rules, mask = self._rules, self._rules.base
        if matcher:
            mask = mask & np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(mask)]
        if rules.longest_start:
            recent = (*self._text[max(self._prompt_length, len(self._text) - rules.longest_start) :], *draft)
            starts = (recent[-length:] for length in range(1, min(len(recent), rules.longest_start) + 1))
            if banned := [token for start in starts for token in rules.banned_after.get(start, ())]:
                mask = mask & ~mask_of(banned, rules.vocab_size)
        if len(self._text) - self._prompt_length + len(draft) < rules.min_tokens:
            going_on = mask & ~rules.ends
            mask = going_on if going_on.any() else mask  # a grammar that is complete ends the answer
        self._met_dead_end |= not mask.any() or bool(matcher and matcher.is_error())
        return mask
