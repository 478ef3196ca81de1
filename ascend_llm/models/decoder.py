"""The forward pass. It only takes views of tensors and calls the backend, so it can be recorded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ascend_llm.backends.group import ALONE, ProcessGroup
from ascend_llm.backends.interface import Backend, LayerCache, PreparedStep
from ascend_llm.backends.step import Step
from ascend_llm.models.blocks import Attention, Mlp, Moe, with_norm_bias
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.taps import Observer, Tap, tap_for


class Hidden(NamedTuple):
    """The residual stream, with the last branch not yet added: the next norm adds it in the same call."""

    residual: Tensor  # [tokens, hidden_size]
    branch: Tensor | None = None


def add_and_norm(
    backend: Backend,
    config: ModelConfig,
    hidden: Hidden,
    weights: dict[str, Any],
    role: str,
    tap: Tap,
    names: tuple[str, str],
) -> tuple[Tensor, Tensor]:
    """Returns the normed stream and the stream. `names` are the taps of the stream and of its norm."""
    normed, stream, weight = None, hidden.residual, weights[role]
    if hidden.branch is not None:
        normed, stream = backend.add_rms_norm(
            stream, hidden.branch, config.residual_scale, weight, config.norm_epsilon
        )
    observed = tap(names[0], stream)
    if normed is None or observed is not stream:
        normed = backend.rms_norm(observed, weight, config.norm_epsilon)
    return tap(names[1], with_norm_bias(backend, normed, weights, role)), observed


class Layer:
    """Needs only its own tensors, and has its own backend."""

    def __init__(
        self, stored: StoredModel, index: int, backend: Backend, group: ProcessGroup = ALONE
    ) -> None:
        self.config, self.backend = stored.config, backend
        self.prefix = f"layers.{index}."
        self.weights = stored.load(stored.layout.layer(index), backend)
        self.attention = Attention(self.config, stored.rank, self.weights, backend, group)
        moe = self.config.moe_in(index)
        self.feed_forward = (
            Moe(moe, stored.rank, self.weights, backend, group) if moe else Mlp(self.weights, backend, group)
        )

    def new_cache(self, pages: int) -> LayerCache:
        return self.backend.new_cache(pages, self.attention.kv_heads, self.config.head_size)

    def __call__(
        self, hidden: Hidden, step: PreparedStep, cache: LayerCache, observer: Observer | None = None
    ) -> Hidden:
        backend, config, tap = self.backend, self.config, tap_for(observer, self.prefix)
        x, stream = add_and_norm(
            backend, config, hidden, self.weights, "attention_norm", tap, ("input", "attn_norm")
        )
        hidden = Hidden(stream, self.attention(x, step, cache, tap))
        x, stream = add_and_norm(
            backend, config, hidden, self.weights, "ffn_norm", tap, ("ffn_input", "ffn_norm")
        )
        return Hidden(stream, self.feed_forward(x, tap))


class Ends:
    """What comes before the first layer and after the last."""

    def __init__(self, stored: StoredModel, backend: Backend, group: ProcessGroup = ALONE) -> None:
        self.config, self.backend, self.rank, self.group = stored.config, backend, stored.rank, group
        self.weights = stored.load(stored.layout.ends(), backend)

    def embed(self, step: Step, observer: Observer | None = None) -> Hidden:
        rows = self.backend.embed(self.weights["embedding"], step.token_ids, self.config.embedding_scale)
        return Hidden(tap_for(observer)("embed", self._joined(rows, self.config.hidden_size)))

    def logits(self, hidden: Hidden, step: Step, observer: Observer | None = None) -> Tensor:
        backend, config, weights, tap = self.backend, self.config, self.weights, tap_for(observer)
        x, _ = add_and_norm(
            backend, config, hidden, weights, "final_norm", tap, ("final_input", "final_norm")
        )
        head = weights.get("head", weights["embedding"])
        logits = backend.logits(x, step.logit_rows, head, config.logits_divisor)
        return tap("logits", self._joined(logits, config.vocab_size))

    def _joined(self, part: Tensor, columns: int) -> Tensor:
        return self.group.join_columns(self.backend, part, self.rank.share(columns), columns)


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
        self.layout = stored.layout
        self.backends = list(dict.fromkeys([backend, *layer_backends]))
        self.page_size = max(each.page_size for each in self.backends)
        backend.activate()
        self.ends = Ends(stored, backend, group)  # first, so that its large mapping comes before the layers
        self.layers = []
        for index, own in enumerate(layer_backends or [backend] * self.config.num_layers):
            own.activate()
            self.layers.append(Layer(stored, index, own, group))
            on_layer()

    def kv_bytes_per_token(self, backend: Backend) -> int:
        kv_heads = sum(layer.attention.kv_heads for layer in self.layers if layer.backend is backend)
        return 2 * kv_heads * self.config.head_size * backend.dtype.itemsize

    def new_caches(self, pages: int) -> list[LayerCache]:
        return [layer.new_cache(pages * self.page_size // layer.backend.page_size) for layer in self.layers]

    def forward(self, step: Step, caches: Sequence[LayerCache], observer: Observer | None = None) -> Tensor:
        """Returns float32 logits [len(step.logit_rows), vocab_size]."""
        prepared = self.backend.prepare(step)
        hidden = self.ends.embed(step, observer)
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden = layer(hidden, prepared, cache, observer)
        return self.ends.logits(hidden, step, observer)
