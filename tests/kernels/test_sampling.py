import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import ROUNDING, assert_within, ints, nans, normal, softmax, unset, widen

VOCAB_SIZES = [1, 3, 16, 64, 65, 275, 3001]


def sample(
    kernels, logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.5, penalties=(), allowed=None
):
    """Returns the draws and the raw argmaxes. A penalty is (row, token, factor, subtrahend).

    allowed: for some rows, a flag for each token.
    """
    settings, tokens = nans(len(logits), 5), unset(len(logits), 2)
    for column, values in enumerate([temperature, top_k, top_p, min_p, uniform]):
        settings[:, column] = values
    entries = np.float32(penalties).reshape(-1, 4)
    flags = np.array(list((allowed or {}).values()), bool).reshape(-1, logits.shape[1])
    masks = np.packbits(np.pad(flags, [(0, 0), (0, -logits.shape[1] % 32)]), 1, "little").view(np.int32)
    changes = ints(entries[:, 0]), ints(entries[:, 1]), entries[:, 2:], ints(list(allowed or ())), masks
    kernels.sample(logits, settings, *changes, tokens)
    return tokens.T


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    weights = softmax(widen(logits) / temperature)
    weights[weights < min_p * weights.max()] = 0
    if 0 < top_k < len(weights):
        weights[weights < np.sort(weights)[-top_k]] = 0
    if top_p < 1:
        ranked = np.sort(weights)[::-1]
        weights[weights < ranked[np.searchsorted(ranked.cumsum(), top_p * ranked.sum())]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"temperature": 50.0, "top_k": 7},
        {"top_k": 1},
        {"top_k": 64},
        {"top_p": 0.83},
        {"top_p": 1e-9},
        {"min_p": 0.07},
        {"min_p": 1.0},
        {"temperature": 1.7, "top_k": 40, "top_p": 0.71, "min_p": 0.02},
    ],
    ids=str,
)
@pytest.mark.parametrize("ties", [False, True])
def test_a_draw_inverts_the_distribution_of_the_tokens_kept(kernels, rng, settings, ties):
    uniforms = np.float32([0, 1 - ROUNDING, *rng.random(100)])
    for vocab_size in VOCAB_SIZES:
        logits = 2 * normal(rng, vocab_size)
        logits = np.round(logits) if ties else logits
        rows = np.broadcast_to(logits, (len(uniforms), vocab_size))
        drawn, _ = sample(kernels, rows, uniform=uniforms, **settings)
        shares = probabilities(logits, **settings)
        assert shares[drawn].all()
        # A weight's exponent is below 60 and is rounded three times.
        assert_within(uniforms, (shares.cumsum() - shares / 2)[drawn], shares[drawn] / 2 + 200 * ROUNDING)


def test_greedy_takes_the_first_of_the_largest_logits(kernels, rng):
    for vocab_size in VOCAB_SIZES[:-1]:
        logits = normal(rng, vocab_size, vocab_size) - 20
        np.fill_diagonal(logits, -1)
        logits[:, -1] = -1
        assert (sample(kernels, logits, temperature=0) == np.arange(vocab_size)).all()


@pytest.mark.parametrize("temperature", [1e-45, 1e-39, 1e-30, 1e-6])
def test_a_vanishing_temperature_is_greedy(kernels, rng, temperature):
    logits = normal(rng, 20, 275)
    assert (sample(kernels, logits, temperature, uniform=rng.random(20)) == logits.argmax(1)).all()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_penalties_change_the_draw_but_not_the_logits_or_the_argmax(kernels, rng, temperature):
    logits, uniforms = normal(rng, 30, 40), rng.random(30)
    logits[::2] -= 5  # here the largest logits are negative
    logits.flags.writeable = False
    penalized, penalties = logits.copy(), []
    for row in range(5, 30):
        for token in np.argsort(logits[row])[-6:]:
            penalties.append((row, token, 1.5, 0.25))
            penalized[row, token] = min(logits[row, token] / 1.5, logits[row, token] * 1.5) - 0.25
    drawn, argmax = sample(kernels, logits, temperature, uniform=uniforms, penalties=penalties)
    assert (drawn == sample(kernels, penalized, temperature, uniform=uniforms)[0]).all()
    assert (drawn != sample(kernels, logits, temperature, uniform=uniforms)[0]).any()
    assert (argmax == logits.argmax(1)).all()


def test_a_penalty_that_overflows_still_gives_a_token(kernels):
    drawn, _ = sample(kernels, np.float32([[-3e38, 1e36, 3e38]]), penalties=[(0, 0, 1e6, 0), (0, 1, 1e-6, 0)])
    assert drawn == [1]


def test_a_draw_does_not_depend_on_other_rows_or_threads(kernels, instruction_set, rng):
    logits, uniforms, single = normal(rng, 40, 3001), rng.random(40), _C.Kernels(instruction_set, 1)
    alone = [sample(single, logits[i : i + 1], top_p=0.9, uniform=uniforms[i]) for i in range(40)]
    assert (np.hstack(alone) == sample(kernels, logits, top_p=0.9, uniform=uniforms)).all()


def score(kernels, logits, tokens, top):
    logprobs, ids = nans(len(logits), 1 + top), unset(len(logits), 1 + top)
    kernels.score(logits, tokens, logprobs, ids)
    return logprobs, ids


@pytest.mark.parametrize("top", [0, 1, 5, 65])
def test_score_lists_log_probabilities_and_ranks_ties_by_id(kernels, rng, top):
    for vocab_size in [size for size in VOCAB_SIZES if size >= top]:
        logits, tokens = np.round(3 * normal(rng, 12, vocab_size)), ints(rng.integers(vocab_size, size=12))
        logprobs, ids = score(kernels, logits, tokens, top)
        order = np.argsort(-logits, kind="stable")
        np.testing.assert_array_equal(ids[:, 0], 1 + (order == tokens[:, None]).argmax(1))
        np.testing.assert_array_equal(ids[:, 1:], order[:, :top])
        listed = np.column_stack([tokens, order[:, :top]])
        expected = np.take_along_axis(np.log(softmax(widen(logits))), listed, 1)
        assert_within(logprobs, expected, (vocab_size + 4 + 3 * np.abs(expected)) * ROUNDING)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_marks_its_row_wherever_it_lies(kernels, rng, fault):
    logits = normal(rng, 38, 37)
    np.fill_diagonal(logits, fault)
    tokens = sample(kernels, logits)
    assert (tokens[:, :-1] == -1).all()
    assert (tokens[:, -1] >= 0).all()
    logprobs, _ = score(kernels, logits, np.zeros(38, np.int32), 2)
    assert np.isnan(logprobs[:-1]).all()
    assert np.isfinite(logprobs[-1]).all()


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e6}, {"top_k": 5}, {"top_p": 0.9}], ids=str
)
def test_a_masked_row_draws_as_if_the_other_tokens_did_not_exist(kernels, rng, settings):
    for vocab_size in VOCAB_SIZES:
        logits, uniforms = 3 * normal(rng, 12, vocab_size), np.float32([0, 0, 1 - 2**-24, *rng.random(9)])
        allowed = {row: rng.random(vocab_size) < row / 10 for row in range(1, 12)}
        for flags in allowed.values():
            flags[rng.integers(vocab_size)] = True
        drawn, argmax = sample(kernels, logits, uniform=uniforms, allowed=allowed, **settings)
        for row in range(12):
            left = np.flatnonzero(allowed.get(row, np.ones(vocab_size)))
            assert (
                drawn[row]
                == left[sample(kernels, logits[row, left][None], uniform=uniforms[row], **settings)[0, 0]]
            )
        assert (argmax == logits.argmax(1)).all()
