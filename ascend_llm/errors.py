"""The exceptions that callers can catch, and checks for the plain arguments that raise them."""

import math
import os
import reprlib
from collections.abc import Collection
from numbers import Integral, Real

CLOSED = "This LLM is closed. Create a new one."
# Far beyond any use. Python cannot print much longer integers, and messages and seeds have to be printed.
MAX_INTEGER_BITS = 4096


class InvalidInputError(ValueError):
    """An argument, prompt or file cannot be used. The message names the cause and the fix."""

    def __init__(self, *args: object, argument: str | None = None) -> None:
        super().__init__(*args)
        self.argument = argument  # its name, where the server has to tell a client which field is wrong


class PromptTooLongError(InvalidInputError):
    size = ""  # such as "9000 tokens", for the server, which words this error as its clients expect

    @classmethod
    def of(cls, size: str, context_length: int, advice: str = "Shorten it.") -> "PromptTooLongError":
        room = f"no room for output in a context of {context_length}"
        error = cls(f"The prompt has {size}, which leaves {room}. {advice}")
        error.size = size
        return error


class CheckpointError(InvalidInputError):
    """The model cannot be found, is damaged, or needs something that is not implemented."""


class GenerationError(RuntimeError):
    """A request failed while it ran. Other requests go on."""


class DeviceError(RuntimeError):
    """A device or a worker cannot be used, fails its self-check or has stopped responding."""


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 60, 60

    def repr_int(self, x: int, level: int) -> str:
        if x.bit_length() > MAX_INTEGER_BITS:
            return f"an integer too large to use ({x.bit_length()} bits)"
        return super().repr_int(x, level)


def quote(value: object) -> str:
    """A caller's value, for a message. Unlike `repr`, it is short and quick whatever the value is."""
    return _ShortRepr().repr(value)[:200]


def check_integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number <= high and number.bit_length() <= MAX_INTEGER_BITS:
            return number
    limits = _describe_range(low, high)
    raise InvalidInputError(f"{name} must be an integer{limits}, got {quote(value)}.", argument=name)


def check_flag(name: str, value: object) -> bool:
    """The value's truth, which an array of several values does not have."""
    try:
        return bool(value)
    except (ValueError, RuntimeError):
        raise InvalidInputError(f"{name} must be True or False, got {quote(value)}.", argument=name) from None


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, above_low: bool = False
) -> float:
    try:
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        number = math.nan
    if not math.isfinite(number) or not low <= number <= high or (above_low and number == low):
        limits = _describe_range(low, high, above_low)
        raise InvalidInputError(f"{name} must be a finite number{limits}, got {quote(value)}.", argument=name)
    return number


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{name} must be one of {', '.join(choices)}; got {quote(value)}.")


def seconds_from_environment(name: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        return check_number(name, float(text or default), 0, above_low=True)
    except ValueError:
        raise InvalidInputError(f"{name} must be a number of seconds above 0, got {text!r}.") from None


def _describe_range(low: float, high: float, above_low: bool = False) -> str:
    limits = [f"{'above' if above_low else 'at least'} {low}"] if low > -math.inf else []
    limits += [f"at most {high}"] if high < math.inf else []
    return f", {' and '.join(limits)}" if limits else ""
