"""Paged fused attention against PyTorch's own, on gathered keys."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from npu_sim import planted

HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 128, 128
TABLE = torch.tensor([[6, 2, 0, 5, 3], [1, 4, 4, 4, 4]], dtype=torch.int32)
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
_generator = torch.Generator().manual_seed(0)
KEYS, VALUES = torch.randn(2, 7, BLOCK, KV_HEADS * SIZE, generator=_generator).half()
QUERY = torch.randn(2, 3, HEADS, SIZE, generator=_generator).half()
PAGED = {"block_table": TABLE.npu(), "block_size": BLOCK, "num_key_value_heads": KV_HEADS}


def gathered(cache, row, length):
    return cache[TABLE[row]].view(-1, KV_HEADS, SIZE)[:length]


def expected(query, row, length, blocked=None):
    tensors = query, gathered(KEYS, row, length), gathered(VALUES, row, length)
    allowed = None if blocked is None else ~blocked[:, :length]
    inputs = (x.float().transpose(0, 1) for x in tensors)
    return F.scaled_dot_product_attention(*inputs, allowed, scale=0.1, enable_gqa=True).transpose(0, 1).half()


def attend(query=QUERY, keys=KEYS, values=VALUES, **options):
    usual = PAGED | {
        "num_heads": HEADS,
        "scale": 0.1,
        "input_layout": "BSND",
        "actual_seq_lengths_kv": [600, 5],
    }
    return torch_npu.npu_fused_infer_attention_score(
        query.npu(), keys.npu(), values.npu(), **usual | options
    )[0].cpu()


def packed(query=QUERY[0], **options):
    usual = {"input_layout": "TND", "sparse_mode": 3, "atten_mask": CAUSAL, "actual_seq_lengths": [1, 3]}
    return attend(query, **usual | options)


def tree_mask(width=5 * BLOCK):
    """A root and its two children, after 597 and 2 cached positions."""
    mask = torch.ones(2, 1, 3, width, dtype=torch.bool)
    for row, cached in enumerate((597, 2)):
        mask[row, 0, :, : cached + 1] = False
        mask[row, 0, 1, cached + 1] = mask[row, 0, 2, cached + 2] = False
    return mask


def test_packed_queries_are_causal_from_the_bottom_right():
    blocked = torch.tensor([[0, 0, 0, 0, 1], [0, 0, 0, 0, 0]]).bool()
    reference = torch.cat((expected(QUERY[0, :1], 0, 600), expected(QUERY[0, 1:], 1, 5, blocked)))
    torch.testing.assert_close(packed(), reference)
    out, _ = torch_npu.npu_fused_infer_attention_score_v2(
        QUERY[0].npu(),
        KEYS.npu(),
        VALUES.npu(),
        **PAGED,
        num_query_heads=HEADS,
        softmax_scale=0.1,
        input_layout="TND",
        sparse_mode=3,
        atten_mask=CAUSAL,
        actual_seq_qlen=[1, 3],
        actual_seq_kvlen=[600, 5],
    )
    torch.testing.assert_close(out.cpu(), reference)


def test_unpaged_packed_keys_take_cumulative_lengths():
    keys, values = (torch.cat((gathered(x, 0, 600), gathered(x, 1, 5))) for x in (KEYS, VALUES))
    dense = packed(keys=keys, values=values, block_table=None, block_size=0, actual_seq_lengths_kv=[600, 605])
    torch.testing.assert_close(dense, packed())


@pytest.mark.parametrize("mode", [0, 1])
def test_a_full_mask_blocks_where_it_is_true(mode):
    mask = tree_mask()
    reference = torch.stack([expected(QUERY[row], row, n, mask[row, 0]) for row, n in enumerate((600, 5))])
    torch.testing.assert_close(attend(atten_mask=mask.npu(), sparse_mode=mode), reference)
    by_head = attend(
        QUERY.transpose(1, 2).contiguous(), atten_mask=mask.npu(), sparse_mode=mode, input_layout="BNSD"
    )
    torch.testing.assert_close(by_head.transpose(1, 2), reference)


def test_the_planted_mask_fault_spares_short_sequences():
    right = attend(atten_mask=tree_mask().npu())
    with planted("mask_past_512"):
        wrong = attend(atten_mask=tree_mask().npu())
    assert not torch.equal(wrong[0], right[0]) and torch.equal(wrong[1], right[1])


def test_padding_rows_and_fully_blocked_rows_are_junk():
    out = attend(actual_seq_lengths=[3, 1], sparse_mode=3, atten_mask=CAUSAL)
    torch.testing.assert_close(out[1, :1], expected(QUERY[1, :1], 1, 5))
    assert out[1, 1:].isnan().all()
    everything = torch.ones_like(tree_mask()).npu()
    assert attend(atten_mask=everything).isnan().all()
    assert not attend(atten_mask=everything, inner_precise=2).any()


REFUSED = {
    "query must be torch.float16": lambda: attend(QUERY.float()),
    "query must be contiguous": lambda: attend(QUERY.npu()[:, :2]),
    "TND needs head size 64": lambda: packed(QUERY[0].view(3, 16, 32), num_heads=16, num_key_value_heads=8),
    "not 1 to 64 times": lambda: attend(num_key_value_heads=3),
    "must be cumulative": lambda: packed(actual_seq_lengths=[1, 2]),
    "TND takes no custom mask": lambda: packed(sparse_mode=0, atten_mask=tree_mask().npu()),
    "needs the 2048 x 2048 mask": lambda: packed(atten_mask=CAUSAL[:64]),
    "strictly above its diagonal": lambda: packed(atten_mask=~CAUSAL),
    "640 keys": lambda: attend(atten_mask=tree_mask(600).npu()),
    "sparse_mode has no effect": lambda: attend(QUERY[:, :1].contiguous(), sparse_mode=3, atten_mask=CAUSAL),
    "multiple of 128": lambda: attend(block_size=64),
    "block_table must be torch.int32": lambda: attend(block_table=TABLE.long().npu()),
    "block_table must lie": lambda: attend(block_table=TABLE.npu() + 1),
    "KV lengths must lie": lambda: attend(actual_seq_lengths_kv=[641, 5]),
    "use 10 blocks in total": lambda: attend(actual_seq_lengths_kv=[600, 600]),
    "key must have shape": lambda: attend(QUERY, *(x.view(7, BLOCK, KV_HEADS, SIZE) for x in (KEYS, VALUES))),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_forbidden_calls_are_refused(reason):
    with pytest.raises(RuntimeError, match=reason):
        REFUSED[reason]()
