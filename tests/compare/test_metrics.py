"""The arithmetic, on cases small enough to check by eye."""

import math

import pytest
import torch

from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import difference, logit_agreement
from ascend_llm.compare.judge.rounding import Precision, RoundingEstimator
from ascend_llm.compare.run.workload import Workload
from ascend_llm.runtime.layerwise import HEAD, Section

IDS = torch.tensor([[2, 0], [1, 2], [0, 2]])


def test_a_difference_has_each_metric():
    expected = torch.tensor([[3.0, 0.0], [0.0, 4.0]])
    found = difference(torch.tensor([[3.0, 0.0], [-1.0, 4.0]]), expected, Workload((1, 2)))
    assert (found.relative_l2, found.cosine) == pytest.approx((1 / 5, 5 / math.sqrt(26)))
    assert (found.max_abs, found.max_at, found.nans, found.infs) == (1, [1, 0], 0, 0)
    found = difference(torch.tensor([[math.inf, math.nan], [-math.inf, 4.0]]), expected, Workload((1, 2)))
    assert (found.max_at, found.nans, found.infs) == ([0, 1], 1, 2)


def test_logit_agreement_has_each_metric():
    expected = torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log()
    found = logit_agreement(torch.tensor([[0.75, 0.25], [0.4, 0.6]]).log() + 3, expected)
    divergence = 0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)
    assert (found.mean_kl, found.max_kl) == pytest.approx((divergence / 2, divergence), abs=1e-6)
    assert (found.top1_agreement, found.first_differing_token) == (0.5, 1)
    assert (found.predicted, found.expected, found.expected_lead) == (1, 0, pytest.approx(math.log(3)))


@pytest.mark.parametrize(
    ("index", "convention"),
    [
        ([3, 0, 2, 4, 1, 5], "gather, token-major"),
        ([3, 2, 1, 0, 4, 5], "gather, slot-major"),
        ([1, 4, 2, 0, 3, 5], "scatter, token-major"),
        ([0, 1, 2, 3, 4, 5], None),
        ([3, 3, 2, 4, 1, 5], None),
    ],
)
def test_an_index_convention_is_recognised(index, convention):
    assert routing.index_convention(torch.tensor(index).view(3, 2), IDS) == convention


def test_a_scatter_index_may_be_slot_major():
    ids = torch.tensor([[1, 2], [2, 0], [0, 1]])
    assert routing.index_convention(torch.tensor([[4, 2], [0, 5], [3, 1]]), ids) == "scatter, slot-major"


@pytest.mark.parametrize(
    ("counts", "form"),
    [
        ([2, 1, 3, 0], "counts"),
        ([2, 3, 6, 6], "running sums"),
        ([0, 2, 3, 6], "start offsets"),
        ([1, 2, 3, 0], None),
    ],
)
def test_counts_are_told_from_running_sums(counts, form):
    assert routing.counts_form(torch.tensor(counts), IDS) == form


def test_a_flip_is_a_tie_only_within_the_slack():
    logits, slack = torch.tensor([[3.0, 2.0, 1.99, 0.0]]).expand(4, -1), torch.full((4,), 0.1)
    own, other = torch.tensor([[1, 0], [0, 2], [0, 3], [0, 0]]), torch.tensor([[0, 1]]).expand(4, -1)
    gaps = routing.flip_gaps(own, other, logits, slack)
    assert gaps.tolist() == pytest.approx([0, 0.1, 20, math.inf], abs=1e-4)


def test_a_sum_that_cancels_gets_the_rounding_of_its_terms_however_lucky_the_measurement():
    estimator = RoundingEstimator(Precision(torch.bfloat16), Workload((1, 2)), accumulates=False)
    stream = torch.tensor([[3000.0, 0.0], [3.0, 4.0]])
    exact = {"input": stream, "ffn_input": stream, "output": torch.tensor([[30.0, 0.0], [4.0, 3.0]])}
    estimates = estimator.estimate(Section("layers.0", 0), exact, exact)
    assert estimates["output"].flatten().tolist() == pytest.approx([100 * 2**-9, 2**-9])
    head = {"final_input": exact["output"]}  # the same sum, made again by the next section
    estimates = estimator.estimate(HEAD, head, head)
    assert estimates["final_input"].flatten().tolist() == pytest.approx([100 * 2**-9, 2**-9])
