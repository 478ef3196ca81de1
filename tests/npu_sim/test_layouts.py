"""The operators that need NZ weights."""

import pytest
import torch
import torch_npu

ENDS = torch.tensor([1, 3])  # the last row has no group


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    x, weight = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((4, 32), (2, 32, 64)))
    return x, weight, (0.5 + torch.rand(2, 64)) / 200, (0.5 + torch.rand(4)) / 200


def cast(weight, allowed):
    weight = weight.npu()
    torch.npu.config.allow_internal_format = allowed
    try:
        return torch_npu.npu_format_cast(weight, 29)
    finally:
        torch.npu.config.allow_internal_format = False


def error_of(out, x, weight, scale, x_scale):
    experts = [0, 1, 1]
    sums = torch.einsum("ri,rio->ro", x[:3].double(), weight[experts].double())
    gate, up = (sums * scale[experts] * x_scale[:3, None]).chunk(2, 1)
    expected, (values, scales) = gate * gate.sigmoid() * up, (each.cpu() for each in out[:2])
    assert scales[3].isnan()
    return ((values * scales[:, None])[:3] - expected).norm() / expected.norm()


def test_the_first_fused_swiglu_misreads_weights_that_are_not_nz(inputs):
    x, weight, scale, x_scale = inputs
    right, wrong = (
        torch_npu.npu_grouped_matmul_swiglu_quant(x.npu(), stack, ENDS.npu(), scale.npu(), x_scale.npu())
        for stack in (cast(weight, allowed=True), weight.npu())
    )
    assert error_of(right, *inputs) < 0.02 and error_of(wrong, *inputs) > 0.5  # int8 costs about 0.01


def test_the_second_refuses_them(inputs):
    x, weight, scale, x_scale = inputs

    def call(stack):
        return torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            x.npu(), [stack], [scale.npu()], x_scale.npu(), ENDS.npu()
        )

    assert error_of(call(cast(weight, allowed=True)), *inputs) < 0.02
    by_hand = weight.view(2, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()  # the documented shape
    assert error_of(call(by_hand.npu()), *inputs) < 0.02
    with pytest.raises(RuntimeError, match="must be FRACTAL_NZ"):
        call(cast(weight, allowed=False))  # the wheel then only warns, and leaves the layout as it is
