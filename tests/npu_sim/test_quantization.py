"""The int8 kernels, on examples worked by hand."""

import pytest
import torch
import torch_npu
from npu_sim import record

HALF, BRAIN = torch.float16, torch.bfloat16


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def empty(*shape):
    return torch.empty(shape, dtype=torch.int8, device="npu")


ROWS = npu([[1, 2], [-3, 4]], torch.int8)
WEIGHT = npu([[1, 0], [10, -1]], torch.int8)  # the sums are [[21, -2], [37, -4]]
SCALE, ROW_SCALE = npu([0.5, 2]), npu([1, 4])


def matmul(x1=ROWS, x2=WEIGHT, scale=SCALE, output_dtype=HALF, **options):
    return torch_npu.npu_quant_matmul(x1, x2, scale, output_dtype=output_dtype, **options)


def grouped(scale, dtype, **options):
    """The second of three experts gets no row, and the last row no expert."""
    return torch_npu.npu_grouped_matmul(
        [torch.cat([ROWS, ROWS[:1]])],
        [torch.stack([WEIGHT, WEIGHT, -WEIGHT])],
        scale=scale and [npu([[0.5, 2], [9, 9], [1, 1]], scale)],
        group_list=npu([1, 0, 1], torch.int64),
        output_dtype=dtype,
        **{"split_item": 2, "group_type": 0, "group_list_type": 1} | options,
    )[0]


def test_dynamic_quantisation_scales_each_row_by_its_largest_value():
    values, scales = torch_npu.npu_dynamic_quant(npu([[1, -4, 3], [127, 0.5, 1.5], [0, 0, 0]], HALF))
    assert values.dtype == torch.int8 and values[:2].tolist() == [[32, -127, 95], [127, 0, 2]]
    assert scales.tolist() == pytest.approx([4 / 127, 1, 0])


def test_static_quantisation_multiplies_shifts_and_saturates():
    values = torch_npu.npu_quantize(npu([[1.3, -90, 90]]), npu([2]), npu([-3]), torch.qint8, -1, False)
    assert values.dtype == torch.int8 and values.tolist() == [[0, -128, 127]]


@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
def test_an_integer_bias_comes_before_the_scales_and_a_float_one_after(dtype):
    integers = matmul(bias=npu([1, 3], torch.int32), output_dtype=dtype)
    floats = matmul(bias=npu([1, 3]), pertoken_scale=ROW_SCALE, output_dtype=dtype)
    assert (integers.tolist(), floats.tolist()) == ([[11, 2], [19, -2]], [[11.5, -1], [75, -29]])


def test_float16_without_row_scales_keeps_19_bits_of_a_scale_and_packs_it_at_each_call():
    one, scale = npu([[1]], torch.int8), npu([1 + 2**-10 + 0.9 * 2**-10])
    with record() as seen:
        assert matmul(one, one, scale).item() == 1 + 2**-10
    assert "TransQuantParam" in seen.aclnn[0]
    assert matmul(one, one, npu([1 << 46 | 0x40400000], torch.int64)).item() == 3


@pytest.mark.parametrize(("scale", "dtype"), [(torch.float32, HALF), (BRAIN, BRAIN)], ids=str)
def test_each_group_has_its_own_scales_and_bias(scale, dtype):
    dynamic = grouped(scale, dtype, per_token_scale=[npu([1, 4, 1])]).cpu()
    static = grouped(scale, dtype, bias=[npu([[1, 3], [9, 9], [7, 0]], torch.int32)]).cpu()
    assert dynamic[:2].tolist() == [[10.5, -4], [-148, 16]] and dynamic[2].isnan().all()
    assert static[:2].tolist() == [[11, 2], [-30, 4]] and static.dtype == dtype


def test_routing_quantises_the_rows_of_its_own_experts():
    rows, index, counts, scales = torch_npu.npu_moe_init_routing_v2(
        npu([[1, -4], [254, 20], [3, 3]], HALF),
        npu([[3, 0], [1, 2], [0, 1]], torch.int32),
        expert_num=4,
        active_expert_range=[2, 4],
        expert_tokens_num_flag=True,
        expert_tokens_num_type=1,
        quant_mode=1,
    )
    assert (index.tolist(), counts.tolist()) == ([1, -1, -1, 0, -1, -1], [1, 1])
    assert rows.dtype == torch.int8 and rows[:2].tolist() == [[127, 10], [32, -127]]
    assert scales[:2].tolist() == pytest.approx([2, 4 / 127]) and scales.cpu()[2:].isnan().all()


REFUSED = {
    "input must be torch.float16 or": lambda: torch_npu.npu_dynamic_quant(npu([[1]])),
    "at least 2 dimensions": lambda: torch_npu.npu_dynamic_quant(npu([1], HALF)),
    "scales must be torch.float16": lambda: torch_npu.npu_quantize(
        npu([[1]], HALF), npu([1]), None, torch.qint8, -1, False
    ),
    "65535 long at most": lambda: matmul(x2=empty(65536, 2).T, scale=npu([1])),
    "must not be empty": lambda: matmul(empty(0, 2)),
    "cannot be torch.float32": lambda: matmul(output_dtype=torch.float32),
    "scale must be torch.float32, not torch.int64": lambda: matmul(scale=SCALE.long(), pertoken_scale=SCALE),
    "scale must be torch.float32 or torch.bfloat16": lambda: matmul(scale=SCALE.long(), output_dtype=BRAIN),
    "bias must be torch.int32, not": lambda: matmul(bias=SCALE),
    "pertoken_scale must have shape": lambda: matmul(pertoken_scale=ROW_SCALE[:, None]),
    "scale must be torch.bfloat16, not": lambda: grouped(torch.float32, BRAIN),
    "scale must be torch.float32, not torch.float16": lambda: grouped(HALF, HALF),
    "need a scale": lambda: grouped(None, HALF),
    "per_token_scale must have shape": lambda: grouped(BRAIN, BRAIN, per_token_scale=[ROW_SCALE]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_the_documents_forbid_is_refused(reason):
    with pytest.raises(RuntimeError, match=reason):
        REFUSED[reason]()


def test_weight_only_products_add_the_offset_to_signed_nibbles_from_the_lowest_on():
    weight, ones = npu([[0x7000_08F1], [0]], torch.int32), npu([1] * 8, HALF)
    out = torch_npu.npu_weight_quant_batchmatmul(npu([[1, 0]], HALF), weight, 2 * ones, ones)
    assert out.tolist() == [[4, 0, -14, 2, 2, 2, 2, 16]]
    with pytest.raises(RuntimeError, match="multiple of 32 below 2"):
        torch_npu.npu_weight_quant_batchmatmul(npu([[1, 0]], HALF), weight, ones, antiquant_group_size=32)
