"""The vendor's latent attention, its cache write and its indexer. None of them takes a tree's mask."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.ascend.ops.attention import causal_pattern
from ascend_llm.backends.step import MAX_GRAPH_TOKENS
from ascend_llm.backends.torch_ops import latent as plain
from ascend_llm.backends.torch_ops.attention import SequenceBatch, StepViews, join
from ascend_llm.backends.torch_ops.latent import LatentCache

MOST_QUERIES, HEAD_COUNTS = 16, (32, 64, 128)  # that the dense operator is documented to take


def write(parts: Sequence[Tensor | None], cache: LatentCache, views: StepViews) -> None:
    for part, pool in zip(parts, cache.pools, strict=False):
        if part is not None:
            rows = pool[cache.layer].flatten(0, 2)
            torch_npu.npu_scatter_nd_update_(rows, views.step.slots[:, None], part.contiguous())


def store(x: Tensor, weight: Tensor, epsilon: float, cache: LatentCache, views: StepViews) -> None:
    cos, sin = (each[:, None] for each in views.rotation)
    rows, caches = x.contiguous()[:, None, None], (cache.keys, cache.values)
    torch_npu.npu_kv_rmsnorm_rope_cache(
        rows, weight, cos, sin, views.slots, *caches, epsilon=epsilon, cache_mode="PA"
    )


def select_keys(query: Tensor, weights: Tensor, cache: LatentCache, views: StepViews, top_k: int) -> Tensor:
    parts, causal = [], slice(views.causal_tokens)
    if views.causal_tokens:
        table, ends, lengths = _causal_sequences(views)
        positions, _ = torch_npu.npu_lightning_indexer(
            query[causal].contiguous(),
            cache.pools[2][cache.layer],
            weights[causal].contiguous(),
            actual_seq_lengths_query=ends,
            actual_seq_lengths_key=lengths,
            block_table=table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=top_k,
            sparse_mode=3,
        )
        parts.append(positions[:, 0])
    trees = (batch for batch in views.batches if batch.has_tree)
    return join(parts + [plain.select_keys(query, weights, cache, views, batch, top_k) for batch in trees])


def attend_sparsely(
    query: Tensor, rotary_query: Tensor, cache: LatentCache, views: StepViews, scale: float, selected: Tensor
) -> Tensor:
    parts, causal = [], slice(views.causal_tokens)
    if views.causal_tokens:
        table, ends, lengths = _causal_sequences(views)
        context, *_ = torch_npu.npu_sparse_flash_attention(
            query[causal].contiguous(),
            cache.values,
            cache.values,
            selected[causal, None].contiguous(),
            scale,
            block_table=table,
            actual_seq_lengths_query=ends,
            actual_seq_lengths_kv=lengths,
            query_rope=rotary_query[causal].contiguous(),
            key_rope=cache.keys,
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=3,
            attention_mode=2,
        )
        parts.append(context)
    trees = (batch for batch in views.batches if batch.has_tree)
    return join(
        parts + [plain.attend(query, rotary_query, cache, views, batch, scale, selected) for batch in trees]
    )


def _causal_sequences(views: StepViews) -> tuple[Tensor, Tensor, Tensor]:
    """These operators take their lengths from the device, so a graph needs no update for them."""
    step, causal = views.step, slice(views.step.causal_sequences)
    ends = views.once("query ends", lambda: step.query_lengths[causal].cumsum(0, dtype=torch.int32))
    return step.page_table[causal], ends, step.kv_lengths[causal]


def attend(query: Tensor, rotary_query: Tensor, cache: LatentCache, views: StepViews, scale: float) -> Tensor:
    step, parts = views.step, []
    # A graph gives every call the lengths of whole sequences, so a step that may be one cannot be cut up.
    may_be_graph = len(views.batches) == 1 and len(step.logit_rows) == len(step.slots) <= MAX_GRAPH_TOKENS
    for batch in views.batches:
        if batch.has_tree or (batch.queries > MOST_QUERIES and may_be_graph):
            parts.append(plain.attend(query, rotary_query, cache, views, batch, scale, None))
            continue
        for tokens, table, lengths in _calls(cache, views, batch):
            shaped = (torch.unflatten(each[tokens], 0, (len(lengths), -1)) for each in (query, rotary_query))
            parts.append(_call(next(shaped), next(shaped), cache, table, lengths, scale).flatten(0, 1))
    return join(parts)


def _calls(
    cache: LatentCache, views: StepViews, batch: SequenceBatch
) -> Iterator[tuple[slice, Tensor, list[int]]]:
    """The tokens, the page table and the lengths of each. A long prompt goes as several short sequences.

    A call may not read more pages than its tensors have, and a page counts once for each reader.
    """
    table, lengths = views.pool_page_table(cache), views.step.host_kv_lengths
    counts, pool_pages = views.page_counts[batch.sequences], cache.key_pool.shape[:2].numel()
    most = pool_pages // max(counts)
    if batch.queries <= MOST_QUERIES:
        for part in batch.split(batch.size if sum(counts) <= pool_pages else most):
            yield part.tokens, table[part.sequences], list(lengths[part.sequences])
        return
    for part in batch.split(1):
        cached, done = lengths[part.first_sequence] - part.queries, 0
        while left := part.queries - done:
            size = min(left, MOST_QUERIES)
            ends = range(done + size, done + min(left // size, most) * size + 1, size)
            rows = table[part.sequences].expand(len(ends), -1).contiguous()
            yield (
                slice(part.first_token + done, part.first_token + ends[-1]),
                rows,
                [cached + end for end in ends],
            )
            done = ends[-1]


def _call(
    query: Tensor, rotary_query: Tensor, cache: LatentCache, table: Tensor, lengths: list[int], scale: float
) -> Tensor:
    """Both queries are [sequences, queries, heads, size]."""
    _, queries, heads, _ = query.shape
    padded = next(count for count in HEAD_COUNTS if count >= heads)
    if padded > heads:
        query, rotary_query = (
            functional.pad(each, (0, 0, 0, padded - heads)) for each in (query, rotary_query)
        )
    options: dict[str, Any] = {}
    if queries > 1:
        options = {"sparse_mode": 3, "atten_mask": causal_pattern(query.device)}
    latents, rotary_keys = (pool.flatten(0, 1).flatten(2) for pool in cache.pools[:2])
    context: Tensor
    context, _ = torch_npu.npu_fused_infer_attention_score(
        query.contiguous(),
        latents,
        latents,
        query_rope=rotary_query.contiguous(),
        key_rope=rotary_keys,
        block_table=table,
        block_size=latents.shape[1],
        actual_seq_lengths_kv=lengths,
        num_heads=padded,
        num_key_value_heads=1,
        scale=scale,
        input_layout="BSND",
        **options,
    )
    return context[:, :, :heads]
