"""vllm-ascend's metadata builder, KV write and paged attention, eagerly and in its own graphs."""

from __future__ import annotations

import itertools
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from npu_sim.outside import stubs
from npu_sim.outside.base import Case, Pairs, random
from npu_sim.outside.stubs import theirs
from torch import Tensor

HEADS, KV_HEADS, BLOCK_SIZE = 8, 2, 128
SEQUENCES, BLOCKS_EACH = 3, 6
PADDING_SLOT = -1
LAYER = SimpleNamespace(layer_name="attention", _k_scale_float=1.0, _v_scale_float=1.0)


class Batch:
    """Three sequences in one paged cache. Their keys and values are also kept whole, for the reference."""

    def __init__(self, dtype: torch.dtype, head_size: int = 128) -> None:
        module = theirs("attention.attention_v1")
        self.dtype, self.head_size, self.states = dtype, head_size, module.AscendAttentionState
        self.builder = module.AscendAttentionMetadataBuilder(None, [], stubs.vllm_config, torch.device("npu"))
        self.attention = module.AscendAttentionBackendImpl(
            HEADS, head_size, head_size**-0.5, KV_HEADS, None, None, "auto", None, "decoder", None
        )
        blocks = SEQUENCES * BLOCKS_EACH
        # vLLM keeps block 0 for padding. The others are shuffled, so that the table matters.
        self.table = (torch.randperm(blocks) + 1).view(SEQUENCES, BLOCKS_EACH).int()
        shape = module.AscendAttentionBackend.get_kv_cache_shape(blocks + 1, BLOCK_SIZE, KV_HEADS, head_size)
        self.cache = tuple(torch.zeros(shape, dtype=dtype).npu())
        self.history = [torch.empty(2, 0, KV_HEADS, head_size, dtype=torch.float64)] * SEQUENCES

    def advance(self, state: str, counts: list[int], padding: int = 0) -> tuple[Tensor, Any, Tensor]:
        """Gives each sequence new tokens. Returns their fused QKV, the metadata and the right output."""
        qkv = random(sum(counts) + padding, HEADS + 2 * KV_HEADS, self.head_size, dtype=self.dtype)
        slots, expected = [], []
        for row, new in enumerate(qkv[: sum(counts)].double().split(counts)):
            query, key, value = new.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            positions = self.history[row].shape[1] + torch.arange(len(new))
            slots += (self.table[row, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE).tolist()
            self.history[row] = torch.cat([self.history[row], torch.stack([key, value])], dim=1)
            expected.append(_causal_attention(query, positions, *self.history[row]))

        # A graph's unused rows are requests of one token, with no keys and no slot.
        starts = torch.tensor([0, *itertools.accumulate(counts + [1] * padding)], dtype=torch.int32)
        lengths = torch.tensor([kept.shape[1] for kept in self.history] + [0] * padding, dtype=torch.int32)
        common = theirs("attention.utils").AscendCommonAttentionMetadata(
            query_start_loc=starts.npu(),
            query_start_loc_cpu=starts,
            seq_lens=lengths.npu(),
            seq_lens_cpu=lengths,
            num_reqs=len(lengths),
            num_actual_tokens=len(qkv),
            num_input_tokens=len(qkv),
            max_query_len=max(counts),
            block_table_tensor=torch.cat([self.table, self.table.new_zeros(padding, BLOCKS_EACH)]).npu(),
            slot_mapping=torch.tensor(slots + [PADDING_SLOT] * padding, dtype=torch.int32).npu(),
            attn_state=self.states[state],
        )
        return qkv.npu(), self.builder.build(0, common), torch.cat(expected)

    def forward(self, qkv: Tensor, metadata: Any) -> Tensor:
        query, key, value = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        query = query.contiguous()  # as the rotary embedding leaves it
        return self.attention.forward(LAYER, query, key, value, self.cache, metadata, torch.empty_like(query))

    def step(self, state: str, counts: list[int]) -> tuple[Tensor, Tensor]:
        qkv, metadata, expected = self.advance(state, counts)
        return self.forward(qkv, metadata), expected


def _causal_attention(query: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """query: [tokens, heads, head_size]. keys and values: [length, kv_heads, head_size]."""
    keys, values = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query, keys) / query.shape[-1] ** 0.5
    scores.masked_fill_(torch.arange(len(keys)) > positions[:, None], -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def _prefill(dtype: torch.dtype) -> Pairs:
    """Also reads the cache back, since this step does not."""
    batch = Batch(dtype)
    pairs = [batch.step("PrefillNoCache", [130, 1, 37])]
    for blocks, history in zip(batch.table, batch.history, strict=True):
        for cache, expected in zip(batch.cache, history, strict=True):
            pairs.append((cache.cpu()[blocks].flatten(0, 1)[: len(expected)], expected))
    return pairs


def _after_prefill(state: str, steps: list[list[int]], dtype: torch.dtype, head_size: int = 128) -> Pairs:
    batch = Batch(dtype, head_size)
    batch.step("PrefillNoCache", [127, 5, 130])
    return [batch.step(state, counts) for counts in steps]


def _shared_prefix(dtype: torch.dtype) -> Pairs:
    batch = Batch(dtype)
    batch.step("PrefillNoCache", [BLOCK_SIZE, 1, 1])
    batch.table[:, 0] = batch.table[0, 0].item()
    batch.history = [batch.history[0]] * SEQUENCES
    return [batch.step("PrefillCacheHit", [3, 20, 9])]


def _replayed_decode(dtype: torch.dtype) -> Pairs:
    graphs, batch = theirs("compilation.updatable_graph"), Batch(dtype)
    batch.step("PrefillNoCache", [126, 5, 130])
    qkv, captured, _ = batch.advance("DecodeOnly", [1, 1, 1], padding=1)
    batch.forward(qkv, captured)
    graph, update_stream = graphs.UpdatableGraph(), torch.npu.Stream()
    with mock.patch.dict(stubs.forward_context.additional_kwargs, capturing=True), torch.npu.graph(graph):
        out = batch.forward(qkv, captured)

    pairs = []
    for _ in range(2):
        new_qkv, metadata, expected = batch.advance("DecodeOnly", [1, 1, 1], padding=1)
        qkv.copy_(new_qkv)
        captured.slot_mapping.copy_(metadata.slot_mapping)
        tasks = graph.resolve_tasks(graphs.ContextSource({LAYER.layer_name: metadata}))
        graph.update(update_stream, tasks)
        graph.replay()
        pairs.append((out[:SEQUENCES].cpu(), expected))
    return pairs


_OPERATORS = ("npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score")
_DECODE_STEPS = [[1, 1, 1]] * 2  # the first sequence fills its block, and then starts another
CASES = [
    Case("attention: KV write and prefill", _prefill, _OPERATORS),
    Case(
        "attention: chunked prefill beside decoding",
        partial(_after_prefill, "ChunkedPrefill", [[1, 140, 200], [1, 1, 200]]),
        _OPERATORS,
    ),
    Case("attention: prefill after a shared prefix", _shared_prefix, _OPERATORS),
    Case("attention: decode", partial(_after_prefill, "DecodeOnly", _DECODE_STEPS), _OPERATORS),
    Case("attention: chains of drafts", partial(_after_prefill, "SpecDecoding", [[4, 4, 4]]), _OPERATORS),
    Case("attention: padded decode in a graph", _replayed_decode, _OPERATORS, ("replay_ignores_update",)),
]
