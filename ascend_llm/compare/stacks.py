"""Checks the experts' weights as a backend holds them against the checkpoint."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.compare.metrics import TINY, norm
from ascend_llm.compare.results import StackCheck
from ascend_llm.compare.runner import Runner, StageError
from ascend_llm.compare.widening import ExpertsOnDisk
from ascend_llm.models.decoder import Layer

SAMPLED_INPUTS = 4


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
