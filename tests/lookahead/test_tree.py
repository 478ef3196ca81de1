import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_llm.lookahead.tree import ROOT, DraftTree

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
tokens = st.integers(0, 2)  # few, so that branches merge and guesses match
branch_lists = st.lists(st.lists(tokens, max_size=5).map(tuple), max_size=8)


def tree_of(branches, max_offset=None):
    tree = DraftTree(9, max_offset)
    for branch in branches:
        tree.add_branch(branch)
    return tree


def spelling(tree, node):
    """The tokens from below the root down to `node`."""
    return tuple(tree.tokens[step] for step in [*tree.ancestors(node), node][1:])


def test_equal_children_merge():
    tree = DraftTree(9)
    ends = [tree.add_branch([1, 2]), tree.add_branch([3]), tree.add_branch([1, 4]), tree.add_branch([2], 1)]
    assert ends == [2, 3, 4, 2]
    assert (tree.tokens, tree.parents, tree.offsets) == ([9, 1, 2, 3, 4], [-1, 0, 1, 0, 1], [0, 1, 2, 1, 2])
    assert (tree.ancestors(4), tree.ancestors(ROOT)) == ([0, 1], [])
    assert tree.depth_first_order() == [0, 1, 2, 4, 3]


def test_a_branch_is_cut_at_the_deepest_offset():
    tree = DraftTree(9, max_offset=2)
    assert tree.add_branch([1, 2, 3]) is None
    assert tree.add_branch([1, 2]) == tree.add_branch([], parent=2) == 2
    assert tree.add_branch([5], parent=2) is None
    assert tree.tokens == [9, 1, 2]


@seeded
@given(branch_lists, st.none() | st.integers(0, 5))
def test_the_tree_holds_each_prefix_once(branches, max_offset):
    tree = tree_of(branches, max_offset)
    spellings = [spelling(tree, node) for node in range(len(tree))]
    prefixes = {branch[:max_offset][:length] for branch in [(), *branches] for length in range(6)}
    assert sorted(spellings) == sorted(prefixes)
    assert tree.offsets == [len(spelled) for spelled in spellings]
    assert all(parent < node for node, parent in enumerate(tree.parents))
    assert tree.is_chain == (len(set(tree.parents)) == len(tree))
    assert tree.mask().dtype == np.bool_
    assert tree.mask().tolist() == [[row[: len(seen)] == seen for seen in spellings] for row in spellings]


@seeded
@given(branch_lists, st.data(), st.sets(tokens, max_size=1), st.none() | st.integers(0, 4))
def test_verify_finds_the_longest_branch_that_was_predicted(branches, data, end_tokens, max_moves):
    tree = tree_of(branches)
    predicted = data.draw(st.lists(tokens, min_size=len(tree), max_size=len(tree)))
    paths = [[*tree.ancestors(node), node][1:] for node in range(len(tree))]
    right = [
        path
        for path in paths
        if all(predicted[tree.parents[node]] == tree.tokens[node] not in end_tokens for node in path)
    ]
    assert tree.verify(predicted, end_tokens, max_moves) == max(right, key=len)[:max_moves]


def test_verify_stops_at_an_end_token_and_at_the_cap():
    tree, predicted = tree_of([[1, 2, 3]]), [1, 2, 3, 4]
    assert tree.verify(predicted) == [1, 2, 3]
    assert tree.verify(predicted, end_tokens={2}) == [1]
    assert tree.verify(predicted, max_moves=2) == [1, 2]
    assert tree.verify(predicted, max_moves=0) == []


def test_a_chain_may_be_deeper_than_the_recursion_limit():
    tree = tree_of([range(1500)])
    assert tree.is_chain
    assert tree.depth_first_order() == [ROOT, *tree.verify(range(1501))] == list(range(1501))
    assert np.array_equal(tree.mask(), np.tri(1501, dtype=bool))
