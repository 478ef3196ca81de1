"""Measures what a step costs on this device, once for each model and setting."""

import dataclasses
import itertools
import math
import random
import time

import numpy as np

from ascend_llm import __version__
from ascend_llm.backends.step import BLANK, SPARE
from ascend_llm.engine.sampling import GREEDY_DRAFT, greedy_batch
from ascend_llm.lookahead.costs import StepCosts
from ascend_llm.runtime.executor import Executor
from ascend_llm.runtime.states import Commit, Run
from ascend_llm.runtime.step_plan import Passes, StepPlan
from ascend_llm.runtime.steps import Segment
from ascend_llm.util.result_cache import CachedResult

HOST_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
DEVICE_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
DRAFTER_SIZES = (1, 4, 8, 16, 64, 128)
LONG_CONTEXT, LONG_QUERIES = 2048, 8
SLOW_STEP_SECONDS = 0.3  # larger sizes are extrapolated, so that a slow device still loads quickly
ROUNDS, SECONDS = 5, 2.0  # whichever ends first, after two rounds
STEADY = 1.25  # how far a size's two best times may differ on a quiet host
UNSTEADY_SECONDS = 3600  # for which a busy host's figures serve; it would otherwise measure at every start

Probe = tuple[int, int]  # new tokens, cached tokens


def drafter_costs(executor: Executor, context: int, max_tokens: int) -> StepCosts | None:
    """Of one pass of the trained drafter."""
    return step_costs(executor, context - 1, max_tokens, of_drafter=True)


def step_costs(
    executor: Executor, context: int, max_tokens: int, *, of_drafter: bool = False
) -> StepCosts | None:
    """Needs an idle cache. None if the limits leave no room for drafts."""
    traits, model = executor.traits, executor.model
    sizes = DRAFTER_SIZES if of_drafter else HOST_SIZES if traits.on_host else DEVICE_SIZES
    fitting = [size for size in sizes if size <= min(max_tokens, context - 1)]
    if len(fitting) < 2:
        return None
    long_context = min(LONG_CONTEXT, context - LONG_QUERIES)
    key = {
        **traits.description,
        "version": __version__,
        "replays": traits.replays,
        "model": [model.num_layers, model.vocab_size, *dataclasses.astuple(model.operator_shapes())],
        "weight_bytes": traits.weight_bytes,  # a quantised model has the same shapes
        "probes": [fitting, long_context],
    }
    if of_drafter:
        key["drafter"] = [traits.draft_method, traits.draft_weight_bytes]
    kept = CachedResult("step-costs", key)
    if (stored := kept.read()) and time.time() < stored.pop("until", math.inf):
        return StepCosts(**stored)

    times = _Stopwatch(executor, of_drafter).measure(fitting, long_context)
    costs = _fit({probe: min(samples) for probe, samples in times.items()}, long_context)
    if not traits.batch_invariant:  # the costs shape the drafts, and those the rounding
        return StepCosts(**kept.settle(dataclasses.asdict(costs)))
    is_steady = all(sorted(samples)[1] < STEADY * min(samples) for samples in times.values())
    kept.write(dataclasses.asdict(costs) | ({} if is_steady else {"until": time.time() + UNSTEADY_SECONDS}))
    return costs


def _fit(best: dict[Probe, float], long_context: int) -> StepCosts:
    sizes = [size for size, cached in best if cached == 1]
    # Noise only adds time, so a larger step's time bounds a smaller one's.
    seconds = list(itertools.accumulate((best[size, 1] for size in reversed(sizes)), min))[::-1]
    if len(sizes) == len(best):
        return StepCosts(sizes, seconds)
    one, several = (max(0, best[n, long_context] - best[n, 1]) / long_context for n in (1, LONG_QUERIES))
    return StepCosts(sizes, seconds, one, max(0, several - one) / (LONG_QUERIES - 1))


class _Stopwatch:
    def __init__(self, executor: Executor, of_drafter: bool) -> None:
        self._executor, self._of_drafter, self._random = executor, of_drafter, random.Random(0)
        self._times: dict[Probe, list[float]] = {}
        self._written: set[int] = set()

    def measure(self, sizes: list[int], long_context: int) -> dict[Probe, list[float]]:
        times = self._times
        for size in sizes:
            if self._add((size, 1)) > SLOW_STEP_SECONDS and len(times) >= 2:
                break
        if long_context >= 256 and (LONG_QUERIES, 1) in times:
            self._add((1, long_context))
            self._add((LONG_QUERIES, long_context))
        for _ in range(ROUNDS - 1):  # the probes take turns, so that a slow spell hits them alike
            for probe, samples in times.items():
                samples.append(self._time(probe))
            if sum(map(sum, times.values())) > SECONDS:
                break
        self._executor.submit(StepPlan("engine", clears=sorted(self._written))).wait()
        return times

    def _add(self, probe: Probe) -> float:
        if self._executor.traits.replays:
            self._time(probe)  # records the step
        self._times[probe] = [self._time(probe)]
        return self._times[probe][0]

    def _time(self, probe: Probe) -> float:
        (size, cached), traits, model = probe, self._executor.traits, self._executor.model
        # Low ids are common tokens, which spread over experts about as text does.
        tokens = [self._random.randrange(min(model.vocab_size, 4000)) for _ in range(size)]
        pages = list(range(math.ceil((cached + size + self._of_drafter) / traits.page_size)))
        self._written.update(pages[cached // traits.page_size :])
        plan = StepPlan(
            "engine", [Segment(tokens, cached, pages, model.rope_for(1), size)], greedy_batch(size)
        )
        if self._of_drafter:
            plan.segments[0].logit_count, plan.sampling = 1, None
            plan.segments[0].runs = [Run(BLANK, SPARE, size)] if traits.draft_has_states else []
            plan.passes = Passes(np.array([[GREEDY_DRAFT]], np.float32))
        elif model.has_states:  # drafts pay only if some are accepted, and those must be committed
            plan.segments[0].runs = [Run(BLANK, SPARE, 1)]
            plan.commits = [Commit(SPARE, SPARE, [BLANK] * (size // 2))] if size > 1 else []
        start = time.perf_counter()
        self._executor.submit(plan).wait()
        return time.perf_counter() - start
