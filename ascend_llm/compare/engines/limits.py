"""How far an engine's logprobs may be from the reference's, and from which position on they are not."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ascend_llm.compare.engines.scoring import Row
from ascend_llm.compare.judge.rounding import OVERALL_MARGIN, TOKEN_MARGIN

LEAST_GROUP = 8  # rows, for their root mean square to be judged
ONE_REQUEST_MARGIN = 1.5  # more for one request's rows, because their errors go together
LEAST_ROUNDING = 1e-6
WRONG_SHARE = 0.3  # of the rows after an onset, at least


class Error(NamedTuple):
    row: Row
    size: float


class Onset(NamedTuple):
    last_right: int
    first_wrong: int


def root_mean_square(values: Iterable[float]) -> float:
    squares = [value * value for value in values]
    return math.sqrt(sum(squares) / max(len(squares), 1))


class Limits:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.usual_rounding = max(root_mean_square(row.rounding for row in rows), LEAST_ROUNDING)
        # A few tokens magnify rounding, or change experts. They are other tokens in each implementation.
        self._largest_rounding = max(row.rounding for row in rows)
        self.widening = 1.0  # for a quantised engine

    def rounding(self, row: Row | None = None) -> float:
        """A row may have been lucky, so none is held to less than the usual."""
        return self.widening * max(row.rounding if row else 0, self.usual_rounding)

    def for_one(self, row: Row | None = None) -> float:
        return max(TOKEN_MARGIN * self.rounding(row), OVERALL_MARGIN * self.widening * self._largest_rounding)

    def ratio(self, error: Error) -> float:
        return error.size / self.rounding(error.row)

    def usual_ratio(self, errors: Sequence[Error]) -> float:
        """No single row can carry it."""
        return root_mean_square(min(self.ratio(error), TOKEN_MARGIN) for error in errors)

    def used(self, errors: Sequence[Error]) -> float:
        """Above 1 is a fault: in one row, in one request, or in all rows from some position on."""
        by_request = defaultdict(list)
        for error in errors:
            by_request[id(error.row.exchange)].append(error)
        starts = (0, *(16 << power for power in range(16)))
        groups = [([each for each in errors if each.row.position >= start], 1.0) for start in starts]
        groups += [(own, ONE_REQUEST_MARGIN) for own in by_request.values()]
        shares = [
            self.usual_ratio(own) / OVERALL_MARGIN / more for own, more in groups if len(own) >= LEAST_GROUP
        ]
        return max([*shares, *(error.size / self.for_one(error.row) for error in errors)], default=0)

    def onset(self, errors: Sequence[Error]) -> Onset | None:
        """None unless some rows are right, and most of the wrong ones come after all of those."""
        ordered = sorted(errors, key=lambda error: error.row.position)
        best, total, first = 0.0, 0.0, 0
        for index in reversed(range(len(ordered))):
            total += (self.ratio(ordered[index]) > OVERALL_MARGIN) - WRONG_SHARE
            if total > best:
                best, first = total, index
        position = ordered[first].row.position
        before = [error for error in ordered if error.row.position < position]
        if (
            min(len(before), position) < LEAST_GROUP
            or self.used(before) > 1
            or self.usual_ratio(before) > OVERALL_MARGIN / 2
        ):
            return None
        return Onset(before[-1].row.position, position)
