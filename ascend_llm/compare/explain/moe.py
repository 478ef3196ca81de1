"""A close look at one MoE layer's operators, on the prompt's step."""

from torch import Tensor
from torch.nn import functional

from ascend_llm.compare.explain.stacks import check_stacks
from ascend_llm.compare.judge import dispatch, routing
from ascend_llm.compare.judge.metrics import relative_l2
from ascend_llm.compare.report.results import MoeDiagnosis
from ascend_llm.compare.run.parallel import TeamRunner
from ascend_llm.compare.run.runner import Runner
from ascend_llm.compare.run.w8a8 import Quantizer
from ascend_llm.compare.run.widening import ExpertsOnDisk, plain_product
from ascend_llm.compare.stages import COUNTS, EXPERT_IDS, EXPERT_WEIGHTS, ROW_INDEX, Taps


def diagnose(runner: Runner | TeamRunner, taps: Taps, reference: Taps, quantizer: Quantizer) -> MoeDiagnosis:
    """taps: of a run on the loaded layer that followed the reference's experts and was fed nothing else."""
    rows, stored, index = runner.workload.steps["prefill"], runner.stored, runner.part.layer
    assert index is not None
    ids, row_index, counts = reference[EXPERT_IDS][rows], taps[ROW_INDEX][rows], taps[COUNTS][0]
    x, down, weights, out = (taps[name][rows] for name in ("ffn_norm", "moe.down", EXPERT_WEIGHTS, "moe.out"))
    pieces = stored.layout.layer(index).experts
    disk = {
        role: ExpertsOnDisk(stored.shards, stack, quantizer.slices(role, True))
        for role, stack in pieces.items()
    }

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
        stacks=check_stacks(runner) if isinstance(runner, Runner) else runner.check_stacks(),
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
