import random

import pytest

from ascend_llm.lookahead.budget import LONGEST_CHAIN, Bid, Budget
from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.lookahead.drafters import AutoDrafter
from ascend_llm.lookahead.lookup import Lookup
from ascend_llm.lookahead.tree import DraftTree

PASSAGE = list(range(100, 300))
HOST = StepCosts([1, 4, 32], [10, 12, 60])
DEVICE = StepCosts([1, 256], [10, 12])


def spend(costs, texts, step_size=lambda sequences, longest, tokens: tokens, depth=100, max_tokens=512):
    bids = [Bid(text if isinstance(text, AutoDrafter) else AutoDrafter(text), 1000, depth) for text in texts]
    Budget(costs, step_size, max_tokens).spend(bids, [1] * len(bids), 1000 * len(bids))
    return bids


def copying(count):
    """A drafter that has watched `count` tokens being copied."""
    drafter = AutoDrafter(text := [*PASSAGE, PASSAGE[0]])
    drafter.lookup.draft(1, 0)
    text += PASSAGE[1:count]
    return drafter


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
    (copy,), (prose,) = spend(HOST, [copying(100)]), spend(HOST, [[*PASSAGE, 7]])
    assert len(copy.chain) > 12 and copy.chain == PASSAGE[100 : 100 + len(copy.chain)]
    assert not (copy.window or prose.window or prose.chain)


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

    texts = [[*PASSAGE, 7] for _ in range(7)]
    assert spend(HOST, [copying(100), *texts])[0].chain
    assert not spend(HOST, [copying(100), *texts], padded)[0].chain


def test_the_window_runs_where_it_is_cheap_until_it_proves_useless():
    drafter, steps = AutoDrafter([*PASSAGE, 7]), 0
    while spend(DEVICE, [drafter])[0].window:
        drafter.add_to(tree := DraftTree(7), [], window=True)
        drafter.learn(tree, [], [0] * len(tree))
        steps += 1
        assert steps < 100
    assert steps > 10
