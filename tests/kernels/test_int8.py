"""The sums are exact, so results are held to the bit, on every instruction set."""

import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import assert_same_bits, nans, normal, pack

SHAPES = [(1, 1), (5, 2), (16, 3), (17, 31), (64, 64), (100, 129), (208, 70), (80, 600)]


def int8s(rng, *shape):
    return rng.integers(-128, 128, shape, np.int8)


def plainly(x, weight, scales, integer_bias=None, static=None):
    if static is None:
        row_scale = np.abs(x).max(1, keepdims=True) / np.float32(127)
        steps, integer_bias = np.rint(x / row_scale), 0
    else:
        steps, row_scale = np.rint(x / static[0] + static[1]).clip(-128, 127), np.float32(1)
    return (
        (steps.astype(np.int64) @ weight.T.astype(np.int64) + integer_bias).astype("f") * scales * row_scale
    )


def linear(kernels, x, weight, scales, integer_bias=None, static=None, bias=None, divisor=1.0):
    out = nans(len(x), len(weight))
    kernels.int8_linear(x, pack(weight), scales, integer_bias, static, bias, divisor, out)
    return out


def scaling(rng, *shape, static):
    scales = rng.uniform(0.5, 2, shape).astype("f")
    if not static:
        return scales, None, None
    inputs = np.stack([rng.uniform(0.01, 0.02, shape[:-1]), rng.integers(-40, 40, shape[:-1])], -1)
    return scales, rng.integers(-9999, 9999, shape, np.int32), inputs.astype("f")


@pytest.mark.parametrize("static", [False, True])
def test_int8_linear_is_the_integer_product(kernels, rng, static):
    for outputs, depth in SHAPES:
        weight, settings = int8s(rng, outputs, depth), scaling(rng, outputs, static=static)
        bias = normal(rng, outputs)
        for rows in [0, 1, 2, 3, 4, 5, 6, 7, 25]:
            x = normal(rng, rows, depth)
            expected = (plainly(x, weight, *settings) + bias) / np.float32(3)
            assert_same_bits(linear(kernels, x, weight, *settings, bias, 3.0), expected)


@pytest.mark.parametrize("one_stream", [False, True])
def test_int8_linear_is_exact_from_one_stream_and_from_several(instruction_set, rng, one_stream):
    kernels = _C.Kernels(instruction_set, 2, one_stream)
    weight, scales = int8s(rng, 203, 301), rng.uniform(0.5, 2, 203).astype("f")
    for rows in range(1, 8):
        x = normal(rng, rows, 301)
        assert_same_bits(linear(kernels, x, weight, scales), plainly(x, weight, scales))


def test_int8_rounds_as_the_vendors_example_does_and_ties_to_even(kernels):
    x, identity = np.float32([[1, -4, 3, 0], [127, 0.5, 1.5, -2.5]]), np.eye(4, dtype=np.int8)
    out = linear(kernels, x, identity, np.ones(4, "f"))
    assert_same_bits(out[0], np.float32([32, -127, 95, 0]) * np.float32(4 / 127))
    assert out[1].tolist() == [127, 0, 2, -2]


@pytest.mark.parametrize("value", [-128, 127])
def test_int8_extremes_do_not_saturate_at_the_greatest_depth(kernels, value):
    depth, scales, static = 2**17 - 1, np.ones(2, "f"), np.float32([1, 0])
    weight, x = np.int8([[-128], [127]]).repeat(depth, 1), np.full((1, depth), 9 * value, "f")
    expected = np.float32([[-128 * value * depth, 127 * value * depth]])
    assert_same_bits(linear(kernels, x, weight, scales, None, static), expected)


@pytest.mark.parametrize("static", [False, True])
def test_int8_keeps_a_zero_row_finite_and_a_bad_row_to_itself(kernels, rng, static):
    weight, x, settings = int8s(rng, 40, 9), normal(rng, 6, 9), scaling(rng, 40, static=static)
    clean = linear(kernels, x, weight, *settings)
    x[0], x[1, 8], x[2, 0] = 0, np.nan, -np.inf
    out = linear(kernels, x, weight, *settings)
    assert np.isfinite(out[0]).all() and (static or not out[0].any())
    assert np.isnan(out[1:3]).all()
    assert_same_bits(out[3:], clean[3:])


@pytest.mark.parametrize("static", [False, True])
def test_int8_experts_each_use_their_own_scales(instruction_set, rng, static):
    counts = np.int64([0, 1, 0, 7, 30, 2])
    weights, settings = int8s(rng, 6, 70, 33), scaling(rng, 6, 70, static=static)
    x = normal(rng, counts.sum() + 2, 33)
    *groups, rest = np.split(x, counts.cumsum())
    expected = [
        plainly(rows, weights[e], *(each[e] for each in settings if each is not None))
        for e, rows in enumerate(groups)
    ]
    for threads in (1, 3):
        out, panels = nans(len(x), 70), np.stack([pack(weight) for weight in weights])
        _C.Kernels(instruction_set, threads).int8_grouped_matmul(x, panels, *settings, counts, out)
        assert_same_bits(out, np.concatenate([*expected, np.zeros((len(rest), 70), "f")]))


def test_int8_weights_are_packed_in_fours_from_any_output_and_stride(kernels, rng):
    weight = int8s(rng, 41, 22)
    panels = np.zeros_like(pack(weight))
    kernels.pack_weight(weight[:19], 0, panels)
    kernels.pack_weight(np.asfortranarray(weight[19:]), 19, panels)
    assert_same_bits(panels, pack(weight))
