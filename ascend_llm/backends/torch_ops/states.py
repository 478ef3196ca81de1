"""Takes a step's runs through recurrent states that are torch tensors. Nothing here waits for the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.interface import DeltaTokens
from ascend_llm.backends.shapes import DeltaShape
from ascend_llm.backends.step import FIRST_USABLE, StateStep
from ascend_llm.backends.torch_ops import delta_rule
from ascend_llm.backends.torch_ops.attention import StepViews, join
from ascend_llm.backends.torch_ops.delta_rule import Taken

# Together these bound the working memory, in float32 states of one layer.
RUNS_AT_ONCE, COPIES_OF_STATES = 32, 4

Take = Callable[[Tensor, DeltaTokens], Taken]  # it may overwrite the states that it is given


@dataclass(frozen=True)
class States:
    """One layer's. All but `matrices` are float32."""

    windows: Tensor  # [slots, conv_width - 1, channels]: the convolution's last inputs
    matrices: Tensor  # [slots, value_heads, value_size, key_size], as the vendor's operators have them
    logged_inputs: Tensor  # [rows, channels]
    logged_keys: Tensor  # [rows, key_heads, key_size]
    logged_updates: Tensor  # [rows, value_heads, value_size]
    logged_log_decays: Tensor  # [rows, value_heads, 1]

    @classmethod
    def of(
        cls, shape: DeltaShape, slots: int, log_rows: int, dtype: torch.dtype, device: torch.device
    ) -> "States":
        def new(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            tensor = torch.empty(size, dtype=dtype, device=device)  # untouched host pages are free
            tensor[:FIRST_USABLE].zero_()
            return tensor

        return cls(
            new(slots, shape.conv_width - 1, shape.channels),
            new(slots, shape.value_heads, shape.value_size, shape.key_size, dtype=dtype),
            new(log_rows, shape.channels),
            new(log_rows, shape.key_heads, shape.key_size),
            new(log_rows, shape.value_heads, shape.value_size),
            new(log_rows, shape.value_heads, 1),
        )


def convolve(x: Tensor, weight: Tensor, cache: States, views: StepViews) -> Tensor:
    (sources, targets), width, wide = _slots(views), weight.shape[1], x.float()
    inputs = torch.cat([cache.windows.index_select(0, sources).flatten(0, 1), wide])
    taps = views.once(("taps", width), lambda: _taps(views.states, width))
    out = wide * weight[:, -1]
    for tap in range(width - 1):
        out.addcmul_(inputs.index_select(0, taps[tap]), weight[:, tap])
    last_taps = views.once(("last taps", width), lambda: _last_taps(views.states, taps))
    windows = inputs.index_select(0, last_taps).view(len(targets), width - 1, x.shape[1])
    cache.windows.index_copy_(0, targets, windows)
    if any(run.drafts for run in views.states.host_runs):
        cache.logged_inputs.index_copy_(0, _log_rows(views), wide)  # other tokens go to the spare row
    return functional.silu(out).to(x.dtype)


def run_delta_rule(
    tokens: DeltaTokens, cache: States, views: StepViews, with_updates: bool, take_one: Take, take_many: Take
) -> tuple[Tensor, Tensor | None]:
    (sources, targets), outs, updates = _slots(views), list[Tensor](), list[Tensor]()
    for runs in _batches(views.states):
        first, last = views.states.host_runs[runs.start], views.states.host_runs[runs.stop - 1]
        rows = slice(first.first_token, last.first_token + last.tokens + last.drafts)
        own = [part[rows].unflatten(0, (runs.stop - runs.start, -1)) for part in tokens]
        kept = DeltaTokens(*(part[:, : first.tokens] for part in own))
        take = take_one if first.tokens == 1 else take_many
        taken = take(cache.matrices.index_select(0, sources[runs]), kept)
        if with_updates and taken.updates is None:
            plain = delta_rule.take_many(cache.matrices.index_select(0, sources[runs]), kept)
            taken = taken._replace(updates=plain.updates)
        cache.matrices.index_copy_(0, targets[runs], taken.states.to(cache.matrices.dtype))
        parts = [taken]
        if first.drafts:
            drafts = DeltaTokens(*(part[:, first.tokens :] for part in own))
            parts.append(_try_drafts(taken.states, drafts, cache, views, rows))
        outs.append(_end_to_end([part.out for part in parts], tokens.value.dtype))
        if with_updates:
            shown = [part.updates for part in parts if part.updates is not None]
            updates.append(_end_to_end(shown, tokens.value.dtype))
    return join(outs), join(updates) if with_updates else None


def commit_drafts(cache: States, commits: Tensor) -> None:
    # A batch may not read what an earlier one wrote, and no source is an earlier commit's target.
    for batch in commits.long().split(RUNS_AT_ONCE):
        _commit_at_once(cache, batch[:, 0], batch[:, 1], batch[:, 2:3], batch[:, 3:])


def _commit_at_once(cache: States, sources: Tensor, targets: Tensor, counts: Tensor, rows: Tensor) -> None:
    def logged(log: Tensor) -> Tensor:
        return log.index_select(0, rows.flatten()).view(*rows.shape, *log.shape[1:])

    inputs = torch.cat([cache.windows.index_select(0, sources), logged(cache.logged_inputs)], 1)
    newest = counts + torch.arange(cache.windows.shape[1], device=rows.device)  # [commits, conv_width - 1]
    cache.windows.index_copy_(0, targets, inputs.gather(1, newest[..., None].expand(-1, -1, inputs.shape[2])))

    logs = cache.logged_keys, cache.logged_updates, cache.logged_log_decays
    keys, updates, log_decays = (logged(log).transpose(1, 2) for log in logs)
    keys = delta_rule.for_value_heads(keys, updates.shape[1])
    states = delta_rule.advance(cache.matrices.index_select(0, sources).float(), keys, updates, log_decays)
    cache.matrices.index_copy_(0, targets, states.to(cache.matrices.dtype))


def _try_drafts(states: Tensor, drafts: DeltaTokens, cache: States, views: StepViews, rows: slice) -> Taken:
    """rows: the tokens of equally long runs, each of which ends with its drafts."""
    runs, count = drafts.key.shape[:2]

    def of_drafts(for_tokens: Tensor) -> Tensor:
        return for_tokens[rows].view(runs, -1)[:, -count:]

    def find_ancestors() -> Tensor:
        parents = views.states.parents
        own = of_drafts(torch.arange(len(parents), dtype=parents.dtype, device=parents.device))
        sees = (own[:, :, None] == own[:, None]) | (of_drafts(parents)[:, :, None] == own[:, None])
        for _ in range((count - 1).bit_length()):  # each product looks twice as far up
            sees = sees.float() @ sees.float() > 0
        return sees

    taken = delta_rule.try_drafts(states, drafts, views.once(("ancestors", rows.start), find_ancestors))
    assert taken.updates is not None
    log_rows = views.once(("log rows", rows.start), lambda: of_drafts(_log_rows(views)).flatten())
    cache.logged_keys.index_copy_(0, log_rows, drafts.key.flatten(0, 1).float())
    cache.logged_updates.index_copy_(0, log_rows, taken.updates.flatten(0, 1))
    cache.logged_log_decays.index_copy_(0, log_rows, drafts.log_decay.flatten(0, 1)[..., None])
    return taken


def _batches(step: StateStep) -> Iterator[slice]:
    """Adjacent runs of one length, none of which reads what another writes."""
    runs, start = step.host_runs, 0
    for index, run in enumerate(runs[1:], 1):
        is_alike = (run.tokens, run.drafts) == (runs[start].tokens, runs[start].drafts)
        depends = any(run.source == earlier.target for earlier in runs[start:index])
        if depends or not is_alike or index - start == RUNS_AT_ONCE:
            yield slice(start, index)
            start = index
    yield slice(start, len(runs))


def _slots(views: StepViews) -> Tensor:
    """[2, runs]: the sources and the targets."""
    return views.once("state slots", lambda: views.states.runs[:, :2].T.long().contiguous())


def _log_rows(views: StepViews) -> Tensor:
    return views.once("log rows", views.states.log_rows.long)


def _taps(step: StateStep, width: int) -> Tensor:
    """[width, tokens], the oldest first: the rows that each token's convolution reads, of a table that has
    every run's window and then the step's tokens."""
    parents, past = step.parents.long(), width - 1
    windows = len(step.runs) * past
    rows = torch.arange(windows + len(parents), device=parents.device)
    before = torch.cat([rows[:windows] - 1, torch.where(parents < 0, -parents * past - 1, windows + parents)])
    taps = [rows[windows:]]
    for _ in range(past):
        taps.append(before.index_select(0, taps[-1]))
    return torch.stack(taps[::-1])


def _last_taps(step: StateStep, taps: Tensor) -> Tensor:
    """[runs * (width - 1)]: the rows of each run's new window."""
    last_kept = step.runs[:, 2] + step.runs[:, 3] - 1
    return taps[1:].index_select(1, last_kept).T.flatten()


def _end_to_end(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    """From [runs, some of their tokens, ...] each to contiguous [tokens, ...]."""
    rows = parts[0].to(dtype) if len(parts) == 1 else torch.cat([part.to(dtype) for part in parts], 1)
    return rows.flatten(0, 1).contiguous()
