"""A family that the package knows nothing of: its even layers average earlier tokens instead of attending."""

from dataclasses import dataclass

import torch
from safetensors.torch import save_model

from ascend_llm.models.blocks.block import Mixer
from ascend_llm.models.cache import CacheSpec
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.families import FAMILIES
from ascend_llm.models.families.family import Family
from ascend_llm.models.families.llama import read_decoder
from ascend_llm.models.pieces import Pieces, Rows
from ascend_llm.models.taps import Product, Split, TapSpec
from tests.tiny import edit_json, write_tiny

WIDTH = 40


@dataclass(frozen=True)
class RowCache(CacheSpec):
    """[pages, page_size, width]"""

    width: int

    @property
    def widths(self):
        return (self.width,)

    def allocate(self, backend, layers, pages):
        return list(torch.zeros(layers, pages, backend.page_size, self.width, dtype=backend.dtype))

    def move(self, backend, caches, moves):
        for cache in caches:
            slots = cache.flatten(0, 1)
            slots[moves[1]] = slots[moves[0]]

    def clear(self, backend, caches, pages):
        for cache in caches:
            cache[list(pages)] = 0


def visible_rows(cache, step):
    """For each new token, the cached rows of its text up to itself."""
    tree_masks = [] if step.tree_mask is None else step.tree_mask.tolist()
    masks = iter([None] * (len(step.slots) - len(tree_masks)) + tree_masks)
    for pages, new, length in zip(step.page_table, step.query_lengths, step.kv_lengths, strict=True):
        rows, cached = cache[pages].flatten(0, 1), int(length - new)
        for token in range(new):
            words = next(masks)
            seen = [j for j in range(token + 1) if words is None or words[j // 32] >> j % 32 & 1]
            yield rows[[*range(cached), *(cached + j for j in seen)]]


@dataclass(frozen=True)
class MeanPool(Mixer):
    name = "pool"
    input_roles = ("pool_in",)

    width: int

    def weights(self, slicer):
        own = slicer.rank.share(self.width)
        return Pieces(
            matrices={
                "pool_in": slicer.column_parallel(Rows("self_attn.in_proj", self.width, own)),
                "pool_out": slicer.row_parallel("self_attn.out_proj", self.width, own),
            }
        )

    def taps(self, hidden_size):
        return {
            "pool.value": TapSpec((self.width,), Split.WIDTH, Product("attn_norm", "pool_in")),
            "pool.mean": TapSpec((self.width,), Split.WIDTH),
            "pool.out": TapSpec((hidden_size,), Split.SUMMED, Product("pool.mean", "pool_out")),
        }

    def cache(self, rank):
        return RowCache(rank.width(self.width))

    def can_split(self, rank):
        return self.width % rank.world_size == 0

    def working_width(self, hidden_size, rank):
        return 2 * rank.width(self.width)

    def forward(self, x, layer, step, cache, tap):
        backend, step = layer.backend, step.step
        value = tap("pool.value", backend.linear(x, layer.weights["pool_in"]))

        def average(out):
            cache.flatten(0, 1)[step.slots] = value.to(cache.dtype)
            out.copy_(torch.stack([rows.float().mean(0) for rows in visible_rows(cache, step)]))

        mean = backend.run_torch(average, value, value.shape[1])
        return backend.linear(tap("pool.mean", mean), layer.weights["pool_out"])


class ToyConfig(ModelConfig):
    def blocks(self, layer):
        attention, feed_forward = super().blocks(layer)
        return attention if layer % 2 else MeanPool(WIDTH), feed_forward


class PlainMeanPool(torch.nn.Module):
    """The same block for a whole text at once, in the place of transformers' attention."""

    def __init__(self, hidden_size):
        super().__init__()
        self.in_proj = torch.nn.Linear(hidden_size, WIDTH, bias=False)
        self.out_proj = torch.nn.Linear(WIDTH, hidden_size, bias=False)
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.2, generator=torch.Generator().manual_seed(weight.shape[0]))

    def forward(self, hidden_states, **_):
        value = self.in_proj(hidden_states)
        return self.out_proj(value.cumsum(1) / torch.arange(1, value.shape[1] + 1)[:, None]), None


def register_toy(monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", Family(lambda fields: ToyConfig(**vars(read_decoder(fields)))))


def write_toy(folder):
    """Saves a float32 checkpoint of three layers, and returns its reference model."""
    model = write_tiny(folder, "llama", num_hidden_layers=3, use_cache=False)
    for layer in model.model.layers[::2]:
        layer.self_attn = PlainMeanPool(model.config.hidden_size)
    save_model(model, folder / "model.safetensors")
    edit_json(folder / "config.json", model_type="toy")
    return model
