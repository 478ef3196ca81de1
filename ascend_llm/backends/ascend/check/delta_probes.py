"""Probes of a gated delta layer's operators. Each returns its results and the states that it leaves."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ascend_llm.backends.ascend.check.probes import Probes
from ascend_llm.backends.interface import DeltaTokens
from ascend_llm.backends.shapes import DeltaShape
from ascend_llm.backends.step import BLANK, FIRST_USABLE, SPARE, PackedRun, StateStep
from ascend_llm.backends.torch_ops.attention import StepViews
from ascend_llm.backends.torch_ops.states import States

STRONGEST_DECAY = 12  # real heads go far below the log decay of -1 at which the vendor's documents stop
DRAFTS = 6  # in a binary tree


class DeltaProbes(Probes):
    def convolution(self) -> list[Tensor]:
        shape, step = self._shape, self._runs([1, 2, 70], DRAFTS)
        states = self._states(3, torch.float32)
        weight = self._noise(shape.channels, shape.conv_width).float()
        out = self.backend.convolve(
            self._noise(len(step.states.parents), shape.channels), weight, states, step
        )
        return [out, states.windows]

    def delta_step(self) -> list[Tensor]:
        return self._delta_rule([1]) + self._delta_rule([1, 1, 1])

    def delta_chunks(self) -> list[Tensor]:
        return self._delta_rule([2, 37, 37, 150])  # the vendor's chunks have 64 tokens

    def delta_drafts(self) -> list[Tensor]:
        step, states = self._runs([1, 1], DRAFTS), self._states(2, torch.float32)
        out, _ = self.backend.delta_rule(self._tokens(step), states, step, with_updates=False)
        slot = step.states.host_runs[1].target
        branch = [FIRST_USABLE + DRAFTS + draft for draft in (1, 4)]
        commits = torch.tensor([[slot, slot, 2, *branch, BLANK]], dtype=torch.int32)
        self.backend.commit_drafts(states, self._on_device(commits))
        return [out.flatten(1), states.matrices.flatten(2)]

    @cached_property
    def _shape(self) -> DeltaShape:
        return DeltaShape(*self.shapes.delta)

    def _delta_rule(self, lengths: Sequence[int]) -> list[Tensor]:
        step, states = self._runs(lengths), self._states(len(lengths), self.backend.state_dtype)
        out, _ = self.backend.delta_rule(self._tokens(step), states, step, with_updates=False)
        return [out.flatten(1), states.matrices.flatten(2)]

    def _runs(self, lengths: Sequence[int], drafts: int = 0) -> StepViews:
        """Each reads one slot and writes the next."""
        runs, parents, log_rows = list[PackedRun](), list[int](), list[int]()
        for index, length in enumerate(lengths):
            first, slot = len(parents), FIRST_USABLE + 2 * index
            root = first + length - 1
            runs.append(PackedRun(slot, slot + 1, first, length, drafts))
            parents += [-1 - index, *range(first, root), *(root + draft // 2 for draft in range(drafts))]
            log_rows += [SPARE] * length + [FIRST_USABLE + index * drafts + draft for draft in range(drafts)]
        tensors = (
            self._on_device(torch.tensor(each, dtype=torch.int32)) for each in (runs, parents, log_rows)
        )
        states = StateStep(next(tensors), next(tensors), next(tensors), tuple(runs))
        return self.backend.prepare(dataclasses.replace(self._step([(0, 1)]).step, states=states))

    def _states(self, runs: int, dtype: torch.dtype) -> States:
        states = States.of(
            self._shape, FIRST_USABLE + 2 * runs, FIRST_USABLE + runs * DRAFTS, dtype, self.backend.device
        )
        states.logged_inputs.zero_()
        for tensor in (states.windows, states.matrices):
            tensor.copy_(self._host_noise(*tensor.shape).bfloat16().to(tensor.dtype))
        return states

    def _tokens(self, step: StepViews) -> DeltaTokens:
        count, (key_heads, heads, key_size, value_size, _) = len(step.states.parents), self._shape

        def rounded(x: Tensor) -> Tensor:
            return self._on_device(x.to(self.dtype).to(self.backend.dtype))

        query, key = torch.randn(2, count, key_heads, key_size, generator=self.generator)
        beta, log_decay = torch.rand(2, count, heads, generator=self.generator)
        log_decay *= -STRONGEST_DECAY * torch.logspace(
            0, -3, heads
        )  # from heads that forget to ones that keep
        query, key = (rounded(x / x.norm(dim=-1, keepdim=True)) for x in (query, key))
        value = self._noise(count, heads, value_size)
        return DeltaTokens(query, key, value, rounded(beta), self._on_device(log_decay))
