"""A close look at one MoE layer: its operators in prefill, and its weights as a backend holds them."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import TINY, norm, relative_l2
from ascend_llm.compare.report.results import MoeDiagnosis, StackCheck
from ascend_llm.compare.run.arithmetic import Quantizer
from ascend_llm.compare.run.runner import LocalRunner, Runner, StageError
from ascend_llm.compare.run.widening import ExpertsOnDisk, arithmetic_of
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_WEIGHTS, ROW_INDEX, Taps, finalize_stage

SAMPLED_INPUTS = 4
ONE_ROUNDING = torch.finfo(torch.bfloat16).eps / 2


def diagnose(
    runner: Runner, taps: Taps, reference: Taps, quantizer: Quantizer, stacks: dict[str, StackCheck]
) -> MoeDiagnosis:
    """taps: of a run on the loaded layer that followed the reference's experts and was fed nothing else."""
    stored, section, rows = runner.stored, runner.section, runner.workload.steps["prefill"]
    assert section.layer is not None
    ids, row_index, counts = reference[EXPERT_IDS][rows], taps[ROW_INDEX][rows], taps[COUNTS][0]
    x, expanded, weights = (taps[stage][rows] for stage in ("ffn_norm", "moe.expanded_x", EXPERT_WEIGHTS))
    total = finalize_stage(section)
    down, out = taps["moe.down"][rows], taps[total][rows]

    # The first token through its first expert, by plain products on the weights on disk.
    expert, pieces = int(ids[0, 0]), section.pieces(stored).experts
    gate, up = ExpertsOnDisk(stored.shards, pieces["gate_up"]).matrix(expert).multiply(x[:1]).chunk(2, 1)
    down_on_disk = ExpertsOnDisk(stored.shards, pieces["down"], quantizer.slices(section).get("down", 1))
    plain = down_on_disk.matrix(expert).multiply(functional.silu(gate) * up)

    manual, sorted_down = routing.manual_finalize(down, weights), routing.sorted_by_expert(down, ids)
    conventions = {} if routing.out_of_range(row_index) else routing.by_convention(row_index)
    expected = reference[total][rows] if total in reference else None
    missing = (expanded != x[:, None]).any(2).nonzero().tolist()
    return MoeDiagnosis(
        layer=section.layer,
        rows=ids.numel(),
        row_index=row_index.flatten().tolist(),
        index_is_permutation=routing.is_permutation(row_index),
        index_out_of_range=routing.out_of_range(row_index),
        index_convention=routing.index_convention(row_index, ids),
        counts=counts.tolist(),
        counts_sum=int(counts.sum()),
        counts_form=routing.counts_form(counts, ids),
        row_tokens=_tokens_of(routing.sorted_by_expert(expanded, ids), x),
        missing_pairs=[(token, int(ids[token, slot])) for token, slot in missing],
        plain_expert=expert,
        plain_expert_error=relative_l2(down[:1, 0], plain),
        stacks=stacks,
        finalize_error=relative_l2(out, manual),
        finalize_error_by_reading={
            name: relative_l2(out, routing.manual_finalize(sorted_down[index], weights))
            for name, index in conventions.items()
        },
        manual_finalize_error=None if expected is None else relative_l2(manual, expected),
        first_terms=list(zip(down[0, :, 0].tolist(), weights[0].tolist(), strict=True)),
        first_sum=float(out[0, 0]),
    )


def _tokens_of(rows: Tensor, x: Tensor) -> list[int | None]:
    """For each row, the first token of x that it equals."""
    tokens = {row.tobytes(): token for token, row in reversed(list(enumerate(x.float().numpy())))}
    return [tokens.get(row.tobytes()) for row in rows.float().numpy()]


def check_stacks(runner: LocalRunner) -> dict[str, StackCheck]:
    """Of the loaded layer's experts, by stage."""
    roles = runner.section.pieces(runner.stored).experts
    return {f"moe.{role}": _check_stack(runner, role) for role in roles}


def _check_stack(runner: LocalRunner, role: str) -> StackCheck:
    """A one-hot input makes the grouped product return one column of each expert exactly, in any layout.

    This also reaches the experts that no token of the prompt chose.
    """
    shards, stack = runner.stored.shards, runner.section.pieces(runner.stored).experts[role]
    disk = ExpertsOnDisk(shards, stack)
    backend, first = runner.backend, disk[0]
    arithmetic = arithmetic_of(first[0], backend.dtype)
    inputs = torch.linspace(0, first[0].shape[1] - 1, SAMPLED_INPUTS).long()
    probe = arithmetic.probe(first[0], inputs)
    counts = torch.full((len(disk),), SAMPLED_INPUTS).to(backend.device)
    try:
        rows = runner.upload(probe.repeat(len(disk), 1))
        held = backend.grouped_matmul(rows, runner.model.layer.weights[role], counts).cpu()
    except Exception as error:  # vendor operators raise anything
        raise StageError(runner.section, f"moe.{role}", "prefill", error) from error
    held = held.float().view(len(disk), SAMPLED_INPUTS, -1)

    samples, scales = [], []
    for own, parts in zip(held, disk, strict=True):
        by_part = [torch.stack(arithmetic.probe_results(part, inputs, probe)) for part in parts]
        allowed = torch.cat(by_part, 2)  # [results, inputs, out]
        samples.append(allowed[norm(own - allowed, 2).argmin(0), torch.arange(SAMPLED_INPUTS)])
        scales.append(torch.cat([arithmetic.scales(part) for part in parts]))
    expected = torch.stack(samples)  # [experts, inputs, out]
    # Devices may flush the smallest values to zero. A quantised product also rounds its scale and its result.
    is_float = isinstance(first[0], Tensor)
    slack = ONE_ROUNDING if is_float else 2 * ONE_ROUNDING

    def is_near(own: Tensor, others: Tensor) -> Tensor:
        return norm((own - others).flatten(1), 1) <= slack * norm(others.flatten(1), 1) + TINY

    def first_match(expert: int, candidates: Tensor) -> int | None:
        return next(iter(is_near(held[expert], candidates).nonzero().flatten().tolist()), None)

    def with_each_scale(expert: int) -> Tensor:
        return expected[expert] * (torch.stack(scales) / scales[expert]).nan_to_num(0, 0, 0)[:, None]

    wrong = (~is_near(held, expected)).nonzero().flatten().tolist()
    agrees = held == expected if is_float else held.isclose(expected, slack, torch.finfo(backend.dtype).tiny)
    values = first if is_float else [shards.read(piece.tensors[0]) for piece in stack[0]]  # without scales
    return StackCheck(
        stored_bytes=len(disk) * sum(part.nbytes for part in values),
        values=held.numel(),
        bit_mismatches=int((~agrees).sum()),
        wrong_experts=wrong,
        holds=[first_match(expert, expected) for expert in wrong],
        scales_of=[first_match(expert, with_each_scale(expert)) for expert in wrong],
        corner=held[min(wrong, default=0), :, :4].tolist(),
        corner_on_disk=expected[min(wrong, default=0), :, :4].tolist(),
    )
