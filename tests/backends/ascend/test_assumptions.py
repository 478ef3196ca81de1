"""What the vendor's documents leave open. On hardware, each failure here names one form or one assumption.

Properties in the JUnit file hold the answers to questions that the backend does not depend on.
"""

import pytest
import torch

from ascend_llm.backends.ascend import kernels as forms
from ascend_llm.backends.ascend.check.probes import disagreement
from ascend_llm.backends.shapes import OperatorShapes
from tests.backends.ascend.checks import problem_of
from tests.npu_sim import is_active

pytestmark = pytest.mark.npu

# One rank of eight of Qwen3-235B. The simulator computes on the host, so it gets narrower layers.
HIDDEN, EXPERTS = (256, 16) if is_active() else (4096, 128)
SHAPES = {
    size: forms.with_all_int8(OperatorShapes(HIDDEN, 8, 1, size, experts=EXPERTS, top_k=8, expert_size=192))
    for size in (64, 128)
}
FORMS = [
    (size, operator, form)
    for size, shapes in SHAPES.items()
    for operator, candidates in forms.forms_for(shapes, "bfloat16").items()
    for form in candidates
    if size == 128 or operator in ("rope", "kv_write", "causal_attention", "tree_attention")
]


def answer(question):
    try:
        return question() or "works"
    except RuntimeError as error:
        return " ".join(str(error).split())[:300]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("head_size", "operator", "form"), FORMS)
def test_each_form_agrees_with_the_cpu(target, dtype, head_size, operator, form):
    assert problem_of(target.backend(dtype), SHAPES[head_size], operator, form) is None


@pytest.mark.parametrize("form", forms.VENDOR_FORMS["finalize"])
def test_the_worked_example_through_each_combine(target, form):
    backend = target.backend()
    backend.forms = {"finalize": form}
    rows = torch.tensor([1, 100, 20, 3, 30, 400.0])[:, None].repeat(1, HIDDEN).half().npu()
    weights = torch.tensor([[0.75, 0.25], [0.5, 0.5], [0.6, 0.4]]).half().npu()
    out = backend.finalize(rows, torch.tensor([3, 0, 2, 4, 1, 5]).int().npu(), weights)
    assert out[:, -1].tolist() == pytest.approx([2.5, 25, 220], rel=1e-3)


@pytest.mark.parametrize(
    ("first", "index", "counts", "expected"),
    [(2, [0, -1, -1, 1, -1, 2], [2, 1], [0.75, 5, 40]), (4, [-1] * 6, [0, 0], [0, 0, 0])],
    ids=["two of four experts", "experts that get no token"],
)
def test_routing_to_a_range_of_experts(target, first, index, counts, expected):
    import torch_npu

    x = torch.tensor([1, 10, 100.0])[:, None].repeat(1, HIDDEN).half().npu()
    ids = torch.tensor([[2, 0], [1, 2], [0, 3]]).int().npu()
    options = {
        "expert_tokens_num_flag": True,
        "expert_tokens_num_type": 1,
        "row_idx_type": 0,
        "quant_mode": -1,
    }
    rows, row_index, own_counts, _ = torch_npu.npu_moe_init_routing_v2(
        x, ids, active_num=6, expert_num=6, active_expert_range=[first, first + 2], **options
    )
    assert (row_index.tolist(), own_counts.tolist()) == (index, counts)
    rows = target.backend().grouped_matmul(rows, torch.eye(HIDDEN).repeat(2, 1, 1).half().npu(), own_counts)
    weights = torch.tensor([[0.75, 0.25], [0.5, 0.5], [0.6, 0.4]]).half().npu() * (row_index.view(3, 2) >= 0)
    out = torch_npu.npu_moe_token_unpermute(rows, row_index.abs(), weights)
    assert out[:, -1].tolist() == pytest.approx(expected, rel=1e-3)


def test_packed_attention_at_head_size_64_is_right_or_refused(target, record_property):
    result = answer(lambda: problem_of(target.backend(), SHAPES[64], "causal_attention", forms.PACKED_CAUSAL))
    record_property("tnd_at_head_size_64", result)
    assert "disagrees" not in result


@pytest.mark.skipif(is_active(), reason="the simulator has no tiled layouts")
def test_tiled_weights_in_a_graph_are_right_or_refused(target, record_property):
    import torch_npu

    def replay_with_tiled_weights():
        backend, x, weight = (
            target.backend(),
            torch.randn(4, HIDDEN).half(),
            torch.randn(HIDDEN, HIDDEN).half(),
        )
        on_device, tiled = x.npu(), torch_npu.npu_format_cast(weight.npu(), 29)  # FRACTAL_NZ
        if torch_npu.get_npu_format(tiled) != 29:
            return "the cast left the weight as it was"
        graph, _ = backend.capture(lambda: on_device @ tiled)
        graph.graph.replay()
        return disagreement([graph.result.cpu()], [x.float() @ weight.float()], torch.float16)

    torch.npu.config.allow_internal_format = True
    try:
        result = answer(replay_with_tiled_weights)
    finally:
        torch.npu.config.allow_internal_format = False
    record_property("nz_weights_in_a_graph", result)
    assert "disagrees" not in result
