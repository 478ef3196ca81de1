"""Latent attention and its indexer in plain PyTorch."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.torch_ops.attention import (
    MAX_SCORES,
    PagedCache,
    SequenceBatch,
    StepViews,
    gatherable,
    join,
    pages_of,
)


class LatentCache(PagedCache):
    """The values are the latents, and the keys their rotary keys. All have one head."""

    def __init__(self, pools: Sequence[Tensor], layer: int) -> None:
        """In the order of a LatentShape."""
        super().__init__(pools[1], pools[0], layer)
        self.pools = list(pools)


def write(parts: Sequence[Tensor | None], cache: LatentCache, views: StepViews) -> None:
    for part, pool in zip(parts, cache.pools, strict=False):
        if part is not None:
            pool[cache.layer].flatten(0, 2).index_copy_(0, views.slots, part)


def select_keys(
    query: Tensor, weights: Tensor, cache: LatentCache, views: StepViews, batch: SequenceBatch, top_k: int
) -> Tensor:
    """Takes all of the step's tokens, and returns the batch's rows."""
    parts = []
    for part in gatherable(views, batch):
        (keys,), visible = _gather([cache.pools[2][cache.layer]], views, part)
        chunks = []
        for sees, own, shares in _in_chunks(part, visible, query, weights):
            scores = (own.flatten(1, 2).float() @ keys.mT).view(*own.shape[:3], -1).relu_()
            totals = (shares.float()[:, :, None] @ scores)[:, :, 0].masked_fill(~sees, -math.inf)
            best = totals.sort(dim=-1, descending=True, stable=True).indices[..., :top_k]
            # Seen keys come first, and count from the start of the token's own text.
            positions = (sees.cumsum(-1) * sees - 1).gather(-1, best)
            chunks.append(functional.pad(positions.int(), (0, top_k - best.shape[-1]), value=-1))
        parts.append(torch.cat(chunks, 1).flatten(0, 1))
    return join(parts)


def attend(
    query: Tensor,
    rotary_query: Tensor,
    cache: LatentCache,
    views: StepViews,
    batch: SequenceBatch,
    scale: float,
    selected: Tensor | None,
) -> Tensor:
    """Takes all of the step's tokens, and returns the batch's rows."""
    parts = []
    for part in gatherable(views, batch):
        (latents, rotary_keys), visible = _gather([cache.values, cache.keys], views, part)
        if selected is not None:
            visible = _among(visible, selected[part.tokens].view(part.size, part.queries, -1))
        chunks = []
        for sees, own, rotary in _in_chunks(part, visible, query, rotary_query):
            scores = own.flatten(1, 2).float() @ latents.mT + rotary.flatten(1, 2).float() @ rotary_keys.mT
            scores = (scores.view(*own.shape[:3], -1) * scale).masked_fill(~sees[:, :, None], -math.inf)
            chunks.append((scores.softmax(-1).flatten(1, 2) @ latents).view(own.shape))
        parts.append(torch.cat(chunks, 1).flatten(0, 1).to(query.dtype))
    return join(parts)


def _gather(stored: Sequence[Tensor], views: StepViews, batch: SequenceBatch) -> tuple[list[Tensor], Tensor]:
    """Returns float32 [sequences, slots, size] for each, and bool [sequences, queries, slots]."""
    pages = pages_of(views, batch)
    visible = views.visible(batch)[:, :, : pages.shape[1] * views.page_size]
    unseen = ~visible.any(1)[:, :, None]  # such slots may hold anything, and zero times NaN is NaN
    rows = (each.index_select(0, pages.flatten()).view(*unseen.shape[:2], -1) for each in stored)
    return [each.float().masked_fill(unseen, 0) for each in rows], visible


def _in_chunks(batch: SequenceBatch, visible: Tensor, *by_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few queries at a time of `visible` and the others, each as [sequences, queries, ...]."""
    most = max(1, MAX_SCORES // (batch.size * by_token[0].shape[1] * visible.shape[2]))
    shaped = [visible, *(torch.unflatten(each[batch.tokens], 0, (batch.size, -1)) for each in by_token)]
    return zip(*(each.split(most, 1) for each in shaped), strict=True)


def _among(visible: Tensor, selected: Tensor) -> Tensor:
    """Narrows the visible slots to those at the selected positions."""
    # Position p has column p + 1, and column 0 takes the -1 of unused entries.
    chosen = torch.zeros(*visible.shape[:2], visible.shape[2] + 1, dtype=torch.int32, device=visible.device)
    chosen.scatter_(2, selected.long() + 1, 1)
    return visible & (chosen.gather(2, visible.cumsum(2)) > 0)
