import numpy as np
import pytest

from tests.kernels.arrays import (
    ROUNDING,
    assert_same_bits,
    assert_within,
    ints,
    nans,
    normal,
    softmax,
    unset,
    widen,
)

ROUTERS = [(0, 4, 2), (1, 1, 1), (3, 5, 5), (9, 17, 2), (70, 128, 8), (40, 61, 1)]  # tokens, experts, top_k


def gating(kernels, logits, top_k, renormalize):
    weights, ids = nans(len(logits), top_k), unset(len(logits), top_k)
    kernels.gating(logits, renormalize, weights, ids)
    return weights, ids


@pytest.mark.parametrize("renormalize", [False, True])
def test_gating_takes_the_heaviest_experts_and_the_lower_id_of_a_tie(kernels, rng, renormalize):
    for tokens, experts, top_k in ROUTERS:
        logits = np.round(8 * normal(rng, tokens, experts)) / 4  # many ties, and exact differences
        weights, ids = gating(kernels, logits, top_k, renormalize)
        np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[:, :top_k])
        expected = np.take_along_axis(softmax(widen(logits)), ids, 1)
        expected /= expected.sum(1, keepdims=True) if renormalize else 1
        assert_within(weights, expected, (experts + 9) * ROUNDING * expected)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_broken_router_gives_valid_ids_and_nan_weights(kernels, rng, renormalize, fault):
    logits = normal(rng, 19, 19)
    np.fill_diagonal(logits, fault)
    weights, ids = gating(kernels, logits, 3, renormalize)
    assert np.isnan(weights).all()
    assert all(len(set(row) & set(range(19))) == 3 for row in ids.tolist())


def test_gating_has_the_same_bits_alone(kernels, rng):
    logits = normal(rng, 70, 125)
    alone = [gating(kernels, row[None], 8, True)[0] for row in logits]
    assert_same_bits(np.concatenate(alone), gating(kernels, logits, 8, True)[0])


def test_routing_is_a_stable_sort_by_expert(kernels, rng):
    for tokens, experts, top_k in ROUTERS:
        ids, x = ints(rng.integers(experts, size=tokens * top_k)), normal(rng, tokens, 131)
        row_index, counts, expanded = unset(len(ids)), unset(experts, dtype=np.int64), nans(len(ids), 131)
        kernels.forward_permutation(ids, row_index, counts)
        kernels.expand_rows(x, row_index, expanded)
        order = np.argsort(ids, kind="stable")
        np.testing.assert_array_equal(row_index, np.argsort(order))
        np.testing.assert_array_equal(counts, np.bincount(ids, minlength=experts))
        assert_same_bits(expanded, x[order // top_k])


@pytest.mark.parametrize("size", [1, 16, 131])
def test_finalize_sums_the_weighted_rows_of_each_token(kernels, rng, size):
    for tokens, _, top_k in ROUTERS:
        rows, weights = normal(rng, tokens * top_k, size), normal(rng, tokens, top_k)
        row_index, out, last = (
            ints(rng.permutation(len(rows))),
            nans(tokens, size),
            nans(min(tokens, 1), size),
        )
        kernels.finalize(rows, row_index, weights, out)
        terms = widen(rows)[row_index].reshape(tokens, top_k, size) * weights[..., None]
        assert_within(out, terms.sum(1), (top_k + 1) * ROUNDING * np.abs(terms).sum(1))
        kernels.finalize(rows, row_index[-top_k:], weights[-1:], last)
        assert_same_bits(last, out[-1:])
