"""What a backend's sampler takes and returns. All of it lives on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NOT_FINITE = -1  # in place of a token, for a row with a NaN or an infinity


@dataclass(frozen=True)
class Penalties:
    """Entries in ascending row order, at most one for each (row, token)."""

    rows: NDArray[np.int32]
    tokens: NDArray[np.int32]
    amounts: NDArray[np.float32]  # [entries, 2]: the repetition factor, then what is subtracted


NO_PENALTIES = Penalties(np.empty(0, np.int32), np.empty(0, np.int32), np.empty((0, 2), np.float32))


@dataclass(frozen=True)
class Masks:
    """The tokens that some rows may draw. Scores and the argmax ignore them."""

    rows: NDArray[np.int32]  # ascending
    bits: NDArray[np.int32]  # [len(rows), mask_words(vocab_size)]: bit t % 32 of word t // 32 allows token t


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


@dataclass(frozen=True)
class SamplingBatch:
    """One draw for each row of logits: penalties, mask, temperature, min-p, top-k, top-p, in that order.

    Tokens tied with the last one kept stay in. The draw is the first token, in vocabulary order, at which
    the running share of probability exceeds the row's uniform number.
    """

    # [rows, 5]: temperature (0 is greedy), top_k (0 is off), top_p, min_p, uniform
    settings: NDArray[np.float32]
    penalties: Penalties = NO_PENALTIES
    top_logprobs: int | None = None  # None: no log-probabilities at all
    given_tokens: NDArray[np.int32] | None = None  # [rows]: scored in place of the draw where not negative
    return_logits: bool = False
    masks: Masks | None = None


@dataclass(frozen=True)
class Scores:
    """Log-probabilities of the raw logits."""

    logprobs: NDArray[np.float32]  # [rows, 1 + top]: the scored token, then the likeliest in order
    ids: NDArray[np.int32]  # [rows, 1 + top]: the scored token's rank (from 1), then the likeliest tokens


@dataclass(frozen=True)
class Sampled:
    tokens: list[int]
    argmax: list[int]  # of the raw logits
    scores: Scores | None
    logits: NDArray[np.float32] | None  # [rows, vocab_size], valid until the next step
