"""Common mistakes in a gated delta layer, computed on purpose one token at a time."""

from collections.abc import Container, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.compare.explain.evidence import Evidence, Mistakes
from ascend_llm.compare.run.workload import Workload
from ascend_llm.models.stored import StoredModel

CONVOLVED = ("delta.q", "delta.k", "delta.v")  # in the order of the channels
NOTHING = -1  # the parent of a token that starts from zeros


def _wrong_parents(workload: Workload, kept: str) -> Iterator[tuple[str, list[int]]]:
    """Mistakes in what a token continues. kept: what it then lacks, or has too much of."""
    parents, starts = workload.parents, {rows.start for rows in workload.steps.values()}
    forgetful = [NOTHING if token in starts else parent for token, parent in enumerate(parents)]
    yield f"{kept} is not carried from one step to the next.", forgetful
    if tree := workload.steps.get("tree"):
        after = tree.stop
        in_order = list(range(NOTHING, len(parents) - 1))
        yield f"{kept} passes through all drafts in order, as if the tree were a chain.", in_order
        for mistake, parent in (
            ("lacks the accepted drafts", tree.start),
            ("keeps rejected drafts", after - 1),
        ):
            yield f"{kept} {mistake} after a verification.", [*parents[:after], parent, *parents[after + 1 :]]


def in_convolution(evidence: Evidence, stored: StoredModel) -> Mistakes:
    source = evidence.stage.removesuffix("_conv")
    if source == evidence.stage or source not in CONVOLVED:
        return
    widths = [evidence.known[stage][0].numel() for stage in CONVOLVED]
    weights = stored.shards.read(evidence.section.pieces(stored).vectors["delta_conv"]).float()
    own = weights.split(widths)[CONVOLVED.index(source)]  # [channels, width]
    x = functional.pad(evidence.known[source].flatten(1), (0, 0, 0, 1))  # so that row NOTHING is zero

    def convolve(parents: list[int] = evidence.workload.parents, weight: Tensor = own) -> Tensor:
        before, rows = torch.tensor([*parents, NOTHING]), torch.arange(len(parents))
        total = torch.zeros_like(x[:-1])
        for tap in weight.flip(1).T:
            total, rows = total + x[rows] * tap, before[rows]
        return total.view_as(evidence.got)

    for mistake, parents in _wrong_parents(evidence.workload, "The convolution's window"):
        yield mistake, functional.silu(convolve(parents))
    yield "The convolution's taps are in reverse order.", functional.silu(convolve(weight=own.flip(1)))
    yield "The convolution lacks its SiLU.", convolve()


def in_delta_rule(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if evidence.stage not in ("delta.update", "delta.context"):
        return
    names = "q_norm", "k_norm", "v_conv", "beta", "log_decay"
    query, key, value, right_beta, log_decay = (evidence.known[f"delta.{name}"] for name in names)
    workload, value_heads, key_heads = evidence.workload, torch.arange(value.shape[1]), key.shape[1]
    in_groups, right_decay = value_heads // (len(value_heads) // key_heads), log_decay.exp()

    def take(
        parents: list[int] = workload.parents,
        heads: Tensor = in_groups,
        beta: Tensor = right_beta,
        decay: Tensor = right_decay,
        recalls_undecayed: bool = False,
        transposed_at: Container[int] = (),
    ) -> Tensor:
        states = {NOTHING: torch.zeros(*value.shape[1:], key.shape[2])}  # [heads, value_size, key_size] each
        results = []
        for token, parent in enumerate(parents):
            old = states.pop(parent) if 0 <= parent < len(workload.prompt) - 1 else states[parent]
            old = old.mT if token in transposed_at else old
            q, k, state = (
                query[token, heads, :, None],
                key[token, heads, :, None],
                old * decay[token, :, None, None],
            )
            update = beta[token, :, None] * (
                value[token] - ((old if recalls_undecayed else state) @ k)[..., 0]
            )
            states[token] = state + update[..., None] * k.mT
            context = (states[token] @ q)[..., 0] * key.shape[2] ** -0.5
            results.append(update if evidence.stage == "delta.update" else context)
        return torch.stack(results)

    for mistake, parents in _wrong_parents(workload, "The recurrent state"):
        yield mistake, take(parents)
    yield "Value heads take the key heads in turn, not in groups.", take(heads=value_heads % key_heads)
    yield "The update is not multiplied by beta.", take(beta=torch.ones_like(right_beta))
    yield "The state does not decay.", take(decay=torch.ones_like(right_decay))
    yield "The log decay is clamped at -1.", take(decay=log_decay.clamp(min=-1).exp())
    yield "The update is computed from the state before it decays.", take(recalls_undecayed=True)
    if key.shape[2] == value.shape[2]:
        starts = {rows.start for rows in workload.steps.values()}
        yield "The state is stored transposed between steps.", take(transposed_at=starts)
