"""Ordinary PyTorch on the simulated device, and what a record shows of it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from npu_sim import record, values_off


def assigned(x, where, value):
    x[where] = value
    return x


# x: [6, 8] float32; i: [4] int64, distinct and under 6
PROGRAMS = {
    "numbers": lambda x, i: (2 - x * 3 + 1) / 7 + i[0] // 2,
    "promotion": lambda x, i: (i * 0.5, i.int() + 1, x.bfloat16() * 1.5, (i > 1) + 1, x.half().sum() * 2.0),
    "linear": lambda x, i: (
        F.linear(x, x),
        F.linear(x[None], x, x[0, :6]),
        x.T @ x,
        torch.bmm(x[None], x.T[None]),
    ),
    "bfloat16": lambda x, i: F.linear(x.bfloat16(), x.bfloat16()),
    "copies": lambda x, i: (x.T.contiguous(), x.T.reshape(-1), x[:, 2:5].clone(), x.T.half(), x.repeat(2, 1)),
    "strided_writes": lambda x, i: (
        x[:, ::2].mul_(2),
        x[1:3, 1:].copy_(x[3:5, :7].half()),
        x.T[0].zero_(),
        x,
    ),
    "select": lambda x, i: (x.index_select(0, i), x[i], x[i, i], x[:, i], F.embedding(i, x), x[[1, 2]]),
    "gather": lambda x, i: (x.gather(1, i.expand(6, 4)), x.take_along_dim(i[None], 1)),
    "scatter": lambda x, i: (
        x.scatter(1, i[None], 5.0),
        x.scatter_add(1, i[None], x),
        x.scatter_(1, i[None], x * 2),
    ),
    "index_writes": lambda x, i: (
        x.index_add(0, i, x[:4]),
        x.index_copy_(0, i, x[:4] + 1),
        assigned(x, i[:1], 3),
    ),
    "mask_write": lambda x, i: assigned(x, x > 0, 0),
    "sort": lambda x, i: (
        *x.sort(descending=True),
        x.argsort(),
        x.argsort(stable=True),
        *x.topk(3),
        *i.sort(),
    ),
    "reduce": lambda x, i: (
        x.cumsum(1),
        x.sum(0),
        x.mean(),
        x.argmax(-1),
        *x.max(1),
        x.amax(1),
        (x > 0).any(1),
    ),
    "softmax": lambda x, i: (
        x.softmax(-1),
        x.half().softmax(-1, dtype=torch.float32),
        x.log_softmax(1),
        x.logsumexp(1),
    ),
    "where": lambda x, i: (torch.where(x > 0, x, -1.0), x.masked_fill(x < 0, -torch.inf), x.clamp(min=0)),
    "bits": lambda x, i: (
        i & 1,
        i | 8,
        i ^ (i << 3),
        i >> 1,
        ~(i > 1),
        i % 3,
        i.__ior__(16),
        i * 0x2545F4914F6CDD1D,
    ),
    "join": lambda x, i: (torch.cat((x, x), 1), torch.stack((i, i)), F.pad(x, (1, 2)), x.flip(0), x.triu(1)),
    "maths": lambda x, i: (
        F.silu(x),
        x.exp(),
        x.abs().rsqrt(),
        x.pow(2),
        x.cos(),
        F.rms_norm(x, (8,)),
        x.abs().log1p(),
    ),
    "factories": lambda x, i: (
        torch.arange(5, device=x.device),
        x.new_full((2,), 3),
        torch.zeros_like(i),
        x.new_tensor([1]),
    ),
    "out": lambda x, i: (torch.add(x, x, out=x.new_empty(0)), torch.mm(x, x.T, out=x.new_empty(6, 6))),
    "sized_by_data": lambda x, i: (
        x[x > 0],
        (x > 0).nonzero(),
        i.bincount(),
        i.unique(),
        i.repeat_interleave(i),
        *torch.where(i > 1),
    ),
    "expand": lambda x, i: (
        x.repeat_interleave(2, 0),
        F.one_hot(i, 6),
        F.one_hot(i),
        torch.searchsorted(i.sort()[0], i),
    ),
    "attention": lambda x, i: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_aten_operators_give_the_cpu_values(name, mode):
    x, i = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([3, 0, 5, 2])
    with mode():
        actual = PROGRAMS[name](x.npu(), i.npu())
        torch.testing.assert_close(actual, PROGRAMS[name](x, i), check_device=False)


def test_other_threads_compute_too():
    def work():
        torch.npu.set_device(0)
        return (torch.arange(3, device="npu") + 1).tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == [1, 2, 3]


def test_random_draws_follow_the_device_seed():
    def draws():
        generator = torch.Generator("npu").manual_seed(1)
        torch.manual_seed(2)
        noise = torch.empty(8, device="npu").exponential_(generator=generator)
        return [t.tolist() for t in (noise, torch.randn(8, device="npu"), torch.randn(8, device="npu"))]

    first = draws()
    assert first == draws() and first[1] != first[2]


def test_fresh_memory_is_poison_and_counts_against_the_device():
    torch.npu.empty_cache()
    free, total = torch.npu.mem_get_info()
    large = torch.empty(2**31, dtype=torch.bfloat16, device="npu")
    assert large[2**30].isnan().item()
    assert torch.npu.mem_get_info()[0] <= free - 2**32 < torch.npu.max_memory_allocated()
    assert torch.npu.get_device_properties(0).total_memory == total
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total, dtype=torch.uint8, device="npu")
    del large
    torch.npu.empty_cache()


def test_streams_events_and_pinned_copies_work():
    side, source, target = torch.npu.Stream(), torch.arange(4.0).pin_memory(), torch.zeros(4).pin_memory()
    with torch.npu.stream(side):
        target.copy_(source.to("npu", non_blocking=True) * 2, non_blocking=True)
        done = side.record_event()
    torch.npu.current_stream().wait_stream(side)
    done.synchronize()
    assert done.query() and side.query() and target.tolist() == [0, 2, 4, 6]


def test_a_record_lists_launches_calls_and_read_backs():
    x = torch.randn(3, 8).npu()
    with record() as seen:
        best = torch_npu.npu_swiglu(x, dim=-1).argmax(-1)
        best.tolist(), best[0].item()
    assert seen.aclnn == ["aclnnSwiGlu", "aclnnArgMax"]
    assert (seen.read_backs, seen.cpu_fallbacks) == (2, [])
    [call] = seen.calls
    assert (call.name, call.args[0].shape, call.kwargs) == ("npu_swiglu", (3, 8), {"dim": -1})


def test_a_cpu_fallback_is_recorded_every_time():
    x = torch.rand(4)
    with record() as seen:
        results = [torch.special.i1(x.npu()) for _ in range(2)]
    assert seen.cpu_fallbacks == ["aten::special_i1.out"] * 2
    torch.testing.assert_close(results[1].cpu(), torch.special.i1(x))


def test_values_can_be_switched_off_and_on_again():
    x, out = torch.ones(4).npu(), torch.zeros(4).npu()
    with values_off(), record() as seen:
        torch.add(x, x, out=out)
    assert seen.aclnn == ["aclnnAdd"] and out.tolist() == [0] * 4
    assert (x + x).tolist() == [2] * 4


def test_a_cpu_tensor_among_device_inputs_is_rejected():
    with pytest.raises(RuntimeError, match="same device"):
        torch_npu.npu_rms_norm(torch.ones(2, 8).npu(), torch.ones(8))


def test_what_is_not_modelled_raises_instead_of_returning_junk():
    x = torch.ones(2, 1, 8).npu()
    with pytest.raises(NotImplementedError, match="no kernel for npu_fast_gelu"):
        torch_npu.npu_fast_gelu(x)
    with pytest.raises(NotImplementedError, match="argument rotate"):
        torch_npu.npu_rotary_mul(x, x, x, rotate=torch.eye(8).npu())
