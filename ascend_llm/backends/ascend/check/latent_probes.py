"""Probes of latent attention, its indexer and the sigmoid routing that goes with them."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_llm.backends.ascend.check.probes import (
    CAUSAL_STEPS,
    LONG_STEPS,
    PAGES,
    TOKEN_COUNTS,
    TREE_STEPS,
    Probes,
)
from ascend_llm.backends.shapes import IndexerShape, SigmoidRouting
from ascend_llm.backends.step import Step
from ascend_llm.backends.torch_ops.attention import StepViews
from ascend_llm.backends.torch_ops.latent import LatentCache

MOST_SELECTED = 2048  # more would not fit the probes' pages


class LatentProbes(Probes):
    def latent_products(self) -> list[Tensor]:
        backend, size, heads = self.backend, self.shapes.latent_size, self.shapes.heads
        by_head = backend.load_heads(self._host_noise(heads, 32, size) * 2**-5)
        wide, weight, bias = backend.load_wide_matrix(self._host_noise(32, size)), *self._noise(2, size)
        outputs = []
        for x in (self._noise(tokens, heads, size) for tokens in TOKEN_COUNTS):
            outputs += [backend.head_linear(x, by_head), backend.linear(x[:, 0], wide)]
            outputs.append(backend.layer_norm(x[:, 0], weight, 0.5, bias))
        return outputs

    def rotate(self) -> list[Tensor]:
        outputs = []
        for step, interleaved in zip(map(self._step, CAUSAL_STEPS), (False, True), strict=True):
            for heads, size in ((self.shapes.heads, self.shapes.head_size), (1, 2 * self.shapes.head_size)):
                x = self._noise(len(step.step.slots), heads, size)
                outputs.append(self.backend.rotate(x, step, interleaved=interleaved))
        return outputs

    def latent_write(self) -> list[Tensor]:
        cache = self._latents()
        for step in map(self._step, CAUSAL_STEPS):
            parts = [self._noise(len(step.step.slots), pool.shape[-1]) for pool in cache.pools]
            self.backend.write_latent(parts, cache, step)
        return cache.pools

    def latent_store(self) -> list[Tensor]:
        cache, shapes = self._latents(), self.shapes
        for step in map(self._step, CAUSAL_STEPS):
            x = self._noise(len(step.step.slots), 8 + shapes.latent_size + shapes.head_size)[:, 8:]
            self.backend.store_latent(x, self._noise(shapes.latent_size), 0.5, cache, step)
        return cache.pools

    def latent_attention(self) -> list[Tensor]:
        return [self._attention_on(step) for step in self._all_steps()]

    def sparse_attention(self) -> list[Tensor]:
        outputs, top_k = [], min(IndexerShape(*self.shapes.indexer).top_k, MOST_SELECTED)
        for step in self._all_steps():
            lengths = step.step.host_kv_lengths
            # A tree's tokens see at least the cache and its root.
            seen = (
                step.step.positions.cpu() + 1
                if step.step.tree_mask is None
                else torch.tensor([min(lengths) - 5])
            )
            ranks = torch.rand(len(step.step.slots), max(top_k, *lengths), generator=self.generator)
            ranks[torch.arange(ranks.shape[1]).expand_as(ranks) >= seen[:, None]] = -1
            best = ranks.topk(top_k)
            selected = best.indices.masked_fill(best.values < 0, -1).int()
            outputs.append(self._attention_on(step, self._on_device(selected)))
        return outputs

    def indexer(self) -> list[Tensor]:
        """Exactly top_k keys stand out. Without its ReLU, half of the heads would rank them last."""
        heads, size, top_k = IndexerShape(*self.shapes.indexer)
        top_k, page_size = min(top_k, MOST_SELECTED), self.backend.page_size
        step = self._step([(top_k + 250, 3), (min(top_k - 1, 130), 1), (0, min(top_k, 9))])
        cache, direction = self._latents(), self._host_noise(size).sign()
        places = torch.randperm(top_k + 250, generator=self.generator)[:top_k]
        lengths = 1 + torch.rand(PAGES * page_size, generator=self.generator) / 4
        lengths[step.step.page_table[0].cpu()[places // page_size] * page_size + places % page_size] += 1
        keys = (lengths[:, None] * direction / size).to(self.dtype).to(self.backend.dtype)
        cache.pools[2][cache.layer].copy_(keys.view(PAGES, page_size, 1, size))
        signs = torch.where(torch.arange(heads) < heads / 2, 1.0, -4.0)
        query = (signs[:, None] * direction).to(self.backend.dtype).expand(len(step.step.slots), -1, -1)
        weights = self._noise(len(query), heads).abs() + 1
        selected = self.backend.select_keys(self._on_device(query.contiguous()), weights, cache, step, top_k)
        return [selected.cpu().sort().values]

    def sigmoid_gating(self) -> list[Tensor]:
        routing, experts, outputs = SigmoidRouting(*self.shapes.sigmoid_routing), self.shapes.experts, []
        for tokens in TOKEN_COUNTS:
            logits = self._on_device(torch.randn(tokens, experts, generator=self.generator))
            bias = self._on_device(torch.rand(experts, generator=self.generator))
            weights, expert_ids = self.backend.sigmoid_gating(logits, bias, self.shapes.top_k, True, routing)
            ordered = expert_ids.cpu().sort()
            outputs += [weights.cpu().gather(1, ordered.indices), ordered.values]
        return outputs

    def _all_steps(self) -> list[StepViews]:
        return [*map(self._step, (*CAUSAL_STEPS, *LONG_STEPS)), self._step(TREE_STEPS[0], tree=True)]

    def _layer_for(self, step: Step) -> Callable[[StepViews, int], Tensor]:
        if not self.shapes.latent_size:
            return super()._layer_for(step)
        return self._latent_layer(step, None)

    def _attention_on(self, step: StepViews, selected: Tensor | None = None) -> Tensor:
        return self._latent_layer(step.step, selected)(step, 1)

    def _latent_layer(self, step: Step, selected: Tensor | None) -> Callable[[StepViews, int], Tensor]:
        shapes, cache = self.shapes, self._latents()
        query, rotary = (
            self._noise(len(step.slots), shapes.heads, size)
            for size in (shapes.latent_size, shapes.head_size)
        )
        rotary, scale = rotary * 4, shapes.latent_size**-0.5  # both parts then count about alike
        return lambda views, sign: self.backend.latent_attention(
            sign * query, rotary, cache, views, scale, selected
        )

    def _latents(self) -> LatentCache:
        """As the second layer of a pool, whose first must be neither read nor written."""
        sizes = [self.shapes.latent_size, self.shapes.head_size, *self.shapes.indexer[1:2]]
        return LatentCache(
            [self._noise(2, PAGES, self.backend.page_size, 1, size) for size in sizes], layer=1
        )
