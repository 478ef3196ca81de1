"""The kernels' number formats and layouts, written again in numpy."""

import numpy as np

FORMATS = {"bfloat16": np.int16, "float16": np.float16, "float32": np.float32}
PANEL = 16
ROUNDING = 2.0**-24  # the largest relative error of one float32 operation


def narrow(values, dtype):
    """Finite float32 values in a storage format, rounded to nearest, ties to even."""
    if dtype != "bfloat16":
        return values.astype(FORMATS[dtype])
    fraction, exponent = np.frexp(values.astype(np.float64))
    rounded = np.ldexp(np.rint(fraction * 256), exponent - 8).astype(np.float32)
    return (rounded.view(np.int32) >> 16).astype(np.int16)


def widen(stored):
    if stored.dtype == np.int16:
        stored = (stored.astype(np.int32) << 16).view(np.float32)
    return stored.astype(np.float64)


def as_multiplied(activations, instruction_set, dtype):
    """The bfloat16 dot instruction needs both of its factors in that format."""
    if (instruction_set, dtype) == ("avx512_bf16", "bfloat16"):
        return widen(narrow(activations, dtype))
    return widen(activations)


def normal(rng, *shape, dtype="float32"):
    return narrow(rng.standard_normal(shape, np.float32), dtype)


def nans(*shape, dtype="float32"):
    return np.full(shape, 0x7FC0 if dtype == "bfloat16" else np.nan, FORMATS[dtype])


def ints(values):
    return np.array(values, np.int32)


def unset(*shape, dtype=np.int32):
    return np.full(shape, -7, dtype)


def round_up(count, unit):
    return count + -count % unit


def pack(weight):
    """[outputs, depth] to [panels, padded depth, 16]."""
    outputs, depth = weight.shape
    run = {"int8": 4, "int16": 2}.get(weight.dtype.name, 1)
    padded = np.pad(weight, [(0, -outputs % PANEL), (0, -depth % max(run, 2))])
    panels, depth = len(padded) // PANEL, padded.shape[1]
    return (
        padded.reshape(panels, PANEL, depth // run, run).swapaxes(1, 2).copy().reshape(panels, depth, PANEL)
    )


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_within(actual, expected, allowed):
    assert actual.shape == expected.shape
    error, allowed = np.broadcast_arrays(np.abs(actual - expected), allowed)
    wrong = np.argwhere(~(error <= allowed))  # NaN is wrong too
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} mismatches, the first at {first}: {actual[first]} for {expected[first]}, "
            f"allowed error {allowed[first]:.1e}"
        )


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
