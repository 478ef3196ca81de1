"""Checks the experts' weights as a backend holds them against the checkpoint."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.backends.quantized import Int8Part, Part, int8s
from ascend_llm.compare.judge.metrics import TINY, norm
from ascend_llm.compare.report.results import StackCheck
from ascend_llm.compare.run.runner import Runner, StageError
from ascend_llm.compare.run.w8a8 import Quantizer, doubt_of
from ascend_llm.compare.run.widening import ExpertsOnDisk, plain_product
from ascend_llm.models.decoder import Layer

SAMPLED_INPUTS = 4
ONE_ROUNDING = torch.finfo(torch.bfloat16).eps / 2


def check_stacks(runner: Runner) -> dict[str, StackCheck]:
    """Of the loaded layer, by stage."""
    assert runner.part.layer is not None
    stored = runner.stored
    return {
        f"moe.{role}": _check_stack(runner, role, ExpertsOnDisk(stored.shards, stack))
        for role, stack in stored.layout.layer(runner.part.layer).experts.items()
    }


def _check_stack(runner: Runner, role: str, disk: ExpertsOnDisk) -> StackCheck:
    """A one-hot input makes the grouped product return one row of [in, out] exactly, in any layout.

    This also reaches the experts that no token of the prompt chose.
    """
    backend, layer = runner.backend, runner.module
    assert isinstance(layer, Layer)
    first = disk.read(0).parts
    quantized = int8s(first)
    inputs = torch.linspace(0, first[0].shape[1] - 1, SAMPLED_INPUTS).long()
    one_hot = functional.one_hot(inputs, first[0].shape[1]).float()
    if static := quantized and quantized[0].static:
        # About 32 steps, in both directions: 1 may be far outside the calibrated range, or round to 0.
        one_hot *= 2.0 ** round(math.log2(32 * static.scale)) * (-1) ** torch.arange(SAMPLED_INPUTS)[:, None]
    counts = torch.full((len(disk),), SAMPLED_INPUTS).to(backend.device)
    try:
        rows = runner.upload(one_hot.repeat(len(disk), 1))
        held = backend.grouped_matmul(rows, layer.weights[role], counts).cpu()
    except Exception as error:  # vendor operators raise anything
        raise StageError(runner.part, f"moe.{role}", "prefill", error) from error
    held = held.float().view(len(disk), SAMPLED_INPUTS, -1)

    samples, scales = [], []
    for expert in range(len(disk)):
        matrix = disk.read(expert)
        if static:  # a quotient near a tie may round either way
            ways = [Quantizer(), Quantizer(doubt=doubt_of(backend.dtype))]
            usual, other = (plain_product(one_hot, matrix, way) for way in ways)
            nearer = norm(held[expert] - other, 1) < norm(held[expert] - usual, 1)
            samples.append(torch.where(nearer[:, None], other, usual))
        else:
            samples.append(torch.cat([_columns(part, inputs) for part in matrix.parts]).T)
        if quantized:
            scales.append(torch.cat([part.scale for part in int8s(matrix.parts)]))
    wanted = torch.stack(samples) if quantized else torch.stack(samples).to(backend.dtype).float()
    # Devices may flush the smallest values to zero. An int8 product also rounds its scale and its result.
    slack = ONE_ROUNDING * (2 if quantized else 1)

    def equal(own: Tensor, others: Tensor) -> Tensor:
        return norm((own - others).flatten(1), 1) <= slack * norm(others.flatten(1), 1) + TINY

    def source(expert: int, others: Tensor) -> int | None:
        return next(iter(equal(held[expert], others).nonzero().flatten().tolist()), None)

    def rescaled(expert: int) -> Tensor:
        return wanted[expert] * (torch.stack(scales) / scales[expert]).nan_to_num(0, 0, 0)[:, None]

    wrong = (~equal(held, wanted)).nonzero().flatten().tolist()
    corners = [x[min(wrong, default=0), :, :4].tolist() for x in (held, wanted)]
    agrees = held.isclose(wanted, slack, torch.finfo(backend.dtype).tiny) if quantized else held == wanted
    return StackCheck(
        stored_bytes=len(disk)
        * sum((part.values if isinstance(part, Int8Part) else part).nbytes for part in first),
        values=held.numel(),
        bit_mismatches=int((~agrees).sum()),
        wrong_experts=wrong,
        holds=[source(expert, wanted) for expert in wrong],
        scales_of=[source(expert, rescaled(expert)) if quantized else None for expert in wrong],
        corner=corners[0],
        corner_on_disk=corners[1],
    )


def _columns(part: Part, inputs: Tensor) -> Tensor:
    if isinstance(part, Int8Part):
        return Int8Part(part.values[:, inputs], part.scale).dequantized()
    return part[:, inputs]
