"""The three lookahead settings, which of them are legal, and the room they need."""

from dataclasses import dataclass, fields
from typing import Literal

from ascend_llm.errors import InvalidInputError, check_integer, quote

MASK_WORD_BITS = 32


@dataclass(frozen=True)
class LookaheadConfig:
    """How much to guess ahead. (1, 1, 0) is plain decoding, and (2, 2, 1) the smallest useful setting.

    window: rows of the Jacobi window, so the n-grams it produces in a step.
    ngram: the length of an n-gram, and the most tokens a step may emit.
    guesses: n-grams kept for each first token, so the most candidates a step verifies.
    """

    window: int
    ngram: int
    guesses: int

    def __post_init__(self) -> None:
        for name, lowest in (("window", 1), ("ngram", 1), ("guesses", 0)):
            value = check_integer(f"Lookahead {name}", getattr(self, name), low=lowest)
            object.__setattr__(self, name, value)  # a narrow numpy integer would overflow in the formulas
        if self.ngram == 1 and (self.window, self.guesses) != (1, 0):
            raise InvalidInputError(
                f"Lookahead ngram=1 leaves nothing to guess, but window={self.window} and "
                f"guesses={self.guesses} ask for guesses. Raise ngram to 2 or more, "
                "or set window=1 and guesses=0 for plain decoding."
            )

    @staticmethod
    def is_legal(window: object, ngram: object, guesses: object) -> bool:
        """Whether the constructor takes these values. Never raises."""
        try:
            LookaheadConfig(window, ngram, guesses)  # type: ignore[arg-type]
        except ValueError:
            return False
        return True

    @property
    def max_draft_len(self) -> int:
        """The most tokens a step holds besides the root."""
        return self.max_tokens_per_step - 1

    @property
    def max_tokens_per_step(self) -> int:
        """The most tokens a step feeds to the model. The root takes the place of the window's first cell."""
        return max(1, (self.window + self.guesses) * (self.ngram - 1))

    @property
    def max_new_tokens(self) -> int:
        """The most tokens a step emits."""
        return self.ngram

    @property
    def max_accepted_draft_len(self) -> int:
        """The most draft tokens a step accepts. It emits one more: the model's own next token."""
        return self.ngram - 1

    @property
    def mask_words(self) -> int:
        """The int32 words in one row of the packed attention mask."""
        return -(-self.max_tokens_per_step // MASK_WORD_BITS)

    @property
    def resources(self) -> tuple[int, int, int, int]:
        """Tokens a step, new tokens, draft length and accepted draft length: TensorRT-LLM's tuple."""
        return self.max_tokens_per_step, self.max_new_tokens, self.max_draft_len, self.max_accepted_draft_len

    def check_fits(self, maximum: "LookaheadConfig") -> None:
        """Raise InvalidInputError if this request asks for more than an engine sized for `maximum` has."""
        excess = [
            f"{field.name}={getattr(self, field.name)} is above {getattr(maximum, field.name)}"
            for field in fields(LookaheadConfig)
            if getattr(self, field.name) > getattr(maximum, field.name)
        ]
        if excess:
            raise InvalidInputError(
                f"The request's lookahead exceeds the engine's {maximum}: {' and '.join(excess)}. "
                "Lower the request's values, or create the engine with a larger LookaheadConfig."
            )


LookaheadSetting = LookaheadConfig | Literal["auto"] | None


def check_setting(setting: object) -> None:
    if not (
        setting is None
        or isinstance(setting, LookaheadConfig)
        or (isinstance(setting, str) and setting == "auto")
    ):
        raise InvalidInputError(
            f'lookahead must be "auto", None or LookaheadConfig(window, ngram, guesses), '
            f"got {quote(setting)}."
        )
