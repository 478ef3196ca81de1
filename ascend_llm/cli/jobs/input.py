"""Reads a batch job's rows from text lines, JSON Lines or a JSON array, a little at a time."""

import codecs
import contextlib
import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

from ascend_llm.errors import InvalidInputError, check_choice

FORMATS = ("auto", "text", "jsonl", "json")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
OTHER_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".docx", ".parquet", ".arrow", ".gz", ".zip", ".zst")
CHUNK = 1 << 16
# A value or an error this near the end of what has been read may be only the start of something longer.
MARGIN = 32
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # with what `copy a+b` and `cat` leave between files
_DECODER = json.JSONDecoder(
    strict=False,
    parse_constant=lambda name: None if name == "NaN" else float(name),  # pandas writes NaN for no value
    parse_int=lambda digits: (
        int(digits) if len(digits) < 300 else float(digits)
    ),  # longer ones overflow later
)


@dataclass(frozen=True)
class InputRow:
    line: int
    value: Any  # with an error, the row's text
    error: str | None = None


class JobInput:
    """Can be iterated again and again, though not twice at once."""

    def __init__(self, name: str, file: IO[bytes], input_format: str, encoding: str | None) -> None:
        self.name = name
        head = file.read(4)
        if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not encoding:
            encoding = json.detect_encoding(head)
        try:
            self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except LookupError:
            raise InvalidInputError(f"--encoding must be like utf-8 or gbk, got {encoding!r}.") from None
        self._format = input_format

    def __iter__(self) -> Iterator[InputRow]:
        try:
            self._text.seek(0)
            form = self._form(self._text.read(CHUNK))
            self._text.seek(0)
            if form in ("array", "values"):
                yield from _JsonValues(self._text, self.name).rows(in_array=form == "array")
                return
            for number, line in enumerate(self._text, 1):
                line = line.rstrip(" \t\n\x1a").lstrip("\ufeff")
                if form == "jsonl" and line == "[":
                    raise InvalidInputError(
                        f"{self.name}, line {number}: a JSON array begins here. Remove what comes before it."
                    )
                if not _SPACE.fullmatch(line):
                    yield _checked(number, line, line) if form == "text" else _json_line(number, line)
        except UnicodeError as error:
            raise InvalidInputError(f"Cannot decode {self.name}: {error}. Save it as UTF-8.") from None
        except OSError as error:
            raise InvalidInputError(f"Cannot read {self.name}: {error.strerror}.") from None

    def _form(self, head: str) -> str:
        suffix, chosen = Path(self.name).suffix.lower(), self._format
        head = head[_skip_space(head, 0) :]
        if chosen == "auto":
            if suffix in OTHER_SUFFIXES:
                raise InvalidInputError(
                    f"{self.name}: {suffix} files are not read. Save the prompts as JSON Lines or as text "
                    "lines, or pass --input-format text if each line is one prompt."
                )
            if suffix not in (".json", *JSON_LINES_SUFFIXES) and not re.match(
                r'\{\s*"|\[\s*(\[\s*)?[{"]', head
            ):
                return "text"
        if chosen == "text":
            return "text"
        if re.match(r'\[\s*\{\s*"(role|content)"', head):  # the list is a conversation, not the file's rows
            return "jsonl" if _json_line(1, head.partition("\n")[0]).error is None else "values"
        if head.startswith("["):
            return "array"
        return "values" if re.match(r"\{[ \t]*\n", head) else "jsonl"  # the first as jq prints objects


@contextlib.contextmanager
def open_input(name: str, input_format: str, encoding: str | None) -> Iterator[JobInput]:
    """`-` is standard input. A pipe is copied to a temporary file, since the rows are counted first."""
    check_choice("--input-format", input_format, FORMATS)
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            if name == "-" or not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
        except OSError as error:
            raise InvalidInputError(f"Cannot read {name}: {error.strerror}. Check --input.") from None
        yield JobInput("stdin" if name == "-" else name, file, input_format, encoding)


def _skip_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start


def _checked(line: int, source: str, value: Any) -> InputRow:
    if _UNDECODED.search(source):
        return InputRow(line, source, "This is not UTF-8 text. Pass its encoding, such as --encoding gbk.")
    return InputRow(line, value)


def _json_line(number: int, line: str) -> InputRow:
    try:
        return _checked(number, line, _DECODER.decode(line.removesuffix(",")))
    except (ValueError, RecursionError) as error:
        where = (
            f"{error.msg.removesuffix(' at')} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return InputRow(number, line, f"This is not valid JSON: {where}. Put one whole object on each line.")


class _JsonValues:
    """Values that may span lines. A syntax error hides where the next begins, so it refuses the file."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    def rows(self, *, in_array: bool) -> Iterator[InputRow]:
        if in_array:
            self._take("[")
        while self._peek() != ("]" if in_array else ""):
            yield self._value()
            if not self._take(",") and in_array and self._peek() != "]":
                raise self._error("Expecting ',' or ']'")
        self._take("]")
        if self._peek():
            raise self._error("There is more after the array")

    def _value(self) -> InputRow:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - MARGIN
                if cut and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self._error(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error)) from None
            if end <= len(self._text) - MARGIN or not self._read_more():
                row = _checked(self._line, self._text[self._at : end], value)
                self._move_to(end)
                return row

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._move_to(_skip_space(self._text, self._at))
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, reason: str) -> InvalidInputError:
        return InvalidInputError(
            f"{self._name}, line {self._line}: this is not valid JSON ({reason}). Fix it, or pass "
            "--input-format text if each line is one prompt."
        )
