"""Cuts a text into lines or JSON values, in memory that does not grow with the text or with one row."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

CHUNK = 1 << 16
MAX_ROW_SIZE = 1 << 24  # characters: room for a prompt of a million tokens, even in JSON escapes
SPACE = re.compile(r"[\s\ufeff\x1a]*")  # with what `copy a+b` and `cat` leave between files
_CHARACTER = re.compile(".?", re.DOTALL)
_REST_OF_LINE = re.compile("[^\n]*")
_SCALAR = re.compile(r"[\w.+-]*")
# A piece of JSON is one character that can open or close something, or a run of other characters.
_PIECE_OF_STRING = re.compile(r'(?:[^"\\]+|\\.)+|.?', re.DOTALL)
_PIECE_OF_STRUCTURE = re.compile(r'[^"\[\]{}]+|.?', re.DOTALL)


class Scanner:
    """Reads from the start of the file. A line or value above MAX_ROW_SIZE is passed over, and gives None."""

    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self._file = file
        self._chunk, self._offset = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character, or "" at the end."""
        if self._offset == len(self._chunk):
            self._chunk, self._offset = self._file.read(CHUNK), 0
        return self._chunk[self._offset : self._offset + 1]

    def skip_space(self) -> str:
        """Returns the character after it, or "" at the end."""
        while self._take(SPACE):
            pass
        return self.peek()

    def skip_mark(self, mark: str) -> bool:
        """Passes over this character if it comes next, spaces aside."""
        return self.skip_space() == mark and bool(self._take(_CHARACTER))

    def read_line(self) -> str | None:
        line = _join(self._run_of(_REST_OF_LINE))
        self._take(_CHARACTER)
        return line

    def read_value(self) -> str | None:
        """Finds the end by quotes and brackets alone. Raises EOFError if one of them stays open."""
        is_enclosed = self.peek() in ('"', "[", "{")
        return _join(self._enclosed_pieces() if is_enclosed else self._run_of(_SCALAR))

    def _enclosed_pieces(self) -> Iterator[str]:
        depth, in_string = 0, False
        while piece := self._take(_PIECE_OF_STRING if in_string else _PIECE_OF_STRUCTURE):
            yield piece
            if piece == '"':
                in_string = not in_string
            elif in_string:
                if piece == "\\":  # the chunk ended inside an escape
                    yield self._take(_CHARACTER)
            elif piece in ("[", "{"):
                depth += 1
            elif piece in ("]", "}"):
                depth -= 1
            if not depth and not in_string:
                return
        raise EOFError

    def _run_of(self, pattern: re.Pattern[str]) -> Iterator[str]:
        while piece := self._take(pattern):
            yield piece

    def _take(self, pattern: re.Pattern[str]) -> str:
        """As much as the pattern matches within the current chunk."""
        self.peek()
        match = pattern.match(self._chunk, self._offset)
        assert match  # every pattern here can match nothing
        self._offset = match.end()
        self.line += match[0].count("\n")
        return match[0]


def _join(pieces: Iterable[str]) -> str | None:
    text, size = io.StringIO(), 0
    for piece in pieces:
        size += len(piece)
        if size <= MAX_ROW_SIZE:
            text.write(piece)
    return text.getvalue() if size <= MAX_ROW_SIZE else None
