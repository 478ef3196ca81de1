"""Makes a drafter run, and shows what it guessed."""

from typing import NamedTuple

import torch

from ascend_llm.lookahead import trained
from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.lookahead.proposers import AutoProposer
from tests.engine.test_lookahead import FLAT_COSTS

CHEAP = StepCosts([1, 256], [1e-4, 2e-4])


class Guess(NamedTuple):
    text: list
    path: list  # the guesses before it
    tokens: list
    confidences: list


def make_drafts_cheap(monkeypatch, *, stubborn=True):
    """A stubborn engine also never learns that a drafter is useless."""
    monkeypatch.setattr("ascend_llm.engine.loop.step_costs", lambda *_: FLAT_COSTS)
    monkeypatch.setattr("ascend_llm.engine.loop.drafter_costs", lambda *_: CHEAP)
    if stubborn:
        monkeypatch.setattr(trained._Rates, "add", lambda *_: None)
        monkeypatch.setattr(
            trained.TrackRecord, "chance", lambda _, rank, confidence: 0.25 + confidence / 1e3
        )
        monkeypatch.setattr("ascend_llm.lookahead.proposers.LEAST_CHANCE", 0.005)


def watch_guesses(monkeypatch):
    seen, add_pass = [], AutoProposer.add_pass

    def watched(proposer, tokens, confidences, **options):
        seen.append(Guess(list(proposer._text), list(proposer.trained.path), tokens, confidences))
        add_pass(proposer, tokens, confidences, **options)

    monkeypatch.setattr(AutoProposer, "add_pass", watched)
    return seen


def assert_like_oracle(guesses, oracle, tolerance=0.01):
    """Of greedy requests. A confidence is a token's share at a temperature of 0.7, to within 0.5%."""
    assert {len(guess.path) for guess in guesses} >= {0, 1, 2}
    for guess in guesses:
        shares = torch.zeros(max(oracle.target_ids()) + 1)
        shares[oracle.target_ids()] = (oracle.logits(guess.text, guess.path) / 0.7).softmax(0)
        ours = torch.tensor(guess.confidences)
        assert torch.allclose(ours, shares[guess.tokens], rtol=tolerance, atol=1e-4), guess
        assert torch.allclose(ours, shares.topk(len(ours)).values, rtol=tolerance, atol=1e-4), guess
