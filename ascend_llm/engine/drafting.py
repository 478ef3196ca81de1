"""Gives the decoding requests of a step their draft trees."""

from collections.abc import Sequence

from ascend_llm.engine.cache.pages import PagePool
from ascend_llm.engine.request import Completion
from ascend_llm.lookahead.budget import Bid, Budget
from ascend_llm.lookahead.drafters import AutoDrafter, FixedDrafter
from ascend_llm.lookahead.tree import DraftTree


def plan_drafts(
    chosen: Sequence[tuple[Completion, int]], pages: PagePool, budget: Budget | None
) -> dict[Completion, DraftTree]:
    """A draft never takes pages from another request: one that has no room is dropped for this step."""
    trees: dict[Completion, DraftTree] = {}

    def new_tree(completion: Completion) -> DraftTree:
        return DraftTree(completion.tokens[-1], completion.draft_depth)

    def keep(completion: Completion, tree: DraftTree, keep_free: int) -> None:
        if pages.grow(completion.pages, completion.cached + len(tree), keep_free):
            trees[completion] = tree

    bids: dict[Completion, Bid] = {}
    for completion, _ in chosen:
        drafter = completion.drafter if completion.is_decoding else None
        if isinstance(drafter, FixedDrafter):
            drafter.add_to(tree := new_tree(completion))
            keep(completion, tree, 0)
        elif isinstance(drafter, AutoDrafter):
            bids[completion] = Bid(drafter, completion.cached, completion.draft_depth)

    # A step with a prompt in it has no idle compute.
    if budget and bids and all(completion.is_decoding for completion, _ in chosen):
        lengths = [len(trees[completion]) if completion in trees else 1 for completion, _ in chosen]
        budget.spend(list(bids.values()), lengths, sum(completion.cached for completion, _ in chosen))
        for completion, bid in bids.items():
            if bid.chain or bid.window:
                bid.drafter.add_to(tree := new_tree(completion), bid.chain, window=bid.window)
                keep(completion, tree, len(chosen) - 1)
    return trees
