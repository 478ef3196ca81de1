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
from ascend_llm.checkpoint.formats.modelslim import Description, Int8Piece, NormPiece
from ascend_llm.checkpoint.random_shards import RandomShards
from ascend_llm.checkpoint.shards import SINGLE_FILE, Piece, Shards, first_present, with_companions
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.errors import CheckpointError
from ascend_llm.models.families import family_of
from ascend_llm.models.layout import Layout
from ascend_llm.models.pieces import Pieces, is_uniform
from ascend_llm.models.rank import Rank
from ascend_llm.models.sizes import WeightBytes, weight_bytes
from ascend_llm.models.weights import load_weights


class StoredModel:
    """Making one reads only config.json and, of a quantised model, its description."""

    def __init__(self, source: ModelSource, rank: Rank = Rank(), *, random_weights: bool = False) -> None:  # noqa: B008
        self.source, self.rank, self.random_weights = source, rank, random_weights
        self.fields = Fields.read(source.folder / "config.json")
        self.description = Description.find(source.folder)
        self.family = family_of(self.fields, from_modelslim=self.description is not None)
        self.config = self.family.read_config(self.fields)
        self._weights_files = self.description.weights_files() if self.description else [SINGLE_FILE]

    def for_rank(self, rank: Rank) -> "StoredModel":
        other = copy.copy(self)
        other.rank = rank
        vars(other).pop("layout", None)
        return other

    @cached_property
    def shards(self) -> Shards:
        if not self.random_weights:
            return Shards(self.source, first_present(self.source, self._weights_files))
        pieces = self._pieces(self._layout(self.description.types if self.description else (), Rank()))
        return RandomShards((piece.name for piece in with_companions(pieces)), self.declared_dtype())

    @cached_property
    def layout(self) -> Layout:
        return self._layout(self.shards.files, self.rank)

    def check(self, layers: Iterable[int] | None = None) -> None:
        """Without `layers`, checks the whole model, and that it has nothing that we would ignore."""
        if layers is not None:
            self.shards.check([piece for index in layers for piece in self.layout.layer(index)])
            return
        self.check_names()
        self.shards.check(self._pieces(self.layout))
        self._refuse_false_tie()
        self._refuse_unequal_norms()

    def check_index(self) -> None:
        """Refuses what it can of a hub model before any shard is downloaded."""
        if self.source.repository and (self.source.folder / f"{self._weights_files[0]}.index.json").exists():
            self.check_names()

    def check_names(self) -> None:
        """Refuses missing and unused tensors. Of a sharded model it needs only the index."""
        names = self.family.names
        pieces = self._pieces(self._layout(self.shards.files, Rank()))
        self.shards.check_listed(pieces)
        expected = {piece.name for piece in with_companions(pieces)} | {f"{names.head}.weight"}
        expected |= {name for piece in pieces for name in piece.spare_names}
        unused = sorted(
            name for name in self.shards.files.keys() - expected if not name.endswith(names.harmless)
        )
        if unused:
            others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"{self.shards.path(unused[0])} holds {unused[0]}{others}, which a "
                f"{self.config.model_type} model with this config.json does not use, so the result would be "
                "wrong. Use the config that belongs to these weights, and merge any adapter first."
            )

    def _refuse_false_tie(self) -> None:
        """Some fine-tunes train the head apart and leave the flag on. Libraries differ on which one wins."""
        embedding, head = (f"{name}.weight" for name in (self.family.names.embedding, self.family.names.head))
        both_stored = {embedding, head} <= self.shards.files.keys()
        is_tied = "head" not in self._layout(self.shards.files, Rank()).ends().matrices
        if is_tied and both_stored and not self.shards.equal(embedding, head):
            raise self.fields.error(
                f"tie_word_embeddings is true, but {head} in {self.shards.path(head)} differs from "
                f"{embedding}. Set it to false to use both."
            )

    def _refuse_unequal_norms(self) -> None:
        for piece in self._pieces(self.layout) if self.description and not self.random_weights else ():
            if isinstance(piece, NormPiece) and piece.serves_both:
                twin = Piece(f"{piece.twin}.weight", piece.shape)
                self.shards.check([twin])
                if not torch.equal(self.shards.read(piece).float(), self.shards.read(twin).float()):
                    raise CheckpointError(
                        f"{twin.name} in {self.shards.path(twin.name)} differs from {piece.name}: this old "
                        "export needs one for float projections and the other for int8 ones beside them, "
                        "which is not supported. Export it again with a current ModelSlim."
                    )

    def dtype(self, layer: int = 0) -> torch.dtype:
        """As stored. The tensors' headers are trusted over config.json, unless they are quantised: an
        export made on a CPU may hold float32 beside its int8."""
        if self.description and self._declared():
            return self.declared_dtype()
        pieces = self.layout.ends() if self.description else self.layout.layer(layer)
        piece = next(iter(pieces.matrices.values())).parts[0]
        self.shards.check([piece])
        return self.shards.dtype(piece.name)

    def declared_dtype(self) -> torch.dtype:
        """What config.json says, for use without the weights."""
        return {"float16": torch.float16, "float32": torch.float32}.get(str(self._declared()), torch.bfloat16)

    def _declared(self) -> object:
        return self.fields.values.get("dtype") or self.fields.values.get("torch_dtype")

    def quantization(self) -> str | None:
        """Its name, if any of the model is quantised."""
        return "W8A8" if self._int8_forms else None

    def parameter_count(self) -> int:
        """Of the whole model, without its weights."""
        return weight_bytes(Layout(self.config, self.family.names, (), Rank()), 1).total

    def own_bytes(
        self, itemsize: int, layers: Iterable[int] | None = None, *, ends: bool = True
    ) -> WeightBytes:
        """This rank's share of those parts, without its weights."""
        return weight_bytes(self._described_layout(), itemsize, layers, ends=ends)

    def _described_layout(self) -> Layout:
        return self._layout(self.description.types if self.description else (), self.rank)

    def _layout(self, stored: Container[str], rank: Rank) -> Layout:
        return Layout(self.config, self.family.names, stored, rank, self.description)

    def operator_shapes(self) -> OperatorShapes:
        """On this rank."""
        return dataclasses.replace(self.config.operator_shapes(self.rank), **self._int8_forms)

    def load(self, pieces: Pieces, backend: Backend) -> dict[str, Any]:
        return load_weights(self.shards, pieces, backend)

    @cached_property
    def _int8_forms(self) -> dict[str, bool]:
        """Of the whole model, so that all ranks check the same operators."""
        if not self.description:
            return {}
        layout = self._layout(self.description.types, Rank())
        kinds = {layout.kind_of_layer(index): index for index in range(self.config.num_layers)}
        parts = [layout.ends(), *map(layout.layer, kinds.values())]
        used = {
            "linear": [
                piece for part in parts for matrix in part.matrices.values() for piece in matrix.parts
            ],
            "experts": [
                stack[0][0] for part in parts for stack in part.experts.values() if is_uniform(stack)
            ],
        }
        return {
            f"{'static' if piece.static else 'dynamic'}_{use}": True
            for use, pieces in used.items()
            for piece in pieces
            if isinstance(piece, Int8Piece)
        }

    def _pieces(self, layout: Layout) -> list[Piece]:
        return [*layout.ends(), *(piece for i in range(self.config.num_layers) for piece in layout.layer(i))]
