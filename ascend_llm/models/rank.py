"""One rank's share of a model that is split over several."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    """A rank holds some heads, part of the width of every MLP, and part of the width of every expert.

    With `splits_experts` (expert parallelism) it holds some experts whole instead.
    """

    index: int = 0
    world_size: int = 1
    splits_experts: bool = False

    def share(self, size: int) -> slice:
        return slice(self.index * size // self.world_size, (self.index + 1) * size // self.world_size)

    def width(self, size: int) -> int:
        """The length of `share(size)`."""
        return len(range(size)[self.share(size)])

    def heads(self, count: int) -> range:
        """With fewer heads than ranks, neighbouring ranks hold the same one."""
        first = self.index * count // self.world_size
        return range(first, first + max(1, count // self.world_size))
