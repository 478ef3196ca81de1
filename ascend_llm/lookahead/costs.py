"""What a decode step costs, by its size."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class StepCosts:
    """Seconds, measured at a few sizes and joined by straight lines."""

    sizes: list[int]  # tokens in the step, rising from 1; at least two
    seconds: list[float]  # with next to nothing cached
    first_query: float = 0.0  # for each cached token of a sequence, which the step must read
    extra_query: float = 0.0  # for each pair of a cached token and a draft token

    def of_size(self, tokens: int) -> float:
        upper = min(max(bisect_left(self.sizes, tokens), 1), len(self.sizes) - 1)
        (low, high), (start, end) = self.sizes[upper - 1 : upper + 1], self.seconds[upper - 1 : upper + 1]
        return start + (end - start) * (tokens - low) / (high - low)
