import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import (
    ROUNDING,
    as_multiplied,
    assert_same_bits,
    assert_within,
    nans,
    normal,
    pack,
    widen,
)

# (outputs, depth): parts of a panel, whole and ragged groups of panels, odd depths
SHAPES = [(1, 1), (5, 2), (16, 3), (17, 31), (48, 16), (64, 64), (100, 129), (208, 70), (267, 600)]


def linear(kernels, x, weight, bias=None, divisor=1.0):
    out = nans(len(x), len(weight))
    kernels.linear(x, pack(weight), bias, divisor, out)
    return out


@pytest.mark.parametrize("biased", [False, True])
def test_linear_matches_float64(kernels, instruction_set, dtype, rng, biased):
    for outputs, depth in SHAPES:
        weight = normal(rng, outputs, depth, dtype=dtype)
        bias, divisor = (normal(rng, outputs), 3.0) if biased else (None, 1.0)
        addend = widen(bias) if biased else 0
        for rows in [0, 1, 2, 3, 4, 5, 6, 7, 13, 25, 50]:
            x = normal(rng, rows, depth)
            seen = as_multiplied(x, instruction_set, dtype)
            magnitude = (np.abs(seen) @ np.abs(widen(weight)).T + np.abs(addend)) / divisor
            expected = (seen @ widen(weight).T + addend) / divisor
            # A term is rounded once for each later term, and for its product, the bias and the divisor.
            allowed = (depth + 3) * ROUNDING * magnitude
            assert_within(linear(kernels, x, weight, bias, divisor), expected, allowed)


def test_linear_of_no_depth_is_its_bias(kernels, dtype, rng):
    bias = normal(rng, 20)
    assert (linear(kernels, normal(rng, 3, 0), normal(rng, 20, 0, dtype=dtype), bias) == bias).all()


@pytest.mark.parametrize("outputs", [64, 70])
def test_linear_follows_row_strides_and_writes_nothing_else(kernels, dtype, rng, outputs):
    weight, x = normal(rng, outputs, 33, dtype=dtype), nans(18, 40)
    x[::-2, 3:36] = normal(rng, 9, 33)
    out, expected = nans(18, 90), nans(18, 90)
    kernels.linear(x[::-2, 3:36], pack(weight), None, 1.0, out[::-2, 1 : 1 + outputs])
    expected[::-2, 1 : 1 + outputs] = linear(kernels, x[::-2, 3:36].copy(), weight)
    assert not np.isnan(out[::-2, 1 : 1 + outputs]).any()
    assert_same_bits(out, expected)


def test_a_nan_stays_in_its_row_and_in_its_call(kernels, dtype, rng):
    weight, x = normal(rng, 40, 9, dtype=dtype), normal(rng, 7, 9)
    clean = linear(kernels, x, weight)
    linear(kernels, nans(7, 16), normal(rng, 40, 16, dtype=dtype))
    x[3, 8] = np.nan
    out = linear(kernels, x, weight)
    assert np.isnan(out[3]).all()
    assert_same_bits(np.delete(out, 3, 0), np.delete(clean, 3, 0))


def test_linear_has_the_same_bits_for_any_rows_outputs_and_threads(kernels, instruction_set, dtype, rng):
    weight, x = normal(rng, 203, 601, dtype=dtype), normal(rng, 61, 601)
    whole = linear(kernels, x, weight)
    for rows in [*range(1, 15), 24, 25, 49]:
        assert_same_bits(linear(kernels, x[-rows:], weight), whole[-rows:])
    for first in [1, 16, 139, 202]:
        assert_same_bits(linear(kernels, x, weight[first:]), whole[:, first:])
    for threads in [1, 3, 8]:
        assert_same_bits(linear(_C.Kernels(instruction_set, threads), x, weight), whole)


def test_linear_has_the_same_bits_from_one_stream_and_from_several(instruction_set, dtype, rng):
    one, several = (_C.Kernels(instruction_set, 2, one_stream) for one_stream in (True, False))
    weight = normal(rng, 203, 301, dtype=dtype)
    for rows in [*range(1, 8), 26]:
        x = normal(rng, rows, 301)
        assert_same_bits(linear(one, x, weight), linear(several, x, weight))


@pytest.mark.parametrize("counts", [[0, 1, 0, 7, 30, 0], [2, 3, 4, 5, 6, 1], [0, 0], [9]], ids=str)
def test_grouped_matmul_has_the_bits_of_linear_for_each_expert(kernels, dtype, rng, counts):
    for outputs, depth in SHAPES[:-1]:
        weights = normal(rng, len(counts), outputs, depth, dtype=dtype)
        x = normal(rng, sum(counts) + 2, depth)
        out = nans(len(x), outputs)
        kernels.grouped_matmul(x, np.stack([pack(weight) for weight in weights]), np.int64(counts), out)
        *groups, rest = np.split(x, np.cumsum(counts))
        expected = [linear(kernels, rows, weight) for rows, weight in zip(groups, weights, strict=True)]
        assert_same_bits(out, np.concatenate([*expected, np.zeros((len(rest), outputs), np.float32)]))
