import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import ROUNDING, assert_same_bits, assert_within, ints, nans, normal, widen

SIZES = [1, 3, 4, 7, 8, 15, 16, 17, 33, 100, 1027]
TOKENS = 37  # several tasks at the largest size


def assert_normed(out, x, weight, epsilon):
    expected = widen(x) / np.sqrt((widen(x) ** 2).mean(-1, keepdims=True) + epsilon) * weight
    # The root halves the error of the sum of squares.
    assert_within(out, expected, (len(weight) / 2 + 6) * ROUNDING * np.abs(expected))


@pytest.mark.parametrize("magnitude", [0, 1e-3, 1, 1e4])
def test_rms_norm_matches_float64(kernels, rng, magnitude):
    for size in SIZES:
        x, weight = (normal(rng, TOKENS, 5, size) * magnitude)[:, 1:4], normal(rng, size)
        out = nans(*x.shape)
        kernels.rms_norm(x, weight, 1e-5, out)
        assert_normed(out, x, weight, 1e-5)


def test_add_rms_norm_gives_the_sum_and_its_norm(kernels, rng):
    for size in SIZES:
        residual, branch, weight = normal(rng, TOKENS, size), normal(rng, TOKENS, size), normal(rng, size)
        normed, total = nans(TOKENS, size), nans(TOKENS, size)
        kernels.add_rms_norm(residual, branch, 0.375, weight, 1e-5, normed, total)
        assert_within(
            total, widen(residual) + 0.375 * widen(branch), 2 * ROUNDING * (abs(residual) + abs(branch))
        )
        assert_normed(normed, total, weight, 1e-5)


@pytest.mark.parametrize("scaled", [False, True])
def test_rope_turns_each_pair_as_a_complex_number(kernels, rng, scaled):
    for half in SIZES:
        x, angles = normal(rng, TOKENS, 4, 2 * half)[:, 1:], 3 * normal(rng, TOKENS, half)
        cos, sin, scale = np.cos(angles), np.sin(angles), normal(rng, TOKENS) if scaled else None
        out = nans(*x.shape)
        kernels.rope(x, cos, sin, scale, out)
        turned = (widen(x[..., :half]) + 1j * x[..., half:]) * (widen(cos) + 1j * sin)[:, None]
        turned *= scale[:, None, None] if scaled else 1
        assert_within(out, np.dstack([turned.real, turned.imag]), 3 * ROUNDING * np.tile(np.abs(turned), 2))


def test_rope_only_scales_what_lies_past_its_angles(kernels, rng):
    x, cos, sin, scale = normal(rng, 3, 2, 40), normal(rng, 3, 5), normal(rng, 3, 5), normal(rng, 3)
    out, start = nans(3, 2, 40), nans(3, 2, 10)
    kernels.rope(x, cos, sin, scale, out)
    kernels.rope(x[..., :10], cos, sin, scale, start)
    assert_same_bits(out, np.dstack([start, x[..., 10:] * scale[:, None, None]]))


def test_gates_match_float64(kernels, rng):
    for size in SIZES:
        x, gate, out = normal(rng, TOKENS, 2, size), 4 * normal(rng, TOKENS, 2, size), nans(TOKENS, 2, size)
        sigmoid = 1 / (1 + np.exp(-widen(gate)))
        for silu, expected in ((False, x * sigmoid), (True, x * sigmoid * gate)):
            kernels.apply_gate(x, gate, silu, out)
            assert_within(out, expected, 16 * ROUNDING * abs(expected))
        kernels.add_gated(x[:, 0], x[:, 1], gate[:, 0, :1], out[:, 0])
        assert_within(out[:, 0], x[:, 0] + sigmoid[:, 0, :1] * x[:, 1], 8 * ROUNDING * abs(x).sum(1))


def swiglu(kernels, gate, up):
    out = nans(*gate.shape)
    kernels.swiglu(np.hstack([gate, up]), out)
    return out


@pytest.mark.parametrize("magnitude", [1e-6, 1, 10, 150])
def test_swiglu_matches_float64(kernels, rng, magnitude):
    for size in SIZES:
        gate, up = normal(rng, TOKENS, size) * magnitude, normal(rng, TOKENS, size)
        expected = widen(gate) / (1 + np.exp(-widen(gate))) * up
        # exp is good to 2 ulps, which is 4 roundings, and stops growing at 88.
        assert_within(swiglu(kernels, gate, up), expected, 7 * ROUNDING * np.abs(expected) + 1e-34)


def test_swiglu_does_not_hide_values_that_are_not_finite(kernels):
    gate, up = np.float32([[np.nan, np.inf, -np.inf, 1, -200]]), np.float32([[1, 1, 1, np.nan, np.inf]])
    assert not np.isfinite(swiglu(kernels, gate, up)).any()


def test_swiglu_has_the_same_bits_anywhere_in_a_row(kernels, rng):
    gate, up = normal(rng, 1, 67), normal(rng, 1, 67)
    assert_same_bits(swiglu(kernels, gate.T, up.T).T, swiglu(kernels, gate, up))


def test_a_norm_has_the_same_bits_alone_and_on_any_threads(kernels, instruction_set, rng):
    x, weight = normal(rng, TOKENS, 1, 1027), normal(rng, 1027)
    together, alone, single = nans(*x.shape), nans(*x.shape), _C.Kernels(instruction_set, 1)
    kernels.rms_norm(x, weight, 1e-6, together)
    for row, out in zip(x, alone, strict=True):
        single.rms_norm(row[None].copy(), weight, 1e-6, out[None])
    assert_same_bits(alone, together)


def test_take_rows_copies_in_the_given_order(kernels, rng):
    for size in SIZES:
        x, rows = normal(rng, 9, size), ints(rng.integers(9, size=TOKENS))
        out = nans(TOKENS, size)
        kernels.take_rows(x, rows, out)
        assert_same_bits(out, x[rows])


def test_add_bias_adds_to_every_head_in_place(kernels, rng):
    x, bias = normal(rng, 3, 2, 37), normal(rng, 37)
    expected = x + bias
    kernels.add_bias(bias, x)
    np.testing.assert_array_equal(x, expected)
