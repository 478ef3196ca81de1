"""The tokens that a comparison runs, and the steps that it runs them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# After the prompt come one decode step, a draft tree, and two tokens that continue the tree's second
# branch, whose keys have to be moved first. The parent of each, where 0 is the prompt's last token:
#   0 - 1 - 2 +- 3 - 5 - 8
#             +- 4 - 6 - 9 - 10
#             +- 7
EXTRA_PARENTS = (0, 1, 2, 2, 3, 4, 2, 5, 6, 9)
EXTRA_STEPS = {"decode": 1, "tree": 7, "accepted": 2}
EXTRA_DEPTH = 6  # the positions that they add


@dataclass(frozen=True)
class Workload:
    """The tokens are fixed beforehand, not sampled, so a layer can finish all steps before the next loads."""

    prompt: tuple[int, ...]
    extra: tuple[int, ...] = ()  # none, or one for each of EXTRA_PARENTS
    decoded: int = 0  # how many of the prompt's last tokens another engine took one at a time

    @classmethod
    def continuing(cls, prompt: Sequence[int], vocab_size: int) -> "Workload":
        """Takes the extra tokens from the prompt. They differ, or a leak between branches could hide."""
        distinct = list(dict.fromkeys([*prompt, *range(len(EXTRA_PARENTS))]))
        return cls(tuple(prompt), tuple(token % vocab_size for token in distinct[: len(EXTRA_PARENTS)]))

    def __len__(self) -> int:
        return len(self.prompt) + len(self.extra)

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt, *self.extra]

    @cached_property
    def steps(self) -> dict[str, slice]:
        """Each phase's tokens."""
        steps, start = {}, 0
        later = EXTRA_STEPS if self.extra else {"decode": self.decoded} if self.decoded else {}
        for phase, count in {"prefill": len(self.prompt) - self.decoded, **later}.items():
            steps[phase] = slice(start, start + count)
            start += count
        return steps

    @cached_property
    def parents(self) -> list[int]:
        last = len(self.prompt) - 1
        return [*range(-1, last), *(last + parent for parent in EXTRA_PARENTS[: len(self.extra)])]

    @cached_property
    def visible(self) -> Tensor:
        """Bool [tokens, tokens]: a token sees itself and its ancestors."""
        visible = torch.eye(len(self), dtype=torch.bool)
        for token, parent in enumerate(self.parents[1:], 1):
            visible[token] |= visible[parent]
        return visible

    @cached_property
    def positions(self) -> list[int]:
        return (self.visible.sum(1) - 1).tolist()

    def drafts(self, rows: slice) -> range:
        """A step's tokens from the first that some later token does not follow."""
        tokens = range(len(self))[rows]
        return range(next((t for t in tokens if not self.visible[t:, t].all()), tokens.stop), tokens.stop)

    def phases_of(self, chosen: Tensor) -> list[str]:
        """chosen: bool [tokens, ...]"""
        return [phase for phase, rows in self.steps.items() if chosen[rows].any()]
