"""Norms, SwiGLU, rotary embeddings and the writes into a paged cache."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from npu_sim import planted


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def write(slots, key=None, **options):
    key = torch.arange(1.0, len(slots) + 1).npu()[:, None, None] * ones(1, 2, 16) if key is None else key
    keys, values = torch.zeros(2, 4, 128, 2, 16).npu()
    torch_npu.npu_scatter_pa_kv_cache(key, -key, keys, values, torch.tensor(slots).npu(), **options)
    return keys.cpu(), values.cpu()


def test_norms_return_the_new_residual_third():
    x, residual, gamma = torch.randn(3, 2, 8), torch.randn(3, 2, 8), torch.randn(8)
    y, rstd = torch_npu.npu_rms_norm(x.npu(), gamma.npu(), 0.1)
    torch.testing.assert_close(y.cpu(), F.rms_norm(x, (8,), gamma, 0.1))
    torch.testing.assert_close(rstd.cpu() * x * gamma, y.cpu())
    y, _, total = torch_npu.npu_add_rms_norm(x.npu(), residual.npu(), gamma.npu())
    torch.testing.assert_close(
        (y.cpu(), total.cpu()), (F.rms_norm(x + residual, (8,), gamma, 1e-6), x + residual)
    )


def test_swiglu_takes_the_gate_first():
    assert torch_npu.npu_swiglu(torch.tensor([[0.0, 50, 3, 2]]).npu()).tolist() == [[0, 100]]


@pytest.mark.parametrize(("mode", "expected"), [("half", [-3, -4, 1, 2]), ("interleave", [-2, 1, -4, 3])])
def test_rotary_mul_turns_a_quarter_circle(mode, expected):
    x, sin = torch.tensor([[[1.0, 2, 3, 4]]]).npu(), ones(1, 1, 4)
    assert torch_npu.npu_rotary_mul(x, sin * 0, sin, mode).flatten().tolist() == expected


def test_apply_rotary_changes_query_and_key_in_place():
    query, key, cos, sin = (torch.rand(3, heads, 64).npu() for heads in (4, 2, 1, 1))
    expected = [torch_npu.npu_rotary_mul(x, cos, sin) for x in (query, key)]
    returned = torch_npu.npu_apply_rotary_pos_emb(query, key, cos, sin, "TND")
    assert all(map(torch.equal, (query, key, *returned), expected * 2))


def test_a_slot_is_block_times_block_size_plus_offset():
    keys, values = write([386, 5], cache_mode="Norm")
    assert (keys[3, 2] == 1).all() and (keys[0, 5] == 2).all() and keys.count_nonzero() == 2 * 32
    assert torch.equal(values, -keys)


def test_rows_with_the_slot_minus_one_are_not_written():
    keys, _ = write([-1, 5, -1], cache_mode="Norm")
    assert (keys[0, 5] == 2).all() and keys.count_nonzero() == 32


def test_a_slot_written_twice_holds_junk():
    keys, _ = write([7, 8, 7], cache_mode="Norm")
    assert keys[0, 7].isnan().all() and (keys[0, 8] == 2).all()


def test_scatter_nd_update_writes_rows():
    cache, where, rows = ones(3, 2, 2) * 0, torch.tensor([[2, 1], [0, 0]]).npu(), ones(2, 2)
    copy = torch_npu.npu_scatter_nd_update(cache, where, rows)
    assert not cache.any()
    torch_npu.npu_scatter_nd_update_(cache, where, rows)
    assert cache.sum(-1).tolist() == copy.sum(-1).tolist() == [[2, 0], [0, 0], [0, 2]]


def test_a_wrong_write_stores_other_values_and_spares_its_input():
    key = ones(1, 2, 16)
    with planted("wrong:npu_scatter_pa_kv_cache"):
        keys, _ = write([0], key, cache_mode="Norm")
    assert (keys[0, 0] != 1).all() and (key == 1).all()


REFUSED = {
    "gamma must have shape": lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(4)),
    "x2 must have shape": lambda: torch_npu.npu_add_rms_norm(ones(2, 8), ones(1, 8), ones(8)),
    "must be even": lambda: torch_npu.npu_swiglu(ones(2, 7)),
    "x must be contiguous": lambda: torch_npu.npu_swiglu(ones(2, 8)[:, :4]),
    "r1 must have a shape": lambda: torch_npu.npu_rotary_mul(ones(3, 2, 8), ones(3, 1, 4), ones(3, 1, 4)),
    "under 1000": lambda: torch_npu.npu_rotary_mul(ones(1, 1000, 8), ones(1, 1, 8), ones(1, 1, 8)),
    "64 or 128": lambda: torch_npu.npu_apply_rotary_pos_emb(*[ones(3, 1, 32)] * 4, "TND"),
    "cache_mode=PA_NZ": lambda: write([0]),
    "slot_mapping must lie": lambda: write([512], cache_mode="Norm"),
    "key must be contiguous": lambda: write([0, 1], ones(2, 4, 16)[:, :2], cache_mode="Norm"),
    "indices must lie": lambda: torch_npu.npu_scatter_nd_update_(ones(1, 2), ones(1, 1).long(), ones(1, 2)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_forbidden_calls_are_refused(reason):
    with pytest.raises(RuntimeError, match=reason):
        REFUSED[reason]()
