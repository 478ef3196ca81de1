"""The forward pass. It only takes views of tensors and calls the backend, so it can be recorded."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ascend_llm.backends.group import ALONE, ProcessGroup
from ascend_llm.backends.interface import Backend, LayerCache, PreparedStep
from ascend_llm.backends.step import Step
from ascend_llm.models.blocks.block import Block, LayerWeights
from ascend_llm.models.pieces import Pieces
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.taps import Observer, Tap, tap_for, untapped


class Hidden(NamedTuple):
    """The residual stream, with the last branch not yet added: the next norm adds it in the same call."""

    residual: Tensor  # [tokens, hidden_size]
    branch: Tensor | None = None

    def moved_to(self, backend: Backend) -> "Hidden":
        """Also makes that backend's device the current one."""

        def move(rows: Tensor) -> Tensor:
            if rows.device == backend.device:
                return rows
            # Through the host, because not every pair of cards can copy directly.
            return rows.cpu().to(backend.activation_dtype).to(backend.device)

        moved = Hidden(move(self.residual), None if self.branch is None else move(self.branch))
        backend.activate()
        return moved


class StateReader(Protocol):
    """What a draft head takes from the decoder in every step."""

    layers: Sequence[int]  # it reads the streams that enter these

    def keep(self, streams: list[Hidden], normed: Tensor, step: Step) -> None:
        """normed: the stream after the final norm."""


class _Module:
    """A part of the model that can be loaded and run by itself, on its own backend."""

    def __init__(self, stored: StoredModel, pieces: Pieces, backend: Backend, group: ProcessGroup) -> None:
        self.config, self.backend, self.group = stored.config, backend, group
        self.weights = stored.load(pieces, backend)
        self.loaded = LayerWeights(backend, self.weights, stored.rank, self.config.norm_epsilon)

    def _add_and_norm(
        self, hidden: Hidden, role: str, tap: Tap, stream_tap: str, norm_tap: str, readers: Sequence[str] = ()
    ) -> tuple[Tensor, Tensor]:
        """Returns the normed stream and the stream. `readers`: the roles that multiply the former."""
        normed, stream = None, hidden.residual
        if hidden.branch is not None:
            add_and_norm = self.backend.add_rms_norm
            if tap is untapped and len(readers) == 1:
                add_and_norm = partial(self.backend.add_rms_norm_for, self.weights[readers[0]])
            normed, stream = add_and_norm(
                stream,
                hidden.branch,
                self.config.residual_scale,
                self.weights[role],
                self.config.norm_epsilon,
                self.weights.get(f"{role}_bias"),
            )
        observed = tap(stream_tap, stream)
        if normed is None or observed is not stream:
            return tap(norm_tap, self.loaded.norm(observed, role)), observed
        return tap(norm_tap, normed), stream


class Layer(_Module):
    def __init__(
        self, stored: StoredModel, index: int, backend: Backend, group: ProcessGroup = ALONE
    ) -> None:
        super().__init__(stored, stored.layout.layer(index), backend, group)
        self.prefix = f"layers.{index}."
        self.blocks = self.config.blocks(index)
        self.cache_spec = self.blocks[0].cache(stored.rank)

    def __call__(
        self, hidden: Hidden, step: PreparedStep, cache: LayerCache, observer: Observer | None = None
    ) -> Hidden:
        tap = tap_for(observer, self.prefix)
        readers = self.blocks[0].input_roles
        x, stream = self._add_and_norm(hidden, "attention_norm", tap, "input", "attn_norm", readers)
        return self.after_norm(x, stream, step, cache, tap)

    def after_norm(
        self, x: Tensor, stream: Tensor, step: PreparedStep, cache: LayerCache, tap: Tap = untapped
    ) -> Hidden:
        mixer, block = self.blocks
        term = mixer.forward(x, self.loaded, step, cache, tap)
        hidden = Hidden(stream, self._sum_over_ranks(mixer, term, tap))
        x, stream = self._add_and_norm(hidden, "ffn_norm", tap, "ffn_input", "ffn_norm", block.input_roles)
        return Hidden(stream, self._sum_over_ranks(block, block.forward(x, self.loaded, tap), tap))

    def _sum_over_ranks(self, block: Block, term: Tensor, tap: Tap) -> Tensor:
        if self.group.size > 1:
            term = self.group.sum(self.backend, tap(f"{block.name}.partial", term))
        return tap(f"{block.name}.out", term)


class EmbeddingAndHead(_Module):
    """What comes before the first layer and after the last."""

    def __init__(self, stored: StoredModel, backend: Backend, group: ProcessGroup = ALONE) -> None:
        super().__init__(stored, stored.layout.ends(), backend, group)

    def embed(self, step: Step, observer: Observer | None = None) -> Hidden:
        rows = self.backend.embed(self.weights["embedding"], step.token_ids, self.config.embedding_scale)
        return Hidden(tap_for(observer)("embed", self._joined(rows, self.config.hidden_size, rows.dtype)))

    def logits(self, hidden: Hidden, step: Step, observer: Observer | None = None) -> Tensor:
        tap = tap_for(observer)
        return self.logits_of_normed(self.final_norm(hidden, tap)[0], step, tap)

    def final_norm(self, hidden: Hidden, tap: Tap = untapped) -> tuple[Tensor, Tensor]:
        """Returns the normed stream and the stream."""
        return self._add_and_norm(hidden, "final_norm", tap, "final_input", "final_norm")

    def logits_of_normed(self, x: Tensor, step: Step, tap: Tap = untapped) -> Tensor:
        head = self.weights["head" if "head" in self.weights else "embedding"]
        logits = self.backend.logits(x, step.logit_rows, head, self.config.logits_divisor)
        exact_in = x.dtype if self.config.logits_divisor == 1 else logits.dtype  # they were only widened
        return tap("logits", self._joined(logits, self.config.vocab_size, exact_in))

    def _joined(self, part: Tensor, columns: int, sent_as: torch.dtype) -> Tensor:
        widths = [Rank(index, self.group.size).width(columns) for index in range(self.group.size)]
        return self.group.join_columns(self.backend, part, widths, sent_as)


def run_layers(
    layers: Sequence[Layer],
    caches: Sequence[LayerCache],
    hidden: Hidden,
    steps: Mapping[Backend, Step],
    observer: Observer | None = None,
    entering: dict[int, Hidden] | None = None,
) -> Hidden:
    """`steps` has the same step for each backend that the layers are on. Each key of `entering` gets the
    stream that enters the layer of that index."""
    backend = selected = None
    for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
        if entering and index in entering:
            entering[index] = hidden
        if layer.backend is not backend:
            backend = layer.backend
            if len(steps) > 1:
                hidden = hidden.moved_to(backend)
            prepared = backend.prepare(steps[backend])
            prepared.selected = None if selected is None else selected.cpu().to(backend.device)
        hidden, selected = layer(hidden, prepared, cache, observer), prepared.selected
    return hidden


class Decoder:
    def __init__(
        self,
        stored: StoredModel,
        backend: Backend,
        on_layer: Callable[[], object] = lambda: None,
        group: ProcessGroup = ALONE,
        layer_backends: Sequence[Backend] = (),
    ) -> None:
        """`backend` has the ends and, unless `layer_backends` says otherwise, the layers."""
        self.config, self.backend, self.group = stored.config, backend, group
        self.layout, self.is_quantized = stored.layout, stored.is_quantized
        self.backends = list(dict.fromkeys([backend, *layer_backends]))
        backend.activate()
        # First, so that its large mapping comes before the layers.
        self.ends = EmbeddingAndHead(stored, backend, group)
        self.layers = []
        for index, own in enumerate(layer_backends or [backend] * self.config.num_layers):
            own.activate()
            self.layers.append(Layer(stored, index, own, group))
            on_layer()

    def forward(
        self,
        steps: Mapping[Backend, Step],
        caches: Sequence[LayerCache],
        observer: Observer | None = None,
        reader: StateReader | None = None,
    ) -> Tensor:
        """Returns float32 logits [len(step.logit_rows), vocab_size]."""
        step, tap = steps[self.backend], tap_for(observer)
        hidden = self.ends.embed(step, observer)
        entering = dict.fromkeys(reader.layers, hidden) if reader else {}
        hidden = run_layers(self.layers, caches, hidden, steps, observer, entering)
        if len(steps) > 1:
            hidden = hidden.moved_to(self.backend)
        normed, _ = self.ends.final_norm(hidden, tap)
        if reader:
            entering[len(self.layers)] = hidden
            reader.keep([entering[index] for index in reader.layers], normed, step)
        return self.ends.logits_of_normed(normed, step, tap)
