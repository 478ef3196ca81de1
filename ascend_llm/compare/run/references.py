"""What a backend is compared with, and our own float32 reference."""

import logging
import os
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ascend_llm.checkpoint.shards import Piece, Shards
from ascend_llm.compare.run.arithmetic import Quantizer
from ascend_llm.compare.run.runner import PlainRunner
from ascend_llm.compare.run.sharding import Parallelism
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.widening import rounds_activations
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import COUNTS, ROW_INDEX, Architecture, Taps
from ascend_llm.errors import CheckpointError
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.layerwise import Section

logger = logging.getLogger(__name__)


class Reference(ABC):
    """A source of the right values of taps. It need not have them all."""

    description: str
    workload: Workload
    sections: list[Section]  # those to compare
    notes: list[str]
    dtype = torch.float32
    parallelism = Parallelism()
    entry = "input"  # where the tested side takes over this side's stream, if the sections start at a layer
    borrowed: tuple[str, ...] = ()  # stages that it hides, for which our float32 stands in

    @abstractmethod
    def read(self, section: Section) -> Taps:
        """Called once for each section, in order."""

    def read_checksums(self, section: Section) -> Taps:
        """Of its weights, if they may be other than the model's."""
        return {}

    def match_quantizer(self, tested: Quantizer) -> Quantizer:
        """Quantises as the tested side does, if it can still choose. Returns how it quantises."""
        return Quantizer(parallelism=self.parallelism)


class OwnReference(Reference):
    def __init__(self, model: ModelUnderTest, workload: Workload, notes: list[str]) -> None:
        self.workload, self.sections, self.notes = workload, model.sections, notes
        self.description = "our reference backend, float32"
        if rounds_activations(model.stored):
            self.description += " around the same int8 products"
        self._model, self._runner = model, PlainRunner(model.stored, workload)

    def read(self, section: Section) -> Taps:
        if self._model.layer is not None:
            self._runner.hidden = input_of(self._model.layer, self._model.stored, self.workload, self.notes)
        self._runner.load(section)
        taps = self._runner.advance()
        # It takes all phases in one step, so its counts and row index are not those of the workload's steps.
        return {stage: tap for stage, tap in taps.items() if stage not in (COUNTS, ROW_INDEX)}

    def match_quantizer(self, tested: Quantizer) -> Quantizer:
        self._runner.backend.quantizer = tested
        return tested


def input_of(layer: int, stored: StoredModel, workload: Workload, notes: list[str]) -> Hidden:
    """The stream that enters a layer, or noise where the weights before it would have to be fetched."""
    config, table = stored.config, embedding_of(stored)
    pieces = [table, *(piece for index in range(layer) for piece in stored.layout.layer(index))]
    if not is_on_disk(stored.shards, pieces):
        notes.append(
            f"Layer {layer}'s input is seeded noise, because the weights before it are not all here."
        )
        generator = torch.Generator().manual_seed(0)
        return Hidden(torch.randn(len(workload), config.hidden_size, generator=generator))
    # Loading the embedding as a section would also fetch the head's shard.
    x: Tensor = stored.shards.read(table)[workload.tokens].float() * config.embedding_scale
    if layer:
        logger.info("Computing the input of layer %d from the layers before it, in float32.", layer)
    runner = PlainRunner(stored, workload)
    for section in Architecture.of(config).sections[1 : 1 + layer]:
        runner.load(section)
        x = runner.run(Hidden(x))["output"]
    return Hidden(x)


def embedding_of(stored: StoredModel) -> Piece:
    return stored.layout.ends().matrices["embedding"].parts[0]


def is_on_disk(shards: Shards, pieces: list[Piece]) -> bool:
    if not all(piece.name in shards.files and os.path.isfile(shards.path(piece.name)) for piece in pieces):
        return False
    try:
        shards.check(pieces)
    except CheckpointError:  # such as a copy that is still under way
        return False
    return True
