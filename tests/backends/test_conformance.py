"""Every backend against formulas written out here, or taken from torch and transformers, in float64."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import rotate_half

from ascend_llm.backends.sampling import NOT_FINITE, Masks, Penalties, SamplingBatch
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.lookahead.tree import DraftTree
from ascend_llm.models.rope import Rope, base_frequencies
from ascend_llm.runtime.steps import Segment, build_step
from tests.insides import NO_SEQUENCES

TOKENS = [1, 5, 67]


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def rig(request, target):
    return Rig(target.backend(request.param))


class Rig:
    def __init__(self, backend):
        self.backend = backend

    def noise(self, *shape):
        return torch.randn(shape).to(self.backend.dtype).double()

    def up(self, tensor):
        kind = self.backend.activation_dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(kind).contiguous().to(self.backend.device)

    def check(self, ours, expected):
        """Each row within a few roundings. An NPU may multiply float32 at float16's precision."""
        exact = self.backend.dtype == torch.float32 and self.backend.device.type != "npu"
        allowed = 1e-5 if exact else 3 * max(torch.finfo(self.backend.dtype).eps, 2**-10)
        assert ours.shape == expected.shape
        assert ((ours.cpu().double() - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1)).all()

    def choose_kernels(self, heads, kv_heads, head_size):
        self.backend.choose_kernels(OperatorShapes(64, heads, kv_heads, head_size), "off")

    def step(self, segments):
        return self.backend.prepare(build_step(segments, self.backend.page_size, self.backend.device))


@pytest.mark.parametrize("tokens", TOKENS)
def test_linear_embed_and_logits(rig, tokens):
    backend, weight, bias, x = rig.backend, rig.noise(53, 96), rig.noise(53), rig.noise(tokens, 96)
    rig.check(backend.linear(rig.up(x), backend.load_matrix(weight.split(20), bias)), x @ weight.T + bias)
    table, rows = backend.load_matrix([weight]), torch.randint(tokens, (3,), dtype=torch.int32)
    rig.check(backend.embed(table, rig.up(rows % 53), 1.5), 1.5 * weight[rows % 53])
    logits = backend.logits(rig.up(x), rig.up(rows), table, 4.0)
    assert logits.dtype == torch.float32
    rig.check(logits, x[rows] @ weight.T / 4)
    assert backend.logits(rig.up(x), rig.up(rows[:0]), table, 1.0).shape == (0, 53)


@pytest.mark.parametrize("tokens", TOKENS)
def test_norms_and_swiglu(rig, tokens):
    backend, weight, (x, branch) = rig.backend, rig.noise(64), rig.noise(2, tokens, 64)
    loaded, heads = backend.load_vector(weight), rig.noise(tokens, 5, 64)
    rig.check(
        backend.rms_norm(rig.up(heads)[:, 1:4], loaded, 0.3),
        functional.rms_norm(heads[:, 1:4], [64], weight, 0.3),
    )
    normed, total = backend.add_rms_norm(rig.up(x), rig.up(branch), 0.25, loaded, 0.3)
    rig.check(total, x + branch / 4)
    rig.check(normed, functional.rms_norm(x + branch / 4, [64], weight, 0.3))
    bias = rig.noise(64)
    biased = backend.add_rms_norm(rig.up(x), rig.up(branch), 0.25, loaded, 0.3, backend.load_vector(bias))
    rig.check(biased[0], functional.rms_norm(x + branch / 4, [64], weight, 0.3) + bias)
    rig.check(biased[1], x + branch / 4)
    rig.check(
        backend.rms_norm(rig.up(heads), loaded, 0.3, backend.load_vector(bias)),
        functional.rms_norm(heads, [64], weight, 0.3) + bias,
    )
    rig.check(backend.swiglu(rig.up(x)), functional.silu(x[:, :32]) * x[:, 32:])


@pytest.mark.parametrize("head_size", [64, 128])
def test_rope_turns_each_token_by_its_position(rig, head_size):
    rig.choose_kernels(6, 2, head_size)
    frequencies = base_frequencies(1e4, head_size)
    rope, query, key = Rope(frequencies), rig.noise(4, 6, head_size), rig.noise(4, 2, head_size)
    step = rig.step(
        [Segment([0], 9, [0], rope, 1), Segment([0] * 3, 4, [1], rope, 1, [0, 1, 1], np.tri(3) > 0)]
    )
    angles = (torch.tensor([9, 4, 5, 5])[:, None] * torch.from_numpy(frequencies)).repeat(1, 2)[:, None]
    for ours, x in zip(rig.backend.rope(rig.up(query), rig.up(key), step), (query, key), strict=True):
        rig.check(ours, x * angles.cos() + rotate_half(x) * angles.sin())


def tree_of(size):
    tree = DraftTree(0)
    for node in range(1, size):
        tree.add_branch([node], (node - 1) // 3)
    return tree


# (cached, new, whether the new tokens form a tree)
LAYOUTS = {
    "decode": [(1, 1, False), (127, 1, False), (128, 1, False), (700, 1, False)],
    "prefill beside decode": [(40, 1, False), (0, 150, False), (130, 33, False)],
    "chains after a long prefix": [(600, 2, False), (600, 16, False), (515, 17, False), (530, 64, False)],
    "trees after a long prefix": [
        (9, 1, False),
        (520, 4, True),
        (700, 4, True),
        (510, 40, True),
        (3, 33, True),
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("head_size", [64, 128])
def test_paged_attention(rig, layout, head_size):
    backend, rope = rig.backend, Rope(base_frequencies(1e4, head_size))
    rig.choose_kernels(6, 2, head_size)
    count = 3200 // backend.page_size
    cache, free = backend.new_caches(2, count, 2, head_size)[1], torch.randperm(count).tolist()
    segments, inputs, expected = [], [], []
    for cached, new, branches in LAYOUTS[layout]:
        pages = [free.pop() for _ in range(math.ceil((cached + new) / backend.page_size))]
        query, (key, value) = rig.noise(new, 6, head_size), rig.noise(2, cached + new, 2, head_size)
        value[cached:] *= 8  # so that one new token seen wrongly shows among hundreds
        if cached:
            earlier = rig.step([Segment([0] * cached, 0, pages, rope, 0)])
            backend.write_kv(rig.up(key[:cached]), rig.up(value[:cached]), cache, earlier)
        tree = tree_of(new)
        own = tree.mask() if branches else np.tri(new) > 0
        segments.append(
            Segment([0] * new, cached, pages, rope, 0, *((tree.offsets, own) if branches else ()))
        )
        inputs.append((query, key[cached:], value[cached:]))
        mask = torch.cat([torch.ones(new, cached, dtype=torch.bool), torch.tensor(own)], 1)
        by_head = (x.transpose(0, 1) for x in (query, key, value))
        context = functional.scaled_dot_product_attention(*by_head, mask, scale=0.07, enable_gqa=True)
        expected.append(context.transpose(0, 1))
    step = rig.step(segments)
    query, key, value = (rig.up(torch.cat(parts)) for parts in zip(*inputs, strict=True))
    backend.write_kv(key, value, cache, step)
    rig.check(backend.attention(query, cache, step, 0.07), torch.cat(expected))


def test_moved_slots_are_read_at_their_new_places(rig):
    rig.choose_kernels(1, 1, 64)
    backend, rope, size = rig.backend, Rope(base_frequencies(1e4, 64)), rig.backend.page_size
    cache, query, (key, value) = (
        backend.new_caches(1, 2, 1, 64)[0],
        rig.noise(1, 1, 64),
        rig.noise(2, size + 2, 1, 64),
    )
    backend.write_kv(
        rig.up(key), rig.up(value), cache, rig.step([Segment([0] * (size + 2), 0, [0, 1], rope, 0)])
    )
    backend.move_kv([cache], torch.tensor([[2, size + 1], [1, 2]], dtype=torch.int32).to(backend.device))
    kept = [0, 2, size + 1]
    expected = (query[0] @ key[kept, 0].T / 8).softmax(-1) @ value[kept, 0]
    step = rig.step([Segment([0], 2, [0], rope, 0)])
    rig.check(backend.attention(rig.up(query), cache, step, 1 / 8), expected[None])


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("tokens", TOKENS)
def test_the_stages_of_a_mixture_equal_a_loop_over_experts(rig, tokens, renormalize):
    backend, x, experts = rig.backend, rig.noise(tokens, 64), rig.noise(16, 48, 64)
    logits = torch.rand(tokens, 16).argsort(-1) / 4
    logits[:, ::3] -= 8  # these experts stay empty
    shares, chosen = logits.double().softmax(-1).topk(3)
    shares = shares / shares.sum(-1, keepdim=True) if renormalize else shares

    weights, expert_ids = backend.gating(rig.up(logits), 3, renormalize)
    assert expert_ids.tolist() == chosen.tolist()
    rig.check(weights, shares)
    rows, row_index, counts = backend.init_routing(rig.up(x), expert_ids, 16)
    assert counts.tolist() == chosen.flatten().bincount(minlength=16).tolist()
    assert row_index.tolist() == chosen.flatten().argsort(stable=True).argsort().tolist()
    rows = backend.grouped_matmul(rows, backend.load_experts(16, (e.split(32) for e in experts)), counts)
    rig.check(
        backend.finalize(rows, row_index, weights, expert_ids),
        torch.einsum("tk,tkoi,ti->to", shares, experts[chosen], x),
    )


@pytest.mark.parametrize("tokens", TOKENS)
def test_each_ranks_experts_add_up_to_the_mixture(rig, tokens):
    backend, x, experts, weights = (
        rig.backend,
        rig.noise(tokens, 64),
        rig.noise(7, 48, 64),
        rig.noise(tokens, 2).abs(),
    )
    chosen = torch.rand(tokens, 5).topk(2).indices
    expert_ids = rig.up(chosen.int())
    for own in (range(1), range(1, 5), range(5, 7)):  # the last gets no token
        rows, row_index, counts = backend.init_routing(rig.up(x), expert_ids, 7, own)
        rows = backend.grouped_matmul(
            rows, backend.load_experts(len(own), ([experts[e]] for e in own)), counts
        )
        shares = weights * ((chosen >= own.start) & (chosen < own.stop))
        expected = torch.einsum("tk,tkoi,ti->to", shares, experts[chosen], x)
        rig.check(backend.finalize(rows, row_index, rig.up(weights), expert_ids, own), expected)


def test_a_replay_runs_torch_code_again_between_its_kernels(target):
    backend = target.backend()
    if not backend.can_capture:
        pytest.skip("it records nothing")
    rig = Rig(backend)
    x, weight, later = rig.up(rig.noise(3, 64)), rig.noise(48, 128), rig.noise(3, 64)
    matrix = backend.load_matrix([weight])

    def forward():
        both = backend.run_torch(lambda out: torch.cat([x.sin(), x.cos()], 1, out=out), x, 128)
        return backend.run_torch(torch.abs_, backend.linear(both, matrix))

    graph, _ = backend.capture(forward)
    x.copy_(rig.up(later))
    rig.check(graph.replay(NO_SEQUENCES), (torch.cat([later.sin(), later.cos()], 1) @ weight.T).abs())


def test_sampling_draws_by_the_uniform_number(target):
    backend, chances = target.backend(), torch.tensor([0.1, 0.4, 0.2, 0.3])
    cases = [  # temperature, top_k, top_p, min_p, uniform: token
        *[((1, 0, 1, 0, u), token) for u, token in ((0, 0), (0.11, 1), (0.69, 2), (0.999, 3))],
        *[((0, 0, 1, 0, 0.99), 1), ((1, 2, 1, 0, 0), 1), ((1, 2, 1, 0, 0.6), 3), ((1, 0, 0.75, 0, 0.5), 2)],
        *[((1, 0, 1, 0.6, 0.58), 3), ((0.5, 0, 1, 0, 0.05), 1)],
    ] * 7  # more rows than are sorted at once
    logits = chances.log().repeat(len(cases) + 3, 1)
    logits[-2, 0], logits[-1, 3] = math.nan, math.inf
    settings = np.array([setting for setting, _ in cases] + [(0, 0, 1, 0, 0)] * 3, np.float32)
    penalty = Penalties(
        np.array([len(cases)], np.int32), np.array([1], np.int32), np.array([[2, 0]], np.float32)
    )
    sampled = backend.sample(logits.to(backend.device), SamplingBatch(settings, penalty, top_logprobs=2))
    assert sampled.tokens == [token for _, token in cases] + [3, NOT_FINITE, NOT_FINITE]
    assert sampled.argmax[:-2] == [1] * (len(cases) + 1)
    assert sampled.scores.ids[2].tolist() == [3, 1, 3]
    assert np.exp(sampled.scores.logprobs[2]) == pytest.approx([0.2, 0.4, 0.3], abs=1e-5)


def test_a_mask_limits_the_draw_and_leaves_the_scores_raw(target):
    backend, logits = target.backend(), torch.linspace(0, 7, 70).repeat(4, 1)
    settings = np.array(
        [(0, 0, 1, 0, 0), (0, 0, 1, 0, 0), (1, 0, 1, 0, 0), (9, 2, 0.99, 0, 0.01)], np.float32
    )
    tokens_5_31_and_33 = np.array([1 << 5 | 1 << 31, 1 << 1, 0], np.uint32).view(np.int32)
    masks = Masks(np.array([1, 2, 3], np.int32), np.stack([tokens_5_31_and_33] * 3))
    sampled = backend.sample(logits.to(backend.device), SamplingBatch(settings, top_logprobs=1, masks=masks))
    assert (sampled.tokens, sampled.argmax) == ([69, 33, 5, 31], [69] * 4)
    assert sampled.scores.ids[1].tolist() == [37, 69]
    assert sampled.scores.logprobs[1] == pytest.approx(logits[1].log_softmax(0)[[33, 69]].numpy(), abs=1e-5)
