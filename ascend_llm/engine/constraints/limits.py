"""Bounds the work that a user's schema or grammar can cause."""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Callable

import llguidance

from ascend_llm.engine.constraints import trial
from ascend_llm.errors import InvalidInputError

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 100  # of JSON. A schema takes two levels for each of an object's
HARMLESS_CHARACTERS = 4096  # a grammar this short needs no trial
# llguidance's own limits apply beyond these. They hold a mask's work to some tens of milliseconds.
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def check_size(given: object, refusal: Callable[[str], InvalidInputError]) -> None:
    size = 0

    def visit(value: object, depth: int) -> None:
        nonlocal size
        size += 2 + (len(value) if isinstance(value, str) else 0)
        if size > MAX_CHARACTERS:
            raise refusal(f"The schema or grammar is over {MAX_CHARACTERS} characters long. Make it smaller.")
        if depth > MAX_DEPTH:
            raise refusal(f"The schema is nested over {MAX_DEPTH} deep. Flatten it, or use $ref.")
        if isinstance(value, dict | list | tuple):
            for part in (*value.keys(), *value.values()) if isinstance(value, dict) else value:
                visit(part, depth + 1)

    visit(given, 0)
    try:
        json.dumps(given, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise refusal(f"The schema or grammar must be valid JSON and Unicode: {error}.") from None


@functools.lru_cache(128)
def cost_problem(grammar: str) -> str | None:
    """Why it must not be compiled in this process."""
    if len(grammar) <= HARMLESS_CHARACTERS:
        return None
    child = subprocess.run([sys.executable, trial.__file__], input=grammar.encode(), capture_output=True)
    if child.returncode == 0:
        return None
    return f"Its references are nested too deeply, or it takes over {trial.CPU_SECONDS} s to compile."


def describe(error: str) -> str:
    """llguidance's message on one line, without our own grammar, or options that users lack."""
    lines = (line.strip() for line in error.splitlines() if not re.match(r"\s*(\d+ )?\||<non-verbose", line))
    message = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf", " ".join(filter(None, lines)))
    return message[:400].rstrip(".") + "."
