"""What the vendor's documents leave open. On hardware, each failure here names one kernel or one assumption.

The last two tests try what the backend does not use yet. They are skipped if the device refuses the call,
and the JUnit file has the refusal.
"""

import pytest
import torch

from ascend_llm.backends.ascend import kernels
from ascend_llm.backends.ascend.check.probes import disagreement
from ascend_llm.backends.shapes import OperatorShapes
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
    for size in (64, 128)
}
CANDIDATES = [
    (size, operator, kernel)
    for size, shapes in SHAPES.items()
    for operator, candidates in kernels.candidates_for(shapes, "bfloat16").items()
    for kernel in candidates
    if size == 128 or operator in ("rope", "kv_write", "causal_attention", "tree_attention")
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


def assert_right_unless_refused(find_problem, name, record_property):
    try:
        problem = find_problem()
    except RuntimeError as error:
        refusal = " ".join(str(error).split())[:300]
        record_property(name, refusal)
        pytest.skip(refusal)
    record_property(name, problem or "works")
    assert problem is None


def test_packed_attention_at_head_size_64(target, record_property):
    def find_problem():
        return problem_of(target.backend(), SHAPES[64], "causal_attention", kernels.PACKED_CAUSAL)

    assert_right_unless_refused(find_problem, "tnd_at_head_size_64", record_property)


@pytest.mark.skipif(is_active(), reason="the simulator has no tiled layouts")
def test_tiled_weights_in_a_graph(target, record_property):
    import torch_npu

    def find_problem():
        backend = target.backend()
        x, weight = torch.randn(4, HIDDEN).half(), torch.randn(HIDDEN, HIDDEN).half()
        on_device, tiled = x.npu(), torch_npu.npu_format_cast(weight.npu(), 29)  # FRACTAL_NZ
        if torch_npu.get_npu_format(tiled) != 29:
            raise RuntimeError("the cast left the weight as it was")
        graph, _ = backend.capture(lambda: on_device @ tiled)
        return disagreement([graph.replay(NO_SEQUENCES).cpu()], [x.float() @ weight.float()], torch.float16)

    torch.npu.config.allow_internal_format = True
    try:
        assert_right_unless_refused(find_problem, "nz_weights_in_a_graph", record_property)
    finally:
        torch.npu.config.allow_internal_format = False
