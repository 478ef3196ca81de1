"""The arithmetic of the gated delta rule, for a batch of states [runs, value_heads, value_size, key_size].

Here the tensors of `DeltaTokens` have an axis of runs in front.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.interface import DeltaTokens

CHUNK = 64  # tokens that are solved together


class Taken(NamedTuple):
    out: Tensor  # [runs, tokens, value_heads, value_size]
    updates: Tensor | None  # likewise. A vendor kernel does not show them
    states: Tensor


def gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return b.sigmoid(), -a_log.exp() * functional.softplus(a.float() + dt_bias)


def take_one(states: Tensor, tokens: DeltaTokens) -> Taken:
    query, key, value, beta, log_decay = _by_head(tokens)
    states = states.float() * log_decay.exp()
    updates = beta * (value - key @ states.mT)
    states.addcmul_(updates.mT, key)
    return Taken((query @ states.mT).transpose(1, 2), updates.transpose(1, 2), states)


def take_many(states: Tensor, tokens: DeltaTokens) -> Taken:
    """A chunk is a tree without branches. All chunks are solved at once, and only the state goes in turn."""
    length = tokens.key.shape[1]
    size = min(CHUNK, length)
    # A token of zeros changes nothing. Each part becomes [runs, value_heads, chunks, size, width].
    padded = (functional.pad(part, (0, 0, 0, -length % size)) for part in _by_head(tokens))
    chunks = DeltaTokens(*(part.unflatten(2, (-1, size)) for part in padded))
    tree = _Tree.of(chunks, _chain(size, states.device))
    states, outs, updates = states.float(), [], []
    for index in range(chunks.key.shape[2]):
        chunk = DeltaTokens(*(part[:, :, index] for part in chunks))
        out, update = _Tree(*(part[:, :, index] for part in tree)).read(states, chunk)
        states = advance(states, chunk.key, update, chunk.log_decay)
        outs.append(out)
        updates.append(update)
    out, update = (torch.cat(parts, 2)[:, :, :length].transpose(1, 2) for parts in (outs, updates))
    return Taken(out, update, states)


def try_drafts(states: Tensor, tokens: DeltaTokens, sees: Tensor) -> Taken:
    """Leaves the states alone. sees: bool [runs, drafts, drafts], true at a draft and at its ancestors."""
    drafts = _by_head(tokens)
    out, updates = _Tree.of(drafts, sees[:, None]).read(states.float(), drafts)
    return Taken(out.transpose(1, 2), updates.transpose(1, 2), states)


def advance(states: Tensor, key: Tensor, updates: Tensor, log_decay: Tensor) -> Tensor:
    """The states after tokens whose updates are known. Those are [runs, value_heads, tokens, width]."""
    so_far = log_decay.cumsum(2)
    total = so_far[:, :, -1:]
    return states * total.exp() + (updates * (total - so_far).exp()).mT @ key


class _Tree(NamedTuple):
    """What tokens do to each other, whatever state they start from."""

    survival: Tensor  # [..., tokens, 1]: how much of the starting state each still sees
    mixing: Tensor  # [..., tokens, tokens]: from what the starting state misses of the values, to the updates
    scores: Tensor  # [..., tokens, tokens]: from the updates to the outputs

    @classmethod
    def of(cls, tokens: DeltaTokens, sees: Tensor) -> "_Tree":
        query, key, _, beta, log_decay = tokens
        so_far = (sees * log_decay.mT).sum(-1, keepdim=True)
        decays = (so_far - so_far.mT).masked_fill(~sees, -torch.inf).exp()
        overlaps = beta * decays * (key @ key.mT)
        return cls(so_far.exp(), _inverse_of_unit_lower(overlaps) * beta.mT, decays * (query @ key.mT))

    def read(self, states: Tensor, tokens: DeltaTokens) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the updates."""
        updates = self.mixing @ (tokens.value - self.survival * (tokens.key @ states.mT))
        return self.survival * (tokens.query @ states.mT) + self.scores @ updates, updates


def _by_head(tokens: DeltaTokens) -> DeltaTokens:
    """Float32 [runs, value_heads, tokens, width] each, with the query scaled. The gates have a width of 1."""
    query, key, value, beta, log_decay = (part.float().transpose(1, 2) for part in tokens)
    query, key = (for_value_heads(part, value.shape[1]) for part in (query * key.shape[-1] ** -0.5, key))
    return DeltaTokens(query, key, value, beta[..., None], log_decay[..., None])


def for_value_heads(x: Tensor, value_heads: int) -> Tensor:
    """Repeats each key head of [runs, key_heads, tokens, size]."""
    return x[:, :, None].expand(-1, -1, value_heads // x.shape[1], -1, -1).flatten(1, 2)


def _inverse_of_unit_lower(matrices: Tensor) -> Tensor:
    """Of matrices with ones on the diagonal and the given values below it.

    Diagonal blocks are inverted, and then joined in pairs. An NPU solves triangular systems on the host, and
    the series I - L + L^2 - ... overflows when keys repeat.
    """
    inverse, *corners = _corners(matrices.shape[-1], matrices.device)
    for corner in corners:
        inverse = inverse - inverse @ (matrices * corner) @ inverse
    return inverse


@cache
def _corners(size: int, device: torch.device) -> list[Tensor]:
    """The identity, and then for diagonal blocks of 2, 4, 8 ... the masks of their lower left quarters."""
    index = torch.arange(size, device="cpu")
    masks = [index[:, None] == index]
    for level in range((size - 1).bit_length()):
        half = index >> level
        masks.append((half[:, None] == half + 1) & (half % 2 == 0))
    return [mask.float().to(device) for mask in masks]


@cache
def _chain(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device="cpu").tril().to(device)
