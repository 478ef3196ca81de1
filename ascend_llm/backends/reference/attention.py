"""Paged attention in plain PyTorch."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ascend_llm.backends.step import Step

# These bound the working memory, whatever the batch and the context are.
MAX_GATHERED_SLOTS = 1 << 16
MAX_SCORES = 1 << 25


@dataclass(frozen=True)
class PagedCache:
    keys: Tensor  # [pages, page_size, kv_heads, head_size], as the vendor's operators want it
    values: Tensor


@dataclass(frozen=True)
class Group:
    """Adjacent sequences with equally many queries, all causal or all with a tree."""

    sequences: slice
    tokens: slice
    queries: int


class StepViews:
    """What the layers derive from a step, computed when the first of them asks."""

    def __init__(self, step: Step, page_size: int, dtype: torch.dtype) -> None:
        self.step = step
        self.page_size = page_size
        self.dtype = dtype
        self.causal_tokens = sum(step.host_query_lengths[: step.causal_sequences])
        self._visible: dict[int, Tensor] = {}

    @cached_property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, 1, head_size]."""
        cos, sin = (
            torch.cat([half, half], -1).to(self.dtype)[:, None] for half in (self.step.cos, self.step.sin)
        )
        return cos, sin

    @cached_property
    def slots(self) -> Tensor:
        return self.step.slots.long()

    @cached_property
    def groups(self) -> list[Group]:
        step = self.step
        most = max(1, MAX_GATHERED_SLOTS // (step.page_table.shape[1] * self.page_size))
        kinds = [(queries, i < step.causal_sequences) for i, queries in enumerate(step.host_query_lengths)]
        groups, sequence, token = [], 0, 0
        for (queries, _), run in itertools.groupby(kinds):
            end = sequence + len(list(run))
            while sequence < end:
                count = min(most, end - sequence)
                groups.append(
                    Group(slice(sequence, sequence + count), slice(token, token + count * queries), queries)
                )
                sequence, token = sequence + count, token + count * queries
        return groups

    def visible(self, group: Group) -> Tensor:
        """Bool [sequences, queries, the page table's slots]. From tensors alone, so it can be replayed."""
        if group.tokens.start not in self._visible:
            self._visible[group.tokens.start] = self._find_visible(group)
        return self._visible[group.tokens.start]

    def _find_visible(self, group: Group) -> Tensor:
        step, device = self.step, self.step.slots.device
        cached = step.kv_lengths[group.sequences, None, None] - group.queries
        # Negative for cached keys, then counting the step's own tokens: [sequences, 1, slots]
        node = torch.arange(step.page_table.shape[1] * self.page_size, device=device) - cached
        if group.sequences.start < step.causal_sequences:
            return node <= torch.arange(group.queries, device=device)[:, None]
        assert step.tree_mask is not None
        words = step.tree_mask[
            group.tokens.start - self.causal_tokens : group.tokens.stop - self.causal_tokens
        ]
        bits = (words[..., None] >> torch.arange(32, dtype=torch.int32, device=device)) & 1
        tree = bits.view(len(node), group.queries, -1)
        in_tree = tree.gather(2, node.clamp(0, group.queries - 1).expand(-1, group.queries, -1))
        return (node < 0) | ((node < group.queries) & (in_tree > 0))


def attend(query: Tensor, cache: PagedCache, views: StepViews, group: Group, scale: float) -> Tensor:
    """query: all of the step's, [tokens, heads, head_size]. Returns the group's rows."""
    step = views.step
    pages = step.page_table[group.sequences]
    if len(set(step.host_query_lengths)) > 1:  # a step that is replayed is uniform, and needs its full width
        pages = pages[:, : math.ceil(max(step.host_kv_lengths[group.sequences]) / views.page_size)]
    sequences, slots = len(pages), pages.shape[1] * views.page_size
    kv_heads, head_size = cache.keys.shape[2:]
    visible = views.visible(group)[:, None, None, :, :slots]  # [sequences, 1, 1, queries, slots]

    def gather(stored: Tensor) -> Tensor:
        """[sequences, kv_heads, slots, head_size]"""
        return (
            stored.index_select(0, pages.flatten())
            .view(sequences, slots, kv_heads, -1)
            .transpose(1, 2)
            .float()
        )

    keys = gather(cache.keys)
    # Slots past a sequence's end may hold anything, and zero times NaN is NaN.
    values = gather(cache.values).masked_fill(~visible.any(3).transpose(2, 3), 0)
    # [sequences, kv_heads, heads for each, queries, head_size]
    queries = (
        query[group.tokens].reshape(sequences, group.queries, kv_heads, -1, head_size).permute(0, 2, 3, 1, 4)
    )
    chunk = max(1, MAX_SCORES // (sequences * query.shape[1] * slots))
    parts = []
    for part, sees in zip(queries.float().split(chunk, 3), visible.split(chunk, 3), strict=True):
        scores = (part.flatten(2, 3) @ keys.transpose(2, 3)).unflatten(2, part.shape[2:4]) * scale
        shares = scores.masked_fill(~sees, -math.inf).softmax(-1)
        parts.append((shares.flatten(2, 3) @ values).view(part.shape))
    return torch.cat(parts, 3).permute(0, 3, 1, 2, 4).reshape(-1, *query.shape[1:]).to(query.dtype)
