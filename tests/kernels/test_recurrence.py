"""The kernels of gated delta layers, against the formulas in float64 on each token's own path."""

import numpy as np
import pytest

from tests.kernels.arrays import ROUNDING, assert_same_bits, assert_within, ints, nans, normal, widen

STRIP, KEY_HEADS, HEADS, SLOT = 32, 2, 4, 1
# Twelve tokens of text, and a tree of drafts: 11 +- 12 +- 14 - 16, with 13 under 11 and 15 under 12.
PARENTS, KEPT, BRANCH = [*range(-1, 11), 11, 11, 12, 12, 14], 12, [12, 14, 16]


class Layer:
    """Random inputs for the tokens of PARENTS, and one state that starts from zeros."""

    def __init__(self, kernels, key_size, value_size, channels, width):
        rng, count, tasks = np.random.default_rng(0), len(PARENTS), HEADS * -(-value_size // STRIP)
        self.kernels, self.x, self.weight = (
            kernels,
            normal(rng, count, channels),
            normal(rng, channels, width),
        )
        query, key = normal(rng, 2, count, KEY_HEADS, key_size)
        beta, log_decay = rng.random((2, count, HEADS), np.float32)
        key /= np.linalg.norm(key, axis=-1, keepdims=True)
        strengths = np.float32([0.01, 0.3, 5, 300])
        self.tokens = query, key, normal(rng, count, HEADS, value_size), beta, -log_decay * strengths
        self.windows = np.zeros((2, width - 1, channels), np.float32), nans(count, channels)
        logs = nans(count, KEY_HEADS, key_size), nans(count, tasks, STRIP), nans(count, HEADS)
        self.states = np.zeros((2, tasks, key_size, STRIP), np.float32), *logs

    def step(self, rows, parents=None, drafts=0):
        """Returns the convolution, the result and the update of each of those tokens."""
        parents = ints(parents or range(-1, len(rows) - 1))
        runs = ints([[SLOT, SLOT, 0, len(rows) - drafts, drafts]]), parents, ints(rows)
        tokens = [part[rows] for part in self.tokens]
        convolved, out, updates = nans(*self.x[rows].shape), nans(*tokens[2].shape), nans(*tokens[2].shape)
        self.kernels.convolve(self.x[rows], self.weight, *runs, *self.windows, convolved)
        self.kernels.delta_rule(*tokens, *runs, *self.states, out, updates)
        return convolved, out, updates

    def expected(self):
        query, key, value, beta, log_decay = map(widen, self.tokens)
        query, key = (part.repeat(HEADS // KEY_HEADS, 1) for part in (query, key))
        states = {-1: (np.zeros(self.weight.shape), np.zeros((HEADS, key.shape[2], value.shape[2])))}
        for token, parent in enumerate(PARENTS):
            window = np.column_stack([states[parent][0][:, 1:], self.x[token]])
            state = states[parent][1] * np.exp(log_decay[token])[:, None, None]
            update = beta[token, :, None] * (value[token] - np.einsum("hkv,hk->hv", state, key[token]))
            states[token] = window, state + key[token, :, :, None] * update[:, None]
            total, out = (
                (window * self.weight).sum(1),
                np.einsum("hkv,hk->hv", states[token][1], query[token]),
            )
            yield total / (1 + np.exp(-total)), out / np.sqrt(key.shape[2]), update


@pytest.fixture(params=[(1, 1, 1, 2), (7, 33, 17, 3), (16, 40, 300, 4), (128, 128, 515, 16)], ids=str)
def new_layer(kernels, request):
    return lambda: Layer(kernels, *request.param)


def test_text_and_a_tree_of_drafts_match_float64(new_layer):
    layer = new_layer()
    results = layer.step(list(range(len(PARENTS))), PARENTS, len(PARENTS) - KEPT)
    for result, expected in zip(results, zip(*layer.expected(), strict=True), strict=True):
        # The values are of size 1, and each passes through some dozens of roundings.
        assert_within(result, np.stack(expected), np.full(result.shape, 200 * ROUNDING))


def test_a_state_has_the_same_bits_from_any_cuts_and_from_accepted_drafts(new_layer):
    path, whole, cut, drafted = [*range(KEPT), *BRANCH], new_layer(), new_layer(), new_layer()
    expected = whole.step(path)
    pieces = [cut.step(path[start:stop]) for start, stop in ((0, 1), (1, 3), (3, 4), (4, len(path)))]
    tree = drafted.step(list(range(len(PARENTS))), PARENTS, len(PARENTS) - KEPT)
    for rows in (BRANCH[:1], BRANCH[1:]):
        drafted.kernels.commit_drafts(
            ints([[SLOT, SLOT, len(rows), *rows]]), *drafted.windows, *drafted.states
        )
    for result, parts, nodes in zip(expected, zip(*pieces, strict=True), tree, strict=True):
        assert_same_bits(np.concatenate(parts), result)
        assert_same_bits(nodes[path], result)
    for other in (cut, drafted):
        assert_same_bits(other.windows[0], whole.windows[0])
        assert_same_bits(other.states[0], whole.states[0])


def test_the_gates_match_float64_where_an_exponential_would_overflow(kernels, rng):
    b, a = normal(rng, 2, 40, 7) * np.float32([0.1, 1, 1, 5, 10, 30, 200])
    (a_log, dt_bias), beta, log_decay = normal(rng, 2, 7), nans(40, 7), nans(40, 7)
    kernels.delta_gates(b, a, a_log, dt_bias, beta, log_decay)
    expected = -np.exp(widen(a_log)) * np.logaddexp(0, widen(a + dt_bias))
    assert_within(log_decay, expected, 8 * ROUNDING * abs(expected) + 1e-37)
    assert_within(beta, np.exp(-np.logaddexp(0, -widen(b))), np.full(b.shape, 4 * ROUNDING))
