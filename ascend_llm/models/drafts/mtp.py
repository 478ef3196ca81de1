"""The multi-token prediction head that Qwen3.5, Qwen3-Next, GLM and DeepSeek checkpoints carry."""

from collections.abc import Container, Sequence
from dataclasses import replace

from torch import Tensor

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.backends.step import Step
from ascend_llm.errors import CheckpointError
from ascend_llm.models.decoder import Decoder, Hidden
from ascend_llm.models.drafts.drafter import Head, StoredHead
from ascend_llm.models.layout import Layout
from ascend_llm.models.pieces import Pieces, Rows
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.weights import side_by_side

ROTATION = "rot"  # ModelSlim's, from a rotated model's stream to what the head was trained on


class MtpHead(Head):
    method = "mtp"

    def features(self, streams: list[Hidden], normed: Tensor) -> Tensor:
        return normed

    def forward(
        self, step: Step, caches: Sequence[LayerCache], features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert features is not None
        backend, own = self.backend, self.ends.loaded
        if "rotation" in own.weights:
            features = backend.linear(features, own.weights["rotation"])
        embedded = own.norm(self._embedder.embed(step).residual, "embedding_norm")
        both = side_by_side(backend, [embedded, own.norm(features, "state_norm")])
        hidden = Hidden(backend.linear(both, own.weights["projection"]))
        normed, _ = self.ends.final_norm(self.layers[0](hidden, backend.prepare(step), caches[0]))
        return self._scorer.logits_of_normed(normed, step), normed


class _MtpLayout(Layout):
    def ends(self) -> Pieces:
        names, size = self.names.mtp, self.config.hidden_size
        assert names is not None
        slicer = replace(self._slicer, prefix=names.prefix)
        projection = replace(slicer, hidden_size=2 * size).column_parallel(Rows(names.projection, size))
        pieces = Pieces(matrices={"projection": projection})
        for role in ("embedding_norm", "state_norm", "final_norm"):
            pieces |= slicer.norm(role, getattr(names, role), size)
        if self._slicer.has(f"{ROTATION}.weight"):
            pieces.matrices["rotation"] = self._slicer.column_parallel(Rows(ROTATION, size))
        # The head's copies of these repeat the target's, unless an exporter has rotated one of the two.
        if slicer.quant_config.listed_tensors() and slicer.has(f"{self.names.head}.weight"):
            pieces.matrices["head"] = self._head(slicer, self.names.head)
        if slicer.quant_config.listed_tensors() and slicer.has(f"{self.names.embedding}.weight"):
            pieces.matrices["embedding"] = self._embedding(
                slicer, self.names.embedding, self.config.vocab_size
            )
        return pieces


class StoredMtp(StoredHead):
    """Of several stored heads, only the first is used, again and again."""

    def __init__(self, target: StoredModel) -> None:
        super().__init__(
            target.source,
            target.rank,
            random_weights=target.random_weights,
            overrides=target.overrides,
            planned_scheme=target.planned_scheme,
        )
        config, names, depth = target.config, target.family.names, target.config.num_layers
        if names.mtp is None:
            raise CheckpointError(
                f"A {config.model_type} model has no MTP head. Use the method eagle3 or draft_model."
            )
        mtp = replace(names.mtp, prefix=names.mtp.prefix.format(depth))
        self._marker = f"{mtp.prefix}{mtp.projection}.weight"
        self._names = replace(
            names, layer=mtp.layer.format(depth), mtp=mtp, embedding="embed_tokens", head="shared_head.head"
        )
        self.config = replace(
            config,
            num_layers=1,
            moe_layers=frozenset([0] if config.moe else []),
            delta=None,
            delta_layers=frozenset(),
            shared_index_layers=frozenset(),
        )

    def is_present(self) -> bool:
        return self._marker in self.shards.files

    def check_names(self) -> None:
        if not self.is_present():
            raise CheckpointError(
                f"{self.source.hub_name or self.source.folder} has no MTP head: it lacks {self._marker}. "
                "Fine-tunes often drop it. Leave out speculative_config, or use another method."
            )
        self.shards.check_listed(self._pieces(self.layout))

    def load_head(self, backend: Backend, group: ProcessGroup, target: Decoder) -> Head:
        return MtpHead(self, backend, group, target)

    def _layout(self, stored: Container[str], rank: Rank) -> Layout:
        return _MtpLayout(self.config, self._names, stored, rank, self.quant_config)
