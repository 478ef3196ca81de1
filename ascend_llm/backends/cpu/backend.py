"""The cpu backend: float32 activations through our own kernels."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm import _C
from ascend_llm.backends import early_memory
from ascend_llm.backends.cpu.memory import BlockPool, WeightArena, as_array, map_zeros
from ascend_llm.backends.cpu.packing import FORMATS, PANEL, Packed, pack_float
from ascend_llm.backends.cpu.states import StripStates
from ascend_llm.backends.interface import Backend, DeltaTokens, Experts, Graph
from ascend_llm.backends.sampling import Masks, Sampled, SamplingBatch, Scores, mask_words
from ascend_llm.backends.shapes import DeltaShape, LatentShape, SigmoidRouting
from ascend_llm.backends.step import BareStep, Step
from ascend_llm.errors import check_choice
from ascend_llm.util.host import INSTRUCTION_SET_VARIABLE, cpu_name, default_threads, host_memory
from ascend_llm.util.interrupts import DeferredInterrupts

# In numbers. malloc would map and zero these afresh in every layer. Larger ones are not worth keeping.
POOLED_SIZES = range(1 << 19, 1 << 23)


@dataclass(frozen=True)
class PanelCache:
    keys: NDArray[Any]  # [kv_heads, pages, head_size, 16]: a page is a panel
    values: NDArray[Any]  # [kv_heads, pages, 16, head_size]


class LatentRows(list[NDArray[Any]]):
    """[pages, 16, size] for each part of a LatentShape."""


@dataclass(frozen=True)
class RecordedStep:
    actions: list[Callable[[], object]]  # runs of kernels, with any torch code between them
    forward: Callable[[], Tensor]  # keeps alive the weights, caches and inputs that the recording points at
    result: Tensor

    def replay(self, step: Step) -> Tensor:
        for action in self.actions:
            action()
        return self.result

    def wait(self) -> None:
        """A replay has finished when it returns."""


def _runs(prepared: BareStep) -> tuple[NDArray[np.int32], ...]:
    states = prepared.states
    return states.runs.numpy(), states.parents.numpy(), states.log_rows.numpy()


def _sequences(step: Step) -> tuple[NDArray[np.int32] | None, ...]:
    tree_mask = None if step.tree_mask is None else step.tree_mask.numpy()
    return step.page_table.numpy(), step.query_lengths.numpy(), step.kv_lengths.numpy(), tree_mask


@functools.cache  # for good, because recordings hold its address
def _equal_counts(heads: int, tokens: int) -> Tensor:
    return torch.full((heads,), tokens, dtype=torch.int64, device="cpu")


@functools.cache  # for good, because recordings hold its address
def _unit_vector(size: int) -> Tensor:
    return torch.full((size,), size**-0.5, dtype=torch.float32, device="cpu")


class CpuBackend(Backend):
    name = "cpu"
    device = torch.device("cpu")
    activation_dtype = torch.float32
    page_size = PANEL
    batch_invariant = True
    can_capture = True
    formats = FORMATS

    def __init__(self, dtype: torch.dtype, threads: int | None = None, instruction_set: str | None = None):
        available = _C.instruction_sets()
        self.instruction_set = instruction_set or os.environ.get(INSTRUCTION_SET_VARIABLE) or available[0]
        check_choice(f"On this CPU, {INSTRUCTION_SET_VARIABLE}", self.instruction_set, available)
        self.dtype = dtype
        self.threads = threads or default_threads()
        self.kernels = _C.Kernels(self.instruction_set, self.threads)
        self.arena = WeightArena()
        self._pool, self._eager_pool = BlockPool(), BlockPool()
        self._recording: list[Callable[[], object]] | None = None

    def describe(self) -> dict[str, object]:
        return {
            **super().describe(),
            "chip": cpu_name(),
            "instruction_set": self.instruction_set,
            "threads": self.threads,
        }

    def load_vector(self, weight: Tensor, *, wide: bool = False) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def load_wide_matrix(self, weight: Tensor) -> Packed:
        stack = pack_float(self, 1, [[weight]], torch.float32)
        return Packed("linear", (stack.arrays[0][0],), stack.outputs, stack.inputs)

    def load_heads(self, weight: Tensor) -> Packed:
        return pack_float(self, len(weight), ([matrix] for matrix in weight))

    def new_caches(self, layers: int, pages: int, kv_heads: int, head_size: int) -> list[PanelCache]:
        size = math.ceil(head_size / PANEL) * PANEL
        keys_shape, values_shape = (kv_heads, pages, size, PANEL), (kv_heads, pages, PANEL, size)
        return [
            PanelCache(self._cache_zeros(*keys_shape), self._cache_zeros(*values_shape))
            for _ in range(layers)
        ]

    def new_latent_caches(self, layers: int, pages: int, shape: LatentShape) -> list[LatentRows]:
        sizes = [math.ceil(size / PANEL) * PANEL for size in shape if size]
        return [LatentRows(self._cache_zeros(pages, PANEL, size) for size in sizes) for _ in range(layers)]

    def _cache_zeros(self, *shape: int) -> NDArray[Any]:
        # Huge pages would make a short text pay for two megabytes of each head in each layer.
        memory = map_zeros(math.prod(shape) * self.dtype.itemsize, huge_pages=False)
        return as_array(memory, shape, self.dtype)

    def new_states(self, shape: DeltaShape, slots: int, log_rows: int) -> StripStates:
        return StripStates.of(shape, slots, log_rows)

    def memory(self) -> tuple[int, int]:
        free, total = host_memory()
        return free + sum(memory.ready for memory in early_memory.waiting), total

    def embed(self, table: Packed, token_ids: Tensor, scale: float) -> Tensor:
        out = self._empty(token_ids.shape[0], table.inputs)
        self.kernels.embed(*table.arrays, table.outputs, token_ids.numpy(), scale, out.numpy())
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Tensor:
        out = self._empty(*x.shape)
        with_heads = np.s_[:, None] if x.ndim == 2 else np.s_[:]
        self.kernels.rms_norm(x.numpy()[with_heads], weight.numpy(), epsilon, out.numpy()[with_heads])
        if bias is not None:
            self.kernels.add_bias(bias.numpy(), out.numpy()[with_heads])
        return out

    def add_rms_norm(
        self,
        residual: Tensor,
        branch: Tensor,
        scale: float,
        weight: Tensor,
        epsilon: float,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        normed, total = self._empty(*residual.shape), self._empty(*residual.shape)
        self.kernels.add_rms_norm(
            residual.numpy(), branch.numpy(), scale, weight.numpy(), epsilon, normed.numpy(), total.numpy()
        )
        if bias is not None:
            self.kernels.add_bias(bias.numpy(), normed.numpy()[:, None])
        return normed, total

    def linear(self, x: Tensor, matrix: Packed, divisor: float = 1.0) -> Tensor:
        out = self._empty(x.shape[0], matrix.outputs)
        kernel = getattr(self.kernels, matrix.kernel)
        kernel(x.numpy(), *matrix.arrays, *matrix.shared, matrix.bias, divisor, out.numpy())
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        out = self._empty(gate_up.shape[0], gate_up.shape[1] // 2)
        self.kernels.swiglu(gate_up.numpy(), out.numpy())
        return out

    def apply_gate(self, x: Tensor, gate: Tensor, *, silu: bool) -> Tensor:
        out = self._empty(*x.shape)
        self.kernels.apply_gate(x.numpy(), gate.numpy(), silu, out.numpy())
        return out

    def add_gated(self, x: Tensor, addend: Tensor, gate: Tensor | None) -> Tensor:
        out = self._empty(*x.shape)
        self.kernels.add_gated(x.numpy(), addend.numpy(), None if gate is None else gate.numpy(), out.numpy())
        return out

    def logits(self, hidden: Tensor, rows: Tensor, head: Packed, divisor: float) -> Tensor:
        chosen = self._empty(rows.shape[0], hidden.shape[1])
        self.kernels.take_rows(hidden.numpy(), rows.numpy(), chosen.numpy())
        return self.linear(chosen, head, divisor)

    def rope(self, query: Tensor, key: Tensor, prepared: BareStep) -> tuple[Tensor, Tensor]:
        step = prepared.step
        cos, sin = step.cos.numpy(), step.sin.numpy()
        query_scale = None if step.query_scale is None else step.query_scale.numpy()
        new_query, new_key = self._empty(*query.shape), self._empty(*key.shape)
        self.kernels.rope(query.numpy(), cos, sin, query_scale, new_query.numpy())
        self.kernels.rope(key.numpy(), cos, sin, None, new_key.numpy())
        return new_query, new_key

    def write_kv(self, key: Tensor, value: Tensor, cache: PanelCache, prepared: BareStep) -> None:
        slots = prepared.step.slots.numpy()
        self.kernels.write_kv(key.numpy(), value.numpy(), slots, cache.keys, cache.values)

    def attention(self, query: Tensor, cache: PanelCache, prepared: BareStep, scale: float) -> Tensor:
        out, sequences = self._empty(*query.shape), _sequences(prepared.step)
        self.kernels.attention(query.numpy(), cache.keys, cache.values, *sequences, scale, out.numpy())
        return out

    def move_kv(self, caches: Sequence[PanelCache | LatentRows], moves: Tensor) -> None:
        source_slots, target_slots = moves.numpy()
        for cache in caches:
            if isinstance(cache, PanelCache):
                self.kernels.move_kv(source_slots, target_slots, cache.keys, cache.values)
                continue
            for rows in (part.reshape(-1, part.shape[2]) for part in cache):
                rows[target_slots] = rows[source_slots]

    def layer_norm(self, x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None) -> Tensor:
        centred = self._empty(*x.shape)
        self.kernels.subtract_mean(x.numpy(), centred.numpy())
        return self.rms_norm(centred, weight, epsilon, bias)

    def head_linear(self, x: Tensor, heads: Packed) -> Tensor:
        tokens, count, _ = x.shape
        by_head = self.grouped_matmul(self._swapped(x).flatten(0, 1), heads, _equal_counts(count, tokens))
        return self._swapped(by_head.view(count, tokens, -1))

    def _swapped(self, x: Tensor) -> Tensor:
        out = self._empty(x.shape[1], x.shape[0], x.shape[2])
        self.kernels.swap_axes(x.numpy(), out.numpy())
        return out

    def rotate(self, x: Tensor, prepared: BareStep, *, interleaved: bool) -> Tensor:
        step, out = prepared.step, self._empty(*x.shape)
        if interleaved:
            self.kernels.deinterleave(x.numpy(), 2 * step.cos.shape[1], out.numpy())
        self.kernels.rope(
            (out if interleaved else x).numpy(), step.cos.numpy(), step.sin.numpy(), None, out.numpy()
        )
        return out

    def write_latent(self, parts: Sequence[Tensor | None], cache: LatentRows, prepared: BareStep) -> None:
        for part, rows in zip(parts, cache, strict=False):
            if part is not None:
                self.kernels.write_rows(part.numpy(), prepared.step.slots.numpy(), rows)

    def select_keys(
        self, query: Tensor, weights: Tensor, cache: LatentRows, prepared: BareStep, top_k: int
    ) -> Tensor:
        out = self._empty(len(query), top_k, dtype=torch.int32)
        self.kernels.select_keys(
            query.numpy(), weights.numpy(), cache[2], *_sequences(prepared.step), out.numpy()
        )
        return out

    def latent_attention(
        self,
        query: Tensor,
        rotary_query: Tensor,
        cache: LatentRows,
        prepared: BareStep,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        out, positions = self._empty(*query.shape), None if selected is None else selected.numpy()
        inputs = query.numpy(), rotary_query.numpy(), *cache[:2], *_sequences(prepared.step)
        self.kernels.latent_attention(*inputs, positions, scale, out.numpy())
        return out

    def convolve(self, x: Tensor, weight: Tensor, cache: StripStates, prepared: BareStep) -> Tensor:
        out = self._empty(*x.shape)
        self.kernels.convolve(x.numpy(), weight.numpy(), *_runs(prepared), *cache[:2], out.numpy())
        return out

    def l2_norm(self, x: Tensor, epsilon: float) -> Tensor:
        size = x.shape[-1]
        return self.rms_norm(x, _unit_vector(size), epsilon / size)

    def delta_gates(self, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
        beta, log_decay = self._empty(*b.shape), self._empty(*b.shape)
        self.kernels.delta_gates(*(each.numpy() for each in (b, a, a_log, dt_bias, beta, log_decay)))
        return beta, log_decay

    def delta_rule(
        self, tokens: DeltaTokens, cache: StripStates, prepared: BareStep, *, with_updates: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = self._empty(*tokens.value.shape)
        updates = self._empty(*out.shape) if with_updates else None
        results = out.numpy(), None if updates is None else updates.numpy()
        self.kernels.delta_rule(*(each.numpy() for each in tokens), *_runs(prepared), *cache[2:], *results)
        return out, updates

    def commit_drafts(self, cache: StripStates, commits: Tensor) -> None:
        self.kernels.commit_drafts(commits.numpy(), *cache)

    def gating(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        weights = self._empty(logits.shape[0], top_k)
        expert_ids = self._empty(logits.shape[0], top_k, dtype=torch.int32)
        self.kernels.gating(logits.numpy(), renormalize, weights.numpy(), expert_ids.numpy())
        return weights, expert_ids

    def sigmoid_gating(
        self, logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, routing: SigmoidRouting
    ) -> tuple[Tensor, Tensor]:
        weights = self._empty(logits.shape[0], top_k)
        expert_ids = self._empty(logits.shape[0], top_k, dtype=torch.int32)
        settings = routing.groups, routing.top_groups, renormalize, routing.scale
        self.kernels.sigmoid_gating(
            logits.numpy(), bias.numpy(), *settings, weights.numpy(), expert_ids.numpy()
        )
        return weights, expert_ids

    def init_routing(
        self, x: Tensor, expert_ids: Tensor, experts: int, own: range | None = None, reader: Experts = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        row_index = self._empty(expert_ids.numel(), dtype=torch.int32)
        counts = self._empty(experts, dtype=torch.int64)
        expanded = self._empty(expert_ids.numel(), x.shape[1])
        self.kernels.forward_permutation(expert_ids.numpy().reshape(-1), row_index.numpy(), counts.numpy())
        if own is not None:
            whole_index, all_counts = row_index.numpy(), counts.numpy()
            row_index = self._empty(len(row_index), dtype=torch.int32)
            counts = self._empty(len(own), dtype=torch.int64)
            self.kernels.narrow_routing(whole_index, all_counts, own.start, row_index.numpy(), counts.numpy())
        self.kernels.expand_rows(x.numpy(), row_index.numpy(), expanded.numpy())
        return expanded, row_index, counts

    def grouped_matmul(self, x: Tensor, experts: Packed, counts: Tensor) -> Tensor:
        out = self._empty(x.shape[0], experts.outputs)
        kernel = getattr(self.kernels, experts.kernel)
        kernel(x.numpy(), *experts.arrays, *experts.shared, counts.numpy(), out.numpy())
        return out

    def finalize(
        self,
        rows: Tensor,
        row_index: Tensor,
        weights: Tensor,
        expert_ids: Tensor | None = None,
        own: range | None = None,
    ) -> Tensor:
        out = self._empty(weights.shape[0], rows.shape[1])
        self.kernels.finalize(rows.numpy(), row_index.numpy(), weights.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Sampled:
        values, penalties = logits.numpy(), batch.penalties
        chosen = np.empty((len(values), 2), np.int32)
        masks = batch.masks or Masks(
            np.empty(0, np.int32), np.empty((0, mask_words(values.shape[1])), np.int32)
        )
        changes = penalties.rows, penalties.tokens, penalties.amounts, masks.rows, masks.bits
        self.kernels.sample(values, batch.settings, *changes, chosen)
        scores = None
        if batch.top_logprobs is not None:
            scored = np.maximum(chosen[:, 0], 0)
            if batch.given_tokens is not None:
                scored = np.where(batch.given_tokens < 0, scored, batch.given_tokens)
            shape = (len(values), 1 + batch.top_logprobs)
            scores = Scores(np.empty(shape, np.float32), np.empty(shape, np.int32))
            self.kernels.score(values, scored, scores.logprobs, scores.ids)
        tokens, argmax = chosen.T.tolist()
        return Sampled(tokens, argmax, scores, values if batch.return_logits else None)

    def run_torch(self, action: Callable[[Tensor], object], x: Tensor, columns: int | None = None) -> Tensor:
        out = x if columns is None else self._empty(len(x), columns, dtype=x.dtype)
        action(out)
        if self._recording is not None:
            self._recording += [self._end_run(), functools.partial(action, out)]
            self.kernels.start_recording()
        return out

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        self._pool.start_recording()
        actions: list[Callable[[], object]] = []
        try:
            self.kernels.start_recording()
            self._recording = actions
            with DeferredInterrupts():  # one inside `run_torch` could leave the recording half stopped
                result = forward()
        finally:
            self._recording = None
            actions.append(self._end_run())
        return RecordedStep(actions, forward, result), result

    def _end_run(self) -> Callable[[], None]:
        return functools.partial(self.kernels.replay, self.kernels.stop_recording())

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording is not None:
            return self._pool.empty(shape, dtype)
        if math.prod(shape) in POOLED_SIZES:
            return self._eager_pool.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device="cpu")
