"""Guesses that a text goes on as it did the last time that it ended like this."""

from bisect import bisect_right
from collections.abc import Sequence

KEY_LENGTHS = (4, 2, 1)  # longest first
PLACES_PER_KEY = 4
LONGEST_COMPARED = 16
LONGEST_SKIP = 6  # an edit usually replaces a few tokens, and then the copying resumes

# The chance that a match goes on, by its length, before a request has shown its own.
MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
PRIOR_CHANCES = (0.2, 0.33, 0.45, 0.58, 0.72, 0.85, 0.94)
PRIOR_WEIGHT = 6.0
MEMORY = 0.97  # the share of old evidence that survives each new piece
_KINDS = [bisect_right(MATCH_LENGTHS, length) - 1 for length in range(MATCH_LENGTHS[-1] + 1)]


class Lookup:
    """Follows the longest match that it can find in constant time.

    Every new token shows whether the match went on, drafted or not, so learning costs no draft tokens.
    """

    __slots__ = ("_hits", "_indexed", "_length", "_places", "_seen", "_source", "_text", "_tries")

    def __init__(self, text: Sequence[int]) -> None:
        """text: the request's own list, which grows."""
        self._text = text
        self._places: dict[tuple[int, ...], tuple[int, ...]] = {}  # n-gram -> where its newest uses ended
        self._indexed = self._seen = 0
        self._source = self._length = 0  # text[_source] is the guess, after a match of `_length` tokens
        self._hits, self._tries = [0.0] * len(MATCH_LENGTHS), [0.0] * len(MATCH_LENGTHS)

    def draft(self, limit: int, least_chance: float) -> tuple[list[int], list[float]]:
        """Guessed tokens, and for each the chance that it and all before it are right."""
        self._catch_up()
        text, tokens, chances, chance = self._text, list[int](), list[float](), 1.0
        for index in range(limit if self._length else 0):
            kind = _KINDS[min(self._length + index, MATCH_LENGTHS[-1])]
            chance *= (self._hits[kind] + PRIOR_WEIGHT * PRIOR_CHANCES[kind]) / (
                self._tries[kind] + PRIOR_WEIGHT
            )
            if chance < least_chance:
                break
            place = self._source + index  # a match that overlaps the end repeats itself
            tokens.append(text[place] if place < len(text) else tokens[place - len(text)])
            chances.append(chance)
        return tokens, chances

    def _catch_up(self) -> None:
        text = self._text
        for end in range(self._seen + 1 if self._seen else len(text), len(text) + 1):
            went_on = self._length > 0 and text[self._source] == text[end - 1]
            if self._length:
                kind = _KINDS[min(self._length, MATCH_LENGTHS[-1])]
                self._hits[kind] = self._hits[kind] * MEMORY + went_on
                self._tries[kind] = self._tries[kind] * MEMORY + 1
            if went_on:
                self._source, self._length = self._source + 1, self._length + 1
            if not went_on or self._length < LONGEST_COMPARED:
                self._search(end, keep=went_on)
        self._seen = len(text)

    def _search(self, end: int, *, keep: bool) -> None:
        """Finds what best matches text[:end]. On a tie, the match at hand or its resumption wins."""
        text = self._text
        self._index(end - 1)
        candidates: list[int] = []
        if not keep:
            if self._length:
                candidates += range(self._source + 1, min(self._source + 1 + LONGEST_SKIP, end))
            self._length = 0
        for size in KEY_LENGTHS:
            if size <= end and (places := self._places.get(tuple(text[end - size : end]))):
                candidates += places
                break
        for source in candidates:
            length, longest = 0, min(source, LONGEST_COMPARED)
            while length < longest and text[source - 1 - length] == text[end - 1 - length]:
                length += 1
            if length > self._length:
                self._source, self._length = source, length

    def _index(self, last_end: int) -> None:
        text, places = self._text, self._places
        for end in range(self._indexed + 1, last_end + 1):
            for size in KEY_LENGTHS:
                if size <= end:
                    key = tuple(text[end - size : end])
                    places[key] = (end, *places.get(key, ())[: PLACES_PER_KEY - 1])
        self._indexed = last_end
