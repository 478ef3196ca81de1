import pytest
import torch

from ascend_llm import InvalidInputError, ops

IDS = torch.tensor([[2, 0], [1, 2], [0, 3]])
WEIGHTS = torch.tensor([[0.75, 0.25], [0.5, 0.5], [0.6, 0.4]])


@pytest.mark.parametrize("width", [1, 2048])
def test_the_worked_example(target, width):
    """Three tokens, 1, 10 and 100, where expert e multiplies by e + 1."""

    def on_device(tensor):
        return tensor.to(getattr(torch, target.dtype) if tensor.is_floating_point() else None).to(
            target.device
        )

    x = on_device(torch.tensor([[1.0], [10], [100]]).repeat(1, width))
    expanded, row_index, counts = ops.moe_init_routing(x, on_device(IDS), 4)
    assert expanded[:, -1].tolist() == [1, 100, 10, 1, 10, 100]
    assert counts.tolist() == [2, 1, 2, 1]
    assert row_index.tolist() == ops.forward_permutation(on_device(IDS)).tolist() == [3, 0, 2, 4, 1, 5]
    experts = ops.stack_experts([on_device(torch.eye(width) * (expert + 1)) for expert in range(4)])
    rows = ops.grouped_matmul(expanded, experts, counts)
    assert rows[:, -1].tolist() == [1, 100, 20, 3, 30, 400]
    assert ops.grouped_matmul(expanded, experts, counts.cumsum(0), cumulative=True).tolist() == rows.tolist()
    out = ops.moe_finalize(rows, row_index, on_device(WEIGHTS))
    assert out.device.type == target.device
    assert out[:, -1].tolist() == pytest.approx([2.5, 25, 220], rel=1e-3)


def test_gating_gives_ties_to_the_lower_id(target):
    logits = torch.tensor([[1.0, 4, 1, 2]]).log().to(target.device)
    weights, ids = ops.moe_gating_top_k_softmax(logits, 3)
    assert ids.tolist() == [[1, 3, 0]] and weights[0].tolist() == pytest.approx([4 / 8, 2 / 8, 1 / 8])
    weights, _ = ops.moe_gating_top_k_softmax(logits, 3, renormalize=True)
    assert weights[0].tolist() == pytest.approx([4 / 7, 2 / 7, 1 / 7])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_stacking_transposes_each_expert_and_products_keep_the_dtype(dtype):
    experts, x = torch.randn(3, 37, 19).to(dtype), torch.randn(19, 4).to(dtype).T
    stack = ops.stack_experts(experts)
    assert stack.is_contiguous() and torch.equal(stack, experts.transpose(1, 2))
    expected = torch.cat([x[:1].double() @ stack[0].double(), x[1:].double() @ stack[2].double()])
    torch.testing.assert_close(ops.grouped_matmul(x, stack, torch.tensor([1, 0, 3])), expected.to(dtype))


def test_column_31_is_the_sign_bit():
    mask = torch.zeros(2, 35, dtype=torch.bool)
    mask[0, [0, 30, 31]] = mask[1, [0, 30, 31, 32, 33, 34]] = True
    assert ops.pack_mask(mask, 3).tolist() == [[-1073741823, 0, 0], [-1073741823, 7, 0]]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (ops.moe_gating_top_k_softmax, (torch.ones(2, 4), 5), "k must be"),
        (ops.moe_gating_top_k_softmax, (torch.ones(4), 1), r"logits must be .* \[T, E\]"),
        (ops.moe_init_routing, (torch.ones(3, 4), IDS, 3), r"\[0, 3\), but holds 3"),
        (ops.moe_init_routing, (torch.ones(2, 4), IDS, 4), r"expert_ids must be .* \[2, K\]"),
        (
            ops.grouped_matmul,
            (torch.ones(3, 4), torch.ones(2, 4, 4), torch.tensor([1, 3])),
            "cumulative=True",
        ),
        (ops.grouped_matmul, (torch.ones(3, 4), torch.ones(2, 4, 4), torch.tensor([4, -1])), "non-negative"),
        (
            ops.grouped_matmul,
            (torch.ones(3, 4), torch.ones(2, 5, 4), torch.tensor([1, 2])),
            r"\[E, 4, outputs\]",
        ),
        (ops.moe_finalize, (torch.ones(6, 4), torch.arange(1, 7), WEIGHTS), "but holds 6"),
        (ops.forward_permutation, (-IDS,), "but holds -3"),
        (ops.stack_experts, ([torch.ones(2, 3), torch.ones(3, 2)],), r"weights\[1\]"),
        (ops.pack_mask, (torch.ones(2, 2),), "bool tensor"),
        (ops.pack_mask, (torch.ones(2, 33, dtype=torch.bool), 1), "at least 2"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        function(*arguments)
