"""A model on disk: checked first, then loaded one tensor at a time."""

import dataclasses
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from ascend_llm.backends.interface import Backend
from ascend_llm.backends.shapes import OperatorShapes
from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.random_shards import RandomShards
from ascend_llm.checkpoint.shards import INDEX_FILE, Piece, Shards
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.errors import CheckpointError
from ascend_llm.models.families import family_of
from ascend_llm.models.layout import Layout, Pieces, Rank


class StoredModel:
    """Making one reads only config.json."""

    def __init__(self, source: ModelSource, rank: Rank = Rank(), *, random_weights: bool = False) -> None:  # noqa: B008
        self.source, self.rank, self.random_weights = source, rank, random_weights
        self.fields = Fields.read(source.folder / "config.json")
        self.family = family_of(self.fields)
        self.config = self.family.read_config(self.fields)

    @cached_property
    def shards(self) -> Shards:
        if not self.random_weights:
            return Shards(self.source)
        layout = Layout(self.config, self.family.names, (), Rank())
        return RandomShards((piece.name for piece in self._pieces(layout)), self.declared_dtype())

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.config, self.family.names, self.shards.files, self.rank)

    def check(self, layers: Iterable[int] | None = None) -> None:
        """Without `layers`, checks the whole model, and that it has nothing that we would ignore."""
        if layers is not None:
            self.shards.check([piece for index in layers for piece in self.layout.layer(index)])
            return
        self.check_names()
        self.shards.check(self._pieces(self.layout))
        self._refuse_false_tie()

    def check_index(self) -> None:
        """Refuses what it can of a hub model before any shard is downloaded."""
        if self.source.repository and (self.source.folder / INDEX_FILE).exists():
            self.check_names()

    def check_names(self) -> None:
        """Refuses missing and unused tensors. Of a sharded model it needs only the index."""
        names = self.family.names
        pieces = self._pieces(Layout(self.config, names, self.shards.files, Rank()))
        self.shards.check_listed(pieces)
        expected = {piece.name for piece in pieces} | {f"{names.head}.weight"}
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
        if self.config.tied_embeddings and both_stored and not self.shards.equal(embedding, head):
            raise self.fields.error(
                f"tie_word_embeddings is true, but {head} in {self.shards.path(head)} differs from "
                f"{embedding}. Set it to false to use both."
            )

    def dtype(self, layer: int = 0) -> torch.dtype:
        """As stored. The tensors' headers are trusted over config.json."""
        piece = self.layout.layer(layer).matrices["qkv"].parts[0]
        self.shards.check([piece])
        return self.shards.dtype(piece.name)

    def declared_dtype(self) -> torch.dtype:
        """What config.json says, for use without the weights."""
        declared = self.fields.values.get("dtype") or self.fields.values.get("torch_dtype")
        return {"float16": torch.float16, "float32": torch.float32}.get(str(declared), torch.bfloat16)

    def parameter_count(self) -> int:
        """Of the whole model, from config.json alone."""
        return self._count(Rank(), range(self.config.num_layers), ends=True)

    def own_parameters(self, layers: Iterable[int], *, ends: bool) -> int:
        """This rank's share of those parts, from config.json alone."""
        return self._count(self.rank, layers, ends=ends)

    def _count(self, rank: Rank, layers: Iterable[int], *, ends: bool) -> int:
        def size(pieces: Pieces) -> int:
            return sum(math.prod(piece.sliced_shape) for piece in pieces)

        layout, layers = Layout(self.config, self.family.names, (), rank), list(layers)
        kinds = [
            self.config.moe_in(index) is None for index in layers
        ]  # layers of one kind are equally large
        sizes = {
            kind: size(layout.layer(index)) for kind, index in dict(zip(kinds, layers, strict=True)).items()
        }
        return sum(sizes[kind] for kind in kinds) + ends * size(layout.ends())

    def operator_shapes(self) -> OperatorShapes:
        """On this rank."""
        rank, moe, whole = self.rank, self.config.moe, self.config.operator_shapes()
        own = (rank.experts(moe) if moe else None) or range(0)
        return dataclasses.replace(
            whole,
            heads=len(rank.heads(whole.heads)),
            kv_heads=len(rank.heads(whole.kv_heads)),
            mlp_size=len(range(whole.mlp_size)[rank.share(whole.mlp_size)]),
            expert_size=len(range(whole.expert_size)[rank.expert_width(moe)]) if moe else 0,
            first_expert=own.start,
            own_experts=len(own),
        )

    def load(self, pieces: Pieces, backend: Backend) -> dict[str, Any]:
        read = self.shards.read
        weights: dict[str, Any] = {
            role: backend.load_vector(read(piece)) for role, piece in pieces.vectors.items()
        }
        for role, matrix in pieces.matrices.items():
            bias = torch.cat([read(piece) for piece in matrix.biases]) if matrix.biases else None
            weights[role] = backend.load_matrix([read(piece) for piece in matrix.parts], bias)
        for role, stack in pieces.experts.items():
            weights[role] = backend.load_experts(
                len(stack), ([read(piece) for piece in parts] for parts in stack)
            )
        self.shards.unmap()
        return weights

    def _pieces(self, layout: Layout) -> list[Piece]:
        return [*layout.ends(), *(piece for i in range(self.config.num_layers) for piece in layout.layer(i))]
