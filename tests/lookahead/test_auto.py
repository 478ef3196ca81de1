import random
from typing import NamedTuple

import pytest

from ascend_llm.lookahead.budget import Bid, Budget
from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.lookahead.lookup import Lookup
from ascend_llm.lookahead.proposers import LONGEST_CHAIN, AutoProposer, Proposer
from ascend_llm.lookahead.tree import DraftTree

PASSAGE = list(range(100, 300))
HOST = StepCosts([1, 4, 32], [10, 12, 60])
SMALL_MODEL = StepCosts([1, 16, 32], [6.8, 12, 18])
DEVICE = StepCosts([1, 256], [10, 12])


class Draft(NamedTuple):
    chain: list
    window: bool
    tree: DraftTree


def spend(costs, texts, step_size=lambda sequences, longest, tokens: tokens, depth=100, max_tokens=512):
    bids = [Bid(text if isinstance(text, Proposer) else AutoProposer(text), 1000, depth) for text in texts]
    Budget(costs, step_size, max_tokens).spend(bids, [1] * len(bids), 1000 * len(bids))
    return [draft_of(bid) for bid in bids]


def draft_of(bid):
    """The chain comes first in the tree, and any window after it."""
    bid.proposer.propose(tree := DraftTree(7), bid.taken)
    window_start = bid.proposer._first_window_node
    return Draft(tree.tokens[1:window_start], window_start is not None, tree)


def copying(count):
    """A proposer that has watched `count` tokens being copied."""
    proposer = AutoProposer(text := [*PASSAGE, PASSAGE[0]])
    proposer.lookup.draft(1, 0)
    text += PASSAGE[1:count]
    return proposer


def prose(count):
    return [[*PASSAGE, 7] for _ in range(count)]


def test_costs_join_measurements_and_extend_the_last():
    assert [HOST.of_size(size) for size in (1, 4, 18, 60)] == [10, 12, 36, 108]


def test_lookup_continues_the_longest_match_not_the_newest():
    assert Lookup([1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 2, 3, 4]).draft(2, 0)[0] == [5, 6]
    assert Lookup([1, 2, 3]).draft(5, 0) == ([], [])
    assert Lookup([1]).draft(5, 0) == ([], [])


def test_a_loop_is_guessed_past_the_end_of_the_text():
    assert Lookup([9, 1, 2, 1, 2]).draft(5, 0)[0] == [1, 2, 1, 2, 1]


def test_copying_resumes_after_an_edit():
    source = [1, 2, 3, 4, 50, 7, 5, 6, 8, 7, 9]
    lookup = Lookup(text := [*source, 1, 2, 3, 4])
    assert lookup.draft(1, 0)[0] == [50]
    text += [7]  # 50 was deleted; the newest 7 is followed by 9
    assert lookup.draft(3, 0)[0] == [5, 6, 8]


def test_chances_follow_what_the_request_shows():
    generator = random.Random(0)
    noise = Lookup(text := [0])
    noise.draft(1, 0)
    text += [*generator.choices(range(30), k=400), 1]
    assert noise.draft(1, 0)[1][0] < 0.2
    assert copying(100).lookup.draft(1, 0)[1][0] > 0.98


def test_a_copied_text_gets_a_long_chain_and_prose_gets_none():
    (copy,), (fresh,) = spend(HOST, [copying(100)]), spend(HOST, prose(1))
    assert len(copy.chain) > 12 and copy.chain == PASSAGE[100 : 100 + len(copy.chain)]
    assert not (copy.window or fresh.window or fresh.chain)


def test_a_weak_match_is_drafted_only_where_tokens_are_cheap():
    text = [*PASSAGE, 150]
    assert len(spend(DEVICE, [text])[0].chain) > len(spend(HOST, [text])[0].chain)
    assert not spend(StepCosts([1, 2], [10, 13]), [text])[0].chain


def test_a_full_batch_and_a_long_context_get_less():
    assert not any(bid.chain for bid in spend(HOST, [copying(100) for _ in range(48)]))
    slow_attention = StepCosts(HOST.sizes, HOST.seconds, first_query=0.005, extra_query=0.005)
    assert len(spend(slow_attention, [copying(30)])[0].chain) < len(spend(HOST, [copying(30)])[0].chain)


@pytest.mark.parametrize(
    ("limits", "length"), [({}, LONGEST_CHAIN), ({"depth": 3}, 3), ({"max_tokens": 6}, 5)]
)
def test_a_chain_keeps_to_the_limits(limits, length):
    assert len(spend(DEVICE, [copying(100)], **limits)[0].chain) == length


def test_padding_is_counted():
    def padded(sequences, longest, tokens):
        return sequences * longest

    costs = StepCosts([1, 32], [10, 13])
    assert spend(costs, [copying(100), *prose(7)])[0].chain
    assert not spend(costs, [copying(100), *prose(7)], padded)[0].chain


@pytest.mark.parametrize(
    ("costs", "copies", "drafts"), [(SMALL_MODEL, 4, False), (SMALL_MODEL, 16, True), (DEVICE, 2, True)]
)
def test_a_few_requests_draft_only_where_the_rest_of_the_batch_hardly_pays(costs, copies, drafts):
    bids = spend(costs, [*(copying(100) for _ in range(copies)), *prose(16 - copies)])
    assert [bool(bid.chain) for bid in bids[:copies]] == [drafts] * copies


@pytest.mark.parametrize(("batch", "rest"), [(1, 0), (3, 0), (16, 4), (60, 8)])
def test_a_batch_that_took_no_drafts_looks_again_after_a_rest(batch, rest):
    proposers, free = [copying(100) for _ in range(batch)], StepCosts([1, 2], [10, 10])
    assert not any(bid.chain for bid in spend(StepCosts([1, 2], [10, 20]), proposers))
    drafted = [any(bid.chain for bid in spend(free, proposers)) for _ in range(rest + 2)]
    assert drafted == [False] * rest + [True, True]


def test_the_window_runs_where_it_is_cheap_until_it_proves_useless():
    proposer, steps = AutoProposer([*PASSAGE, 7]), 0
    while (draft := spend(DEVICE, [proposer])[0]).window:
        proposer.learn(draft.tree, [], [0] * len(draft.tree))
        steps += 1
        assert steps < 100
    assert steps > 10
