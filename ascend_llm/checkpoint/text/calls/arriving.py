"""Reads text that arrives in pieces. A reader is a generator, which yields whenever it needs more."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    """The sink for text that is only passed over."""


class ArrivingText:
    """No method returns before later pieces could change its result, so how the text is cut never matters."""

    def __init__(self) -> None:
        self.text, self.at, self.is_whole = "", 0, False

    @property
    def is_over(self) -> bool:
        return self.is_whole and self._after_space() == len(self.text)

    def take(self, *words: str, after_space: bool = True) -> Reader[str | None]:
        """Passes the one of `words` that comes next, and returns it."""
        while True:
            start = self._after_space() if after_space else self.at
            for word in words:
                if self.text.startswith(word, start):
                    self.at = start + len(word)
                    return word
            if self.is_whole or not (start == len(self.text) or self._may_begin(words, start)):
                return None
            yield

    def take_all(self, *choices: tuple[str, ...] | str) -> Reader[bool]:
        for words in choices:
            if (yield from self.take(*((words,) if isinstance(words, str) else words))) is None:
                return False
        return True

    def until(self, words: tuple[str, ...], sink: Sink) -> Reader[str | None]:
        """Gives `sink` the text up to the first of `words`, passes that and returns it. None at the end."""
        while True:
            found = _any_of(words).search(self.text, self.at) if words else None
            end = found.start() if found else len(self.text)
            if not found and not self.is_whole:
                ending = range(max(self.at, end - max(map(len, words), default=0)), end)
                end = next((start for start in ending if self._may_begin(words, start)), end)
            if end > self.at:
                sink(self.text[self.at : end])
            self.at = found.end() if found else end
            if found or self.is_whole:
                return found[0] if found else None
            yield

    def rest_of_string(self, sink: Sink) -> Reader[bool]:
        """Of JSON, after the opening quote. Returns whether it was closed."""
        while mark := (yield from self.until(('"', '\\"', "\\\\"), sink)):
            sink(mark)
            if mark == '"':
                return True
        return False

    def rest_of_object(self, sink: Sink, stops: tuple[str, ...]) -> Reader[bool]:
        """Of JSON, after the opening bracket. Gives up before any of `stops` that is outside a string."""
        depth = 1
        while depth:
            mark = yield from self.until(('"', "{", "}", "[", "]", *stops), sink)
            if mark is None or mark in stops:
                self.at -= len(mark or "")
                return False
            sink(mark)
            if mark == '"':
                yield from self.rest_of_string(sink)
            else:
                depth += 1 if mark in "{[" else -1
        return True

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.at)
        return space.end() if space else self.at

    def _may_begin(self, words: tuple[str, ...], start: int) -> bool:
        left = len(self.text) - start
        return any(len(word) > left and word.startswith(self.text[start:]) for word in words)


@functools.cache
def _any_of(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, words)))
