"""Runs a model with one layer in memory at a time, as `compare` and `quantize` do."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rich.progress import MofNCompleteColumn
from torch import Tensor

from ascend_llm.backends.group import ALONE, ProcessGroup
from ascend_llm.backends.interface import Backend, PreparedStep
from ascend_llm.backends.step import Step
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import EmbeddingAndHead, Hidden, Layer
from ascend_llm.models.pieces import Pieces
from ascend_llm.models.rope import Rope
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.taps import Observer, Product, Split, TapSpec
from ascend_llm.runtime.cache import Cache
from ascend_llm.runtime.states import unkept_runs
from ascend_llm.runtime.steps import Segment, build_step
from ascend_llm.util.progress import progress_bar

logger = logging.getLogger(__name__)

LOGGED_LINES = 4
T = TypeVar("T")


@dataclass(frozen=True)
class Section:
    """What is loaded at one time: the embedding, one layer, or the final norm with the head."""

    name: str
    layer: int | None = None
    taps: Mapping[str, TapSpec] = field(default_factory=dict, compare=False)  # in the order of computation

    @property
    def prefix(self) -> str:
        """What comes before a stage's name in the name of its tap."""
        return "" if self.layer is None else f"{self.name}."

    @property
    def products(self) -> dict[str, Product]:
        return {stage: spec.product for stage, spec in self.taps.items() if spec.product}

    def is_summed(self, stage: str) -> bool:
        """Whether each rank computes one term of it."""
        return self.taps[stage].split in (Split.TERMS, Split.SUMMED)

    def pieces(self, stored: StoredModel) -> Pieces:
        return stored.layout.ends() if self.layer is None else stored.layout.layer(self.layer)


EMBED, HEAD = Section("embed"), Section("head")


def sections_of(config: ModelConfig) -> list[Section]:
    embed = Section(EMBED.name, taps={"embed": TapSpec((config.hidden_size,))})
    layers = [
        Section(f"layers.{index}", index, config.layer_taps(index)) for index in range(config.num_layers)
    ]
    return [embed, *layers, Section(HEAD.name, taps=config.head_taps())]


def with_progress(verb: str, layers: Sequence[T], *, logged: bool = False) -> Iterator[T]:
    """Shows a bar on a terminal. Elsewhere, with `logged`, a few lines of the log take its place."""
    with progress_bar(MofNCompleteColumn()) as bar:
        task = bar.add_task(verb, total=len(layers))
        for index, layer in enumerate(layers):
            if logged and bar.disable and index % math.ceil(len(layers) / LOGGED_LINES) == 0:
                logger.info("%s layer %d of %d.", verb, index + 1, len(layers))
            yield layer
            bar.advance(task)


class LayerwiseModel:
    """Holds the weights of one section. The caller takes all its steps through that before the next."""

    def __init__(self, stored: StoredModel, backend: Backend, group: ProcessGroup = ALONE) -> None:
        self.stored, self.backend, self._group = stored, backend, group
        self.section = EMBED
        self.module: Layer | EmbeddingAndHead | None = None

    def load(self, section: Section) -> None:
        self.section, self.module = section, None  # frees the last section before the next is read
        if section.layer is None:
            self.module = EmbeddingAndHead(self.stored, self.backend, self._group)
        else:
            self.module = Layer(self.stored, section.layer, self.backend, self._group)

    def unload(self) -> None:
        self.module = None

    def each_layer(
        self, verb: str, batches: Sequence["Prefill"], *, logged: bool = True
    ) -> Iterator[Section]:
        """Embeds the batches, and then loads each layer in turn for the caller to advance them through."""
        embed, *layers, _ = sections_of(self.stored.config)
        self.load(embed)
        for batch in batches:
            batch.advance(self)
        for section in with_progress(verb, layers, logged=logged):
            self.load(section)
            yield section

    @property
    def layer(self) -> Layer:
        assert isinstance(self.module, Layer)
        return self.module

    def new_cache(self, pages: int, states: int = 0, log_rows: int = 0) -> Cache | None:
        """With cleared pages, for the loaded layer. The embedding and the head need none."""
        if self.section.layer is None:
            return None
        cache = Cache([self.layer], pages, states, log_rows)
        cache.clear(range(pages))
        return cache

    def run(
        self,
        hidden: Hidden | None,
        step: Step,
        prepared: PreparedStep,
        cache: Cache | None,
        observer: Observer | None,
    ) -> Hidden:
        """Returns the stream after the loaded section. The head leaves it alone, and taps its logits."""
        if isinstance(self.module, Layer):
            assert hidden is not None and cache is not None
            return self.module(hidden, prepared, cache.tensors[0], observer)
        assert self.module is not None
        if hidden is None:
            return self.module.embed(step, observer)
        self.module.logits(hidden, step, observer)
        return hidden


class Prefill:
    """One step with whole sequences, and its residual stream so far."""

    def __init__(
        self, model: LayerwiseModel, sequences: list[list[int]], *, scored: bool, ropes: Sequence[Rope] = ()
    ) -> None:
        """scored: whether every token gets logits, or only each sequence's last."""
        backend, config, segments, self.pages = model.backend, model.stored.config, [], 0
        for row, tokens in enumerate(sequences):
            length, first = len(tokens), self.pages
            self.pages += math.ceil(length / backend.page_size)
            rope, runs = ropes[row] if ropes else config.rope_for(length), unkept_runs(config, length)
            pages = list(range(first, self.pages))
            segments.append(Segment(tokens, 0, pages, rope, length if scored else 1, runs=runs))
        self.step = build_step(segments, backend.page_size, backend.device)
        self.prepared = backend.prepare(self.step)
        self.hidden: Hidden | None = None

    def advance(self, model: LayerwiseModel, stages: Collection[str] = ()) -> dict[str, Tensor]:
        """Runs the loaded section, and returns copies of those of its taps."""
        taps = {}

        def keep(name: str, tensor: Tensor) -> None:
            if (stage := name.removeprefix(model.section.prefix)) in stages:
                taps[stage] = tensor.clone()

        cache = model.new_cache(self.pages)
        self.hidden = model.run(self.hidden, self.step, self.prepared, cache, keep if stages else None)
        return taps
