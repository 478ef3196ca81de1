from random import Random

import pytest

from ascend_llm.lookahead.pool import NgramPool
from ascend_llm.lookahead.tree import DraftTree
from ascend_llm.lookahead.window import JacobiWindow


def window_of(ngram, *rows):
    window = JacobiWindow(len(rows), ngram, [0], Random(0))
    window.rows = list(rows)
    return window


def test_the_fill_step_of_three_rows_is_one_chain():
    tree = DraftTree(9)
    assert window_of(3, (1,), (2,), (3,)).add_to(tree) == [1, 2, 3]
    assert (tree.tokens, tree.offsets) == ([9, 1, 2, 3], [0, 1, 2, 3])
    assert (tree.mask() @ [1, 2, 4, 8]).tolist() == [1, 3, 7, 15]


@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("ngram", [2, 3, 4, 7])
def test_rows_fill_before_they_feed_the_pool(width, ngram):
    window, pool = JacobiWindow(width, ngram, range(10**6), Random(0)), NgramPool(1)
    for step in range(1, ngram + 2):
        fill, root = min(step, ngram - 1), -step
        tree = DraftTree(root)
        last_nodes = window.add_to(tree)
        assert len(tree) - 1 == ngram - 2 - fill + fill * width
        assert [tree.offsets[node] for node in last_nodes] == [ngram - 2 + row for row in range(width)]
        window.advance(root, last_nodes, [1000 * step + node for node in range(len(tree))], pool)
        assert [row[-1] for row in window.rows] == [1000 * step + node for node in last_nodes]
        assert pool.lookup(root) == ((window.rows[0],) if fill == ngram - 1 else ())


def test_a_row_cut_by_the_depth_limit_feeds_nothing():
    window, pool, tree = window_of(3, (1, 2), (3, 4), (5, 6)), NgramPool(2), DraftTree(9, max_offset=1)
    last_nodes = window.add_to(tree)
    assert (tree.tokens, last_nodes) == ([9, 2, 3], [1, None, None])
    window.advance(9, last_nodes, [10, 11, 12], pool)
    assert window.rows == [(2, 11), (4, 4), (6, 6)]
    assert [pool.lookup(key) for key in (9, 1, 3, 5)] == [((2, 11),), (), (), ()]


def test_plain_decoding_has_an_empty_window():
    tree = DraftTree(9)
    assert JacobiWindow(1, 1, [9], Random(0)).add_to(tree) == []
    assert len(tree) == 1
