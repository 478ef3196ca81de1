"""A close look at one MoE layer's operators, on the prompt's step."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.compare import dispatch, routing
from ascend_llm.compare.metrics import TINY, norm, relative_l2
from ascend_llm.compare.results import MoeDiagnosis, StackCheck
from ascend_llm.compare.runner import Runner, StageError
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_WEIGHTS, ROW_INDEX, Taps
from ascend_llm.compare.widening import ExpertsOnDisk, plain_product
from ascend_llm.models.decoder import Layer

SAMPLED_INPUTS = 4


def diagnose(runner: Runner, taps: Taps, reference: Taps) -> MoeDiagnosis:
    """taps: of a run on the loaded layer that followed the reference's experts and was fed nothing else."""
    rows, stored, index = runner.workload.steps["prefill"], runner.stored, runner.part.layer
    assert index is not None
    ids, row_index, counts = reference[EXPERT_IDS][rows], taps[ROW_INDEX][rows], taps[COUNTS][0]
    x, down, weights, out = (taps[name][rows] for name in ("ffn_norm", "moe.down", EXPERT_WEIGHTS, "moe.out"))
    pieces = stored.layout.layer(index).experts
    disk = {role: ExpertsOnDisk(stored.shards, stack) for role, stack in pieces.items()}

    expert = int(ids[0, 0])
    gate, up = plain_product(x[:1], disk["gate_up"].read(expert)).chunk(2, 1)
    plain = plain_product(functional.silu(gate) * up, disk["down"].read(expert))
    in_rows = down.flatten(0, 1)[routing.expanded_order(ids)]
    readings = {} if dispatch.out_of_range(row_index) else routing.readings(row_index)
    manual, expanded = routing.manual_finalize(down, weights), taps["moe.expanded_x"][rows]
    missing = (~(expanded == x[:, None]).all(2)).nonzero().tolist()
    return MoeDiagnosis(
        layer=index,
        rows=ids.numel(),
        row_index=row_index.flatten().tolist(),
        index_is_permutation=dispatch.is_permutation(row_index),
        index_out_of_range=dispatch.out_of_range(row_index),
        index_convention=dispatch.index_convention(row_index, ids),
        counts=counts.tolist(),
        counts_sum=int(counts.sum()),
        counts_form=dispatch.counts_form(counts, ids),
        row_tokens=_tokens_of(expanded.flatten(0, 1)[routing.expanded_order(ids)], x),
        missing_pairs=[(token, int(ids[token, slot])) for token, slot in missing],
        plain_expert=expert,
        plain_expert_error=relative_l2(down[:1, 0], plain),
        stacks={f"moe.{role}": _check_stack(runner, role, experts) for role, experts in disk.items()},
        finalize_error=relative_l2(out, manual),
        finalize_error_by_reading={
            name: relative_l2(out, routing.manual_finalize(in_rows[read], weights))
            for name, read in readings.items()
        },
        manual_finalize_error=relative_l2(manual, reference["moe.out"][rows])
        if "moe.out" in reference
        else None,
        first_terms=list(zip(down[0, :, 0].tolist(), weights[0].tolist(), strict=True)),
        first_sum=float(out[0, 0]),
    )


def _tokens_of(rows: Tensor, x: Tensor) -> list[int | None]:
    tokens = {row.tobytes(): token for token, row in reversed(list(enumerate(x.float().numpy())))}
    return [tokens.get(row.tobytes()) for row in rows.float().numpy()]


def _check_stack(runner: Runner, role: str, disk: ExpertsOnDisk) -> StackCheck:
    """A one-hot input makes the grouped product return one row of [in, out] exactly, in any layout.

    This also reaches the experts that no token of the prompt chose.
    """
    backend, layer = runner.backend, runner.module
    assert isinstance(layer, Layer)
    first = disk.read(0).parts
    inputs = torch.linspace(0, first[0].shape[1] - 1, SAMPLED_INPUTS).long()
    one_hot = functional.one_hot(inputs, first[0].shape[1]).repeat(len(disk), 1)
    counts = torch.full((len(disk),), SAMPLED_INPUTS).to(backend.device)
    try:
        held = backend.grouped_matmul(runner.upload(one_hot), layer.weights[role], counts).cpu()
    except Exception as error:  # vendor operators raise anything
        raise StageError(runner.part, f"moe.{role}", "prefill", error) from error
    held = held.float().view(len(disk), -1)  # [experts, sampled inputs * out]
    samples = [torch.cat([part[:, inputs] for part in disk.read(e).parts]).T for e in range(len(disk))]
    wanted = torch.stack(samples).to(backend.dtype).float().flatten(1)

    def equal(own: Tensor) -> Tensor:
        """Devices may flush the smallest values to zero, so this allows one rounding."""
        return norm(own - wanted, 1) <= torch.finfo(torch.bfloat16).eps / 2 * norm(wanted, 1) + TINY

    wrong = (~equal(held)).nonzero().flatten().tolist()
    corners = [x[min(wrong, default=0)].view(SAMPLED_INPUTS, -1)[:, :4].tolist() for x in (held, wanted)]
    return StackCheck(
        stored_bytes=len(disk) * sum(part.numel() * part.element_size() for part in first),
        values=held.numel(),
        bit_mismatches=int((held != wanted).sum()),
        wrong_experts=wrong,
        holds=[next(iter(equal(held[expert]).nonzero().flatten().tolist()), None) for expert in wrong],
        corner=corners[0],
        corner_on_disk=corners[1],
    )
