"""What a backend is compared with, and our own float32 reference."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.compare.run.runner import Runner, Stream
from ascend_llm.compare.run.tested import Subject
from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.compare.run.widening import WideningBackend
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import COUNTS, EMBED, ROW_INDEX, Part, Taps
from ascend_llm.errors import CheckpointError
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reference:
    kind: str  # "transformers", "reference", "trace" or "raw"
    description: str
    dtype: torch.dtype
    workload: Workload
    parts: list[Part]
    read: Callable[[Part], Taps]  # called once for each part, in order
    notes: list[str] = field(default_factory=list)
    ranks: int = 1
    splits_experts: bool = False
    backend: WideningBackend | None = None  # if it is our own
    read_columns: Callable[[Part], Taps] | None = None  # if it may have other weights than the model

    @property
    def given(self) -> str | None:
        """The first part's stage that the tested side starts from."""
        if self.parts[0] == EMBED:
            return None
        return "ffn_input" if self.kind == "raw" else "input"

    def follow(self, tested: Quantizer) -> Quantizer:
        """How it quantises from now on: as the tested side does, unless it was recorded."""
        if self.backend is None:
            return Quantizer(ranks=self.ranks, splits_experts=self.splits_experts)
        self.backend.quantizer = tested
        return tested


def own(subject: Subject, workload: Workload, notes: list[str]) -> Reference:
    backend = WideningBackend()
    stream = Stream(Runner(subject.stored, backend, workload))

    def read(part: Part) -> Taps:
        if subject.layer is not None:
            stream.hidden = Hidden(input_of(subject.layer, subject.stored, workload, notes))
        stream.runner.load(part)
        # It takes all phases in one step, so its dispatch is not that of the workload's steps.
        return {stage: tap for stage, tap in stream.advance().items() if stage not in (COUNTS, ROW_INDEX)}

    description = "our reference backend, float32" + " around the same int8 products" * subject.is_quantized
    return Reference(
        "reference", description, torch.float32, workload, subject.parts, read, notes, backend=backend
    )


def input_of(layer: int, stored: StoredModel, workload: Workload, notes: list[str]) -> Tensor:
    """The stream that enters a layer, or noise where the weights before it would have to be fetched."""
    config, shards = stored.config, stored.shards
    table = embedding_of(stored)
    pieces = [table, *(piece for index in range(layer) for piece in stored.layout.layer(index))]
    if not at_hand(shards, pieces):
        notes.append(
            f"Layer {layer}'s input is seeded noise, because the weights before it are not all here."
        )
        return torch.randn(len(workload), config.hidden_size, generator=torch.Generator().manual_seed(0))
    x = shards.read(table)[workload.tokens].float() * config.embedding_scale
    if layer:
        logger.info("Computing the input of layer %d from the layers before it, in float32.", layer)
    runner = Runner.widening(stored, workload)
    for index in range(layer):
        runner.load(Part.of_layer(index))
        x = runner.run(Hidden(x))["output"]
    return x


def embedding_of(stored: StoredModel) -> Piece:
    return stored.layout.ends().matrices["embedding"].parts[0]


def at_hand(shards: Shards, pieces: list[Piece]) -> bool:
    if not all(piece.name in shards.files and os.path.isfile(shards.path(piece.name)) for piece in pieces):
        return False
    try:
        shards.check(pieces)
    except CheckpointError:  # such as a copy that is still under way
        return False
    return True
