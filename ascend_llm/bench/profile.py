"""Where a step's time goes: by operator, and between the kernels and the Python around them."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from ascend_llm import _C
from ascend_llm.api.forward import KVCache
from ascend_llm.api.llm import LLM, engine_of
from ascend_llm.backends.cpu.backend import RecordedStep
from ascend_llm.backends.graphs import DeviceGraph
from ascend_llm.backends.interface import Backend, Operators
from ascend_llm.bench.internals import decoder_of, synchronize
from ascend_llm.bench.prompts import Prompts
from ascend_llm.bench.results import OperatorTime, PhaseProfile
from ascend_llm.bench.timing import run_batch
from ascend_llm.engine.sampling import greedy_batch
from ascend_llm.runtime.step_plan import StepPlan, StepResult

OPERATORS = [name for name in vars(Operators) if not name.startswith("_")]
TIMED = [*OPERATORS, "prepare", "move_kv", "sample"]
FUSED = {"add_rms_norm_for", "grouped_swiglu"}  # a backend that has no kernel for these times their parts
BY_SHAPE = {"linear", "grouped_matmul"}  # each shape of these gets its own row
OPERATOR_STEPS = 8  # decode steps that the operators' times are averaged over
TRACED_TOKENS = 4


class Moment(NamedTuple):
    time: float
    kernel_seconds: float  # spent in kernels until then


class Clock:
    """Times a backend's operators. On the cpu backend it counts only their time inside the extension."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._has_kernels = backend, backend.name == "cpu"
        self._in_operator = False
        self.kernel_seconds = 0.0
        self.calls: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        backend = self._backend
        with contextlib.ExitStack() as stack:
            for name in TIMED:
                if name in FUSED and getattr(type(backend), name) is getattr(Operators, name):
                    continue
                timed = self._operator(name, getattr(backend, name))
                stack.enter_context(patch.object(backend, name, timed))
            # A recorded step holds its own references, so these are replaced on the classes.
            kernels: list[tuple[type, str]] = [(DeviceGraph, "wait"), (RecordedStep, "replay")]
            if self._has_kernels:
                kernels += [(_C.Kernels, name) for name in vars(_C.Kernels) if not name.startswith("_")]
            for owner, name in kernels:
                stack.enter_context(patch.object(owner, name, self._kernel(getattr(owner, name))))
            yield

    def operators(self, steps: int = 1) -> list[OperatorTime]:
        return [OperatorTime(name, n / steps, self.seconds[name] / steps) for name, n in self.calls.items()]

    def _kernel(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            start, before = time.perf_counter(), self.kernel_seconds  # a call within a call counts once
            result = call(*arguments, **options)
            if not self._has_kernels:
                synchronize(self._backend.device)
            self.kernel_seconds = before + time.perf_counter() - start
            return result

        return timed

    def _operator(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        counted = call if self._has_kernels else self._kernel(call)

        def timed(*arguments: Any, **options: Any) -> Any:
            if self._in_operator:  # only the outer one counts
                return call(*arguments, **options)
            self._in_operator = True
            before = self.kernel_seconds
            try:
                result = counted(*arguments, **options)
            finally:
                self._in_operator = False
            label = f"{name} {arguments[0].shape[-1]} to {result.shape[-1]}" if name in BY_SHAPE else name
            self.calls[label] += 1
            self.seconds[label] += self.kernel_seconds - before
            return result

        return timed


def profile_case(llm: LLM, prompts: Prompts, output_length: int) -> dict[str, PhaseProfile]:
    """Of plain decoding. It must have run on such prompts before: a step cannot be timed while captured."""
    backend, executor = decoder_of(llm).backend, engine_of(llm).executor
    whole, start, ends = Clock(backend), Moment(time.perf_counter(), 0), list[Moment]()
    submit = executor.submit

    def run_alone(plan: StepPlan) -> StepResult:
        """Steps that overlap could not be told apart."""
        result = submit(plan)
        result.wait()
        ends.append(Moment(time.perf_counter(), whole.kernel_seconds))
        return result

    with whole.running(), patch.object(executor, "submit", run_alone):
        run = run_batch(llm, prompts, output_length, lookahead=None)
    # Prefill ends with the step that gave the last request its first token. All its decode steps follow.
    last = run.timed
    first_token = start.time + last.first_token_seconds
    boundary = min(range(len(ends) - last.steps), key=lambda step: abs(ends[step].time - first_token))

    # A replayed step is one call, so the operators are timed in `forward`, on the same tokens.
    caches, prefill, decode = [KVCache() for _ in prompts], Clock(backend), Clock(backend)

    def forward_and_sample(tokens: Prompts) -> None:
        logits = llm.forward(tokens, caches=caches, last_only=True)
        assert isinstance(logits, torch.Tensor)
        backend.sample(logits, greedy_batch(len(logits)))

    with prefill.running():
        forward_and_sample(prompts)
    phases = {"prefill": _phase(start, ends[boundary], 1, prefill.operators())}
    if last.steps:
        steps = min(OPERATOR_STEPS, last.steps)
        with decode.running():
            for step in range(steps):
                forward_and_sample([[result.outputs[0].token_ids[step]] for result in run.results])
        operators = decode.operators(steps)
        phases["decode"] = _phase(ends[boundary], ends[boundary + last.steps], last.steps, operators)
    return phases


def _phase(begin: Moment, end: Moment, steps: int, operators: list[OperatorTime]) -> PhaseProfile:
    seconds = end.time - begin.time
    python_share = 1 - (end.kernel_seconds - begin.kernel_seconds) / seconds
    return PhaseProfile(seconds / steps, python_share, sorted(operators, key=lambda each: -each.seconds))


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
