"""Keeps count of the tokens that a completion's penalties apply to."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_llm.backends.sampling import Penalties
from ascend_llm.engine.params import SamplingParams

TOKEN, IN_WINDOW, IN_OUTPUT = range(3)


def has_penalties(params: SamplingParams) -> bool:
    """A `logit_bias` reaches the sampler as one."""
    return params.repetition_penalty != 1 or bool(
        params.presence_penalty or params.frequency_penalty or params.logit_bias
    )


class TokenCounts:
    """Updated token by token, so that a row costs a few array operations however long the text is."""

    def __init__(self, params: SamplingParams, text: list[int], prompt_length: int) -> None:
        """text: the completion's own list, which grows."""
        self._params, self._text, self._prompt_length = params, text, prompt_length
        self._columns: dict[int, int] = {}
        self._table = np.zeros((3, 0), np.int32)  # a column for each distinct token
        self._counted = 0
        self._add_columns(list(params.logit_bias or ()))  # so the first columns are theirs
        self._biases = np.array(list((params.logit_bias or {}).values()))

    def penalties(self, draft: Sequence[int], row: int) -> Penalties:
        """For the token that follows the text and then `draft`."""
        params, text = self._params, self._text
        self._add_columns([*text[self._counted :], *draft])
        table = self._table.copy()
        self._count(table, range(self._counted, len(text)), ())
        self._table, self._counted = table, len(text)
        if draft:
            self._count(table := table.copy(), range(len(text), len(text) + len(draft)), draft)
        factors = np.where(table[IN_WINDOW] > 0, params.repetition_penalty, 1)
        subtracted = (
            params.presence_penalty * (table[IN_OUTPUT] > 0) + params.frequency_penalty * table[IN_OUTPUT]
        )
        subtracted[: len(self._biases)] -= self._biases
        used = (factors != 1) | (subtracted != 0)
        amounts = np.stack([factors[used], subtracted[used]], 1).astype(np.float32)
        return Penalties(np.full(len(amounts), row, np.int32), table[TOKEN, used], amounts)

    def _add_columns(self, tokens: list[int]) -> None:
        if new := [token for token in dict.fromkeys(tokens) if token not in self._columns]:
            known = len(self._columns)
            columns = np.zeros((3, len(new)), np.int32)
            columns[TOKEN] = new
            self._table = np.concatenate([self._table[:, :known], columns], 1)
            self._columns.update(zip(new, range(known, known + len(new)), strict=True))

    def _count(self, table: NDArray[np.int32], places: range, draft: Sequence[int]) -> None:
        text, window = self._text, self._params.repetition_window

        def column(place: int) -> int:
            return self._columns[text[place] if place < len(text) else draft[place - len(text)]]

        for place in places:
            table[IN_WINDOW, column(place)] += 1
            if window and place >= window:
                table[IN_WINDOW, column(place - window)] -= 1
            if place >= self._prompt_length:
                table[IN_OUTPUT, column(place)] += 1
