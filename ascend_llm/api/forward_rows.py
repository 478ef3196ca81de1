"""Takes the padding out of `forward`'s arguments, and puts it back into the logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ascend_llm.errors import InvalidInputError, quote


@dataclass(frozen=True)
class Row:
    width: int  # with padding
    columns: list[int]  # where the real tokens are
    tokens: list[int]
    positions: list[int] | None
    earlier: int | None  # real tokens before these, if the mask covers them


def read_rows(input_ids: object, attention_mask: object, position_ids: object) -> list[Row]:
    id_rows = _rows("input_ids", input_ids)
    masks = None if attention_mask is None else _rows("attention_mask", attention_mask, len(id_rows))
    places = None if position_ids is None else _rows("position_ids", position_ids, len(id_rows))
    rows = []
    for index, ids in enumerate(id_rows):
        mask = [1] * len(ids) if masks is None else masks[index]
        past = len(mask) - len(ids)
        if past < 0 or not all(_as_list(value) in (0, 1) for value in mask):
            raise InvalidInputError(
                f"Row {index} of attention_mask must have a 1 (a token) or a 0 (padding) for each of the "
                f"row's {len(ids)} ids, got {quote(mask)}."
            )
        if places is not None and len(places[index]) != len(ids):
            raise InvalidInputError(
                f"Row {index} has {len(ids)} ids and {len(places[index])} position_ids. Give one for each."
            )
        columns = [column for column, real in enumerate(mask[past:]) if real]
        positions = None if places is None else _integers("position_ids", places[index], columns)
        earlier = int(sum(mask[:past])) if past else None
        rows.append(Row(len(ids), columns, _integers("input_ids", ids, columns), positions, earlier))
    if not any(row.tokens for row in rows):
        raise InvalidInputError("There are no tokens to run. In attention_mask, 1 is a token and 0 padding.")
    return rows


def with_padding(logits: Tensor, row: Row, last_only: bool) -> Tensor:
    """[real tokens, vocab_size] to [width, vocab_size], or to [vocab_size]. Padding gets zeros."""
    if last_only:
        return logits[0] if row.tokens else logits.new_zeros(logits.shape[1])
    if len(row.columns) == row.width:
        return logits
    columns = torch.tensor(row.columns, dtype=torch.int64).to(logits.device)
    padded = logits.new_zeros(row.width, logits.shape[1])
    return padded.index_copy_(0, columns, logits) if row.columns else padded


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _rows(name: str, value: object, count: int | None = None) -> list[Sequence[Any]]:
    outer = _as_list(value)
    rows = [_as_list(row) for row in outer] if isinstance(outer, list | tuple) else []
    if not rows or not all(isinstance(row, list | tuple | range) for row in rows):
        raise InvalidInputError(
            f"{name} must be a [batch, tokens] tensor or a list of rows, such as [[1, 2, 3]]; "
            f"got {quote(value)}."
        )
    if count is not None and len(rows) != count:
        raise InvalidInputError(f"{name} has {len(rows)} rows and input_ids {count}. Give one for each.")
    return rows


def _integers(name: str, row: Sequence[Any], columns: list[int]) -> list[int]:
    values = [_as_list(row[column]) for column in columns]
    kinds: set[type] = set(map(type, values))
    if bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
        raise InvalidInputError(f"{name} must hold integers, got {quote(row)}.")
    return list(map(int, values))
