"""A model on disk: checked first, then loaded one tensor at a time."""

import copy
import dataclasses
from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

import torch

from ascend_llm.backends.interface import Backend
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats import read_quant_config
from ascend_llm.checkpoint.formats.base import UNQUANTIZED, QuantizedPiece, WeightFormat
from ascend_llm.checkpoint.formats.planned import Planned
from ascend_llm.checkpoint.random_shards import RandomShards
from ascend_llm.checkpoint.shards import Piece, Shards, first_present, stored_tensors
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.errors import CheckpointError
from ascend_llm.models.families import family_of
from ascend_llm.models.families.family import Family
from ascend_llm.models.layout import Layout
from ascend_llm.models.pieces import Pieces, has_one_format
from ascend_llm.models.rank import Rank
from ascend_llm.models.sizes import WeightBytes, weight_bytes
from ascend_llm.models.weights import load_weights

WHOLE = Rank()


def _overridden(config: Fields, overrides: dict[str, Any]) -> Fields:
    """A wrapper's text model gets them too, since its own settings would win over the wrapper's."""
    if not overrides:
        return config
    values = config.values | overrides
    if config.has("text_config"):
        shared = {key: value for key, value in overrides.items() if key != "text_config"}
        own = Fields(overrides, "hf_overrides").section("text_config").values
        values["text_config"] = config.section("text_config").values | shared | own
    return Fields(values, f"{config.origin} with hf_overrides")


class StoredModel:
    """Making one reads only config.json and, of a quantised model, its description."""

    def __init__(
        self,
        source: ModelSource,
        rank: Rank = WHOLE,
        *,
        random_weights: bool = False,
        overrides: dict[str, Any] | None = None,
        planned_scheme: str | None = None,
    ) -> None:
        """`overrides` replace settings of config.json, and `planned_scheme` any quantisation that it has."""
        self.source, self.rank, self.random_weights = source, rank, random_weights
        self.overrides, self.planned_scheme = overrides or {}, planned_scheme
        self.fields = _overridden(Fields.read(source.folder / "config.json"), self.overrides)
        self.family = self._family()
        self.text_fields = self.family.text_fields(self.fields)
        self.config = self.family.read_config(self.text_fields)
        planned = planned_scheme and Planned(planned_scheme, self.config.moe is not None)
        self.quant_config = planned or read_quant_config(self.fields, source.folder)
        self.is_quantized = self.quant_config is not UNQUANTIZED
        self._weights_files = self.quant_config.weights_files()

    def _family(self) -> Family:
        return family_of(self.fields)

    def for_rank(self, rank: Rank) -> "StoredModel":
        other = copy.copy(self)
        other.rank = rank
        vars(other).pop("layout", None)
        return other

    @cached_property
    def shards(self) -> Shards:
        if not self.random_weights:
            return Shards(self.source, first_present(self.source, self._weights_files))
        pieces = self._pieces(self._listed_layout(Rank()))
        return RandomShards((piece.name for piece in stored_tensors(pieces)), self.declared_dtype())

    @cached_property
    def layout(self) -> Layout:
        return self._layout(self.shards.files, self.rank)

    def check(self, layers: Iterable[int] | None = None) -> None:
        """Without `layers`, checks the whole model, and that it has nothing that we would ignore."""
        if layers is not None:
            self.shards.check([piece for index in layers for piece in self.layout.layer(index)])
            return
        self.check_names()
        pieces = self._pieces(self.layout)
        self.shards.check(pieces)
        self._refuse_false_tie()
        if not self.random_weights:
            self.quant_config.check(self.shards, pieces)

    def check_index(self) -> None:
        """Refuses what it can of a hub model before any shard is downloaded."""
        if self.source.repository and (self.source.folder / f"{self._weights_files[0]}.index.json").exists():
            self.check_names()

    def check_names(self) -> None:
        """Refuses missing and unused tensors. Of a sharded model it needs only the index."""
        layout = self._layout(self.shards.files, Rank())
        names, pieces = layout.names, self._pieces(layout)
        self.shards.check_listed(pieces)
        expected = {piece.name for piece in stored_tensors(pieces)} | {f"{names.head}.weight"}
        expected |= {name for piece in pieces for name in piece.spare_names}
        others = self.shards.files.keys() - expected - set(self.left_out())
        unused = sorted(name for name in others if not name.endswith(names.harmless))
        if unused:
            more = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"{self.shards.path(unused[0])} holds {unused[0]}{more}, which a "
                f"{self.config.model_type} model with this config.json does not use, so the result would be "
                "wrong. Use the config that belongs to these weights, and merge any adapter first."
            )

    def left_out(self) -> list[str]:
        """The stored tensors of parts that are not the decoder's."""
        names, config = self.family.names, self.config
        mtp = (names.layer.format(config.num_layers + index) for index in range(config.mtp_layers))
        starts = (*names.left_out, *mtp)
        return [name for name in self.shards.files if name.startswith(starts)]

    def _refuse_false_tie(self) -> None:
        """Some fine-tunes train the head apart and leave the flag on. Libraries differ on which one wins."""
        embedding, head = (f"{name}.weight" for name in (self.layout.names.embedding, self.layout.names.head))
        both_stored = {embedding, head} <= self.shards.files.keys()
        is_tied = "head" not in self._layout(self.shards.files, Rank()).ends().matrices
        if is_tied and both_stored and not self.shards.equal(embedding, head):
            raise self.fields.error(
                f"tie_word_embeddings is true, but {head} in {self.shards.path(head)} differs from "
                f"{embedding}. Set it to false to use both."
            )

    def dtype(self, layer: int = 0) -> torch.dtype:
        """As stored. The tensors' headers are trusted over config.json, unless they are quantised: an
        export made on a CPU may hold float32 beside its integers."""
        if self.is_quantized and self._declared():
            return self.declared_dtype()
        pieces = self.layout.ends() if self.is_quantized else self.layout.layer(layer)
        piece = next(iter(pieces.matrices.values())).parts[0]
        self.shards.check([piece])
        return self.shards.dtype(piece.name)

    def declared_dtype(self) -> torch.dtype:
        """What config.json says, for use without the weights."""
        return {"float16": torch.float16, "float32": torch.float32}.get(str(self._declared()), torch.bfloat16)

    def _declared(self) -> object:
        return self.text_fields.values.get("dtype") or self.text_fields.values.get("torch_dtype")

    def quantization(self) -> str | None:
        """Its name, if any of the model is quantised."""
        linear, experts = self._formats
        return "+".join(sorted({each.scheme for each in (*linear, *experts)})) or None

    def parameter_count(self) -> int:
        """Of the whole model, without its weights."""
        return weight_bytes(Layout(self.config, self.family.names, (), Rank()), 1).total

    def own_bytes(
        self,
        itemsize: int,
        layers: Iterable[int] | None = None,
        *,
        ends: bool = True,
        formats: Container[str] | None = None,
    ) -> WeightBytes:
        """This rank's share of those parts, without its weights. See `weight_bytes`."""
        return weight_bytes(self._listed_layout(self.rank), itemsize, layers, ends=ends, formats=formats)

    def _listed_layout(self, rank: Rank) -> Layout:
        """As far as it is known without the weights' files."""
        return self._layout(self.quant_config.listed_tensors(), rank)

    def _layout(self, stored: Container[str], rank: Rank) -> Layout:
        return Layout(self.config, self.family.names_in(stored), stored, rank, self.quant_config)

    def operator_shapes(self) -> OperatorShapes:
        """On this rank. The formats are the whole model's, so that all ranks check the same operators."""
        linear, experts = (tuple(sorted({each.name for each in formats})) for formats in self._formats)
        shapes = self.config.operator_shapes(self.rank)
        sizes = {size for formats in self._formats for each in formats for size in each.group_sizes}
        return dataclasses.replace(
            shapes, linear_formats=linear, expert_formats=experts, group_sizes=tuple(sorted(sizes))
        )

    def load(self, pieces: Pieces, backend: Backend) -> dict[str, Any]:
        return load_weights(self.shards, pieces, backend)

    @cached_property
    def _formats(self) -> tuple[list[WeightFormat], list[WeightFormat]]:
        """The quantised formats of the dense matrices, and of the experts."""
        if not self.is_quantized:
            return [], []
        layout = self._listed_layout(Rank())
        one_of_each = {layout.kind_of_layer(index): index for index in range(self.config.num_layers)}
        dense, experts = list[Piece](), list[Piece]()
        for pieces in (layout.ends(), *map(layout.layer, one_of_each.values())):
            dense += (part for matrix in pieces.matrices.values() for part in matrix.parts)
            experts += (stack[0][0] for stack in pieces.experts.values() if has_one_format(stack))
        return (
            [piece.format for piece in dense if isinstance(piece, QuantizedPiece)],
            [piece.format for piece in experts if isinstance(piece, QuantizedPiece)],
        )

    def _pieces(self, layout: Layout) -> list[Piece]:
        return [*layout.ends(), *(piece for i in range(self.config.num_layers) for piece in layout.layer(i))]
