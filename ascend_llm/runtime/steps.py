"""Packs the sequences' new tokens into a Step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ascend_llm.backends.extension import shared_kernels
from ascend_llm.backends.step import StateStep, Step
from ascend_llm.backends.torch_ops.inputs import DeviceInputs, InputSpecs
from ascend_llm.models.rope import Rope
from ascend_llm.runtime.states import Run, RunPacker


@dataclass(slots=True)
class Segment:
    """One sequence's share of a step. Token i goes to place `cached + i` of its pages."""

    tokens: list[int]
    cached: int
    pages: list[int]
    rope: Rope
    logit_count: int  # how many of the last tokens need logits
    # For a tree: each token's depth, and which of the tokens it sees, as bool [tokens, tokens].
    offsets: list[int] | None = None
    mask: NDArray[np.bool_] | None = None
    slots: list[int] | None = None  # in place of those that follow from the pages
    # Only for a model with recurrent states. The tokens after the runs are drafts, each with a log row.
    runs: Sequence[Run] = ()
    log_rows: Sequence[int] = ()

    def positions(self) -> list[int]:
        return [self.cached + offset for offset in self.offsets or range(len(self.tokens))]


def slots_of(pages: list[int], places: Sequence[int], page_size: int) -> list[int]:
    return [pages[place // page_size] * page_size + place % page_size for place in places]


class StepShape(NamedTuple):
    tokens: int
    sequences: int
    logit_rows: int
    pages: int  # the page table's width
    tree_tokens: int
    mask_words: int
    rotary_width: int
    scales_query: bool
    runs: int

    @classmethod
    def of(cls, segments: Sequence[Segment], page_size: int) -> "StepShape":
        trees = [len(segment.tokens) for segment in segments if segment.mask is not None]
        rope = segments[0].rope
        return cls(
            tokens=sum(len(segment.tokens) for segment in segments),
            sequences=len(segments),
            logit_rows=sum(segment.logit_count for segment in segments),
            pages=math.ceil(max(segment.cached + len(segment.tokens) for segment in segments) / page_size),
            tree_tokens=sum(trees),
            mask_words=math.ceil(max(trees, default=0) / 32),
            rotary_width=len(rope.frequencies),
            scales_query=rope.query_scale([0]) is not None,
            runs=sum(len(segment.runs) for segment in segments),
        )


class StepBuffers:
    """Tensors at fixed addresses for steps of one shape, with any `extra` inputs in the same copy."""

    def __init__(
        self, shape: StepShape, page_size: int, device: torch.device, extra: InputSpecs | None = None
    ) -> None:
        self.shape, self.page_size = shape, page_size
        specs = {
            "token_ids": (torch.int32, (shape.tokens,)),
            "positions": (torch.int32, (shape.tokens,)),
            "slots": (torch.int32, (shape.tokens,)),
            "query_lengths": (torch.int32, (shape.sequences,)),
            "kv_lengths": (torch.int32, (shape.sequences,)),
            "logit_rows": (torch.int32, (shape.logit_rows,)),
            "page_table": (torch.int32, (shape.sequences, shape.pages)),
            "tree_mask": (torch.int32, (shape.tree_tokens, shape.mask_words)),
            "rotation": (torch.float32, (2, shape.tokens, shape.rotary_width)),
            "query_scale": (torch.float32, (shape.tokens,)),
        }
        if shape.runs:
            specs["runs"] = torch.int32, (shape.runs, 5)
            specs["parents"] = specs["log_rows"] = torch.int32, (shape.tokens,)
        self.inputs = DeviceInputs({**specs, **(extra or {})}, device)
        self._cos, self._sin = self.inputs.tensors["rotation"]

    def fill(self, segments: Sequence[Segment]) -> Step:
        step = self.write(segments)
        self.inputs.upload()
        return step

    def write(self, segments: Sequence[Segment], wanted_rows: list[int] | None = None) -> Step:
        """The step is valid once the inputs are uploaded. Segments with a tree must come last.

        `wanted_rows` picks other tokens for logits than the segments say.
        """
        host, tensors = self.inputs.host, self.inputs.tensors
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        logit_rows: list[int] = []
        first_tree_token = self.shape.tokens - self.shape.tree_tokens
        host["page_table"][:] = 0
        for row, segment in enumerate(segments):
            own = slice(len(token_ids), len(token_ids) + len(segment.tokens))
            token_ids += segment.tokens
            positions += segment.positions()
            places = range(segment.cached, segment.cached + len(segment.tokens))
            slots += segment.slots or slots_of(segment.pages, places, self.page_size)
            logit_rows += range(own.stop - segment.logit_count, own.stop)
            pages = segment.pages[: self.shape.pages]
            host["page_table"][row, : len(pages)] = pages
            host["rotation"][:, own] = segment.rope.cos_sin(positions[own])
            if (scale := segment.rope.query_scale(positions[own])) is not None:
                host["query_scale"][own] = scale
            assert (segment.mask is not None) == (own.start >= first_tree_token)
            if segment.mask is not None:
                words = host["tree_mask"][own.start - first_tree_token : own.stop - first_tree_token]
                shared_kernels().pack_mask(segment.mask, words)

        query_lengths = tuple(len(segment.tokens) for segment in segments)
        kv_lengths = tuple(segment.cached + len(segment.tokens) for segment in segments)
        host["token_ids"][:], host["positions"][:], host["slots"][:] = token_ids, positions, slots
        host["query_lengths"][:], host["kv_lengths"][:] = query_lengths, kv_lengths
        host["logit_rows"][:] = wanted_rows or logit_rows
        return Step(
            token_ids=tensors["token_ids"],
            positions=tensors["positions"],
            slots=tensors["slots"],
            cos=self._cos,
            sin=self._sin,
            query_scale=tensors["query_scale"] if self.shape.scales_query else None,
            page_table=tensors["page_table"],
            query_lengths=tensors["query_lengths"],
            kv_lengths=tensors["kv_lengths"],
            tree_mask=tensors["tree_mask"] if self.shape.tree_tokens else None,
            logit_rows=tensors["logit_rows"],
            host_query_lengths=query_lengths,
            host_kv_lengths=kv_lengths,
            causal_sequences=sum(segment.mask is None for segment in segments),
            states=self._write_states(segments) if self.shape.runs else None,
        )

    def _write_states(self, segments: Sequence[Segment]) -> StateStep:
        host, tensors, packer = self.inputs.host, self.inputs.tensors, RunPacker()
        for segment in segments:
            packer.add(segment.runs, len(segment.tokens), segment.mask, segment.log_rows)
        host["runs"][:], host["parents"][:], host["log_rows"][:] = (
            packer.runs,
            packer.parents,
            packer.log_rows,
        )
        return StateStep(tensors["runs"], tensors["parents"], tensors["log_rows"], tuple(packer.runs))


def build_step(segments: Sequence[Segment], page_size: int, device: torch.device) -> Step:
    return StepBuffers(StepShape.of(segments, page_size), page_size, device).fill(segments)
