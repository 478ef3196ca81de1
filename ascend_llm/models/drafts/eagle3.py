"""EAGLE-3 heads, in the flat layout of the authors and SpecForge, and in that of speculators."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ascend_llm.backends.group import ProcessGroup
from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.backends.step import Step
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.decoder import Decoder, Hidden
from ascend_llm.models.drafts.drafter import Head, StoredHead
from ascend_llm.models.families.family import Family
from ascend_llm.models.families.llama import LLAMA
from ascend_llm.models.layout import Layout
from ascend_llm.models.names import TensorNames
from ascend_llm.models.pieces import Pieces, Rows
from ascend_llm.models.rank import Rank
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.weights import side_by_side

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
NAMES = TensorNames(
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    harmless=("rotary_emb.inv_freq", "d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight"),
)


def is_eagle3(fields: Fields) -> bool:
    names = [*fields.texts("architectures"), fields.text("speculators_model_type", default="")]
    return fields.has("draft_vocab_size") or any("eagle3" in name.lower() for name in names)


@dataclass(frozen=True)
class Wiring:
    target: ModelConfig
    target_layers: tuple[int, ...]
    norm_before_fc: bool  # one norm of the joined streams
    fc_norm: bool  # a norm of each
    norm_before_residual: bool
    norm_output: bool  # whether the features that it feeds back are normed

    @classmethod
    def read(cls, fields: Fields, target: ModelConfig) -> "Wiring":
        depth, ids = target.num_layers, fields.integers(LAYER_IDS)
        if not ids and (ids := fields.section("eagle_config").integers(LAYER_IDS)) and ids[0] == 1:
            ids = [index + 1 for index in ids]  # SpecForge names the layers that the streams leave
        ids = ids or [2, depth // 2, depth - 3]
        if not all(0 <= index <= depth for index in ids):
            raise fields.error(
                f"the head reads layers {ids}, but the target has {depth}. Use a head made for it."
            )
        flags = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
        return cls(target, tuple(ids), *map(fields.flag, flags))


class Eagle3Head(Head):
    method = "eagle3"

    def __init__(
        self, stored: "StoredEagle3", backend: Backend, group: ProcessGroup, target: Decoder
    ) -> None:
        super().__init__(stored, backend, group, target)
        self._wiring, self.target_layers = stored.wiring, stored.wiring.target_layers
        self._target_ids = stored.target_ids().to(backend.device)

    def features(self, streams: list[Hidden], normed: Tensor) -> Tensor:
        backend, own, wiring = self.backend, self.ends.loaded, self._wiring
        parts = [
            residual
            if branch is None
            else backend.run_torch(
                partial(_add, residual, branch, wiring.target.residual_scale), residual, residual.shape[1]
            )
            for residual, branch in streams
        ]
        if wiring.fc_norm:
            parts = [own.norm(part, f"stream_norm.{index}") for index, part in enumerate(parts)]
        joined = side_by_side(backend, parts)
        if wiring.norm_before_fc:
            joined = own.norm(joined, "streams_norm")
        return backend.linear(joined, own.weights["projection"])

    def forward(
        self, step: Step, caches: Sequence[LayerCache], features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert features is not None
        layer, wiring = self.layers[0], self._wiring
        embedded = layer.loaded.norm(self._embedder.embed(step).residual, "attention_norm")
        state = layer.loaded.norm(features, "state_norm")
        residual = state if wiring.norm_before_residual else features
        both = side_by_side(self.backend, [embedded, state])
        normed, stream = self.ends.final_norm(
            layer.after_norm(both, residual, self.backend.prepare(step), caches[0])
        )
        return self.ends.logits_of_normed(normed, step), normed if wiring.norm_output else stream

    def target_ids(self, ids: Tensor) -> Tensor:
        return self._target_ids.index_select(0, ids.flatten()).view_as(ids)


def _add(residual: Tensor, branch: Tensor, scale: float, out: Tensor) -> None:
    torch.add(residual, branch, alpha=scale, out=out)


class _Eagle3Layout(Layout):
    wiring: Wiring

    def ends(self) -> Pieces:
        slicer, wiring, size = self._slicer, self.wiring, self.config.hidden_size
        streams, width = len(wiring.target_layers), wiring.target.hidden_size
        pieces = slicer.norm("final_norm", self.names.final_norm, size)
        pieces.matrices["projection"] = replace(slicer, hidden_size=streams * width).column_parallel(
            Rows("fc", size)
        )
        if wiring.norm_before_fc:
            pieces |= slicer.norm("streams_norm", "input_norm", streams * width)
        for index in range(streams if wiring.fc_norm else 0):
            pieces |= slicer.norm(f"stream_norm.{index}", f"fc_norm.{index}", width)
        # Without an embedding of its own, it takes the target's.
        if size != width or slicer.has(f"{self.names.embedding}.weight"):
            pieces.matrices["embedding"] = self._embedding(
                slicer, self.names.embedding, wiring.target.vocab_size
            )
        pieces.matrices["head"] = self._head(slicer, self.names.head)
        return pieces

    def layer(self, index: int) -> Pieces:
        """Attention reads the embedding and the features side by side."""
        slicer, size = replace(self._slicer, prefix=self.names.layer.format(index)), self.config.hidden_size
        pieces = super().layer(index) | slicer.norm("state_norm", "hidden_norm", size)
        wide = self.config.blocks(index)[0].weights(replace(slicer, hidden_size=2 * size))
        pieces.matrices["qkv"] = wide.matrices["qkv"]
        return pieces


class StoredEagle3(StoredHead):
    """Its config's `vocab_size` is that of its own output layer."""

    def __init__(self, source: ModelSource, target: StoredModel) -> None:
        self._target = target.config
        super().__init__(source, random_weights=target.random_weights)
        self.wiring = Wiring.read(self.fields, target.config)
        if target.quant_config.is_rotated:
            raise self.fields.error(
                "an EAGLE-3 head cannot read a target whose stream was rotated by QuaRot. Use the method mtp "
                "or draft_model, or an export without the rotation."
            )

    def target_ids(self) -> Tensor:
        """For each column of the head's logits."""
        ids, tokens = torch.arange(self.config.vocab_size), self._target.vocab_size
        if "d2t" in self.shards.files or (len(ids) < tokens and not self.random_weights):
            offsets = Piece("d2t", (len(ids),), stored_as=("I64", "I32"))
            self.shards.check([offsets])
            ids = ids + self.shards.read(offsets)
        if not 0 <= ids.min() <= ids.max() < tokens:
            raise self.fields.error(f"the head names tokens that the target, which has {tokens}, lacks.")
        return ids

    def check_names(self) -> None:
        super().check_names()
        self.target_ids()

    def load_head(self, backend: Backend, group: ProcessGroup, target: Decoder) -> Head:
        return Eagle3Head(self, backend, group, target)

    def _listed_layout(self, rank: Rank) -> Layout:
        """speculators saves a copy of the embedding."""
        return self._layout([f"{NAMES.embedding}.weight"] * self.fields.has("speculators_model_type"), rank)

    def _family(self) -> Family:
        kind = self.fields.text("speculators_model_type", default="eagle3")
        if kind != "eagle3" or not is_eagle3(self.fields):
            raise self.fields.error(
                "this is not an EAGLE-3 head. For a whole model, use the method draft_model."
            )
        return Family(self._read_config, NAMES)

    def _read_config(self, outer: Fields) -> ModelConfig:
        fields = outer.section("transformer_layer_config") if outer.has("transformer_layer_config") else outer
        config, target = LLAMA.read_config(fields), self._target
        if config.model_type not in ("llama", "qwen3") or config.num_layers > 1:
            raise outer.error("only EAGLE-3 heads of one Llama or Qwen3 layer are supported.")
        if "sliding_attention" in fields.texts("layer_types"):
            raise outer.error("EAGLE-3 heads with a sliding window are not supported.")
        made_for = outer.integer("target_hidden_size", default=config.hidden_size), config.vocab_size
        if made_for != (target.hidden_size, target.vocab_size):
            raise outer.error(
                f"the head is for a hidden size of {made_for[0]} and {made_for[1]} tokens, but the target "
                f"has {target.hidden_size} and {target.vocab_size}. Use the head that was trained for it."
            )
        tokens = outer.integer("draft_vocab_size", default=config.vocab_size)
        return replace(config, vocab_size=tokens, qk_norm=config.model_type == "qwen3")

    def _layout(self, stored: Container[str], rank: Rank) -> Layout:
        names = replace(NAMES, layer="midlayer.") if "midlayer.hidden_norm.weight" in stored else NAMES
        layout = _Eagle3Layout(self.config, names, stored, rank, self.quant_config)
        layout.wiring = self.wiring
        return layout
