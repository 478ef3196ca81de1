"""Writing keys and values into a paged cache."""

from __future__ import annotations

import torch
from npu_sim import runtime
from npu_sim.kernels.base import (
    FLOATS,
    Compute,
    junk,
    kernel,
    require,
    require_contiguous,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)
from torch import Tensor

_INDICES = (torch.int32, torch.int64)


def _write(target: Tensor, where: tuple[Tensor, ...], flat_places: Tensor, rows: Tensor) -> None:
    """A place that is named twice gets junk, since nothing is promised about it."""
    target[where] = rows
    _, inverse, counts = flat_places.unique(return_inverse=True, return_counts=True)
    if len(counts) < len(flat_places):
        repeated = counts[inverse] > 1
        target[tuple(index[repeated] for index in where)] = junk(target.dtype)


@kernel()
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None,
) -> Compute:
    require(cache_mode in (None, "Norm", "PA_NZ"), f"cache_mode must be Norm or PA_NZ, not {cache_mode}")
    require_dtype((*FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32), key=key)
    require_dtype((key.dtype,), value=value, key_cache=key_cache, value_cache=value_cache)
    require_dtype(_INDICES, slot_mapping=slot_mapping)
    require_contiguous(key=key, value=value, key_cache=key_cache, value_cache=value_cache, slots=slot_mapping)
    require_rank((3,), key=key, value=value)
    require_rank((4,), key_cache=key_cache, value_cache=value_cache)
    require(key.shape[:2] == value.shape[:2], "key and value must have the same tokens and heads")
    require_shape((len(key),), slot_mapping=slot_mapping)
    tiled = cache_mode == "PA_NZ"
    blocks, block_size = len(key_cache), key_cache.shape[2 if tiled else 1]
    tile = 32 // key.itemsize
    for name, rows, cache in (("key_cache", key, key_cache), ("value_cache", value, value_cache)):
        _, heads, size = rows.shape
        shape = (
            (blocks, heads * size // tile, block_size, tile) if tiled else (blocks, block_size, heads, size)
        )
        require_shape(shape, **{f"with cache_mode={cache_mode}, {name}": cache})

    def compute() -> None:
        require_range(-1, blocks * block_size, slot_mapping=slot_mapping)
        # The documents do not say so, but vllm-ascend pads with -1, and the vendor's golden skips it.
        written = slot_mapping >= 0
        slots = slot_mapping[written].long()
        for rows, cache in ((key, key_cache), (value, value_cache)):
            pages = cache.transpose(1, 2) if tiled else cache  # [blocks, block_size, ...]
            where = (slots // block_size, slots % block_size)
            _write(pages, where, slots, rows.view(len(rows), *pages.shape[2:])[written])

    return compute


@kernel(on_310p=True)
def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Compute:
    require_dtype((*FLOATS, torch.bool, *(() if runtime.IS_310P else (torch.int64, torch.int8))), input=input)
    require_dtype((input.dtype,), updates=updates)
    require_dtype(_INDICES, indices=indices)
    require(indices.dim() >= 2, "indices must have at least 2 dimensions")
    depth = indices.shape[-1]
    require(0 < depth <= input.dim(), f"indices address {depth} axes of a {input.dim()}-D input")
    require_shape((*indices.shape[:-1], *input.shape[depth:]), updates=updates)

    def compute() -> Tensor:
        where = indices.reshape(-1, depth).long().unbind(1)
        places = torch.zeros_like(where[0])
        for index, size in zip(where, input.shape, strict=False):
            require_range(0, size, indices=index)
            places = places * size + index
        _write(input, where, places, updates.reshape(len(places), *input.shape[depth:]))
        return input

    return compute


@kernel(on_310p=True)
def npu_scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Compute:
    result = torch.empty_like(input)
    update = npu_scatter_nd_update_(result, indices, updates)

    def compute() -> Tensor:
        result.copy_(input)
        return update()

    return compute
