"""Where a step's time goes: by operator, and between the kernels and the Python around them."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ascend_llm import _C
from ascend_llm.api.forward import KVCache
from ascend_llm.api.llm import LLM
from ascend_llm.backends.cpu.backend import RecordedStep
from ascend_llm.backends.graphs import DeviceGraph
from ascend_llm.backends.interface import Backend, Operators
from ascend_llm.bench.internals import decoder_of, replaced, synchronize
from ascend_llm.bench.prompts import Prompts
from ascend_llm.bench.results import OperatorTime, PhaseProfile
from ascend_llm.bench.timing import run_batch

OPERATORS = [name for name in vars(Operators) if not name.startswith("_")]
TIMED = [*OPERATORS, "prepare", "move_kv", "sample"]
BY_SHAPE = {"linear", "grouped_matmul"}
OPERATOR_STEPS = 8
TRACED_TOKENS = 4


class Clock:
    """Times a backend's operators. On the cpu backend it counts only their time inside the extension."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._has_kernels = backend, backend.name == "cpu"
        self._busy = False
        self.kernel_seconds = 0.0
        self.calls: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        # At the end of each step: the time, and the kernels' time so far.
        self.steps: list[tuple[float, float]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        backend = self._backend
        with contextlib.ExitStack() as stack:
            for name in TIMED:
                stack.enter_context(replaced(backend, name, self._operator(name, getattr(backend, name))))
            # Recordings hold their own references, so these are replaced on the classes.
            for graph in (DeviceGraph, RecordedStep):
                stack.enter_context(replaced(graph, "rerun", self._kernel(graph.rerun)))
            for name in list(vars(_C.Kernels)) if self._has_kernels else ():
                if not name.startswith("_"):
                    stack.enter_context(replaced(_C.Kernels, name, self._kernel(getattr(_C.Kernels, name))))
            yield

    def operators(self, steps: int = 1) -> list[OperatorTime]:
        return [OperatorTime(name, n / steps, self.seconds[name] / steps) for name, n in self.calls.items()]

    def _kernel(self, call: Callable[..., Any]) -> Callable[..., Any]:
        device = self._backend.device

        def timed(*arguments: Any, **options: Any) -> Any:
            start, before = time.perf_counter(), self.kernel_seconds  # a call within a call counts once
            result = call(*arguments, **options)
            if not self._has_kernels:
                synchronize(device)
            self.kernel_seconds = before + time.perf_counter() - start
            return result

        return timed

    def _operator(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        counted = call if self._has_kernels else self._kernel(call)

        def timed(*arguments: Any, **options: Any) -> Any:
            if self._busy:  # one operator inside another
                return call(*arguments, **options)
            self._busy, before = True, self.kernel_seconds
            try:
                result = counted(*arguments, **options)
            finally:
                self._busy = False
            label = f"{name} {arguments[0].shape[-1]} to {result.shape[-1]}" if name in BY_SHAPE else name
            self.calls[label] += 1
            self.seconds[label] += self.kernel_seconds - before
            if name == "sample":
                self.steps.append((time.perf_counter(), self.kernel_seconds))
            return result

        return timed


def profile_case(llm: LLM, prompts: Prompts, output_length: int) -> dict[str, PhaseProfile]:
    """Of plain decoding. It must have run on such prompts before: a step cannot be timed while captured."""
    backend = decoder_of(llm).backend
    whole, start = Clock(backend), time.perf_counter()
    with whole.running():
        run = run_batch(llm, prompts, output_length, lookahead=None)
    last = run.results[-1].metrics
    first = min(
        range(len(whole.steps)), key=lambda i: abs(whole.steps[i][0] - start - last.first_token_seconds)
    )
    first = min(first, len(whole.steps) - 1 - last.steps)
    sampling = OperatorTime("sample", 1, whole.seconds["sample"] / whole.calls["sample"])

    def phase(
        begin: tuple[float, float], end: tuple[float, float], steps: int, operators: list[OperatorTime]
    ) -> PhaseProfile:
        seconds, in_kernels = end[0] - begin[0], end[1] - begin[1]
        ordered = sorted([*operators, sampling], key=lambda operator: -operator.seconds)
        return PhaseProfile(seconds / steps, 1 - in_kernels / seconds, ordered)

    # A replayed step is one call, so the operators are timed in `forward`, on the same tokens.
    caches, prefill, decode = [KVCache() for _ in prompts], Clock(backend), Clock(backend)
    with prefill.running():
        llm.forward(prompts, caches=caches, last_only=True)
    phases = {"prefill": phase((start, 0), whole.steps[first], 1, prefill.operators())}
    if steps := min(OPERATOR_STEPS, last.steps):
        with decode.running():
            for step in range(steps):
                tokens = [[result.outputs[0].token_ids[step]] for result in run.results]
                llm.forward(tokens, caches=caches, last_only=True)
        phases["decode"] = phase(
            whole.steps[first], whole.steps[first + last.steps], last.steps, decode.operators(steps)
        )
    return phases


def write_trace(llm: LLM, prompts: Prompts, output_length: int, folder: Path) -> None:
    """The vendor's profiler, or else PyTorch's, over a prefill and a few decode steps."""
    device = decoder_of(llm).backend.device
    tracing: contextlib.AbstractContextManager[object]
    if device.type == "npu":
        from ascend_llm.backends.ascend.profiling import vendor_profiler

        tracing = vendor_profiler(folder)
    else:
        tracing = torch.profiler.profile(on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder)))
    with tracing:
        run_batch(llm, prompts, min(output_length, TRACED_TOKENS))
        synchronize(device)
