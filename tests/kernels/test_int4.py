import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import assert_same_bits, ints, nans, normal

# outputs, depth, groups
SHAPES = [(1, 8, 1), (17, 24, 3), (64, 128, 2), (100, 192, 6), (203, 512, 2), (80, 600, 1), (33, 96, 2)]
EXACT, BY_BLOCK, BY_ROW = range(3)


class Stack:
    def __init__(self, kernels, rng, shape, rounding, scale_type=0, zeros=True, experts=1, inputs=None):
        outputs, depth, groups = shape
        values = rng.integers(0, 16, (experts, outputs, depth), np.int8)
        zero = rng.integers(0, 16, (experts, outputs, groups), np.int8)
        scale = (rng.integers(-99, 99, zero.shape) / 64).astype("f")  # exact in every type
        stored = [scale, scale.astype(np.float16), (scale.view(np.int32) >> 16).astype(np.int16)][scale_type]
        self.kernels, self.form = kernels, ints([depth, groups, scale_type, zeros, rounding])
        size = -(-groups * 16 * (stored.itemsize + zeros) // 64) * 64 + 8 * depth
        self.panels = np.zeros((experts, -(-outputs // 16), size), np.int8)
        for expert in range(experts):
            for rows in (slice(0, outputs // 3), slice(outputs // 3, None)):
                parts = values[expert, rows], stored[expert, rows], zero[expert, rows] if zeros else None
                kernels.pack_int4(*parts, self.form, rows.start, self.panels[expert])
        steps = values.reshape(*zero.shape, -1) - (zero[..., None] if zeros else 8)
        self.weight = (steps * scale[..., None].astype(float)).reshape(values.shape)
        self.order = None if inputs is None else ints(rng.integers(0, inputs, (experts, depth)))

    def linear(self, x, bias=None, divisor=1.0):
        out, order = nans(len(x), self.weight.shape[1]), None if self.order is None else self.order[0]
        self.kernels.int4_linear(x, self.panels[0], order, self.form, bias, divisor, out)
        return out

    def plainly(self, x, expert=0):
        return (x if self.order is None else x[:, self.order[expert]]) @ self.weight[expert].T


def error(got, expected):
    return (
        np.abs(got - expected).max(initial=0) / np.sqrt(np.square(expected).mean() + 1e-30) if len(got) else 0
    )


@pytest.mark.parametrize(("scale_type", "zeros"), [(0, True), (1, False), (2, True)])
def test_without_rounding_it_is_the_float_product(kernels, rng, scale_type, zeros):
    for shape in SHAPES:
        stack, bias = Stack(kernels, rng, shape, EXACT, scale_type, zeros), normal(rng, shape[0])
        for rows in [0, 1, 2, 3, 4, 5, 6, 7, 26]:
            x = normal(rng, rows, shape[1])
            assert error(stack.linear(x, bias, 3.0), (stack.plainly(x) + bias) / 3) < 2e-5


def test_the_largest_sums_do_not_overflow(kernels, rng):
    stack = Stack(kernels, rng, (16, 256, 1), BY_BLOCK, zeros=False)
    stack.panels[..., 64:] = -1  # every value is 15
    scales = stack.panels[0, 0, :64].view("f")
    for sign in (1, -1):
        assert np.allclose(stack.linear(np.full((2, 256), sign, "f")), sign * 256 * 7 * scales)


def test_a_row_is_rounded_with_one_scale_or_with_one_for_each_block(kernels, rng):
    x = normal(rng, 9, 512)
    x[:, 3] = 300
    by_row, by_block = (
        Stack(kernels, np.random.default_rng(1), SHAPES[4], how) for how in (BY_ROW, BY_BLOCK)
    )
    step = np.float32(300) / np.float32(127)
    assert error(by_row.linear(x), by_row.plainly(np.rint(x * (1 / step)) * step)) < 1e-5
    x[:, :128] = np.rint(x[:, :128] / step) * step * (np.arange(128) == 3)  # so only other blocks are rounded
    wrong = [np.abs(stack.linear(x) - stack.plainly(x)).mean() for stack in (by_row, by_block)]
    assert 0 < wrong[1] < wrong[0] / 50


def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(instruction_set, rng):
    x, results = normal(rng, 13, 512), []
    for threads, one_stream in [(1, False), (3, True)]:
        kernels = _C.Kernels(instruction_set, threads, one_stream)
        stack = Stack(kernels, np.random.default_rng(1), SHAPES[4], BY_BLOCK)
        results += [
            np.concatenate([stack.linear(x[at : at + size]) for at in range(0, 13, size)])
            for size in (1, 2, 3, 6, 13)
        ]
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_each_expert_takes_its_inputs_in_its_own_order(kernels, rng):
    stack, counts = Stack(kernels, rng, SHAPES[3], EXACT, experts=4, inputs=150), np.int64([2, 0, 9, 1])
    x, out = normal(rng, 14, 150), nans(14, 100)
    kernels.int4_grouped_matmul(x, stack.panels, stack.order, stack.form, counts, out)
    expected = [stack.plainly(x[row : row + 1], e) for row, e in enumerate(np.repeat(range(4), counts))]
    assert error(out[:12], np.concatenate(expected)) < 2e-5 and not out[12:].any()
    assert error(stack.linear(x), stack.plainly(x)) < 2e-5


@pytest.mark.parametrize("rounding", [EXACT, BY_BLOCK, BY_ROW])
def test_a_row_that_is_not_finite_spoils_only_itself_and_zeros_stay_zero(kernels, rng, rounding):
    stack, x = Stack(kernels, rng, SHAPES[2], rounding), normal(rng, 4, 128)
    x[0, 70], x[1, 5], x[2] = np.nan, np.inf, 0
    out = stack.linear(x)
    assert np.isnan(out[:2]).all() and not out[2].any() and np.isfinite(out[3]).all()
