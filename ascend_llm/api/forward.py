"""The bare forward pass, for callers who bring their own loop and hold their own caches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ascend_llm.api.forward_rows import Row
from ascend_llm.backends.step import BLANK, FIRST_USABLE
from ascend_llm.backends.torch_ops.attention import join
from ascend_llm.engine.cache.pages import PageList, PagePool
from ascend_llm.errors import InvalidInputError, check_integer, quote
from ascend_llm.models.rope import Rope
from ascend_llm.runtime.cache import max_pages
from ascend_llm.runtime.executor import Executor
from ascend_llm.runtime.states import Run
from ascend_llm.runtime.step_plan import StepPlan
from ascend_llm.runtime.steps import Segment

# Host pages cost nothing until they are written.
FIRST_HOST_TOKENS, FIRST_DEVICE_TOKENS = 1 << 17, 1 << 12
FIRST_HOST_STATES, FIRST_DEVICE_STATES = 64, 2
MEMORY_SHARE = 0.75  # of what is free; the rest is for a step's own tensors


@dataclass(eq=False)
class _Allocation:
    """The pages of one allocation. It holds no tensors, so a KVCache keeps none alive after `close`."""

    pool: PagePool
    states: int = 0
    free_slots: list[int] = field(default_factory=list)  # of those states
    # The garbage collector may drop a KVCache on any thread, so its pages wait here for the next call.
    dropped: list[tuple[PageList, int]] = field(default_factory=list)


class KVCache:
    """One sequence's keys and values, for `LLM.forward`. It grows as needed, and dropping it frees it.

    With a hybrid model it also holds the recurrent state, which is computed again after `crop`.

    Args:
        prompt_length: Only for Qwen-1, and only if the prompt comes in several calls: its whole length, from
            which the model chooses its RoPE. By default that is the length of the first call.
    """

    def __init__(self, prompt_length: int | None = None) -> None:
        self._allocation: _Allocation | None = None
        self._pages, self._slot = PageList(None), BLANK
        self._prompt_length = (
            None if prompt_length is None else check_integer("prompt_length", prompt_length, 1)
        )
        self._owner: object = None
        self._rope: Rope | None = None
        # With these, whatever is not in `_pages` can be computed again.
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._computed = 0
        self._in_state: int | None = None  # the tokens that the state has taken, if that is known

    def __len__(self) -> int:
        """The tokens held, without padding."""
        return len(self._tokens)

    def crop(self, length: int) -> None:
        """Keeps only the first `length` tokens."""
        length = check_integer("length", length, 0, len(self))
        del self._tokens[length:], self._positions[length:]
        self._computed = min(self._computed, length)

    def __copy__(self) -> "KVCache":
        """An independent cache. Its first use computes its keys and values again."""
        twin = KVCache(self._prompt_length)
        twin._owner, twin._rope = self._owner, self._rope
        twin._tokens, twin._positions = list(self._tokens), list(self._positions)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        return self.__copy__()

    def __del__(self) -> None:
        if self._allocation:
            self._allocation.dropped.append((self._pages, self._slot))


class ForwardRunner:
    """Not thread-safe."""

    def __init__(self, executor: Executor, max_length: int, max_step_tokens: int) -> None:
        self._executor, self._model, self._page_size = executor, executor.model, executor.traits.page_size
        self._max_length, self._max_step_tokens = max_length, max_step_tokens
        self._identity = object()
        self._allocation = _Allocation(PagePool(0, self._page_size))

    def run(self, rows: Sequence[Row], caches: object, last_only: bool) -> list[Tensor]:
        """Returns each row's logits, [real tokens or 1, vocab_size]. A failure changes no cache."""
        held = self._check_caches(caches, len(rows))
        positions = [self._positions(index, row, held[index]) for index, row in enumerate(rows)]
        active = [index for index, row in enumerate(rows) if row.tokens]
        self._reserve({held[i]: len(held[i]) + len(rows[i].tokens) for i in active})

        ropes = {i: self._rope(held[i], len(rows[i].tokens)) for i in active}
        counts = [min(len(row.tokens), 1) if last_only else len(row.tokens) for row in rows]
        segments = []
        for i in active:
            cache = held[i]
            start = 0 if cache._slot and cache._in_state != cache._computed else cache._computed
            offsets = [position - start for position in cache._positions[start:] + positions[i]]
            tokens = cache._tokens[start:] + rows[i].tokens
            runs = [Run(cache._slot if start else BLANK, cache._slot, len(tokens))] if cache._slot else []
            segments.append(Segment(tokens, start, cache._pages, ropes[i], counts[i], offsets, runs=runs))
            cache._in_state = None
        parts = [self._logits(chunk) for chunk in _chunks(segments, self._max_step_tokens)]
        logits = join(parts) if parts else torch.empty(0, self._model.vocab_size, dtype=torch.float32)

        for i in active:
            cache = held[i]
            cache._owner, cache._rope = self._identity, ropes[i]
            cache._tokens += rows[i].tokens
            cache._positions += positions[i]
            cache._computed = cache._in_state = len(cache)
        return list(logits.split_with_sizes(counts))

    def _check_caches(self, caches: object, count: int) -> list[KVCache]:
        if caches is None:
            return [KVCache() for _ in range(count)]
        held: list[Any] = list(caches) if isinstance(caches, list | tuple) else [caches]
        if not all(isinstance(c, KVCache) for c in held) or not len(held) == len(set(held)) == count:
            raise InvalidInputError(
                f"caches must be a separate KVCache for each of the {count} rows: "
                f"[KVCache() for _ in range({count})]."
            )
        if any(len(cache) and cache._owner is not self._identity for cache in held):
            raise InvalidInputError("A KVCache was filled by another LLM. Start with a new one.")
        return held

    def _positions(self, index: int, row: Row, cache: KVCache) -> list[int]:
        if row.earlier is not None and row.earlier != len(cache):
            raise InvalidInputError(
                f"Row {index}: attention_mask has {row.earlier} earlier tokens, but the cache holds "
                f"{len(cache)}. Pass the cache that saw them, or mask only the new tokens."
            )
        if len(cache) + len(row.tokens) > self._max_length:
            raise InvalidInputError(
                f"Row {index} would reach {len(cache) + len(row.tokens)} tokens, but max_model_len is "
                f"{self._max_length}. Shorten it, or crop its cache."
            )
        start = cache._positions[-1] + 1 if len(cache) else 0
        positions = row.positions or list(range(start, start + len(row.tokens)))
        config = self._model
        for name, values, end in (
            ("token id", row.tokens, config.vocab_size),
            ("position", positions, config.max_positions),
        ):
            for value in (min(values, default=0), max(values, default=0)):
                if not 0 <= value < end:
                    raise InvalidInputError(
                        f"Row {index} has the {name} {quote(value)}, outside this model's 0 to {end - 1}. "
                        "If it is padding, give it 0 in attention_mask."
                    )
        return positions

    def _rope(self, cache: KVCache, new_tokens: int) -> Rope:
        if len(cache) and cache._rope:
            return cache._rope
        return self._model.rope_for(cache._prompt_length or new_tokens)

    def _reserve(self, lengths: dict[KVCache, int]) -> None:
        while self._allocation.dropped:
            pages, slot = self._allocation.dropped.pop()
            self._allocation.pool.release(pages)
            self._allocation.free_slots += [slot] if slot else []
        wanted = {cache: math.ceil(length / self._page_size) for cache, length in lengths.items()}
        missing = sum(
            max(0, count - len(cache._pages)) if cache._allocation is self._allocation else count
            for cache, count in wanted.items()
        )
        newcomers = sum(cache._allocation is not self._allocation for cache in lengths)
        lacks_states = self._model.has_states and newcomers > len(self._allocation.free_slots)
        if lacks_states or missing > self._allocation.pool.free:
            self._allocate(sum(wanted.values()), len(wanted), lacks_states)
        pool, free_slots = self._allocation.pool, self._allocation.free_slots
        for cache, length in lengths.items():
            if cache._allocation is not self._allocation:
                cache._allocation, cache._pages, cache._computed = self._allocation, PageList(None), 0
                cache._slot = free_slots.pop() if free_slots else BLANK
            held = len(cache._pages)
            pool.grow(cache._pages, length)
            pool.dirty.update(cache._pages[held:])

    def _logits(self, segments: list[Segment]) -> Tensor:
        dirty = self._allocation.pool.dirty
        plan = StepPlan("forward", segments, clears=sorted(dirty), returns_logits=True)
        logits = self._executor.submit(plan).wait().logits
        dirty.clear()
        assert logits is not None
        return logits

    def _allocate(self, needed: int, rows: int, lacks_states: bool) -> None:
        """Replaces the pages by at least twice as many, or else the states. A backend's layout is its own and
        cannot be copied, so each cache is computed again at its next use; doubling keeps the cost linear."""
        on_host, each, size = (
            self._executor.traits.on_host,
            self._executor.traits.cache_bytes,
            self._page_size,
        )
        current, states = self._allocation.pool.count, self._allocation.states
        held = current * size * each.token + each.of_states(states)
        room = max(held, int(MEMORY_SHARE * (self._executor.cache_room(None) + held)))
        if lacks_states:
            wanted = max(2 * states, FIRST_HOST_STATES if on_host else FIRST_DEVICE_STATES)
            states = max(rows, min(wanted, room // 2 // each.state))
        most = min(each.tokens_in(room - each.of_states(states)) // size, max_pages(self._model, size))
        if needed > most:
            raise InvalidInputError(
                f"These rows need a cache of {needed * size} tokens, but the free memory holds "
                f"{most * size}. Pass fewer rows, or lower gpu_memory_utilization to leave more."
            )
        first = FIRST_HOST_TOKENS if on_host else FIRST_DEVICE_TOKENS
        count = min(most, max(2 * needed, current if lacks_states else 2 * current, first // size))
        self._allocation = _Allocation(PagePool(0, size))  # in case the new memory cannot be had
        self._executor.open_cache("forward", count, False, states, 0)
        slots = list(reversed(range(FIRST_USABLE, FIRST_USABLE + states)))
        self._allocation = _Allocation(PagePool(count, size), states, slots)


def _chunks(segments: Sequence[Segment], most: int) -> Iterator[list[Segment]]:
    """Cuts the segments into steps of at most `most` tokens."""
    chunk: list[Segment] = []
    room = most
    for whole in segments:
        assert whole.offsets is not None
        start, length = 0, len(whole.tokens)
        while start < length:
            end = min(length, start + room)
            logit_count = max(0, end - max(start, length - whole.logit_count))
            offsets = [offset - start for offset in whole.offsets[start:end]]
            runs = [Run(run.target if start else run.source, run.target, end - start) for run in whole.runs]
            tokens, cached = whole.tokens[start:end], whole.cached + start
            chunk.append(Segment(tokens, cached, whole.pages, whole.rope, logit_count, offsets, runs=runs))
            room, start = room - (end - start), end
            if not room:
                yield chunk
                chunk, room = [], most
    if chunk:
        yield chunk
