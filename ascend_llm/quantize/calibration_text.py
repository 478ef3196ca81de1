"""The calibration text, as sequences of tokens."""

from dataclasses import dataclass
from pathlib import Path

from ascend_llm.checkpoint.fields import read_text
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.config import ModelConfig

BUILT_IN = Path(__file__).with_name("calibration.txt")
SEQUENCE_LENGTH = 256
LEAST_TOKENS = 512
HELD_OUT_PERIOD = 4
# Tokenizing takes a hundred times a text's size in memory, so a long file is sampled first.
MOST_CHARACTERS_PER_TOKEN = 16

Sequences = list[list[int]]


@dataclass(frozen=True)
class Sample:
    calibration: Sequences
    held_out: Sequences  # only measured on: no choice depends on it


def read_clean(path: Path) -> str:
    """The same text whatever its byte order mark, line ends and blank lines."""
    if not path.exists():
        raise InvalidInputError(f"There is no file {path}. Give --calibration a text file.")
    text = read_text(path)
    if "\0" in text:
        raise InvalidInputError(f"{path} is not text. Give --calibration a plain UTF-8 file.")
    return "\n".join(filter(None, (line.rstrip() for line in text.splitlines())))


def take_sample(text: str, origin: str, tokenizer: Tokenizer, config: ModelConfig, most: int) -> Sample:
    """At most `most` tokens, from all parts of the text."""
    excerpt = SEQUENCE_LENGTH * MOST_CHARACTERS_PER_TOKEN
    starts = _spread(range(0, len(text), excerpt), most // SEQUENCE_LENGTH + 1)
    tokens = tokenizer.encode("".join(text[at : at + excerpt] for at in starts), add_special_tokens=False)
    if len(tokens) < LEAST_TOKENS:
        raise InvalidInputError(
            f"{origin} has {len(tokens)} tokens, and calibration needs at least {LEAST_TOKENS}. "
            "Add text, or drop --calibration."
        )
    if max(tokens) >= config.vocab_size:
        raise InvalidInputError(
            f"The tokenizer gives the token {max(tokens)}, but the model has only {config.vocab_size}. "
            "Use the tokenizer that belongs to these weights."
        )
    opening = _opening(tokenizer)
    length = min(SEQUENCE_LENGTH, min(len(tokens), most) // HELD_OUT_PERIOD, config.max_positions)
    starts = _spread(range(0, len(tokens) - length + 1, length), most // length)
    sequences = [(opening + tokens[at : at + length])[:length] for at in starts]
    held_out = sequences[HELD_OUT_PERIOD - 1 :: HELD_OUT_PERIOD]
    del sequences[HELD_OUT_PERIOD - 1 :: HELD_OUT_PERIOD]
    return Sample(sequences, held_out)


def _spread(items: range, most: int) -> list[int]:
    count = min(most, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _opening(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before every prompt."""
    plain, marked = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
