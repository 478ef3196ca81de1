"""Seeded inputs that bring out each operator's known faults. A probe runs unchanged on any backend."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ascend_llm.backends.interface import Experts
from ascend_llm.backends.sampling import Masks, Penalties, SamplingBatch
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.backends.step import Step
from ascend_llm.backends.torch_ops.attention import PagedCache, StepViews
from ascend_llm.backends.torch_ops.backend import TorchBackend
from ascend_llm.backends.torch_ops.moe import forward_permutation

TOKEN_COUNTS = (1, 7, 70)  # with one token, token-major and slot-major indices are the same
PAGES = 24
# (cached, new) for each sequence of each step. Vendor kernels tile keys by 512, and differ for one query.
CAUSAL_STEPS = ([(700, 1), (5, 1), (127, 1)], [(600, 1), (0, 37), (530, 9), (120, 9), (250, 64)])
TREE_STEPS = ([(600, 6), (3, 6)], [(509, 40)])
# With few queries and over 2,048 keys, other kernels split the keys among cores and merge the results.
LONG_STEPS = ([(2300, 1)], [(2300, 6)])


class Probes:
    """Inputs are rounded to `dtype` first, so a float32 backend answers the same question exactly."""

    captures = False  # whether `graph_update` uses a graph

    def __init__(self, backend: TorchBackend, shapes: OperatorShapes, dtype: torch.dtype) -> None:
        self.backend, self.shapes, self.dtype = backend, shapes, dtype
        self.generator = torch.Generator()
        self.own_experts = shapes.own_experts or shapes.experts

    def run(self, operator: str, *arguments: object) -> list[Tensor]:
        self.generator.manual_seed(0)
        probe: Callable[..., list[Tensor]] = getattr(self, operator)
        return [output.cpu() for output in probe(*arguments)]  # the copy waits for any late device error

    def linear(self) -> list[Tensor]:
        size = self.shapes.hidden_size
        matrix = self.backend.load_matrix([self._host_noise(96, size) * 2**-5], self._host_noise(96))
        rows = self.backend.embed(matrix, self._on_device(torch.tensor([95, 0, 7], dtype=torch.int32)), 1.0)
        return [rows, *(self.backend.linear(self._noise(tokens, size), matrix) for tokens in TOKEN_COUNTS)]

    def sampling(self) -> list[Tensor]:
        logits = self._on_device(self._spread(3, 500).float())
        settings = np.array([(0, 0, 1, 0, 0), (0.7, 20, 0.9, 0, 0.6), (1, 0, 1, 0.2, 0.3)], np.float32)
        penalties = Penalties(
            np.zeros(250, np.int32), np.arange(250, dtype=np.int32), np.full((250, 2), 2, np.float32)
        )
        masks = Masks(np.array([0, 2], np.int32), np.full((2, 16), 0xA5C3_0F90, np.uint32).view(np.int32))
        sampled = self.backend.sample(logits, SamplingBatch(settings, penalties, top_logprobs=3, masks=masks))
        assert sampled.scores is not None
        return [torch.tensor(part) for part in (sampled.tokens, sampled.scores.ids, sampled.scores.logprobs)]

    def rms_norm(self) -> list[Tensor]:
        hidden, head = self._noise(self.shapes.hidden_size), self._noise(self.shapes.head_size)
        outputs = []
        for tokens in TOKEN_COUNTS:  # an epsilon this large shows whether it is used
            outputs.append(self.backend.rms_norm(self._noise(tokens, len(hidden)), hidden, 0.5))
            outputs += [self.backend.rms_norm(x, head, 0.5) for x in self._qkv(tokens)[:2]]
        return outputs

    def add_rms_norm(self) -> list[Tensor]:
        size = self.shapes.hidden_size
        outputs: list[Tensor] = []
        for tokens, scale in zip(TOKEN_COUNTS, (1.0, 0.25, 1.0), strict=True):
            residual, branch = self._noise(2, tokens, size)
            outputs += self.backend.add_rms_norm(residual, branch, scale, self._noise(size), 0.5)
        return outputs

    def rope(self) -> list[Tensor]:
        outputs: list[Tensor] = []
        for step in map(self._step, CAUSAL_STEPS):
            query, key, _ = self._qkv(len(step.step.slots))
            outputs += self.backend.rope(query, key, step)
        return outputs

    def kv_write(self) -> list[Tensor]:
        cache = self._cache()
        for step in map(self._step, CAUSAL_STEPS):
            _, key, value = self._qkv(len(step.step.slots))
            self.backend.write_kv(key, value, cache, step)
        return [cache.key_pool, cache.value_pool]

    def causal_attention(self) -> list[Tensor]:
        return [self._attend(self._step(lengths)) for lengths in (*CAUSAL_STEPS, *LONG_STEPS)]

    def tree_attention(self) -> list[Tensor]:
        return [self._attend(self._step(lengths, tree=True)) for lengths in (*TREE_STEPS, LONG_STEPS[1])]

    def graph_update(self, after_attention: Callable[[Tensor], Tensor] = Tensor.clone) -> list[Tensor]:
        """Two layers of decoding, captured at one key each and replayed at their real lengths."""
        backend, step = self.backend, self._step(CAUSAL_STEPS[0]).step
        layer = self._layer_for(step)

        def forward(step: Step) -> Tensor:
            views = backend.prepare(step)
            return torch.cat([after_attention(layer(views, sign)) for sign in (1, -1)])

        if not self.captures:
            return [forward(step)]
        blank = dataclasses.replace(step, host_kv_lengths=step.host_query_lengths)
        graph, _ = backend.capture(lambda: forward(blank))
        for replayed in (blank, blank, step):
            result = graph.replay(replayed)
            graph.wait()
        return [result]

    def swiglu(self) -> list[Tensor]:
        widths = [width for width in (self.shapes.mlp_size, self.shapes.expert_size) if width]
        return [self.backend.swiglu(self._noise(n, 2 * width)) for width in widths for n in TOKEN_COUNTS]

    def gating(self) -> list[Tensor]:
        outputs: list[Tensor] = []
        for tokens, renormalize in itertools.product(TOKEN_COUNTS, (False, True)):
            logits = self._on_device(self._spread(tokens, self.shapes.experts).to(self.backend.dtype))
            outputs += self.backend.gating(logits, self.shapes.top_k, renormalize)
        return outputs

    def routing(self) -> list[Tensor]:
        return self._route(lambda tokens: self._noise(tokens, self.shapes.hidden_size))

    def grouped_matmul(self) -> list[Tensor]:
        def stack(depth: int, width: int) -> Tensor:
            backend = self.backend
            experts = torch.empty(self.own_experts, depth, width, dtype=backend.dtype, device=backend.device)
            for expert in self._used_experts():
                experts[expert].copy_(self._noise(depth, width) * 2**-5)
            return experts

        return self._grouped_products(stack, self._noise)

    def finalize(self) -> list[Tensor]:
        outputs = []
        for tokens in TOKEN_COUNTS:
            expert_ids = self._expert_ids(tokens)
            row_index = self._on_device(forward_permutation(expert_ids, self.shapes.own)[1])
            rows = self._noise(len(row_index), self.shapes.hidden_size)
            weights = self._noise(*expert_ids.shape).abs()
            rows[int((row_index.cpu() >= 0).sum()) :].fill_(torch.nan)  # no expert of this rank wrote them
            ids = self._on_device(expert_ids)
            outputs.append(self.backend.finalize(rows, row_index, weights, ids, self.shapes.own))
        return outputs

    def _used_experts(self) -> list[int]:
        """With empty ones before, between and after."""
        return sorted({1 % self.own_experts, self.own_experts // 2, max(self.own_experts - 2, 0)})

    def _route(self, make_rows: Callable[[int], Tensor], reader: Experts = None) -> list[Tensor]:
        """Rows that are routed for a `reader` can be seen only through their product with it."""
        backend, shapes, outputs = self.backend, self.shapes, list[Tensor]()
        for tokens in TOKEN_COUNTS:
            x, expert_ids = make_rows(tokens), self._on_device(self._expert_ids(tokens))
            rows, row_index, counts = backend.init_routing(x, expert_ids, shapes.experts, shapes.own, reader)
            if reader is not None:
                rows = backend.grouped_matmul(rows, reader, counts)
            outputs += [rows[: max(int(counts.cpu().sum()), 0)], row_index, counts]
        return outputs

    def _grouped_products(
        self, make_experts: Callable[[int, int], Experts], make_rows: Callable[[int, int], Tensor]
    ) -> list[Tensor]:
        hidden, expert_size, outputs = self.shapes.hidden_size, self.shapes.expert_size, []
        for depth, width in ((hidden, 2 * expert_size), (expert_size, hidden)):
            experts = make_experts(depth, width)
            for x, counts, rows in self._groups(make_rows, depth):
                outputs.append(self.backend.grouped_matmul(x, experts, counts)[:rows])
            del experts  # the device may have no room for both stacks
        return outputs

    def _groups(
        self, make_rows: Callable[[int, int], Tensor], depth: int
    ) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Rows sorted by expert, their counts, and how many of them have an expert here."""
        cases, spare_rows, used = [(1, 1, 1), TOKEN_COUNTS], 0, self._used_experts()
        if self.shapes.own:  # some rows belong to other ranks' experts, and in the last case all do
            cases, spare_rows = [*cases, (0, 0, 0)], 5
        for sizes in cases:
            counts = torch.zeros(self.own_experts, dtype=torch.int64)
            counts[used] = torch.tensor(sizes[: len(used)])
            rows = int(counts.sum())
            yield make_rows(rows + spare_rows, depth), self._on_device(counts), rows

    def _attend(self, step: StepViews) -> Tensor:
        return self._layer_for(step.step)(step, 1)

    def _layer_for(self, step: Step) -> Callable[[StepViews, int], Tensor]:
        """Attention on seeded inputs. It takes a step of that shape, and a sign for the queries."""
        # The step's own values are large, so that one of them seen wrongly stands out among hundreds.
        cache, query = self._cache(loud_slots=step.slots.cpu().long()), self._qkv(len(step.slots))[0]
        scale = self.shapes.head_size**-0.5
        return lambda views, sign: self.backend.attention(query if sign > 0 else -query, cache, views, scale)

    def _cache(self, loud_slots: Tensor | None = None) -> PagedCache:
        shape = (PAGES, self.backend.page_size, self.shapes.kv_heads, self.shapes.head_size)
        keys, values = self._host_noise(2, *shape)
        if loud_slots is not None:
            values.flatten(0, 1)[loud_slots] *= 16
        # As the second layer of a pool, whose first must be neither read nor written.
        key_pool, value_pool = (self._on_device(torch.stack([-each, each])) for each in (keys, values))
        return PagedCache(key_pool, value_pool, layer=1)

    def _step(self, lengths: list[tuple[int, int]], *, tree: bool = False) -> StepViews:
        size = self.backend.page_size
        free_pages = iter(torch.randperm(PAGES, generator=self.generator).tolist())
        table = torch.zeros(len(lengths), max(8, max(map(sum, lengths)) // size + 1), dtype=torch.int32)
        slots, positions, masks = list[int](), list[int](), list[int]()
        for row, (cached, new) in enumerate(lengths):
            for column in range((cached + new + size - 1) // size):
                table[row, column] = next(free_pages)
            places = range(cached, cached + new)
            positions += places
            slots += [int(table[row, place // size]) * size + place % size for place in places]
            seen = [1]  # a binary tree: node i hangs under (i - 1) // 2
            for node in range(1, new if tree else 0):
                seen.append(seen[(node - 1) // 2] | 1 << node)
            masks += seen

        def integers(values: object) -> Tensor:
            return self._on_device(torch.tensor(values, dtype=torch.int32))

        angles = self._host_noise(len(slots), self.shapes.rotary_size // 2).float() * 4
        queries, keys = tuple(new for _, new in lengths), tuple(map(sum, lengths))
        step = Step(
            token_ids=integers(positions),
            positions=integers(positions),
            slots=integers(slots),
            cos=self._on_device(angles.cos()),
            sin=self._on_device(angles.sin()),
            query_scale=None,
            page_table=self._on_device(table),
            query_lengths=integers(queries),
            kv_lengths=integers(keys),
            tree_mask=integers(np.array(masks, "<u8").view(np.int32).reshape(-1, 2)) if tree else None,
            logit_rows=integers([0]),
            host_query_lengths=queries,
            host_kv_lengths=keys,
            causal_sequences=0 if tree else len(lengths),
        )
        return self.backend.prepare(step)

    def _qkv(self, tokens: int) -> tuple[Tensor, ...]:
        """Slices of one tensor, as the model has them."""
        heads = [self.shapes.heads, self.shapes.kv_heads, self.shapes.kv_heads]
        return self._noise(tokens, sum(heads), self.shapes.head_size).split_with_sizes(heads, 1)

    def _expert_ids(self, tokens: int) -> Tensor:
        """[tokens, top_k], leaving a third of the experts empty where there are enough."""
        preference = torch.rand(tokens, self.shapes.experts, generator=self.generator)
        preference[:, ::3] -= 1
        return preference.topk(self.shapes.top_k).indices.int()

    def _spread(self, rows: int, columns: int) -> Tensor:
        """Logits whose largest are exact in 16 bits and far from ties, so that one order is right."""
        ranks = torch.rand(rows, columns, generator=self.generator).argsort(-1)
        return (100 - ranks.clamp(max=200)) / 16

    def _host_noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype).to(self.backend.dtype)

    def _noise(self, *shape: int) -> Tensor:
        return self._on_device(self._host_noise(*shape))

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backend.device)


def disagreement(got: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> str | None:
    """Rows are judged one by one, so that a single wrong token fails."""
    # A few roundings of `dtype`. float32 matmuls may run at about float16's precision on an NPU.
    allowed = 4 * max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    for ours, right in zip(got, expected, strict=True):
        if ours.shape != right.shape or (not right.is_floating_point() and ours.dtype != right.dtype):
            return f"returned {ours.dtype} {list(ours.shape)} in place of {right.dtype} {list(right.shape)}"
        if not right.is_floating_point() or not right.numel():
            if wrong := int((ours != right).sum()):
                return f"disagrees with the reference in {wrong} of {right.numel()} indices"
            continue
        error = float(((ours.float() - right).norm(dim=-1) / right.norm(dim=-1).clamp(min=1e-6)).max())
        if not error <= allowed:
            return f"disagrees with the reference: relative error {error:.2g}, allowed {allowed:.2g}"
    return None
