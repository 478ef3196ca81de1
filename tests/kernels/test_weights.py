import numpy as np
import pytest

from tests.kernels.arrays import FORMATS, PANEL, assert_same_bits, ints, nans, normal, pack, widen

SHAPES = [(1, 1), (16, 2), (15, 7), (33, 65), (100, 530)]


@pytest.mark.parametrize("order", ["C", "F"])
def test_pack_weight_lays_parts_into_panels(kernels, dtype, rng, order):
    for outputs, depth in SHAPES:
        weight = np.asarray(normal(rng, outputs, depth, dtype=dtype), order=order)
        expected, split = pack(weight), outputs // 3
        panels = np.zeros_like(expected)
        kernels.pack_weight(weight[split:], split, panels)
        kernels.pack_weight(weight[:split], 0, panels)
        assert_same_bits(panels, expected)


def test_stack_expert_transposes_into_its_own_columns_only(kernels, dtype, rng):
    for outputs, inputs in [*SHAPES, (600, 70)]:
        weight = normal(rng, outputs, inputs + 3, dtype=dtype)[:, :inputs]
        stack = nans(3, inputs, outputs + 7, dtype=dtype)
        expected = stack.copy()
        expected[1, :, 5 : 5 + outputs] = weight.T
        kernels.stack_expert(weight, 1, 5, stack)
        assert_same_bits(stack, expected)


def test_embed_scales_rows_of_a_packed_table(kernels, dtype, rng):
    for vocab_size, depth in SHAPES:
        table = normal(rng, vocab_size, depth, dtype=dtype)
        ids = ints([0, vocab_size - 1, *rng.integers(vocab_size, size=70)])
        out = nans(len(ids), depth)
        kernels.embed(pack(table), vocab_size, ids, 1.5, out)
        assert_same_bits(out, (widen(table)[ids] * 1.5).astype(np.float32))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_value_widens_exactly(kernels, dtype):
    table = np.arange(2**16, dtype=np.uint16).view(FORMATS[dtype])[:, None]
    with np.errstate(invalid="ignore"):  # signalling NaNs
        expected = widen(table).astype(np.float32)
    embedded, multiplied = nans(2**16, 1), nans(1, 2**16)
    kernels.embed(pack(table), 2**16, np.arange(2**16, dtype=np.int32), 1.0, embedded)
    kernels.linear(np.ones((1, 1), np.float32), pack(table), None, 1.0, multiplied)

    numbers = ~np.isnan(expected)
    assert_same_bits(embedded[numbers], expected[numbers])
    assert np.isnan(embedded[~numbers]).all()
    # The bfloat16 dot instruction reads subnormals as zero.
    np.testing.assert_allclose(multiplied.T, expected, rtol=0, atol=np.finfo(np.float32).tiny)


def narrowed_by(kernels, values, dtype):
    """What write_kv stores for the values."""
    rows = values.reshape(-1, 1, PANEL)
    keys, stored = (nans(1, len(rows) // PANEL, PANEL, PANEL, dtype=dtype) for _ in range(2))
    kernels.write_kv(rows, rows, np.arange(len(rows), dtype=np.int32), keys, stored)
    return stored.reshape(-1)


def around_every_tie(dropped_bits):
    """Each float32 that has zeros in its low bits, each tie between two of them, and their neighbours."""
    kept = np.arange(2 ** (32 - dropped_bits), dtype=np.uint32) << dropped_bits
    tie = 1 << dropped_bits - 1
    return (kept[:, None] + np.uint32([0, 1, tie - 1, tie, tie + 1, 2 * tie - 1])).view(np.float32).ravel()


def test_float16_rounds_as_numpy_does(kernels):
    values = around_every_tie(13)
    exponents = values.view(np.uint32) >> 23 & 0xFF
    values = values[np.isin(exponents, [0, 1, *range(100, 146), 254, 255])]  # float16's range, and the ends
    stored, numbers = narrowed_by(kernels, values, "float16"), ~np.isnan(values)
    with np.errstate(over="ignore"):
        assert_same_bits(stored[numbers], values[numbers].astype(np.float16))
    assert np.isnan(stored[~numbers]).all()


def test_bfloat16_rounds_to_nearest_and_ties_to_even(kernels):
    values = around_every_tie(16)
    stored, numbers = narrowed_by(kernels, values, "bfloat16"), ~np.isnan(values)
    kept, dropped = np.divmod(values[numbers].view(np.uint32), 2**16)
    expected = kept + ((dropped > 2**15) | (dropped == 2**15) & (kept % 2 == 1))
    np.testing.assert_array_equal(stored[numbers].view(np.uint16), expected)
    assert np.isnan(widen(stored[~numbers])).all()
