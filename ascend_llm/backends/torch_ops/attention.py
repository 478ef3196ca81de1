"""Paged attention in plain PyTorch."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_llm.backends.step import BareStep, Step

# These bound the working memory, whatever the batch and the context are.
MAX_GATHERED_SLOTS = 1 << 16
MAX_SCORES = 1 << 25


class PagedCache:
    """One layer's part of a pool, in the layout that the vendor's operators want."""

    def __init__(self, key_pool: Tensor, value_pool: Tensor, layer: int) -> None:
        """The pools are [layers, pages, page_size, kv_heads, head_size]."""
        self.key_pool, self.value_pool, self.layer = key_pool, value_pool, layer
        self.keys, self.values = key_pool[layer], value_pool[layer]
        self.pools = [key_pool, value_pool]


class SequenceBatch(NamedTuple):
    """Adjacent sequences with equally many queries, all causal or all with a tree."""

    first_sequence: int
    first_token: int
    size: int
    queries: int
    has_tree: bool

    @property
    def sequences(self) -> slice:
        return slice(self.first_sequence, self.first_sequence + self.size)

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + self.size * self.queries)

    def split(self, most: int) -> Iterator["SequenceBatch"]:
        for start in range(0, self.size, most):
            first_sequence, first_token = self.first_sequence + start, self.first_token + start * self.queries
            size = min(most, self.size - start)
            yield SequenceBatch(first_sequence, first_token, size, self.queries, self.has_tree)


@cache
def _single_bits(device: torch.device) -> Tensor:
    return (1 << torch.arange(32, device="cpu")).int().to(device)


def join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class StepViews(BareStep):
    """What the layers derive from a step, computed when the first of them asks."""

    def __init__(self, step: Step, page_size: int, dtype: torch.dtype) -> None:
        super().__init__(step)
        self.page_size = page_size
        self.dtype = dtype
        self.causal_tokens = sum(step.host_query_lengths[: step.causal_sequences])
        self._derived: dict[Hashable, Tensor] = {}

    def once(self, key: Hashable, derive: Callable[[], Tensor]) -> Tensor:
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    @cached_property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, 1, rotary_size]."""
        cos, sin = (torch.cat([half, half], -1).to(self.dtype) for half in (self.step.cos, self.step.sin))
        return cos[:, None], sin[:, None]

    @cached_property
    def page_counts(self) -> list[int]:
        """How many pages each sequence reads."""
        return [math.ceil(length / self.page_size) for length in self.step.host_kv_lengths]

    def pool_page_table(self, cache: PagedCache) -> Tensor:
        """The page table, with this layer's pages numbered as they lie in the whole pool."""
        layers, pages = cache.key_pool.shape[:2]
        table = self.step.page_table

        def for_every_layer() -> Tensor:
            first_pages = torch.arange(0, layers * pages, pages, dtype=torch.int32, device=table.device)
            return table + first_pages[:, None, None]

        return self.once(("page tables", layers), for_every_layer)[cache.layer]

    @cached_property
    def slots(self) -> Tensor:
        return self.step.slots.long()

    @cached_property
    def batches(self) -> list[SequenceBatch]:
        step = self.step
        kinds = [(queries, i >= step.causal_sequences) for i, queries in enumerate(step.host_query_lengths)]
        batches, sequence, token = [], 0, 0
        for (queries, has_tree), run in itertools.groupby(kinds):
            batch = SequenceBatch(sequence, token, len(list(run)), queries, has_tree)
            batches.append(batch)
            sequence, token = batch.sequences.stop, batch.tokens.stop
        return batches

    def visible(self, batch: SequenceBatch) -> Tensor:
        """Bool [sequences, queries, the page table's slots]. From tensors alone, so it can be replayed."""
        return self.once(("visible", batch), lambda: self._find_visible(batch))

    def _find_visible(self, batch: SequenceBatch) -> Tensor:
        step, device = self.step, self.step.slots.device
        cached = step.kv_lengths[batch.sequences, None, None] - batch.queries
        # Negative for cached keys, then counting the step's own tokens: [sequences, 1, slots]
        node = torch.arange(step.page_table.shape[1] * self.page_size, device=device) - cached
        if not batch.has_tree:
            return node <= torch.arange(batch.queries, device=device)[:, None]
        assert step.tree_mask is not None
        first_row = batch.first_token - self.causal_tokens
        words = step.tree_mask[first_row : first_row + batch.size * batch.queries]
        bits = (words[..., None] & _single_bits(device)) != 0  # torch_npu's `>>` does not broadcast
        tree = bits.int().view(len(node), batch.queries, -1)
        in_tree = tree.gather(2, node.clamp(0, batch.queries - 1).expand(-1, batch.queries, -1))
        return (node < 0) | ((node < batch.queries) & (in_tree > 0))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the start of each head, whose first half is paired with its second."""
    turning = x[..., : cos.shape[-1]]
    first, second = turning.chunk(2, -1)
    return with_unrotated(turning * cos + torch.cat([-second, first], -1) * sin, x)


def deinterleave(x: Tensor, turned: int) -> Tensor:
    """Of the first `turned` numbers of each head, puts the even ones first."""
    return with_unrotated(torch.unflatten(x[..., :turned], -1, (-1, 2)).mT.flatten(-2), x)


def with_unrotated(rotated: Tensor, x: Tensor) -> Tensor:
    """Adds what RoPE left of x's heads."""
    size = rotated.shape[-1]
    return rotated if size == x.shape[-1] else torch.cat([rotated, x[..., size:]], -1)


def scale_query(query: Tensor, step: Step) -> Tensor:
    if step.query_scale is None:
        return query
    return (query * step.query_scale[:, None, None]).to(query.dtype)


def write_kv(key: Tensor, value: Tensor, cache: PagedCache, views: StepViews) -> None:
    cache.keys.flatten(0, 1).index_copy_(0, views.slots, key)
    cache.values.flatten(0, 1).index_copy_(0, views.slots, value)


def pages_of(views: StepViews, batch: SequenceBatch) -> Tensor:
    """Its rows of the page table. A step that is replayed is uniform, and needs their full width."""
    step = views.step
    pages = step.page_table[batch.sequences]
    return (
        pages[:, : max(views.page_counts[batch.sequences])]
        if len(set(step.host_query_lengths)) > 1
        else pages
    )


def gatherable(views: StepViews, batch: SequenceBatch) -> Iterator[SequenceBatch]:
    return batch.split(max(1, MAX_GATHERED_SLOTS // (views.step.page_table.shape[1] * views.page_size)))


def attend(query: Tensor, cache: PagedCache, views: StepViews, batch: SequenceBatch, scale: float) -> Tensor:
    """query: all of the step's, [tokens, heads, head_size]. Returns the batch's rows."""
    return join([_attend_at_once(query, cache, views, part, scale) for part in gatherable(views, batch)])


def _attend_at_once(
    query: Tensor, cache: PagedCache, views: StepViews, batch: SequenceBatch, scale: float
) -> Tensor:
    pages = pages_of(views, batch)
    sequences, slots = len(pages), pages.shape[1] * views.page_size
    kv_heads, head_size = cache.keys.shape[2:]
    visible = views.visible(batch)[:, None, None, :, :slots]  # [sequences, 1, 1, queries, slots]

    def gather(stored: Tensor) -> Tensor:
        """[sequences, kv_heads, slots, head_size]"""
        gathered = stored.index_select(0, pages.flatten()).view(sequences, slots, kv_heads, -1)
        return gathered.transpose(1, 2).float()

    keys = gather(cache.keys)
    # Slots past a sequence's end may hold anything, and zero times NaN is NaN.
    values = gather(cache.values).masked_fill(~visible.any(3).transpose(2, 3), 0)
    queries = query[batch.tokens].reshape(sequences, batch.queries, kv_heads, -1, head_size)
    queries = queries.permute(0, 2, 3, 1, 4)  # [sequences, kv_heads, heads for each, queries, head_size]
    chunk = max(1, MAX_SCORES // (sequences * query.shape[1] * slots))
    parts = []
    for part, sees in zip(queries.float().split(chunk, 3), visible.split(chunk, 3), strict=True):
        scores = (part.flatten(2, 3) @ keys.transpose(2, 3)).unflatten(2, part.shape[2:4]) * scale
        shares = scores.masked_fill(~sees, -math.inf).softmax(-1)
        parts.append((shares.flatten(2, 3) @ values).view(part.shape))
    context = torch.cat(parts, 3).permute(0, 3, 1, 2, 4).reshape(-1, *query.shape[1:])
    return context.to(query.dtype).contiguous()
