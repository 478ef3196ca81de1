"""What the vendor's documents leave open. On hardware, each failure here names one kernel or one assumption.

A sound device may lack a tentative kernel. Its test is then skipped, and the JUnit file has the refusal.
"""

import pytest
import torch

from ascend_llm.backends.ascend import kernels
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.w8a8 import Int8Weight
from tests.backends.ascend.checks import problem_of
from tests.insides import NO_SEQUENCES
from tests.npu_sim import is_active

pytestmark = pytest.mark.npu

# One rank of eight of Qwen3-235B. The simulator computes on the host, so it gets narrower layers.
HIDDEN, EXPERTS = (256, 16) if is_active() else (4096, 128)
SHAPES = {
    size: kernels.with_all_formats(
        OperatorShapes(HIDDEN, 8, 1, size, experts=EXPERTS, top_k=8, expert_size=192)
    )
    for size in (64, 128, 256)
}
CANDIDATES = [
    (size, operator, kernel)
    for size in (64, 128)
    for operator, candidates in kernels.candidates_for(SHAPES[size], "bfloat16").items()
    for kernel in candidates
    if kernel not in kernels.tentative(SHAPES[size])
    and (size == 128 or operator in ("rope", "kv_write", "causal_attention", "tree_attention"))
]
WEIGHTS = [[0.75, 0.25], [0.5, 0.5], [0.6, 0.4]]


def rows_of(*values):
    return torch.tensor(values)[:, None].repeat(1, HIDDEN).half().npu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("head_size", "operator", "kernel"), CANDIDATES)
def test_each_kernel_agrees_with_the_cpu(target, dtype, head_size, operator, kernel):
    assert problem_of(target.backend(dtype), SHAPES[head_size], operator, kernel) is None


@pytest.mark.parametrize("kernel", ["npu_moe_token_unpermute", "npu_moe_finalize_routing"])
def test_each_combine_reads_the_row_index_token_major(target, kernel):
    backend = target.backend()
    backend.kernels["finalize"] = kernel
    row_index, weights = torch.tensor([3, 0, 2, 4, 1, 5]).int().npu(), torch.tensor(WEIGHTS).half().npu()
    out = backend.finalize(rows_of(1, 100, 20, 3, 30, 400), row_index, weights)
    assert out[:, -1].tolist() == pytest.approx([2.5, 25, 220], rel=1e-3)


@pytest.mark.parametrize(
    ("own", "index", "counts", "expected"),
    [
        (range(2, 4), [0, -1, -1, 1, -1, 2], [2, 1], [0.75, 5, 40]),
        (range(4, 6), [-1] * 6, [0, 0], [0, 0, 0]),
    ],
    ids=["two of four experts", "experts that get no token"],
)
def test_routing_to_a_range_of_experts(target, own, index, counts, expected):
    backend, ids = target.backend(), torch.tensor([[2, 0], [1, 2], [0, 3]]).int().npu()
    rows, row_index, own_counts = backend.init_routing(rows_of(1, 10, 100), ids, 6, own)
    assert (row_index.tolist(), own_counts.tolist()) == (index, counts)
    rows = backend.grouped_matmul(rows, backend.load_experts(2, [[torch.eye(HIDDEN)]] * 2), own_counts)
    out = backend.finalize(rows, row_index, torch.tensor(WEIGHTS).half().npu(), ids, own)
    assert out[:, -1].tolist() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "head_size", "operator", "kernel"),
    [
        ("tnd_at_head_size_64", 64, "causal_attention", kernels.PACKED_CAUSAL),
        ("tnd_at_head_size_256", 256, "causal_attention", kernels.PACKED_CAUSAL),
        ("fused_swiglu_by_counts", 128, "quantized_swiglu", kernels.SWIGLU_BY_COUNTS),
    ],
)
def test_a_tentative_kernel_is_right_unless_refused(
    target, record_property, name, head_size, operator, kernel
):
    try:
        problem = problem_of(target.backend(), SHAPES[head_size], operator, kernel)
    except RuntimeError as error:
        problem = "is refused: " + " ".join(str(error).split())[:300]
    record_property(name, problem or "works")
    if problem and problem.startswith(("is refused", "is missing")):
        assert not is_active() or head_size == 256, problem  # the simulator has the others
        pytest.skip(problem)
    assert problem is None


def test_fused_experts_on_nz_weights_replay_with_new_rows_and_counts(target):
    import torch_npu

    def parts(*shapes):
        return [
            Int8Weight(torch.randint(-127, 128, s, dtype=torch.int8), torch.full(s[:1], 1e-3)) for s in shapes
        ]

    torch.manual_seed(0)
    backend = target.backend()
    experts = [parts((64, HIDDEN), (64, HIDDEN), (HIDDEN, 64)) for _ in range(2)]
    gate_up = backend.load_experts(2, [each[:2] for each in experts])
    down = backend.load_experts(2, [each[2:] for each in experts])
    assert torch_npu.get_npu_format(gate_up.weight) == torch_npu.get_npu_format(down.weight) == 29
    x, counts, new_x = rows_of(1, 1, 1), torch.tensor([3, 0]).npu(), torch.randn(3, HIDDEN).half()
    graph, _ = backend.capture(
        lambda: backend.grouped_matmul(backend.grouped_swiglu(x, gate_up, counts, down), down, counts)
    )
    x.copy_(new_x)
    counts.copy_(torch.tensor([1, 2]))
    for out, row, expert in zip(graph.replay(NO_SEQUENCES).cpu(), new_x.float(), (0, 1, 1), strict=True):
        gate, up, back = (part.dequantized() for part in experts[expert])
        expected = back @ (torch.nn.functional.silu(gate @ row) * (up @ row))
        assert (out - expected).norm() < 0.04 * expected.norm()  # the activations are rounded to int8 twice
