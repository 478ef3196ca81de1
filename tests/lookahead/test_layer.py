import numpy as np
import pytest
import torch

from ascend_llm.errors import InvalidInputError
from ascend_llm.lookahead.config import LookaheadConfig
from ascend_llm.lookahead.layer import LookaheadLayer
from tests.lookahead.oracle import logits_for

CONFIG = LookaheadConfig(3, 3, 2)  # 10 tokens a step
BATCH_OUTPUTS = ("num_new_tokens_cumsum", "paths_offsets")


def step_counting(layer, slots, period=5):
    """One step of a model that counts in a circle."""
    out = layer.outputs
    predictions = []
    for slot in slots:
        root = out.output_ids[slot, 0, out.sequence_lengths[slot] - 1].item()
        predictions.append([(token + 1) % period for token in [root, *out.next_draft_tokens[slot].tolist()]])
    return layer.step(slots, logits_for(predictions, layer.config.max_tokens_per_step))


def snapshot(layer):
    return {name: tensor.tolist() for name, tensor in vars(layer.outputs).items()}


def slot_snapshot(layer, slot):
    return {
        name: (tensor[:, slot] if name == "new_tokens" else tensor[slot]).tolist()
        for name, tensor in vars(layer.outputs).items()
        if name not in BATCH_OUTPUTS
    }


def test_outputs_of_a_step_that_accepts_the_second_candidate():
    layer = LookaheadLayer(LookaheadConfig(1, 3, 2), num_slots=3, max_length=20)
    layer.setup([2], [b"thi the a"], end_tokens=ord("&"))
    out = layer.step([2], logits_for([[ord("t")]], 6))
    assert bytes(out.next_draft_tokens[2, 1:4].tolist()) == b"hie"  # after the window's one cell
    assert out.position_offsets[2].tolist() == [0, 1, 1, 2, 2, 0]
    assert out.position_ids[2].tolist() == [9, 10, 10, 11, 11, 9]
    assert out.packed_masks[2, :, 0].tolist() == [1, 3, 5, 13, 21, 1]

    layer.step([2], logits_for([list(b"h.e.m")], 6))
    assert bytes(out.output_ids[2, 0, : out.sequence_lengths[2]].tolist()) == b"thi the athem"
    assert bytes(out.new_tokens[:, 2, 0].tolist()) == b"hem\0\0\0"
    assert (out.num_new_tokens.tolist(), out.prev_draft_lengths.tolist()) == ([0, 0, 3], [0, 0, 4])
    assert (out.num_new_tokens_cumsum.tolist(), out.paths_offsets.tolist()) == (
        [0, 2, 2, 2],
        [1, 3, 0, 0, 0, 0],
    )


def test_column_31_is_the_sign_bit():
    layer = LookaheadLayer(LookaheadConfig(7, 7, 9), num_slots=1)
    layer.setup([0], [[*range(1000, 2000, 5), 0, 1, 2, 3, 4, 5, 9]], LookaheadConfig(6, 6, 8))
    for step in range(5):  # fill the window with tokens that all differ, and end on token 0
        logits = torch.zeros(1, 96, 1000)
        logits[0, range(96), range(100 * step + 100, 100 * step + 196)] = 1
        logits[0, 0, 0] = 2 * (step == 4)
        out = layer.step([0], logits)
    assert out.generation_lengths[0] == 35  # the root, 29 window cells and one candidate
    assert out.packed_masks[0, [30, 31, 32, 34]].tolist() == [
        [1073741825, 0, 0],
        [-1073741823, 0, 0],
        [-1073741823, 1, 0],
        [-1073741823, 7, 0],
    ]


def test_each_slot_stops_accepting_at_its_own_end_token():
    layer = LookaheadLayer(CONFIG, num_slots=3)
    layer.setup([0, 1, 2], [[0, 1, 2, 3, 4]] * 3, end_tokens=[1, 2, None])
    step_counting(layer, [0, 1, 2])
    assert step_counting(layer, [2, 0, 1]).num_new_tokens.tolist() == [1, 2, 3]
    assert layer.outputs.num_new_tokens_cumsum.tolist() == [0, 2, 2, 3]


def test_a_request_does_not_depend_on_its_slot_or_its_company():
    alone, busy = LookaheadLayer(CONFIG, num_slots=1), LookaheadLayer(CONFIG, num_slots=4)
    busy.setup([3, 1], [[4, 3, 2, 1, 0, 1, 2], [1, 1]])
    for _ in range(6):
        step_counting(busy, [1, 3])
    alone.setup([0], [[3, 0, 2]], seeds=7)
    busy.setup([3], [[3, 0, 2]], seeds=7)
    for step in range(8):
        assert slot_snapshot(busy, 3) == slot_snapshot(alone, 0)
        busy.setup([0], [[step]], LookaheadConfig(1, 2, 1))
        step_counting(busy, [1, 0])
        step_counting(busy, [3, 1] if step % 2 else [0, 1, 3])
        step_counting(alone, [0])


def test_tensors_and_arrays_serve_as_lists():
    plain, arrays = LookaheadLayer(CONFIG, 2), LookaheadLayer(CONFIG, 2)
    plain.setup([1, 0], [[1, 2], [3, 4]], end_tokens=[5, 6])
    arrays.setup(torch.tensor([1, 0]), np.array([[1, 2], [3, 4]]), end_tokens=torch.tensor([5, 6]))
    logits = logits_for([[3], [0]], 10)
    plain.step([0, 1], logits)
    arrays.step(np.array([0, 1]), logits.bfloat16().requires_grad_())
    assert snapshot(plain) == snapshot(arrays)


def test_padding_rows_and_empty_batches_are_harmless():
    layer = LookaheadLayer(CONFIG, 1)
    layer.setup([], [])
    layer.setup([0], [[1]])
    layer.step([], torch.zeros(0, 10, 8))
    logits = logits_for([[3]], 10)
    logits[:, 1:] = torch.nan
    assert layer.step([0], logits).new_tokens[0].item() == 3


def test_a_slot_may_pass_max_length_once():
    layer = LookaheadLayer(CONFIG, 1, max_length=6)
    layer.setup([0], [[0, 1, 2, 3, 4]])
    assert [step_counting(layer, [0]).sequence_lengths.item() for _ in range(2)] == [6, 9]
    with pytest.raises(InvalidInputError, match="9 tokens, more than max_length=6"):
        step_counting(layer, [0])


def logits_with_one_nan():
    logits = torch.zeros(2, 10, 8)
    logits[1, 1, 3] = torch.nan
    return logits


GOOD_LOGITS = torch.zeros(2, 10, 8)
BAD_CALLS = [
    ("setup", ([0, 3], [[1], [1]]), "slot must be an integer, at least 0 and at most 2"),
    ("setup", ([0, -1], [[1], [1]]), "slot must be"),
    ("setup", ([0, 0], [[1], [1]]), "twice"),
    ("setup", (0, [[1]]), "slots must be a list"),
    ("setup", ([0, 1], [[1]]), "prompts has 1 entries for 2 slots"),
    ("setup", ([0, 1], [[1], []]), "has 0 tokens"),
    ("setup", ([0, 1], [[1], [1] * 513]), "max_length=512"),
    ("setup", ([0, 1], [[1], "text"]), "prompt must be a list"),
    ("setup", ([0, 1], [[1], [1.5]]), "prompt token must be"),
    ("setup", ([0, 1], [[1], [2**31]]), "prompt token must be"),
    ("setup", ([0, 1], [[1], [1]], [CONFIG, LookaheadConfig(4, 3, 2)]), "window=4 is above 3"),
    ("setup", ([0, 1], [[1], [1]], [CONFIG, (3, 3, 2)]), "Expected a LookaheadConfig"),
    ("setup", ([0, 1], [[1], [1]], [CONFIG]), "configs has 1 entries"),
    ("setup", ([0, 1], [[1], [1]], CONFIG, [1, -1]), "end token must be"),
    ("setup", ([0, 1], [[1], [1]], CONFIG, 1, [1, None]), "seed must be"),
    ("step", ([0, 2], GOOD_LOGITS), "Slot 2 holds no request"),
    ("step", ([0, 0], GOOD_LOGITS), "twice"),
    ("step", ([0], GOOD_LOGITS), r"must be \[1, 10, vocab\]"),
    ("step", ([0, 1], GOOD_LOGITS[:, :9]), r"shape \[2, 9, 8\]"),
    ("step", ([0, 1], GOOD_LOGITS[..., 0]), "shape"),
    ("step", ([0, 1], GOOD_LOGITS[..., :0]), "shape"),
    ("step", ([0, 1], GOOD_LOGITS.long()), "got torch.int64"),
    ("step", ([0, 1], GOOD_LOGITS.numpy()), "got ndarray"),
    ("step", ([0, 1], logits_with_one_nan()), "slot 1 hold NaN"),
]


@pytest.mark.parametrize(("method", "arguments", "message"), BAD_CALLS)
def test_a_refused_call_changes_nothing(method, arguments, message):
    refused, untouched = layers = LookaheadLayer(CONFIG, 3), LookaheadLayer(CONFIG, 3)
    for layer in layers:
        layer.setup([0, 1], [[0, 1, 2, 3, 4], [2, 3]])
        step_counting(layer, [0, 1])
    with pytest.raises(InvalidInputError, match=message):
        getattr(refused, method)(*arguments)
    for _ in range(3):
        assert snapshot(refused) == snapshot(untouched)
        for layer in layers:
            step_counting(layer, [0, 1])


@pytest.mark.parametrize("arguments", [((3, 3, 2), 1), (CONFIG, 0), (CONFIG, 1.0), (CONFIG, 1, 0)])
def test_a_bad_size_is_refused(arguments):
    with pytest.raises(InvalidInputError):
        LookaheadLayer(*arguments)
