"""Gives the decoding requests of a step their draft trees."""

from collections.abc import Callable, Sequence

from ascend_llm.engine.cache.pages import PagePool
from ascend_llm.engine.cache.states import StatePool
from ascend_llm.engine.request import Completion
from ascend_llm.lookahead.budget import Bid, Budget, Drafting
from ascend_llm.lookahead.proposers import Proposer
from ascend_llm.lookahead.tree import DraftTree


def plan_drafts(
    completions: Sequence[Completion],
    pages: PagePool,
    budget: Budget | None,
    states: StatePool | None = None,
    drafting: Callable[[dict[Completion, Bid]], Drafting] | None = None,
) -> dict[Completion, DraftTree]:
    """A draft never takes pages from another request: one that has no room is dropped for this step."""
    trees: dict[Completion, DraftTree] = {}

    def draft(completion: Completion, proposer: Proposer, taken: int, keep_free: int) -> None:
        tree = DraftTree(completion.tokens[-1], completion.draft_depth)
        proposer.propose(tree, taken)
        if states and completion.state and not states.take_log_rows(completion.state, len(tree) - 1):
            return
        if pages.grow(completion.pages, completion.cached + len(tree), keep_free):
            trees[completion] = tree

    decoding = [completion for completion in completions if completion.is_decoding]
    bids: dict[Completion, Bid] = {}
    for completion in decoding:
        proposer = completion.proposer
        if proposer and proposer.reserved_tokens:
            draft(completion, proposer, taken=0, keep_free=0)
        elif proposer:
            bids[completion] = Bid(proposer, completion.cached, completion.draft_depth)

    if budget and bids and len(decoding) == len(completions):  # a step with a prompt has no idle compute
        lengths = [len(trees[completion]) if completion in trees else 1 for completion in completions]
        cached = sum(completion.cached for completion in completions)
        budget.spend(list(bids.values()), lengths, cached, drafting(bids) if drafting else None)
        for completion, bid in bids.items():
            if bid.taken:
                draft(completion, bid.proposer, bid.taken, keep_free=len(completions) - 1)
    return trees
