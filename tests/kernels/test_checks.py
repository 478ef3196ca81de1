"""Each test spoils a valid call. A refused call must leave all its buffers as they were."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from ascend_llm import _C
from tests.kernels.arrays import ints, nans, unset

KERNELS = [_C.Kernels(name, 2) for name in _C.instruction_sets()]


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def scaling(*experts):
    return {"scales": ones(*experts, 32), "integer_bias": unset(*experts, 32), "input": ones(*experts, 2)}


CACHE = {"keys": ones(2, 3, 32, 16, dtype=np.float16), "values": ones(2, 3, 16, 32, dtype=np.float16)}
# Two runs, of which the second ends in two drafts.
RUNS = {
    "runs": ints([[0, 2, 0, 2, 0], [1, 1, 2, 1, 2]]),
    "parents": ints([-1, 0, -2, 2, 2]),
    "log_rows": ints([0, 0, 0, 5, 3]),
}
WINDOWS = {"windows": ones(3, 3, 7), "logged_inputs": ones(6, 7)}
STATES = {
    "states": ones(3, 4, 9, 32),
    "logged_keys": ones(6, 2, 9),
    "logged_updates": ones(6, 4, 32),
    "logged_decays": ones(6, 4),
}
SEQUENCES = {
    "page_table": ints([[2, 0], [1, 2]]),
    "query_lengths": ints([2, 3]),
    "kv_lengths": ints([32, 17]),
    "tree_mask": ints([[0b001, 0], [0b011, 0], [0b101, 0]]),
}
FORM = ints([16, 2, 0, 1, 1])  # of 4-bit weights
# kernel: (inputs, outputs), in the order of the arguments
CALLS = {
    "pack_weight": ({"weight": ones(20, 5), "first_output": 12}, {"panels": nans(2, 6, 16)}),
    "stack_expert": ({"weight": ones(4, 5), "expert": 2, "first_column": 3}, {"stack": nans(3, 5, 7)}),
    "embed": (
        {"panels": ones(2, 6, 16), "vocab_size": 20, "token_ids": ints([0, 19, 3]), "scale": 1.0},
        {"out": nans(3, 6)},
    ),
    "linear": (
        {"x": ones(3, 6), "panels": ones(2, 6, 16), "bias": ones(32), "divisor": 1.0},
        {"out": nans(3, 32)},
    ),
    "grouped_matmul": (
        {"x": ones(3, 6), "panels": ones(3, 2, 6, 16), "counts": np.int64([1, 0, 2])},
        {"out": nans(3, 32)},
    ),
    "pack_int4": (
        {
            "values": ones(20, 16, dtype="b"),
            "scales": ones(20, 2),
            "zeros": ones(20, 2, dtype="b"),
            "form": FORM,
            "first_output": 12,
        },
        {"panels": np.zeros((2, 320), "b")},
    ),
    "int4_linear": (
        {
            "x": ones(3, 6),
            "panels": ones(2, 320, dtype="b"),
            "order": ints([0, 5] * 8),
            "form": FORM,
            "bias": ones(32),
            "divisor": 1.0,
        },
        {"out": nans(3, 32)},
    ),
    "int4_grouped_matmul": (
        {
            "x": ones(3, 6),
            "panels": ones(3, 2, 320, dtype="b"),
            "order": ints([[0, 5] * 8] * 3),
            "form": FORM,
            "counts": np.int64([1, 0, 2]),
        },
        {"out": nans(3, 32)},
    ),
    "int8_linear": (
        {"x": ones(3, 8), "panels": ones(2, 8, 16, dtype="b"), **scaling(), "bias": ones(32), "divisor": 1.0},
        {"out": nans(3, 32)},
    ),
    "int8_grouped_matmul": (
        {
            "x": ones(3, 8),
            "panels": ones(3, 2, 8, 16, dtype="b"),
            **scaling(3),
            "counts": np.int64([1, 0, 2]),
        },
        {"out": nans(3, 32)},
    ),
    "add_bias": ({"bias": ones(5)}, {"x": ones(3, 2, 5)}),
    "rms_norm": ({"x": ones(3, 2, 5), "weight": ones(5), "epsilon": 0.1}, {"out": nans(3, 2, 5)}),
    "add_rms_norm": (
        {"residual": ones(3, 5), "branch": ones(3, 5), "scale": 1.0, "weight": ones(5), "epsilon": 0.1},
        {"normed": nans(3, 5), "sum": nans(3, 5)},
    ),
    "rope": (
        {"x": ones(3, 2, 8), "cos": ones(3, 4), "sin": ones(3, 4), "scale": ones(3)},
        {"out": nans(3, 2, 8)},
    ),
    "swiglu": ({"gate_up": ones(3, 10)}, {"out": nans(3, 5)}),
    "apply_gate": ({"x": ones(3, 2, 5), "gate": ones(3, 2, 5), "silu": True}, {"out": nans(3, 2, 5)}),
    "add_gated": ({"x": ones(3, 5), "addend": ones(3, 5), "gate": ones(3, 1)}, {"out": nans(3, 5)}),
    "convolve": ({"x": ones(5, 7), "weight": ones(7, 4), **RUNS}, WINDOWS | {"out": nans(5, 7)}),
    "delta_gates": (
        {"b": ones(3, 4), "a": ones(3, 4), "a_log": ones(4), "dt_bias": ones(4)},
        {"beta": nans(3, 4), "log_decay": nans(3, 4)},
    ),
    "delta_rule": (
        {"query": ones(5, 2, 9), "key": ones(5, 2, 9), "value": ones(5, 4, 20)}
        | {"beta": ones(5, 4), "log_decay": -ones(5, 4), **RUNS},
        STATES | {"out": nans(5, 4, 20), "updates": nans(5, 4, 20)},
    ),
    "commit_drafts": ({"commits": ints([[1, 2, 2, 5, 3], [0, 1, 2, 3, 3]])}, WINDOWS | STATES),
    "take_rows": ({"x": ones(4, 5), "rows": ints([3, 0])}, {"out": nans(2, 5)}),
    "gating": (
        {"logits": ones(3, 2), "renormalize": True},
        {"weights": nans(3, 2), "expert_ids": unset(3, 2)},
    ),
    "forward_permutation": (
        {"expert_ids": ints([2, 0, 2, 1])},
        {"row_index": unset(4), "counts": unset(3, dtype=np.int64)},
    ),
    "narrow_routing": (
        {"row_index": ints([3, 0, 2, 1]), "counts": np.int64([1, 2, 1]), "first": 1},
        {"own_index": unset(4), "own_counts": unset(2, dtype=np.int64)},
    ),
    "expand_rows": ({"x": ones(3, 5), "row_index": ints([5, 0, 2, 1, 3, 4])}, {"expanded": nans(6, 5)}),
    "finalize": (
        {"rows": ones(4, 5), "row_index": ints([3, 0, 2, 1]), "weights": ones(2, 2)},
        {"out": nans(2, 5)},
    ),
    "write_kv": ({"key": 2 * ones(2, 2, 20), "value": 2 * ones(2, 2, 20), "slots": ints([0, 47])}, CACHE),
    "move_kv": ({"sources": ints([47, 1]), "targets": ints([0, 47])}, CACHE),
    "attention": (
        {
            "query": ones(5, 4, 20),
            **CACHE,
            **SEQUENCES,
            "scale": 1.0,
        },
        {"out": nans(5, 4, 20)},
    ),
    "deinterleave": ({"x": ones(3, 2, 6), "turned": 4}, {"out": nans(3, 2, 6)}),
    "subtract_mean": ({"x": ones(3, 5)}, {"out": nans(3, 5)}),
    "swap_axes": ({"x": ones(3, 2, 5)}, {"out": nans(2, 3, 5)}),
    "sigmoid_gating": (
        {
            "logits": ones(3, 4),
            "bias": ones(4),
            "groups": 2,
            "top_groups": 1,
            "renormalize": True,
            "scale": 1.0,
        },
        {"weights": nans(3, 2), "expert_ids": unset(3, 2)},
    ),
    "write_rows": ({"x": 2 * ones(2, 16), "slots": ints([0, 47])}, {"cache": ones(3, 16, 16)}),
    "select_keys": (
        {"query": ones(5, 4, 16), "weights": ones(5, 4), "cache": ones(3, 16, 16), **SEQUENCES},
        {"selected": unset(5, 3)},
    ),
    "latent_attention": (
        {"query": ones(5, 4, 20), "rotary_query": ones(5, 4, 16), "latents": ones(3, 16, 32)}
        | {"rotary_keys": ones(3, 16, 16), **SEQUENCES, "selected": ints([[3, 0, -1]] * 5), "scale": 1.0},
        {"out": nans(5, 4, 20)},
    ),
    "pack_mask": ({"mask": ones(3, 64, dtype=bool)}, {"words": unset(3, 2)}),
    "sample": (
        {
            "logits": ones(2, 9),
            "settings": np.float32([[1, 3, 0.9, 0.1, 0.5]] * 2),
            "penalty_rows": ints([0, 1, 1]),
            "penalty_tokens": ints([0, 8, 2]),
            "penalty_amounts": ones(3, 2),
            "mask_rows": ints([0, 1]),
            "masks": ints([[5], [-1]]),
        },
        {"tokens": unset(2, 2)},
    ),
    "score": ({"logits": ones(2, 3), "tokens": ints([0, 2])}, {"logprobs": nans(2, 4), "ids": unset(2, 4)}),
}
BUFFERS = [
    (kernel, name)
    for kernel, (inputs, outputs) in CALLS.items()
    for name, value in (inputs | outputs).items()
    if isinstance(value, np.ndarray)
]
OUTPUTS = [
    (kernel, name)
    for kernel, name in BUFFERS
    if name in CALLS[kernel][1] and (kernel != "commit_drafts" or "logged" not in name)
]
# (kernel, buffer, axis, change): the few sizes that no other argument fixes
FREE_SIZES = {
    ("pack_weight", "weight", 0, -1),
    ("pack_weight", "weight", 1, 1),
    ("pack_weight", "panels", 0, 1),
    ("stack_expert", "weight", 0, -1),
    ("stack_expert", "stack", 0, 1),
    ("stack_expert", "stack", 2, 1),
    ("embed", "panels", 0, 1),
    ("embed", "out", 1, -1),
    ("linear", "x", 1, -1),
    ("grouped_matmul", "x", 1, -1),
    ("grouped_matmul", "out", 1, -1),
    *[("int4_linear", "x", 1, 1), ("int4_grouped_matmul", "x", 1, 1), ("int4_grouped_matmul", "out", 1, -1)],
    ("pack_int4", "panels", 0, 1),
    ("int8_linear", "x", 1, -1),
    ("int8_grouped_matmul", "x", 1, -1),
    *[("add_bias", "x", axis, change) for axis in (0, 1) for change in (-1, 1)],
    ("take_rows", "x", 0, 1),
    *[("convolve", name, 0, 1) for name in WINDOWS],
    ("delta_rule", "states", 0, 1),
    ("commit_drafts", "logged_keys", 1, -1),
    *[("commit_drafts", "commits", *change) for change in ((0, -1), (0, 1), (1, 1))],
    *[("commit_drafts", "windows", 1, change) for change in (-1, 1)],
    ("gating", "logits", 1, 1),
    ("expand_rows", "x", 0, -1),
    ("forward_permutation", "counts", 0, 1),
    ("narrow_routing", "counts", 0, 1),
    ("narrow_routing", "own_counts", 0, -1),
    ("finalize", "rows", 0, 1),
    *[
        (kernel, name, 1, change)
        for kernel in ("attention", "select_keys", "latent_attention")
        for name, change in (
            ("page_table", 1),
            ("tree_mask", 1),
            ("tree_mask", -1),
            ("selected", 1),
            ("selected", -1),
        )
    ],
    *[(kernel, "cache", 0, 1) for kernel in ("write_rows", "select_keys")],
    *[
        ("write_rows", "x", 1, -1),
        ("select_keys", "query", 2, -1),
        ("latent_attention", "rotary_query", 2, -1),
    ],
    ("pack_mask", "mask", 1, -1),
    ("pack_mask", "words", 1, 1),
    ("sample", "logits", 1, 1),
    ("score", "logits", 1, 1),
}


def valid_arguments(kernel):
    inputs, outputs = CALLS[kernel]
    return copy.deepcopy(inputs | outputs)


def contents(arguments):
    return [value.tobytes() for value in arguments.values() if isinstance(value, np.ndarray)]


def assert_refused(kernel, match=None, error=ValueError, **changes):
    arguments = valid_arguments(kernel) | changes
    before = contents(arguments)
    with pytest.raises(error, match=match):
        getattr(KERNELS[0], kernel)(*arguments.values())
    assert contents(arguments) == before


def resized(array, axis, size):
    """Cuts an axis or pads it with zeros."""
    result = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    common = (slice(None),) * axis + (slice(min(size, array.shape[axis])),)
    result[common] = array[common]
    return result


def test_every_kernel_has_a_valid_call_here():
    methods = {name for name in dir(_C.Kernels) if not name.startswith("_")}
    assert methods - set(CALLS) == {"start_recording", "stop_recording", "replay"}
    for kernel in CALLS:
        getattr(KERNELS[0], kernel)(*valid_arguments(kernel).values())


def test_int8_rows_whose_sums_could_overflow_are_refused():
    assert_refused("int8_linear", "limit is 131071", x=ones(3, 2**17), panels=ones(2, 2**17, 16, dtype="b"))


@pytest.mark.parametrize(("kernel", "name"), BUFFERS)
def test_a_wrong_shape_dtype_or_stride_is_refused(kernel, name):
    valid = valid_arguments(kernel)[name]
    spoiled = [valid[None], valid[..., None], valid[0, ...], valid.reshape(1, 1, 1, 1, -1)]
    for axis, size in enumerate(valid.shape):
        changes = [change for change in (-1, 1) if (kernel, name, axis, change) not in FREE_SIZES]
        spoiled += [resized(valid, axis, size + change) for change in changes]

    dtypes = {"f8", "u1", "u2", "u4", "c8", "O", ">f4", ">i4", "?", "i1", "i4", "i8"}
    if name not in ("panels", "cache") or kernel.startswith(("pack_weight", "int8")):
        dtypes |= {"f4", "f2", "i2"}
    spoiled += [np.ones(valid.shape, dtype) for dtype in sorted(dtypes) if np.dtype(dtype) != valid.dtype]

    if (kernel, name) not in {
        ("pack_weight", "weight"),
        ("add_gated", "gate"),
        ("sample", "masks"),
    }:  # which may have any strides
        spoiled += [valid.repeat(2, -1)[..., ::2], valid[..., ::-1].copy()[..., ::-1]]
    if name in ("panels", "stack", "keys", "values") and (kernel, name) != ("pack_int4", "values"):
        spoiled.append(valid.repeat(2, 0)[::2])
    if valid.itemsize > 1:
        spoiled.append(
            np.frombuffer(bytearray(1) + valid.tobytes(), valid.dtype, offset=1).reshape(valid.shape)
        )
        spoiled.append(as_strided(valid, strides=(valid.strides[0] - 1, *valid.strides[1:])))

    for value in spoiled:
        assert_refused(kernel, **{name: value})
    assert_refused(kernel, error=TypeError, **{name: valid.tolist()})


@pytest.mark.parametrize(("kernel", "name"), OUTPUTS)
def test_an_output_that_is_read_only_or_overlaps_itself_is_refused(kernel, name):
    valid = valid_arguments(kernel)[name]
    for stride in {0, valid.strides[0] - valid.itemsize}:
        assert_refused(kernel, "overlaps", **{name: as_strided(valid, strides=(stride, *valid.strides[1:]))})
    valid.flags.writeable = False
    assert_refused(kernel, "read-only", **{name: valid})


@pytest.mark.parametrize(
    ("kernel", "name", "end"),
    [
        ("embed", "token_ids", 20),
        ("take_rows", "rows", 4),
        ("grouped_matmul", "counts", 3),
        ("forward_permutation", "expert_ids", 3),
        ("narrow_routing", "counts", 5),
        ("expand_rows", "row_index", 6),
        ("finalize", "row_index", 4),
        ("write_kv", "slots", 48),
        ("move_kv", "sources", 48),
        ("move_kv", "targets", 48),
        ("attention", "page_table", 3),
        ("attention", "query_lengths", 4),
        ("attention", "kv_lengths", 33),
        *[(kernel, "runs", 5) for kernel in ("convolve", "delta_rule")],
        *[(kernel, "log_rows", 6) for kernel in ("convolve", "delta_rule")],
        ("commit_drafts", "commits", 6),
        ("sample", "penalty_rows", 2),
        ("sample", "penalty_tokens", 9),
        ("sample", "mask_rows", 2),
        ("score", "tokens", 3),
    ],
)
def test_an_index_out_of_range_is_refused_wherever_it_lies(kernel, name, end):
    valid = valid_arguments(kernel)[name]
    for place in np.ndindex(valid.shape):
        for index in (
            -2 if name == "row_index" else -1,
            end,
            np.iinfo(valid.dtype).min,
            np.iinfo(valid.dtype).max,
        ):
            indices = valid.copy()
            indices[place] = index
            assert_refused(kernel, **{name: indices})


@pytest.mark.parametrize(
    ("kernel", "match", "changes"),
    [
        *[("pack_weight", "do not fit", {"first_output": first}) for first in (-1, 13, 2**63 - 1)],
        *[("stack_expert", "do not fit", {"first_column": first}) for first in (-1, 4, 2**63 - 1)],
        *[("stack_expert", "outside a stack", {"expert": expert}) for expert in (-1, 3)],
        ("stack_expert", "must be float32", {"weight": ones(4, 5, dtype="i4"), "stack": unset(3, 5, 7)}),
        ("embed", "exceeds", {"vocab_size": 33}),
        ("rope", "even", {"x": ones(3, 2, 9), "out": nans(3, 2, 9)}),
        ("rope", "too many", {"cos": ones(3, 5), "sin": ones(3, 5)}),
        ("convolve", "cannot follow", {"parents": ints([-1, 1, -2, 2, 2])}),
        ("convolve", "parents", {"parents": ints([-3, 0, -2, 2, 2])}),
        ("delta_rule", "cannot follow", {"parents": ints([-1, 0, -2, 2, 1])}),
        ("gating", "cannot choose 0", {"weights": nans(3, 0), "expert_ids": unset(3, 0)}),
        ("expand_rows", "row 0 twice", {"row_index": ints([5, 0, 2, 1, 3, 0])}),
        ("write_kv", "do not fit", {"key": ones(2, 2, 33), "value": ones(2, 2, 33)}),
        ("move_kv", "multiple of 16", {"keys": ones(2, 3, 20, 16), "values": ones(2, 3, 16, 20)}),
        ("attention", "cannot share", {"query": ones(5, 3, 20), "out": nans(5, 3, 20)}),
        ("attention", "do not fit", {"query": ones(5, 4, 16), "out": nans(5, 4, 16)}),
        ("attention", "only 2 keys", {"kv_lengths": ints([32, 2])}),
        ("attention", "sum to 4", {"query_lengths": ints([2, 2])}),
        ("attention", "whole sequences", {"query_lengths": ints([3, 2])}),
        ("attention", "more rows", {"tree_mask": ones(6, 1, dtype="i4")}),
        ("attention", "too few words", {"tree_mask": unset(3, 0)}),
        ("attention", "row 1 .* itself", {"tree_mask": ints([[0b001], [0b001], [0b101]])}),
        ("attention", "row 0 .* later", {"tree_mask": ints([[0b011], [0b011], [0b101]])}),
        ("attention", "row 2 .* later", {"tree_mask": ints([[0b001, 0], [0b011, 0], [0b101, 1]])}),
        *[("attention", "scale", {"scale": scale}) for scale in (0.0, -1.0, np.nan, np.inf)],
        ("latent_attention", "row 0 of selected", {"selected": ints([[31, 0]] * 5)}),
        ("latent_attention", "row 0 of selected", {"selected": ints([[-1, 0]] * 5)}),
        ("sigmoid_gating", "equal groups", {"groups": 3}),
        ("sample", "a column", {"logits": ones(2, 0)}),
        ("sample", "ascend", {"penalty_rows": ints([1, 0, 1])}),
        ("sample", "ascend", {"mask_rows": ints([1, 0])}),
        ("sample", "min_p", {"settings": np.float32([[1, 0, 1, 1.5, 0]] * 2)}),
        *[("sample", "settings", {"settings": ones(2, 5) * fault}) for fault in (-1, np.nan, np.inf)],
        *[
            ("sample", "penalty_amounts", {"penalty_amounts": np.float32([amounts] * 3)})
            for amounts in ([0, 0], [np.nan, 0], [np.inf, 0], [1, np.nan], [1, np.inf])
        ],
    ],
)
def test_arguments_that_contradict_each_other_or_make_no_sense_are_refused(kernel, match, changes):
    assert_refused(kernel, match, **changes)


def test_an_axis_that_an_int32_cannot_index_is_refused():
    x = np.broadcast_to(np.float32(1), (2**31, 1))
    with pytest.raises(ValueError, match="longer than an int32"):
        KERNELS[0].linear(x, ones(0, 2, 16), None, 1.0, nans(2**31, 0))


def test_working_memory_whose_size_would_overflow_is_refused():
    rows, depth = 2**31 - 1, 2**30  # with padding, the rows pass 2**63 bytes
    x = as_strided(ones(1), (rows, depth), (0, 4))  # never read
    with pytest.raises(MemoryError):
        KERNELS[0].linear(x, ones(0, depth, 16), None, 1.0, nans(rows, 0))


@pytest.mark.parametrize("kernel", CALLS)
@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(data=st.data())
def test_any_call_spares_its_inputs_and_a_refused_one_its_outputs(kernel, data):
    """Most of its worth is under the sanitizer. Equal sizes change together, so that many calls run."""
    arguments = valid_arguments(kernel)
    names = [name for owner, name in BUFFERS if owner == kernel]
    sizes = sorted({size for name in names for size in arguments[name].shape})
    new_sizes = data.draw(st.dictionaries(st.sampled_from(sizes), st.integers(0, 50), max_size=2))
    for name in names:
        for axis, size in enumerate(arguments[name].shape):
            arguments[name] = resized(arguments[name], axis, new_sizes.get(size, size))
    for name in data.draw(st.lists(st.sampled_from(names), max_size=2)):
        array = arguments[name]
        if array.size:
            values = st.floats(width=8 * array.itemsize) if array.dtype.kind == "f" else st.integers(-2, 50)
            array.flat[data.draw(st.integers(0, array.size - 1))] = data.draw(values)
        if data.draw(st.booleans()):
            arguments[name] = array[::-1]
    inputs = {name: arguments[name] for name in CALLS[kernel][0]}
    for kernels in KERNELS:
        before, inputs_before = contents(arguments), contents(inputs)
        try:
            getattr(kernels, kernel)(*arguments.values())
        except ValueError:
            assert contents(arguments) == before
        assert contents(inputs) == inputs_before
