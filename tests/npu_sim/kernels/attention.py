"""Fused attention over 16-bit keys and values, paged or not."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from npu_sim import faults
from npu_sim.kernels.base import (
    HALVES,
    Compute,
    Refusal,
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

_UNLIMITED = 2**31 - 1
_CAUSAL_SIDE = 2048
_SPLIT_KV = 2048  # beyond it, cores share the keys of a few queries, and their results are merged
_CAUSAL_SAMPLE = torch.ones(128, 128, dtype=torch.bool).triu(1)


def _as_bsnd(tensor: Tensor, layout: str, heads: int, name: str) -> Tensor:
    """A view [batch, length, heads, head_size]. TND has a batch of one."""
    require_rank((len(layout),), **{name: tensor})
    if layout == "BSH":
        require(tensor.shape[2] % heads == 0, f"{name} is {tensor.shape[2]} wide, which is not {heads} heads")
        return tensor.unflatten(2, (heads, -1))
    view = tensor[None] if layout == "TND" else tensor.transpose(1, 2) if layout == "BNSD" else tensor
    require(view.shape[2] == heads, f"{name} has {view.shape[2]} heads, but the call says {heads}")
    return view


def _per_sequence(lengths: list[int] | None, batch: int, limit: int, name: str) -> list[int]:
    if not lengths:
        return [limit] * batch
    require(
        len(lengths) == 1 or len(lengths) >= batch, f"{len(lengths)} {name} do not cover {batch} sequences"
    )
    require(min(lengths) >= 0 and max(lengths) <= limit, f"{name} must lie in [0, {limit}]: {lengths}")
    return lengths * batch if len(lengths) == 1 else lengths[:batch]


@dataclass
class _Span:
    """One sequence's rows of a [batch, length, ...] view."""

    batch: int
    start: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.start : self.start + self.length]


def _packed_spans(ends: list[int] | None, total: int, name: str) -> list[_Span]:
    if not ends:
        raise Refusal(f"TND needs {name}")
    spans = [_Span(0, start, end - start) for start, end in pairwise([0, *ends])]
    cumulative = ends[-1] == total and all(span.length >= 0 for span in spans)
    require(cumulative, f"TND {name} must be cumulative and end at {total}: {ends}")
    require(len(spans) <= 4096, "TND takes 4096 sequences at most")
    return spans


@dataclass
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    mask: Tensor | None
    query_lengths: list[int] | None
    kv_lengths: list[int] | None
    block_table: Tensor | None
    heads: int
    kv_heads: int
    scale: float
    pre_tokens: int
    next_tokens: int
    layout: str
    mode: int
    inner_precise: int
    block_size: int
    wants_lse: bool
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None

    def prepare(self) -> Compute:
        if self.layout not in ("BSH", "BSND", "BNSD", "TND") or self.mode == 4:
            raise NotImplementedError(f"The simulated NPU does not model {self.layout} in mode {self.mode}.")
        self.kv_heads = self.kv_heads or self.heads
        self._check_tensors()
        self.queries = _as_bsnd(self.query, self.layout, self.heads, "query")
        batch, length, _, self.head_size = self.queries.shape
        self.packed = self.layout == "TND"
        self.decoding = length == 1 and not self.packed  # takes another kernel, with other rules
        self._check_head_size()
        if self.packed:
            self.query_spans = _packed_spans(self.query_lengths, length, "query lengths")
        else:
            given = None if self.decoding else self.query_lengths
            lengths = _per_sequence(given, batch, length, "query lengths")
            self.query_spans = [_Span(row, 0, count) for row, count in enumerate(lengths)]
        width = self._lay_out_dense() if self.block_table is None else self._lay_out_pages(self.block_table)
        require(not self.decoding or width <= 262144, f"one query sees 262144 keys at most, not {width}")
        self._check_rope()
        self._check_mask(width)
        self._check_bias(width)
        return self._compute

    def _check_tensors(self) -> None:
        require_dtype(HALVES, query=self.query)
        require_dtype((self.query.dtype,), key=self.key, value=self.value, pse_shift=self.bias)
        require_dtype((torch.bool, torch.int8, torch.uint8), atten_mask=self.mask)
        require_contiguous(query=self.query, key=self.key, value=self.value)
        require_contiguous(atten_mask=self.mask, pse_shift=self.bias)
        require_shape(self.key.shape, value=self.value)
        require(0 < self.heads <= 256, f"there must be 1 to 256 query heads, not {self.heads}")
        require(
            self.kv_heads > 0
            and self.heads % self.kv_heads == 0
            and self.heads <= (64 if self.key_rope is None else 128) * self.kv_heads,
            f"{self.heads} query heads are not 1 to 64 times {self.kv_heads} key heads",
        )

    def _check_head_size(self) -> None:
        size = self.head_size
        require(
            size % 16 == 0 and size <= 512, f"the head size must be a multiple of 16 up to 512, not {size}"
        )
        # The documents leave out 64, which CANN's tiling code accepts.
        require(not self.packed or size in (64, 128, 192), f"TND needs head size 64, 128 or 192, not {size}")
        require(self.inner_precise in range(2 if self.decoding else 4), "inner_precise is out of range")

    def _check_rope(self) -> None:
        if self.query_rope is None and self.key_rope is None:
            return
        if self.layout != "BSND" or self.block_table is None:
            raise NotImplementedError("The simulated NPU models query_rope only in paged BSND.")
        require(self.query_rope is not None and self.key_rope is not None, "both rope inputs are needed")
        require_dtype((self.query.dtype,), query_rope=self.query_rope, key_rope=self.key_rope)
        require_contiguous(query_rope=self.query_rope, key_rope=self.key_rope)
        require_shape((*self.query.shape[:3], 64), query_rope=self.query_rope)
        require_shape((*self.key.shape[:2], 64), key_rope=self.key_rope)
        _, length, heads, size = self.query.shape
        fits = length <= 16 and heads in (32, 64, 128) and (size, self.kv_heads) == (512, 1)
        require(fits, "with query_rope there are up to 16 queries of 32, 64 or 128 heads of size 512")
        require(self.block_size in (16, 128), "with query_rope, block_size must be 16 or 128")
        require(
            (self.mode, self.mask is None) == ((0, True) if length == 1 else (3, False)),
            "wrong mask for query_rope",
        )

    def _lay_out_dense(self) -> int:
        self.keys = _as_bsnd(self.key, self.layout, self.kv_heads, "key")
        self.values = _as_bsnd(self.value, self.layout, self.kv_heads, "value")
        batch, width = len(self.queries), self.keys.shape[1]
        require_shape((batch, width, self.kv_heads, self.head_size), key=self.keys)
        if self.packed:
            self.kv_spans = _packed_spans(self.kv_lengths, width, "KV lengths")
            require(
                len(self.kv_spans) == len(self.query_spans), "the two lists of lengths must be equally long"
            )
        else:
            lengths = _per_sequence(self.kv_lengths, batch, width, "KV lengths")
            self.kv_spans = [_Span(row, 0, count) for row, count in enumerate(lengths)]
        return width

    def _lay_out_pages(self, table: Tensor) -> int:
        step, most = (16, 1024) if self.packed else (16, 512) if self.decoding else (128, 512)
        size, blocks, batch = self.block_size, len(self.key), len(self.query_spans)
        require(
            size % step == 0 and 0 < size <= most, f"block_size must be a multiple of {step} up to {most}"
        )
        if self.key.dim() == 4 and self.layout in ("BNSD", "TND"):
            require_shape((blocks, self.kv_heads, size, self.head_size), key=self.key)
            self.keys, self.values = self.key.transpose(1, 2), self.value.transpose(1, 2)
        else:
            require_shape((blocks, size, self.kv_heads * self.head_size), key=self.key)
            require(self.key.shape[2] <= 65535, "a cached position must hold 65535 elements at most")
            self.keys, self.values = (x.unflatten(2, (self.kv_heads, -1)) for x in (self.key, self.value))
        require(not self.decoding or self.key.numel() < 2**31, "the cache must have under 2^31 elements")
        require_dtype((torch.int32,), block_table=table)
        require_rank((2,), block_table=table)
        require(len(table) == batch, f"block_table has {len(table)} rows for {batch} sequences")
        require(self.kv_lengths, "paged attention needs the KV lengths")
        require(not self.packed or len(self.kv_lengths or ()) == batch, "TND needs one KV length a sequence")
        width = table.shape[1] * size
        lengths = _per_sequence(self.kv_lengths, batch, width, "KV lengths")
        needed = sum(-(-count // size) for count in lengths)
        require(needed <= blocks, f"the sequences use {needed} blocks in total, but the cache has {blocks}")
        self.kv_spans = [_Span(row, 0, count) for row, count in enumerate(lengths)]
        return width

    def _check_mask(self, width: int) -> None:
        mask, (batch, length) = self.mask, self.queries.shape[:2]
        require(self.mode in range(4), f"sparse_mode {self.mode} is not available for these inputs")
        if self.decoding:  # sparse_mode is documented to have no effect, so any mask counts as a full one
            self.mode, self.pre_tokens, self.next_tokens = 0, _UNLIMITED, _UNLIMITED
        if mask is None:
            require(self.mode == 0, f"sparse_mode {self.mode} needs atten_mask")
            return
        shape = tuple(mask.shape)
        if self.mode in (2, 3):
            fixed = shape in [(*ones, _CAUSAL_SIDE, _CAUSAL_SIDE) for ones in ((), (1,), (1, 1))]
            require(fixed, f"sparse_mode {self.mode} needs the 2048 x 2048 mask, not {shape}")
            return
        require(not self.packed, "TND takes no custom mask: use sparse_mode 3, or another layout")
        require_rank((2, 3, 4), atten_mask=mask)
        if mask.dim() == 2:
            mask = mask[:, None] if self.decoding else mask[None]
        elif mask.dim() == 4:
            require(shape[1] == 1, f"atten_mask must be shared by the heads, not {shape}")
            mask = mask[:, 0]
        fits = len(mask) in (1, batch) and mask.shape[1] >= length and mask.shape[2] >= width
        hint = " (with one query, sparse_mode has no effect)" if self.decoding else ""
        require(
            fits, f"atten_mask {shape} must cover {batch} sequences, {length} queries and {width} keys{hint}"
        )
        self.mask = mask.expand(batch, -1, -1)

    def _check_bias(self, width: int) -> None:
        if self.bias is not None:
            batch, length = self.queries.shape[:2]
            require(not self.packed, "TND takes no pse_shift")
            require_rank((4,), pse_shift=self.bias)
            rows, heads, queries, keys = self.bias.shape
            fits = rows in (1, batch) and heads == self.heads and queries >= length and keys >= width
            require(fits, f"pse_shift must cover {(batch, self.heads, length, width)}")
            self.bias = self.bias.expand(batch, -1, -1, -1)

    def _cached(self, tensor: Tensor, span: _Span) -> Tensor:
        """[kv_heads, keys, head_size]"""
        if self.block_table is None:
            rows = span.of(tensor)
        else:
            pages = self.block_table[span.batch, : -(-span.length // self.block_size)]
            require_range(0, len(tensor), block_table=pages)
            rows = tensor.index_select(0, pages).flatten(0, 1)[: span.length]
        return rows.float().transpose(0, 1)

    def _blocked(self, row: int, queries: int, keys: int) -> Tensor | None:
        """[queries, keys], true where a query must not look."""
        if self.mask is None:
            return None
        ahead = torch.arange(keys, device="cpu") - torch.arange(queries, device="cpu")[:, None]
        if self.mode in (2, 3):
            return ahead > (keys - queries if self.mode == 3 else 0)
        blocked = self.mask[row, :queries, :keys] != 0
        if "mask_past_512" in faults.active:
            blocked[:, 512:] = False
        if self.mode == 0:
            blocked |= (ahead > self.next_tokens) | (-ahead > self.pre_tokens)
        return blocked

    def _check_causal_pattern(self, mask: Tensor) -> None:
        """Samples the mask, since reading all of it would cost more than the attention."""
        square = mask.view(_CAUSAL_SIDE, _CAUSAL_SIDE)
        for sample in (square[:128, :128], square[::16, ::16]):
            require(
                torch.equal(sample != 0, _CAUSAL_SAMPLE), "the mask must be true strictly above its diagonal"
            )

    def _compute(self) -> tuple[Tensor, Tensor]:
        if self.mode in (2, 3) and self.mask is not None:
            self._check_causal_pattern(self.mask)
        result = poison(self.query.shape, self.query.dtype)  # rows past a sequence's query length stay so
        out = _as_bsnd(result, self.layout, self.heads, "out")
        lse = poison((*out.shape[:3], 1), torch.float32)
        for row, (span, kv_span) in enumerate(zip(self.query_spans, self.kv_spans, strict=True)):
            count, keys = span.length, kv_span.length
            if count == 0 or keys == 0:
                span.of(out).zero_()
                continue
            query = span.of(self.queries).float().transpose(0, 1).reshape(self.kv_heads, -1, self.head_size)
            scores = (query @ self._cached(self.keys, kv_span).mT * self.scale).view(self.heads, count, keys)
            if (
                self.query_rope is not None
                and self.key_rope is not None
                and "key_rope_ignored" not in faults.active
            ):
                rotary_keys = self._cached(self.key_rope[:, :, None], kv_span)
                scores += span.of(self.query_rope).float().transpose(0, 1) @ rotary_keys.mT * self.scale
            if self.bias is not None:
                scores += self.bias[row, :, :count, :keys]
            blocked = self._blocked(row, count, keys)
            if blocked is not None:
                scores.masked_fill_(blocked, -torch.inf)
            weights = scores.softmax(-1)  # NaN for a row that sees nothing, unless it is corrected
            if "split_kv_unweighted" in faults.active and count <= 16 and keys > _SPLIT_KV:
                weights = torch.cat([part.softmax(-1) for part in scores.split(_SPLIT_KV, -1)], -1)
                weights = weights.nan_to_num(0) / -(-keys // _SPLIT_KV)
            if blocked is not None and (self.inner_precise >= 2 or self.mode == 3):
                weights.masked_fill_(blocked.all(-1, keepdim=True), 0)
            mixed = weights.view(self.kv_heads, -1, keys) @ self._cached(self.values, kv_span)
            span.of(out).copy_(mixed.view(self.heads, count, -1).transpose(0, 1))
            if self.wants_lse:
                span.of(lse).copy_(scores.logsumexp(-1, keepdim=True).transpose(0, 1))
        if not self.wants_lse:
            return result, lse.new_empty(0)
        return result, lse[0] if self.packed else lse.transpose(1, 2).contiguous()


@kernel()
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse_shift: Tensor | None,
    atten_mask: Tensor | None,
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    block_table: Tensor | None,
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    sparse_mode: int,
    inner_precise: int,
    block_size: int,
    softmax_lse_flag: bool,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
) -> Compute:
    return _Attention(
        query,
        key,
        value,
        pse_shift,
        atten_mask,
        actual_seq_lengths,
        actual_seq_lengths_kv,
        block_table,
        num_heads,
        num_key_value_heads,
        scale,
        pre_tokens,
        next_tokens,
        input_layout,
        sparse_mode,
        inner_precise,
        block_size,
        softmax_lse_flag,
        query_rope,
        key_rope,
    ).prepare()


@kernel()
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse_shift: Tensor | None,
    atten_mask: Tensor | None,
    actual_seq_qlen: list[int] | None,
    actual_seq_kvlen: list[int] | None,
    block_table: Tensor | None,
    num_query_heads: int,
    num_key_value_heads: int,
    softmax_scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    sparse_mode: int,
    inner_precise: int,
    block_size: int,
    return_softmax_lse: bool,
) -> Compute:
    return _Attention(
        query,
        key,
        value,
        pse_shift,
        atten_mask,
        actual_seq_qlen,
        actual_seq_kvlen,
        block_table,
        num_query_heads,
        num_key_value_heads,
        softmax_scale,
        pre_tokens,
        next_tokens,
        input_layout,
        sparse_mode,
        inner_precise,
        block_size,
        return_softmax_lse,
    ).prepare()
