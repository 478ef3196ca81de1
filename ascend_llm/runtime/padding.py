"""Pads decode and verification steps to the few shapes that a device's graphs have."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ascend_llm.backends.step import MAX_GRAPH_TOKENS
from ascend_llm.backends.torch_ops.sampler import Sampler
from ascend_llm.models.config import ModelConfig
from ascend_llm.runtime.states import Commit, unkept_runs
from ascend_llm.runtime.steps import Segment, slots_of

SHORTEST_CONTEXT = 1024
FEWEST_MOVES, FEWEST_PENALTIES, FEWEST_TOP_LOGPROBS = 16, 1024, 32
COMMIT_WIDTH = 32  # the most accepted drafts of a sequence that a graph commits


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Bucket(NamedTuple):
    """All that is fixed in one graph."""

    sequences: int
    queries: int  # for each sequence
    pages: int  # the page table's width
    has_trees: bool  # otherwise attention is causal, which is faster
    sampler: Sampler | None  # None if the graph holds only the model, without the sampler and the moves
    commits: int = 0  # how many it makes before it runs the model

    @property
    def tokens(self) -> int:
        return self.sequences * self.queries

    @property
    def moves(self) -> int:
        """How many slots it moves before it runs the model."""
        return max(FEWEST_MOVES, self.tokens) if self.sampler else 0

    def with_room_for(self, commits: Sequence[Commit]) -> "Bucket":
        """Commits read and write whole states, so only steps that follow accepted drafts make them."""
        fit = 0 < len(commits) <= self.sequences and all(len(c.log_rows) <= COMMIT_WIDTH for c in commits)
        return self._replace(commits=self.sequences if fit else 0)

    def can_serve(self, other: "Bucket") -> bool:
        """Whether it does all that the other does, for the same tokens."""
        if self[:3] != other[:3] or self.has_trees < other.has_trees or not (self.sampler and other.sampler):
            return False
        pairs = zip((self.commits, *self.sampler), (other.commits, *other.sampler), strict=True)
        return all(own >= wanted for own, wanted in pairs)


def padded_size(sequences: int, longest: int, tokens: int) -> int:
    """The tokens that a decode step computes. One past the largest graph is not padded, but pays for its
    launches instead."""
    return next_power_of_two(sequences) * _padded_queries(longest)


def padded_sampler(needed: Sampler, vocab_size: int) -> Sampler:
    penalties = needed.penalties and _grown_to(needed.penalties, FEWEST_PENALTIES)
    top_logprobs = needed.top_logprobs
    if top_logprobs > 0:
        top_logprobs = min(_grown_to(top_logprobs, FEWEST_TOP_LOGPROBS), vocab_size)
    return needed._replace(penalties=penalties, top_logprobs=top_logprobs)


def _padded_queries(longest: int) -> int:
    return 1 if longest == 1 else max(4, next_power_of_two(longest))


def _grown_to(needed: int, size: int) -> int:
    while size < needed:
        size *= 4
    return size


class Padder:
    """Padding tokens write to spare pages that nobody reads, and read a blank page that nobody writes. So
    they cannot carry one request's NaN to another. Both lie after the `pages` that requests use."""

    def __init__(self, pages: int, page_size: int, model: ModelConfig) -> None:
        self.blank_page, self._page_size = pages, page_size
        first_spare = (pages + 1) * page_size
        self.spare_slots = range(first_spare, first_spare + MAX_GRAPH_TOKENS)
        self._nobody = Segment([], 0, [], model.rope_for(1), 0, runs=unkept_runs(model, 1))

    def bucket_for(self, segments: Sequence[Segment], most_pages: int) -> Bucket | None:
        """None for a prefill, or a step that is too large. It may read `most_pages`, repeats included."""
        if any(not segment.cached or segment.logit_count != len(segment.tokens) for segment in segments):
            return None
        if any(segment.runs[1:] or run.tokens > 1 for segment in segments for run in segment.runs):
            return None  # in a graph, every state takes one token
        size, sequences = self._page_size, next_power_of_two(len(segments))
        queries = _padded_queries(max(len(segment.tokens) for segment in segments))
        pages = [math.ceil((segment.cached + queries) / size) for segment in segments]
        pages += [math.ceil(queries / size)] * (sequences - len(segments))
        if sequences * queries > MAX_GRAPH_TOKENS or sum(pages) > most_pages:
            return None
        width = _grown_to(max(pages), math.ceil(SHORTEST_CONTEXT / size))
        return Bucket(sequences, queries, width, any(segment.mask is not None for segment in segments), None)

    def pad(self, segments: Sequence[Segment], bucket: Bucket) -> list[Segment]:
        """Extra tokens come after the real ones, which never see them."""
        queries, size = bucket.queries, self._page_size
        spare_slots = iter(self.spare_slots)
        padded = []
        for segment in [*segments, *[self._nobody] * (bucket.sequences - len(segments))]:
            count, cached = len(segment.tokens), segment.cached
            slots = slots_of(segment.pages, range(cached, cached + count), size)
            slots += [next(spare_slots) for _ in range(queries - count)]
            missing_pages = math.ceil((cached + queries) / size) - len(segment.pages)
            pages = segment.pages + [self.blank_page] * missing_pages
            offsets = [*(segment.offsets or range(count)), *[0] * (queries - count)]
            mask = None
            if bucket.has_trees:
                mask = np.zeros((queries, queries), np.bool_)
                mask[:count, :count] = np.tri(count, dtype=np.bool_) if segment.mask is None else segment.mask
                mask[count:, 0] = True
            tokens = segment.tokens + [0] * (queries - count)
            states = segment.runs, segment.log_rows  # to a state, the extra tokens are drafts
            padded.append(
                Segment(tokens, cached, pages, segment.rope, queries, offsets, mask, slots, *states)
            )
        return padded

    def pad_moves(self, moves: list[tuple[int, int]], bucket: Bucket) -> list[tuple[int, int]]:
        blank_slot = self.blank_page * self._page_size
        return moves + [(blank_slot, spare) for spare in self.spare_slots[len(moves) : bucket.moves]]


def logit_rows(segments: Sequence[Segment], bucket: Bucket) -> list[int]:
    """The real tokens come first, so that their results are a slice."""
    rows = [i * bucket.queries + j for i, segment in enumerate(segments) for j in range(len(segment.tokens))]
    return rows + [0] * (bucket.tokens - len(rows))
