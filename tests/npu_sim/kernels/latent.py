"""The cache write of latent attention, the indexer, and attention over the keys that it selects."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from npu_sim import faults
from npu_sim.kernels.base import (
    HALVES,
    Compute,
    kernel,
    poison,
    require,
    require_contiguous,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)
from torch import Tensor


@kernel()
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    epsilon: float,
    cache_mode: str,
) -> Compute:
    if cache_mode != "PA":
        raise NotImplementedError("The simulated NPU models only cache_mode PA.")
    require_dtype(HALVES, kv=kv)
    require_dtype((kv.dtype,), gamma=gamma, cos=cos, sin=sin, k_cache=k_cache, ckv_cache=ckv_cache)
    require_dtype((torch.int64,), index=index)
    require_rank((4,), kv=kv, k_cache=k_cache)
    batch, _, length, _ = kv.shape
    require_shape((batch, 1, length, 576), kv=kv)
    require_shape((512,), gamma=gamma)
    require_shape((batch, 1, length, 64), cos=cos, sin=sin)
    require_shape((batch * length,), index=index)
    require_shape((*k_cache.shape[:2], 1, 64), k_cache=k_cache)
    require_shape((*k_cache.shape[:2], 1, 512), ckv_cache=ckv_cache)
    require_contiguous(k_cache=k_cache, ckv_cache=ckv_cache)

    def compute() -> tuple[Tensor, Tensor, Tensor, Tensor]:
        require_range(0, k_cache.shape[:2].numel(), index=index)
        require(len(index.unique()) == len(index), "index must not repeat a slot")
        latent, rotary = kv.float().split([512, 64], -1)
        latent = latent * torch.rsqrt(latent.square().mean(-1, keepdim=True) + epsilon) * gamma.float()
        even, odd = (
            rotary.chunk(2, -1)
            if "store_pairs_halves" in faults.active
            else (rotary[..., ::2], rotary[..., 1::2])
        )
        rotary = torch.cat([even, odd], -1) * cos.float() + torch.cat([-odd, even], -1) * sin.float()
        k_cache.view(-1, 64)[index] = rotary.view(-1, 64).to(kv.dtype)
        ckv_cache.view(-1, 512)[index] = latent.view(-1, 512).to(kv.dtype)
        return k_cache, ckv_cache, poison(rotary.shape, kv.dtype), poison(latent.shape, kv.dtype)

    return compute


class _Sequences:
    """Packed queries over a paged cache, causal from the right."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        table: Tensor | None,
        ends: Tensor | None,
        lengths: Tensor | None,
        form: tuple[str, str, int],
    ) -> None:
        if form != ("TND", "PA_BSND", 3) or table is None or ends is None or lengths is None:
            raise NotImplementedError("The simulated NPU models only TND over PA_BSND, in sparse_mode 3.")
        require_dtype(HALVES, query=query)
        require_dtype((query.dtype,), key=key)
        require_rank((3,), query=query)
        require_shape((*key.shape[:2], 1, query.shape[2]), key=key)
        require_contiguous(query=query, key=key)
        require_dtype((torch.int32,), block_table=table, query_lengths=ends, key_lengths=lengths)
        require_rank((2,), block_table=table)
        require_shape(table.shape[:1], query_lengths=ends, key_lengths=lengths)
        self._key, self._table, self._ends, self._lengths, self._tokens = (
            key,
            table,
            ends,
            lengths,
            len(query),
        )

    def seen_slots(self) -> Iterator[Tensor]:
        """For each token."""
        start, (blocks, size) = 0, self._key.shape[:2]
        require(int(self._ends[-1]) == self._tokens, "the query lengths must be running sums")
        for pages, end, length in zip(self._table, self._ends.tolist(), self._lengths.tolist(), strict=True):
            require(end - start <= length <= len(pages) * size, "the key lengths do not fit")
            require_range(0, blocks, block_table=pages[: -(-length // size)])
            slots = (pages[:, None].long() * size + torch.arange(size, device="cpu")).flatten()
            yield from (slots[: length - end + token + 1] for token in range(start, end))
            start = end


@kernel()
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    block_table: Tensor | None,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> Compute:
    form = layout_query, layout_key, sparse_mode
    sequences = _Sequences(query, key, block_table, actual_seq_lengths_query, actual_seq_lengths_key, form)
    require(query.shape[1] <= 64 and query.shape[2] == 128, "there are up to 64 heads of size 128")
    require(
        0 < sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "sparse_count is out of range"
    )
    require_dtype((query.dtype,), weights=weights)
    require_shape(query.shape[:2], weights=weights)
    require_contiguous(weights=weights)

    def compute() -> tuple[Tensor, Tensor]:
        out = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32, device="cpu")
        for token, slots in enumerate(sequences.seen_slots()):
            scores = query[token].float() @ key.view(-1, 128)[slots].float().T
            totals = weights[token].float() @ (
                scores if "indexer_without_relu" in faults.active else scores.relu()
            )
            out[token, 0, : len(slots)] = totals.sort(descending=True, stable=True).indices[:sparse_count]
        return out, query.new_empty(0)

    return compute


@kernel()
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    block_table: Tensor | None,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_kv: Tensor | None,
    query_rope: Tensor,
    key_rope: Tensor,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
) -> Compute:
    form = layout_query, layout_kv, sparse_mode
    sequences = _Sequences(query, key, block_table, actual_seq_lengths_query, actual_seq_lengths_kv, form)
    require(attention_mode == 2 and query.shape[2] == 512, "only mode 2 is supported, with heads of size 512")
    require_shape(key.shape, value=value)
    require_shape((*query.shape[:2], 64), query_rope=query_rope)
    require_shape((*key.shape[:3], 64), key_rope=key_rope)
    require_shape((len(query), 1, sparse_indices.shape[-1]), sparse_indices=sparse_indices)
    require_dtype((query.dtype,), value=value, query_rope=query_rope, key_rope=key_rope)
    require_dtype((torch.int32,), sparse_indices=sparse_indices)
    require_contiguous(value=value, query_rope=query_rope, key_rope=key_rope, sparse_indices=sparse_indices)

    def compute() -> tuple[Tensor, Tensor, Tensor]:
        out = poison(query.shape, query.dtype)
        for token, seen in enumerate(sequences.seen_slots()):
            places = sparse_indices[token, 0, : int((sparse_indices[token] >= 0).sum())]
            require_range(0, len(seen), sparse_indices=places)  # which also puts the unused entries last
            keys, rotary_keys, values = (
                each.flatten(0, 2)[seen[places]].float() for each in (key, key_rope, value)
            )
            scores = query[token].float() @ keys.T
            if "key_rope_ignored" not in faults.active:
                scores += query_rope[token].float() @ rotary_keys.T
            out[token] = (scores * scale_value).softmax(-1) @ values
        return out, poison((0,), torch.float32), poison((0,), torch.float32)

    return compute
