"""Runs a model whose layers lie on several devices, one after another, in one process."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from torch import Tensor

from ascend_llm.backends.interface import Backend, LayerCache
from ascend_llm.errors import InvalidInputError, check_integer, quote
from ascend_llm.models.decoder import Hidden
from ascend_llm.runtime.runners import EagerRunner
from ascend_llm.runtime.steps import Segment, build_step


def assign_layers(device_map: Mapping[str, int], layers: int) -> list[str]:
    """fastllm's rule: with the devices in the order of their names, layer i (from 1) goes to the first one
    at which the running share reaches i / layers."""
    check_device_map(device_map)
    names = sorted(device_map)
    running = list(itertools.accumulate(device_map[name] for name in names))
    return [
        next(
            name
            for name, end in zip(names, running, strict=True)
            if Fraction(end, running[-1]) >= Fraction(i, layers)
        )
        for i in range(1, layers + 1)
    ]


def check_device_map(device_map: object) -> None:
    if not isinstance(device_map, Mapping) or not all(isinstance(name, str) for name in device_map):
        raise InvalidInputError(f'device_map must be like {{"npu:0": 3, "cpu": 1}}, got {quote(device_map)}.')
    if not sum(check_integer(f"The share of {name}", share, 0) for name, share in device_map.items()):
        raise InvalidInputError("device_map gives no device a share. Give one a share above 0.")


class MappedRunner(EagerRunner):
    """The engine's page is the largest of the backends'. It spans several pages of the others, so a slot has
    the same number everywhere."""

    def run(self, segments: Sequence[Segment]) -> Tensor:
        decoder = self.decoder
        steps = {}
        for backend in decoder.backends:
            own = [dataclasses.replace(s, pages=self._own_pages(backend, self._in_use(s))) for s in segments]
            steps[backend] = build_step(own, backend.page_size, backend.device)
        hidden = decoder.ends.embed(steps[self.backend])
        for backend, run in itertools.groupby(
            zip(decoder.layers, self.caches, strict=True), lambda pair: pair[0].backend
        ):
            hidden, prepared = _hand_over(hidden, backend), backend.prepare(steps[backend])
            for layer, cache in run:
                hidden = layer(hidden, prepared, cache)
        return decoder.ends.logits(_hand_over(hidden, self.backend), steps[self.backend])

    def move_kv(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for backend in self.decoder.backends:
            backend.activate()
            backend.move_kv(self._caches_on(backend), sources, targets)

    def clear_pages(self, pages: Sequence[int]) -> None:
        for backend in self.decoder.backends:
            backend.activate()
            backend.clear_pages(self._caches_on(backend), self._own_pages(backend, pages))

    def _caches_on(self, backend: Backend) -> list[LayerCache]:
        return [
            cache
            for layer, cache in zip(self.decoder.layers, self.caches, strict=True)
            if layer.backend is backend
        ]

    def _in_use(self, segment: Segment) -> list[int]:
        return segment.pages[: math.ceil((segment.cached + len(segment.tokens)) / self.decoder.page_size)]

    def _own_pages(self, backend: Backend, pages: Sequence[int]) -> list[int]:
        each = self.decoder.page_size // backend.page_size
        return [page * each + part for page in pages for part in range(each)]


def _hand_over(hidden: Hidden, backend: Backend) -> Hidden:
    def move(rows: Tensor) -> Tensor:
        # Through the host, because not every pair of cards can copy directly.
        return (
            rows
            if rows.device == backend.device
            else rows.cpu().to(backend.activation_dtype).to(backend.device)
        )

    moved = Hidden(move(hidden.residual), None if hidden.branch is None else move(hidden.branch))
    backend.activate()
    return moved
