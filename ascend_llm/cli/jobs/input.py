"""Reads a batch job's rows from text lines, JSON Lines or a JSON array, a little at a time."""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ascend_llm.cli.jobs.scanner import CHUNK, MAX_ROW_SIZE, SPACE, Scanner
from ascend_llm.errors import InvalidInputError, check_choice

FORMATS = ("auto", "text", "jsonl", "json")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OTHER_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".docx", ".parquet", ".arrow", ".gz", ".zip", ".zst")
PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids")
OPENAI_KEYS = ("custom_id", "body")  # of a row in OpenAI's batch files, which also has a url
MAX_DEPTH = 500  # near Python's recursion limit, a row could be read in one place and fail in another
TOO_LONG = f"This row has more than {MAX_ROW_SIZE:,} characters. Shorten it, or split it into several."
_START_OF_JSON = re.compile(r'\{\s*"|\[\s*(\[\s*)?[{"]')  # and not of a text such as "[INST] Hi"
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_DECODER = json.JSONDecoder(
    strict=False,
    # pandas writes NaN for no value.
    parse_constant=lambda name: None if name == "NaN" else float(name),
    # Longer integers would overflow later.
    parse_int=lambda digits: int(digits) if len(digits) < 300 else float(digits),
)


@dataclass(frozen=True)
class InputRow:
    line: int
    size: int  # characters held
    value: Any  # with an error, the row's text unless it is too long
    error: str | None = None


class JobInput:
    """Can be iterated again and again, though not twice at once. A file with a `path` must not change."""

    def __init__(
        self, name: str, file: IO[bytes], input_format: str, encoding: str | None, path: str | None = None
    ) -> None:
        self.name, self._format, self._path = name, input_format, path
        self._file = file
        self._first_version = self._version()
        try:
            self._text = io.TextIOWrapper(
                file, encoding or json.detect_encoding(file.read(4)), errors="surrogateescape"
            )
        except LookupError:
            raise InvalidInputError(f"--encoding must be like utf-8 or gbk, got {encoding!r}.") from None

    def __iter__(self) -> Iterator[InputRow]:
        try:
            for row in self._rows():
                self.check_unchanged()
                yield row
        except (UnicodeError, OSError, InvalidInputError) as error:
            self.check_unchanged()  # a change explains any of these
            if isinstance(error, UnicodeError):
                raise InvalidInputError(f"Cannot decode {self.name}: {error}. Save it as UTF-8.") from None
            if isinstance(error, OSError):
                raise InvalidInputError(f"Cannot read {self.name}: {error.strerror}.") from None
            raise
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if self._version() != self._first_version:
            raise InvalidInputError(
                f"{self.name} changed while the job ran. The results so far are kept. When the file is as "
                "you want it, run the command again: it goes on if their rows are still the same."
            )

    def _version(self) -> tuple[int, int] | None:
        if self._path is None:
            return None
        try:
            status = os.stat(self._path)
        except OSError:  # a file that was moved or removed can still be read
            status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _rows(self) -> Iterator[InputRow]:
        form = self._form()
        scanner = Scanner(self._text)
        if form == "array":
            yield from self._array(scanner)
            if scanner.skip_space():
                raise self._syntax_error(scanner.line, "There is more after the array")
        elif form == "values":
            while scanner.skip_space():
                yield self._value(scanner)
                scanner.skip_mark(",")
        else:
            yield from self._lines(scanner, as_json=form == "jsonl")

    def _form(self) -> str:
        """One of text, jsonl, array and values, which follow one another and may span lines."""
        self._text.seek(0)
        head = SPACE.sub("", self._text.read(CHUNK), count=1)
        suffix = Path(self.name).suffix.lower()
        if self._format == "auto" and suffix in OTHER_SUFFIXES:
            raise InvalidInputError(
                f"{self.name}: {suffix} files are not read. Save the prompts as JSON Lines or as text "
                "lines, or pass --input-format text if each line is one prompt."
            )
        looks_like_json = suffix in JSON_SUFFIXES or _START_OF_JSON.match(head)
        if self._format == "text" or (self._format == "auto" and not looks_like_json):
            return "text"
        if head.startswith("["):
            return self._form_of_list()
        return "values" if re.match(r"\{[ \t]*\n", head) else "jsonl"  # the first is how jq prints objects

    def _form_of_list(self) -> str:
        """The opening list is one conversation if it begins with a message and holds no row with a prompt."""
        scanner = Scanner(self._text)
        scanner.skip_space()
        first_line, has_message = scanner.line, False
        for row in self._array(scanner):
            fields = row.value if isinstance(row.value, dict) else {}
            has_message = has_message or "role" in fields
            has_prompt = any(fields.get(key) is not None for key in (*PROMPT_KEYS, *OPENAI_KEYS))
            if has_prompt or not (has_message or row.error):
                return "array"
        if scanner.line == first_line and scanner.skip_space() and scanner.line > first_line:
            return "jsonl"
        return "values" if has_message else "array"

    def _lines(self, scanner: Scanner, *, as_json: bool) -> Iterator[InputRow]:
        while scanner.peek():
            number, line = scanner.line, scanner.read_line()
            if line is None:
                yield InputRow(number, 0, None, TOO_LONG)
                continue
            line = line.rstrip(" \t\x1a").lstrip("\ufeff")
            if as_json and line == "[":
                raise InvalidInputError(
                    f"{self.name}, line {number}: a JSON array begins here. Remove what comes before it."
                )
            if not SPACE.fullmatch(line):
                yield _json_line(number, line) if as_json else _row(number, line, line)

    def _array(self, scanner: Scanner) -> Iterator[InputRow]:
        scanner.skip_mark("[")
        while not scanner.skip_mark("]"):
            yield self._value(scanner)
            if not scanner.skip_mark(",") and scanner.peek() != "]":
                raise self._syntax_error(scanner.line, "Expecting ',' or ']'")

    def _value(self, scanner: Scanner) -> InputRow:
        """A syntax error hides where the next value begins, so it refuses the file."""
        line = scanner.line
        try:
            text = scanner.read_value()
            if text is None:
                return InputRow(line, 0, None, TOO_LONG)
            return _row(line, text, _DECODER.decode(text))
        except EOFError:
            raise self._syntax_error(line, "A quote or bracket of this row is never closed") from None
        except json.JSONDecodeError as error:
            raise self._syntax_error(line + error.lineno - 1, error.msg.removesuffix(" at")) from None
        except RecursionError:
            raise self._syntax_error(line, "It is nested too deeply") from None

    def _syntax_error(self, line: int, reason: str) -> InvalidInputError:
        return InvalidInputError(
            f"{self.name}, line {line}: this is not valid JSON ({reason}). Fix it, or pass "
            "--input-format text if each line is one prompt."
        )


@contextlib.contextmanager
def open_input(name: str, input_format: str, encoding: str | None) -> Iterator[JobInput]:
    """`-` is standard input. A pipe is copied to a temporary file, since the rows are counted first."""
    check_choice("--input-format", input_format, FORMATS)
    with contextlib.ExitStack() as stack:
        path: str | None = name
        try:
            file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            if name == "-" or not file.seekable():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                file, path = copy, None
        except OSError as error:
            raise InvalidInputError(f"Cannot read {name}: {error.strerror}. Check --input.") from None
        yield JobInput("stdin" if name == "-" else name, file, input_format, encoding, path)


def _row(line: int, text: str, value: Any) -> InputRow:
    if _UNDECODED.search(text):
        error = "This is not UTF-8 text. Pass its encoding, such as --encoding gbk."
        return InputRow(line, len(text), text, error)
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        return InputRow(line, len(text), text, f"This row is nested more than {MAX_DEPTH} deep. Flatten it.")
    return InputRow(line, len(text), value)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        contents = (item.values() if isinstance(item, dict) else item for item in level)
        level = [inner for items in contents for inner in items if isinstance(inner, dict | list)]
    return bool(level)


def _json_line(number: int, line: str) -> InputRow:
    try:
        return _row(number, line, _DECODER.decode(line.removesuffix(",")))
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except RecursionError:
        reason = "it is nested too deeply"
    message = f"This is not valid JSON: {reason}. Put one whole object on each line."
    return InputRow(number, len(line), line, message)
