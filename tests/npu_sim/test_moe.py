"""The mixture-of-experts kernels, on one worked example: 3 tokens, 2 of 4 experts, expert e times e + 1."""

import pytest
import torch
import torch_npu
from npu_sim import planted


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


X = npu([[1], [10], [100]])
IDS = npu([[2, 0], [1, 2], [0, 3]], torch.int32)
WEIGHTS = npu([[0.75, 0.25], [0.5, 0.5], [0.6, 0.4]])
EXPERTS = npu([[[1]], [[2]], [[3]], [[4]]])
EXPANDED = npu([[1], [100], [10], [1], [10], [100]])
OUTPUTS = npu([[1], [100], [20], [3], [30], [400]])
COUNTS = npu([2, 1, 2, 1], torch.int64)
TOKEN_MAJOR = npu([3, 0, 2, 4, 1, 5], torch.int32)
SLOT_MAJOR = npu([3, 2, 1, 0, 4, 5], torch.int32)
RIGHT, WRONG = pytest.approx([2.5, 25, 220]), pytest.approx([9.75, 50.5, 172])


def flat(tensor):
    return tensor.flatten().tolist()


def route(ids=IDS, **options):
    usual = {
        "expert_num": 4,
        "active_expert_range": [0, 4],
        "expert_tokens_num_type": 1,
        "expert_tokens_num_flag": True,
    }
    return torch_npu.npu_moe_init_routing_v2(X, ids, **usual | options)


def multiply(x=EXPANDED, groups=COUNTS, kind=1, weight=EXPERTS):
    return torch_npu.npu_grouped_matmul(
        [x], [weight], group_list=groups, split_item=2, group_type=0, group_list_type=kind
    )[0]


def finalize(index, mode, weights=WEIGHTS):
    return flat(torch_npu.npu_moe_finalize_routing(OUTPUTS, None, None, None, weights, index, None, mode))


def unpermute(index, weights=WEIGHTS, rows=OUTPUTS):
    return flat(torch_npu.npu_moe_token_unpermute(rows, index, weights))


def test_gating_is_unnormalised_and_breaks_ties_toward_the_lower_id():
    logits = npu([[1, 2, 4, 1], [3, 3, 1, 1], [1, 1, 1, 5]]).log()
    weights, ids, row_idx = torch_npu.npu_moe_gating_top_k_softmax(logits, None, 2)
    assert flat(weights) == pytest.approx([4 / 8, 2 / 8, 3 / 8, 3 / 8, 5 / 8, 1 / 8])
    assert (flat(ids), flat(row_idx)) == ([2, 1, 0, 1, 3, 0], [0, 3, 1, 4, 2, 5])
    finished = npu([0, 1, 0], torch.bool)
    weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(logits, k=2, finished=finished, renorm=1)
    assert flat(weights) == pytest.approx([4 / 6, 2 / 6, 1 / 2, 1 / 2, 5 / 6, 1 / 6])
    assert flat(ids) == [2, 1, 4, 4, 3, 0]


def test_the_first_routing_operator_gives_a_slot_major_index():
    row_idx = npu([[0, 3], [1, 4], [2, 5]], torch.int32)
    expanded, index, experts = torch_npu.npu_moe_init_routing(X, row_idx, IDS, 3)
    assert (flat(expanded), flat(index)) == (flat(EXPANDED), flat(SLOT_MAJOR))
    assert flat(torch_npu.npu_moe_compute_expert_tokens(experts, 5)) == [2, 3, 5, 6, 6]
    assert flat(torch_npu.npu_moe_compute_expert_tokens(experts, 3)) == [2, 3, 5]  # the id 3 is no expert's


def test_the_second_routing_operator_gives_a_token_major_index():
    expanded, index, counts, _ = route()
    assert (flat(expanded), flat(index), flat(counts)) == (flat(EXPANDED), flat(TOKEN_MAJOR), flat(COUNTS))
    _, index, ends, _ = route(row_idx_type=1, expert_tokens_num_type=0)
    assert (flat(index), flat(ends)) == ([1, 4, 2, 0, 3, 5], [2, 3, 5, 6])
    assert flat(route(row_idx_type=1, active_expert_range=[1, 3])[1]) == [2, 0, 3, 5, 1, 4]
    assert flat(route(expert_tokens_num_flag=False)[2]) != flat(COUNTS)


def test_a_range_of_experts_leaves_junk_that_zero_weights_keep_out():
    expanded, index, counts, _ = route(active_expert_range=[2, 4])
    assert (flat(index), flat(counts), flat(expanded[:3])) == ([0, -1, -1, 1, -1, 2], [2, 1], [1, 10, 100])
    rows = multiply(expanded, counts, weight=EXPERTS[2:])
    assert expanded[3:].isnan().all() and rows[3:].isnan().all()
    assert unpermute(index.abs(), WEIGHTS * (IDS >= 2), rows) == pytest.approx([2.25, 15, 160])


def test_grouped_matmul_takes_counts_or_ends_and_a_transposed_weight():
    assert flat(multiply()) == flat(multiply(groups=COUNTS.cumsum(0), kind=0)) == flat(OUTPUTS)
    x, weight = torch.randn(3, 4), torch.randn(3, 5, 4)
    actual = multiply(x.npu(), npu([1, 0, 2], torch.int64), weight=weight.npu().mT)
    torch.testing.assert_close(actual.cpu(), torch.cat((x[:1] @ weight[0].T, x[1:] @ weight[2].T)))


def test_each_combine_reads_the_index_in_its_own_order():
    assert [finalize(SLOT_MAJOR, 0), finalize(TOKEN_MAJOR, 2), unpermute(TOKEN_MAJOR)] == [RIGHT] * 3
    assert finalize(TOKEN_MAJOR, 0) == WRONG


def test_finalize_adds_the_weighted_bias_and_both_residuals():
    bias = npu([[1], [2], [3], [4]])
    out = torch_npu.npu_moe_finalize_routing(OUTPUTS, X, X, bias, WEIGHTS, TOKEN_MAJOR, IDS, 2)
    assert flat(out) == pytest.approx([2.5 + 2 + 2.5, 25 + 20 + 2.5, 220 + 200 + 2.2])


def test_a_slot_major_fault_strikes_only_the_combine_it_names():
    with planted("slot_major:npu_moe_token_unpermute"):
        assert [unpermute(TOKEN_MAJOR), finalize(TOKEN_MAJOR, 2)] == [WRONG, RIGHT]
    with planted("slot_major"):
        assert [unpermute(TOKEN_MAJOR), finalize(TOKEN_MAJOR, 2)] == [WRONG, WRONG]


REFUSED = {
    "k must lie": lambda: torch_npu.npu_moe_gating_top_k_softmax(X, None, 2),
    "expert_idx must be torch.int32": lambda: route(IDS.long()),
    "expert_idx must lie": lambda: route(IDS + 2),
    "pass active_expert_range": lambda: route(expert_num=128, active_expert_range=[]),
    "must be sorted": lambda: torch_npu.npu_moe_compute_expert_tokens(IDS.flatten(), 4),
    "group_list must be torch.int64": lambda: multiply(groups=COUNTS.int()),
    "group_list must have shape": lambda: multiply(groups=COUNTS[:3]),
    "covers rows": lambda: multiply(groups=COUNTS + 1),
    "length 1": lambda: multiply(groups=COUNTS[:1], weight=EXPERTS[:1]),
    "x is 2 wide": lambda: multiply(EXPANDED.repeat(1, 2)),
    "not be transposed": lambda: multiply(torch.ones(2, 6).npu().T, weight=EXPERTS.repeat(1, 2, 1)),
    "sorted_indices must be torch.int32": lambda: unpermute(TOKEN_MAJOR.long()),
    "sorted_indices must lie": lambda: unpermute(TOKEN_MAJOR - 1),
    "dst_row must lie": lambda: finalize(TOKEN_MAJOR - 1, 2),
    "dst_row must have shape": lambda: finalize(TOKEN_MAJOR[:5], 2),
    "scales must be torch.float32": lambda: finalize(TOKEN_MAJOR, 2, WEIGHTS.half()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_forbidden_calls_are_refused(reason):
    with pytest.raises(RuntimeError, match=reason):
        REFUSED[reason]()
