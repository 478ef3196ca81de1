"""Writes text that came from users, files or models, so that it cannot control the terminal."""

import logging
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def show(text: str) -> None:
    """Model output. A pipe or a file gets it unchanged."""
    encoding = sys.stdout.encoding or "utf-8"
    text = printable(text) if sys.stdout.isatty() else text
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # a command reports its own errors, once
            note(("warning: " if record.levelno == logging.WARNING else "") + record.getMessage())
