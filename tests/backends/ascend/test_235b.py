"""Qwen3-235B at its full size, as one rank. The simulator checks each call, and computes nothing."""

import gc
import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_llm.api.plan import NPU_PAGE_SIZE
from ascend_llm.backends import select
from ascend_llm.backends.ascend import kernels
from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.sampling import SamplingBatch
from ascend_llm.backends.torch_ops.dense import Linear
from ascend_llm.checkpoint.formats.modelslim import DESCRIPTION_FILE
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.decoder import Decoder
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.cache import Cache
from ascend_llm.runtime.footprint import COLLECTIVE_BUFFERS, Footprint
from ascend_llm.runtime.steps import Segment, build_step
from ascend_llm.runtime.workspace import COSTLIEST_DRAW, workspace_bytes
from tests import npu_sim
from tests.quantized import DYNAMIC, FLOAT, STATIC, usual

pytestmark = pytest.mark.simulator

CONFIG = Path(__file__).parents[3] / "data/configs/Qwen3-235B-A22B.json"
LAYERS, HIDDEN, VOCABULARY, CONTEXT = 94, 4096, 151936, 40960
RANKS = [Rank(size - 1, size, experts) for size in (8, 16) for experts in (False, True)]
CALLS_IN_A_LAYER = {
    "npu_add_rms_norm": 2,
    "npu_rms_norm": 2,
    "npu_apply_rotary_pos_emb": 1,
    "npu_scatter_pa_kv_cache": 1,
    "npu_fused_infer_attention_score": 1,
    "npu_moe_gating_top_k_softmax": 1,
    "npu_moe_init_routing_v2": 1,
    "npu_grouped_matmul": 2,
    "npu_swiglu": 1,
    "npu_moe_token_unpermute": 1,
}


class CountingGroup(ProcessGroup):
    """Notes the shape of each collective's result, and the vendor's operator that came last before it."""

    def __init__(self, rank):
        super().__init__(rank.index, rank.world_size)
        self.calls, self.sums, self.sent_bytes = [], [], 0

    def _call(self, collective, x, *own_part):
        # In a ring, an all-gather passes on the other ranks' parts, and an all-reduce does that twice.
        self.sent_bytes += (1 if own_part else 2) * x.nbytes * (self.size - 1) // self.size
        assert x.is_contiguous() and x.dtype in (torch.bfloat16, torch.float32)  # HCCL takes both
        self.sums.append((self.calls[-1].name if self.calls else None, tuple(x.shape)))


class OneRank:
    """The real decoder and backend. Weights of one shape share memory that is never touched."""

    def __init__(self, folder, rank, **changes):
        (folder / "config.json").write_text(json.dumps(json.loads(CONFIG.read_text()) | changes))
        self.stored = stored = StoredModel(ModelSource(folder), rank, random_weights=True)
        self.backend = backend = select.create_backend(*select.resolve("ascend", "npu"), torch.bfloat16)
        backend.choose_kernels(stored.operator_shapes(), "off")
        self.weight_bytes, self._memory = 0, {}
        stored.shards.read = lambda piece: torch.empty(piece.sliced_shape, device="meta")
        backend.load_vector = lambda weight, wide: self._weight(*weight.shape)
        backend.load_matrix = lambda parts, bias: Linear(self._weight(*self._joined(parts)), bias)
        backend.load_experts = lambda count, stack: self._weight(count, *self._joined(next(stack))[::-1])
        self.group = CountingGroup(rank)
        self.decoder = Decoder(stored, backend, group=self.group)
        self.pages = list(range(CONTEXT // backend.page_size))

    @staticmethod
    def _joined(parts):
        return sum(map(len, parts)), *parts[0].shape[1:]

    def _weight(self, *shape):
        if shape not in self._memory:
            self._memory[shape] = torch.empty(shape, dtype=torch.bfloat16, device=self.backend.device)
        self.weight_bytes += self._memory[shape].nbytes
        return self._memory[shape]

    def steps(self):
        rope, pages = self.stored.config.rope, self.pages
        tree = np.tril(np.ones((31, 31), bool))
        tree[16:, 1:16] = False  # two branches of 15
        depths = [*range(16), *range(1, 16)]
        return {
            "prefill": [Segment([1] * 512, CONTEXT - 512, pages, rope, 1)],
            "decode": [Segment([1], 300 + i, pages[3 * i : 3 * i + 3], rope, 1) for i in range(64)],
            "tree": [Segment([1] * 31, CONTEXT - 31, pages, rope, 31, depths, tree)],
        }

    def measured_workspace(self):
        """For a prefill at the default step size, and again for the largest graph."""
        steps = [workspace_bytes(self.decoder, self.backend, *step) for step in ((4096, 512), (256, 256))]
        return sum(steps) + 256 * VOCABULARY * 4

    def run(self, segments):
        caches = Cache(self.decoder.layers[:1], len(self.pages)).tensors * len(self.decoder.layers)
        step = build_step(segments, self.backend.page_size, self.backend.device)
        with npu_sim.record() as seen:
            self.group.calls, self.group.sums = seen.calls, []
            logits = self.decoder.forward({self.backend: step}, caches)
        assert not seen.cpu_fallbacks and not seen.read_backs
        return logits, seen


class Int8Rank(OneRank):
    """One layer and an int8 head, through the real loader."""

    def __init__(self, folder, rank):
        (folder / "config.json").write_text(
            json.dumps(json.loads(CONFIG.read_text()) | {"num_hidden_layers": 1})
        )
        names = list(StoredModel(ModelSource(folder), random_weights=True).shards.files)
        types = {name: usual(name.removesuffix(".weight")) if "_proj" in name else FLOAT for name in names}
        (folder / DESCRIPTION_FILE).write_text(json.dumps(types | {"lm_head.weight": DYNAMIC}))
        assert {STATIC, DYNAMIC} < set(types.values())
        self.stored = StoredModel(ModelSource(folder), rank)
        self.stored.shards = SimpleNamespace(files=types, read=self._ones, unmap=lambda: None)
        self.backend = select.create_backend(*select.resolve("ascend", "npu"), torch.bfloat16)
        self.backend.choose_kernels(self.stored.operator_shapes(), "off")
        self.group, self.pages = CountingGroup(rank), list(range(CONTEXT // NPU_PAGE_SIZE))
        gc.collect()
        before = torch.npu.memory_allocated()
        self.decoder = Decoder(self.stored, self.backend, group=self.group)
        self.weight_bytes = torch.npu.memory_allocated() - before

    @staticmethod
    def _ones(piece):
        dtype = {"I8": torch.int8, "I32": torch.int32}.get(piece.stored_as[0], torch.bfloat16)
        return torch.ones(1, dtype=dtype).expand(piece.sliced_shape)


@pytest.fixture(autouse=True)
def _shapes_only():
    select.open_device(select.resolve("ascend", "npu")[1])
    from ascend_llm.backends.ascend.ops.attention import causal_pattern
    from ascend_llm.backends.torch_ops.attention import _single_bits

    with npu_sim.shapes_only():
        yield
    for constants in (causal_pattern, _single_bits):  # any made meanwhile hold no values
        constants.cache_clear()
    torch.npu.empty_cache()


def name_of(rank):
    return f"{'expert' if rank.splits_experts else 'tensor'}-{rank.world_size}"


@pytest.mark.parametrize("rank", RANKS, ids=name_of)
def test_every_call_passes_with_two_all_reduces_a_layer(tmp_path, rank):
    model = OneRank(tmp_path, rank)
    footprint = Footprint.of(model.stored, 2, 4096, on_host=False)
    assert model.weight_bytes == footprint.weights
    (page,) = Cache(model.decoder.layers[:1], 1).tensors
    assert LAYERS * (page.keys.nbytes + page.values.nbytes) == NPU_PAGE_SIZE * footprint.cache.token
    assert model.backend.page_size == NPU_PAGE_SIZE

    expected = Counter({name: count * LAYERS for name, count in CALLS_IN_A_LAYER.items()})
    expected["npu_rms_norm"] += 1  # the first norm has no branch to add
    for segments in model.steps().values():
        logits, seen = model.run(segments)
        stream = (sum(len(segment.tokens) for segment in segments), HIDDEN)
        assert logits.shape == (sum(segment.logit_count for segment in segments), VOCABULARY)
        assert Counter(call.name for call in seen.calls) == expected
        layer = [("npu_fused_infer_attention_score", stream), ("npu_moe_token_unpermute", stream)]
        ranks = rank.world_size
        embedding = (None, (ranks * stream[0], HIDDEN // ranks))
        head = ("npu_add_rms_norm", (ranks * len(logits), VOCABULARY // ranks))
        assert model.group.sums == [embedding, *layer * LAYERS, head]


def test_the_bytes_that_a_rank_sends_for_a_decoded_token(tmp_path, record_property):
    model = OneRank(tmp_path, RANKS[0])
    model.run(model.steps()["decode"][:1])
    record_property("sent_bytes", model.group.sent_bytes)
    layers, ends = LAYERS * 2 * 2 * HIDDEN, HIDDEN + VOCABULARY
    assert model.group.sent_bytes == 2 * (layers + ends) * 7 // 8  # all in 16 bits


@pytest.mark.parametrize("rank", RANKS, ids=name_of)
def test_every_call_passes_with_w8a8_and_the_weights_stay_int8(tmp_path, rank):
    model = Int8Rank(tmp_path, rank)
    footprint = Footprint.of(model.stored, 2, 4096, on_host=False)
    assert model.weight_bytes == pytest.approx(footprint.weights, rel=0.02)  # the allocator rounds up

    calls = Counter(CALLS_IN_A_LAYER) - Counter(npu_grouped_matmul=1, npu_swiglu=1)
    calls.update(npu_grouped_matmul_swiglu_quant=1, npu_quantize=2, npu_quant_matmul=2)
    calls.update(npu_rms_norm=1, npu_dynamic_quant=1, npu_quant_matmul=1)  # the first norm, and the head
    for segments in model.steps().values():
        logits, seen = model.run(segments)
        assert logits.shape == (sum(segment.logit_count for segment in segments), VOCABULARY)
        assert Counter(call.name for call in seen.calls) == calls
        grouped = [call for call in seen.calls if call.name == "npu_grouped_matmul"]
        assert {tensors[0].dtype for call in grouped for tensors in call.args} == {torch.int8}
    with_graphs = model.measured_workspace()
    assert with_graphs <= footprint.workspace - COLLECTIVE_BUFFERS


@pytest.mark.parametrize("rank", RANKS, ids=name_of)
def test_the_replacement_kernels_and_the_sampler_pass_too(tmp_path, rank):
    model = OneRank(tmp_path, rank, num_hidden_layers=1)
    best = model.backend.kernels
    for operator, choices in kernels.candidates_for(model.stored.operator_shapes(), "bfloat16").items():
        for kernel in choices[1:-1]:
            model.backend.kernels = kernels.Choices(best | {operator: kernel})
            for segments in model.steps().values():
                logits, seen = model.run(segments)
                assert kernel.split()[0] in {call.name for call in seen.calls}

    with npu_sim.record() as seen:
        drawn = model.backend.sample(logits, SamplingBatch(np.array([COSTLIEST_DRAW] * 31, np.float32)))
    assert len(drawn.tokens) == 31 and not seen.cpu_fallbacks


@pytest.mark.parametrize("rank", RANKS[:2], ids=name_of)
def test_the_planned_workspace_covers_the_trial_that_sizes_the_cache(tmp_path, rank):
    """The trial sees torch's tensors. CANN's own workspace is not simulated."""
    model = OneRank(tmp_path, rank, num_hidden_layers=1)
    planned = Footprint.of(model.stored, 2, 4096, on_host=False).workspace - COLLECTIVE_BUFFERS
    with_graphs = model.measured_workspace()
    assert 0.7 * planned <= with_graphs <= planned


@pytest.mark.parametrize(
    ("rank", "changes", "reason"),
    [
        (Rank(), {"num_attention_heads": 128, "num_key_value_heads": 1}, "not 1 to 64 times 1 key heads"),
        (Rank(0, 8), {"num_experts": 1025, "moe_intermediate_size": 128}, "1024 groups at most"),
    ],
)
def test_a_size_beyond_a_documented_limit_is_refused(tmp_path, rank, changes, reason):
    small = {"num_hidden_layers": 1, "vocab_size": 1024, "moe_intermediate_size": 128}
    model = OneRank(tmp_path, rank, **small | changes)
    with pytest.raises(RuntimeError, match=reason):
        model.run(model.steps()["decode"])


def test_a_weight_that_was_sliced_wrongly_is_refused(tmp_path):
    model = OneRank(tmp_path, RANKS[0], num_hidden_layers=2)
    weights = model.decoder.layers[1].weights
    weights["down"] = weights["down"][:, :96]
    with pytest.raises(RuntimeError, match=r"x is 192 wide but weight is \[experts, 96, 4096\]"):
        model.run(model.steps()["decode"])
