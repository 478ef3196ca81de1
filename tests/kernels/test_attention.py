from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import (
    PANEL,
    ROUNDING,
    as_multiplied,
    assert_same_bits,
    assert_within,
    ints,
    nans,
    narrow,
    normal,
    pack,
    round_up,
    softmax,
    unset,
    widen,
)

SCALE = 0.25
# heads, KV heads, head size. The last has more heads to a KV head than a task has rows.
HEADS = [(1, 1, 2), (4, 2, 16), (6, 2, 23), (5, 1, 80), (8, 2, 128), (26, 1, 16)]


@dataclass
class Sequence:
    """The queries belong to the last keys."""

    query: np.ndarray  # [queries, heads, head_size]
    key: np.ndarray  # [keys, kv_heads, head_size]
    value: np.ndarray
    tree: np.ndarray | None = None  # [queries, queries]

    def visible(self):
        queries, keys = len(self.query), len(self.key)
        own = np.tri(queries, dtype=bool) if self.tree is None else self.tree
        return np.hstack([np.ones((queries, keys - queries), bool), own])


def random_sequence(rng, shape, queries, keys, *, tree=False):
    heads, kv_heads, size = shape
    key, value = normal(rng, 2, keys, kv_heads, size)
    return Sequence(
        normal(rng, queries, heads, size), key, value, random_tree(rng, queries) if tree else None
    )


def random_tree(rng, nodes):
    mask = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        mask[node] |= mask[rng.integers(max(node - 5, 0), node)]
    return mask


def laid_out(key, value):
    """[slots, kv_heads, head_size] in the cache's layout, with zeros for padding."""
    slots, kv_heads, size = key.shape
    key, value = (np.pad(x, [(0, 0), (0, 0), (0, -size % PANEL)]).swapaxes(0, 1) for x in (key, value))
    return np.stack([pack(head) for head in key]), value.copy().reshape(kv_heads, slots // PANEL, PANEL, -1)


def pack_words(mask, words):
    padded = np.pad(mask, [(0, 0), (0, 32 * words - mask.shape[1])])
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


def attend(kernels, rng, dtype, sequences):
    """Runs one step on shuffled pages, with NaN in every slot that is not written."""
    needed = [round_up(len(sequence.key), PANEL) // PANEL for sequence in sequences]
    empty = nans((sum(needed) + 2) * PANEL, *sequences[0].key.shape[1:], dtype=dtype)
    cache = laid_out(empty, empty)
    free = iter(rng.permutation(sum(needed) + 2))
    page_table = unset(len(sequences), max(needed) + 1)
    slots = []
    for sequence, pages, count in zip(sequences, page_table, needed, strict=True):
        pages[:count] = [next(free) for _ in range(count)]
        places = np.arange(len(sequence.key), dtype=np.int32)
        slots.append(pages[places // PANEL] * PANEL + places % PANEL)
    key, value = np.concatenate([s.key for s in sequences]), np.concatenate([s.value for s in sequences])
    kernels.write_kv(key, value, np.concatenate(slots), *cache)

    masks = [pack_words(sequence.tree, 3) for sequence in sequences if sequence.tree is not None]
    query = np.concatenate([sequence.query for sequence in sequences])
    queries, keys = ints([len(s.query) for s in sequences]), ints([len(s.key) for s in sequences])
    out = nans(*query.shape)
    kernels.attention(
        query, *cache, page_table, queries, keys, np.vstack(masks) if masks else None, SCALE, out
    )
    return np.split(out, np.cumsum(queries)[:-1])


def assert_attended(out, sequence, instruction_set, dtype):
    _, heads, size = sequence.query.shape
    query = as_multiplied(sequence.query, instruction_set, dtype).swapaxes(0, 1)  # [heads, queries, size]
    key, value = (
        widen(narrow(x, dtype)).repeat(heads // x.shape[1], 1).swapaxes(0, 1)  # [heads, keys, size]
        for x in (sequence.key, sequence.value)
    )
    weights = softmax(np.where(sequence.visible(), SCALE * query @ key.swapaxes(1, 2), -np.inf))
    # A score's absolute error is its weight's relative one. It and the sum over keys come in twice, the
    # second time through the total.
    score_error = (size + 4) * SCALE * (np.abs(query) @ np.abs(key).swapaxes(1, 2)).max(-1, keepdims=True)
    allowed = 2 * (score_error + len(sequence.key) + 5) * ROUNDING * (weights @ np.abs(value))
    assert_within(out.swapaxes(0, 1), weights @ value, allowed)


@pytest.mark.parametrize("shape", HEADS, ids=str)
def test_a_mixed_step_matches_float64(kernels, instruction_set, dtype, rng, shape):
    causal = [(1, 1), (1, 16), (1, 17), (1, 150), (2, 65), (5, 64), (33, 33), (27, 90)]
    trees = [(1, 1), (7, 7), (6, 19), (33, 47), (70, 133)]
    sequences = [random_sequence(rng, shape, *lengths) for lengths in causal]
    sequences += [random_sequence(rng, shape, *lengths, tree=True) for lengths in trees]
    for sequence, out in zip(sequences, attend(kernels, rng, dtype, sequences), strict=True):
        assert_attended(out, sequence, instruction_set, dtype)


def test_huge_scores_do_not_overflow(kernels, dtype, rng):
    sequence = random_sequence(rng, (1, 1, 64), 1, 40)
    sequence.query[:] = 1e4 * sequence.key[21]
    (out,) = attend(kernels, rng, dtype, [sequence])
    assert (out[0] == widen(narrow(sequence.value[21], dtype))).all()


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("part", ["key", "value"])
def test_a_nan_reaches_exactly_the_queries_that_see_it(kernels, dtype, rng, tree, part):
    sequence = random_sequence(rng, (4, 2, 16), 40, 50, tree=tree)
    for place in [10, 15, 16, 23, 42, 49]:
        broken = Sequence(sequence.query, sequence.key.copy(), sequence.value.copy(), sequence.tree)
        getattr(broken, part)[place] = np.nan
        (out,) = attend(kernels, rng, dtype, [broken])
        assert (np.isnan(out) == sequence.visible()[:, place, None, None]).all()


@pytest.mark.parametrize("shape", HEADS[:4], ids=str)
def test_any_chunking_and_threads_give_the_same_bits(kernels, instruction_set, dtype, rng, shape):
    whole = random_sequence(rng, shape, 140, 140)
    (expected,) = attend(_C.Kernels(instruction_set, 1), rng, dtype, [whole])
    for runner, chunk in [(kernels, 1), (kernels, 16), (_C.Kernels(instruction_set, 5), 37)]:
        borders = pairwise([*range(0, 140, chunk), 140])
        chunks = [
            Sequence(whole.query[first:end], whole.key[:end], whole.value[:end]) for first, end in borders
        ]
        assert_same_bits(np.concatenate(attend(runner, rng, dtype, chunks)), expected)


def test_threads_that_share_a_long_head_give_the_bits_of_one(kernels, instruction_set, dtype, rng):
    whole = random_sequence(rng, (3, 1, 23), 30, 1040)
    (expected,) = attend(_C.Kernels(instruction_set, 1), rng, dtype, [whole])
    for query in (0, 13, 14, 29):  # on both sides of a span's end
        alone = Sequence(
            whole.query[query : query + 1], whole.key[: 1011 + query], whole.value[: 1011 + query]
        )
        assert_same_bits(
            attend(_C.Kernels(instruction_set, 3), rng, dtype, [alone])[0], expected[query : query + 1]
        )


@pytest.mark.parametrize("cached", [0, 13, 64, 121, 470, 510, 512, 1020])
def test_a_tree_node_has_the_bits_of_decoding_along_its_path(kernels, dtype, rng, cached):
    tree = random_sequence(rng, (6, 2, 23), 67, cached + 67, tree=True)
    paths = [
        Sequence(query[None], tree.key[seen], tree.value[seen])
        for query, seen in zip(tree.query, tree.visible(), strict=True)
    ]
    assert_same_bits(
        attend(kernels, rng, dtype, [tree])[0], np.concatenate(attend(kernels, rng, dtype, paths))
    )


@pytest.mark.parametrize("size", [1, 16, 23, 128])
def test_write_kv_and_move_kv_change_only_their_slots(kernels, dtype, rng, size):
    key, value = nans(2, 80, 3, size, dtype=dtype)
    cache = laid_out(key, value)

    def check():
        for actual, expected in zip(cache, laid_out(key, value), strict=True):
            assert_same_bits(actual, expected)

    slots, new = ints(rng.permutation(80)[:70]), normal(rng, 70, 6, size)
    kernels.write_kv(new[:, :3], new[:, 3:], slots, *cache)
    key[slots], value[slots] = narrow(new[:, :3], dtype), narrow(new[:, 3:], dtype)
    check()

    sources, targets = ints([14, 16, 19, 79, 0]), ints([14, 15, 16, 19, 79])
    kernels.move_kv(sources, targets, *cache)
    key[targets], value[targets] = key[sources], value[sources]
    check()


@pytest.mark.parametrize("columns", [0, 1, 31, 32, 33, 64, 70])
def test_pack_mask_sets_one_bit_for_each_column(kernels, rng, columns):
    mask, words = rng.random((9, columns)) < 0.5, unset(9, 3)
    kernels.pack_mask(mask, words)
    np.testing.assert_array_equal(words, pack_words(mask, 3))
