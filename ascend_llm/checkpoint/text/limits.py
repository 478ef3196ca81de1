"""Refuses a prompt that is far too long before the work of rendering and tokenising all of it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import InvalidInputError, PromptTooLongError

# These checks only estimate, so they let a prompt be somewhat too long. The engine's exact check follows.
# Until then a caller can measure a conversation and trim it.
MARGIN_CHARACTERS, MARGIN_VALUES = 1 << 17, 1 << 16
PIECE_CHARACTERS = 1 << 15  # a tokenizer needs about 100 bytes for each character that it is given at once
TOKENS_FROM_A_CUT = 32  # a long token that is cut in two may become many short ones
LONGEST_TOKEN = 256  # in characters
MAX_DEPTH = 64  # templates indent JSON, which multiplies its size by its depth


class JsonCounts(NamedTuple):
    commas: int  # about one for each value
    objects: int  # strings, keys, arrays and objects, which take more memory than numbers


def count_json(text: str, most: int) -> JsonCounts:
    """Without parsing the text. It is not exact once there are more than `most` strings."""
    text = text.replace("\\\\", "").replace('\\"', "")  # every quote that is left starts or ends a string
    outside_strings = "".join(text.split('"', 2 * most)[::2])
    containers = outside_strings.count("[") + outside_strings.count("{")
    return JsonCounts(outside_strings.count(","), text.count('"') // 2 + containers)


def check_text(text: str, tokenizer: Tokenizer, context_length: int) -> None:
    """Counts tokens piece by piece, and stops early. Characters would not do: 128 spaces may be one token."""
    tokens = 0
    for start in range(0, len(text) - MARGIN_CHARACTERS, PIECE_CHARACTERS):
        # Invalid Unicode is left for the encoding of the whole text, which can tell its place.
        piece = text[start : start + PIECE_CHARACTERS].encode(errors="replace").decode()
        tokens += len(tokenizer.encode(piece, add_special_tokens=False)) - TOKENS_FROM_A_CUT
        if tokens > context_length:
            raise PromptTooLongError.of(f"{len(text)} characters", context_length)


def check_template_inputs(inputs: object, context_length: int) -> None:
    """inputs: the messages, tools and variables. A value that a template shows takes a token or more."""
    most, seen = context_length + MARGIN_VALUES, 0

    def visit(value: object, depth: int) -> None:
        nonlocal seen
        seen += 1 + (len(value) // LONGEST_TOKEN if isinstance(value, str) else 0)
        if seen > most:
            raise PromptTooLongError.of(
                "too much in its messages, tools and template variables", context_length
            )
        if depth > MAX_DEPTH:
            raise InvalidInputError(
                f"The messages, tools or template variables are nested over {MAX_DEPTH} deep. Flatten them."
            )
        if isinstance(value, Mapping):
            for key, part in value.items():
                if key == "arguments" and isinstance(part, str):  # of a tool call: JSON that will be parsed
                    seen += max(count_json(part, most))
                visit(part, depth + 1)
        elif isinstance(value, Sequence) and not isinstance(value, str):
            for part in value:
                visit(part, depth + 1)

    visit(inputs, 0)
