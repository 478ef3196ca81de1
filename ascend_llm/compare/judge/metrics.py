"""How far two tensors are apart. Sums are in float64."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EXPERT_ROWS, GROUP_LEAD, SHARED_GATE

TINY = 1e-10


@dataclass(frozen=True)
class Difference:
    relative_l2: float
    by_phase: dict[str, float]  # the relative L2 error of each step's tokens
    max_abs: float
    max_at: list[int]  # the token comes first; a NaN counts as the largest error
    cosine: float
    nans: int
    infs: int
    first_values: list[float]
    first_expected: list[float]


@dataclass(frozen=True)
class LogitAgreement:
    mean_kl: float  # of the reference's distribution from the tested one, in nats
    max_kl: float
    top1_agreement: float
    first_differing_token: int | None = None  # the first token after which the two predict differently
    predicted: int | None = None
    expected: int | None = None
    expected_lead: float | None = None  # by how much the reference prefers its own prediction


def norm(x: Tensor, dim: int | None = None) -> Tensor:
    result: Tensor = vector_norm(x, dim=dim, dtype=torch.float64)
    return result


def relative_l2(got: Tensor, expected: Tensor) -> float:
    return float(norm(got.float() - expected.float()) / (norm(expected.float()) + TINY))


def row_errors(stage: str, got: Tensor, expected: Tensor) -> Tensor:
    """The relative L2 error of each token, as [tokens, 1], or [tokens, top_k] for each of its experts.

    Over a whole tensor, the first token's huge activations would hide a fault in any other.
    """
    shape = (len(got), got.shape[1] if stage in EXPERT_ROWS else 1, -1)
    got, expected = got.float().reshape(shape), expected.float().reshape(shape)
    least_size = (
        1 if stage in (SHARED_GATE, GROUP_LEAD) else TINY
    )  # a single number may be near zero by chance
    return norm(got - expected, 2) / (norm(expected, 2) + least_size)


def rms(errors: Tensor) -> float:
    return float(errors.square().mean().sqrt())


def difference(got: Tensor, expected: Tensor, workload: Workload) -> Difference:
    got, expected = got.float(), expected.float()
    error = (got - expected).flatten(1)
    errors, sizes = norm(error, 1), norm(expected.flatten(1), 1)  # [tokens]
    worst = error.abs().argmax()
    distance, size, own_size = norm(errors), norm(sizes), norm(got)
    finite = bool(own_size.isfinite())
    return Difference(
        relative_l2=float(distance / (size + TINY)),
        by_phase={
            phase: float(norm(errors[rows]) / (norm(sizes[rows]) + TINY))
            for phase, rows in workload.steps.items()
        },
        max_abs=abs(float(error.flatten()[worst])),
        max_at=[int(index) for index in torch.unravel_index(worst, got.shape)],
        # By the law of cosines, which spares a pass over the tensors.
        cosine=float(((own_size**2 + size**2 - distance**2) / (2 * own_size * size + TINY**2)).clamp(-1, 1)),
        nans=0 if finite else int(got.isnan().sum()),
        infs=0 if finite else int(got.isinf().sum()),
        first_values=got.flatten()[:4].tolist(),
        first_expected=expected.flatten()[:4].tolist(),
    )


def logit_agreement(got: Tensor, expected: Tensor) -> LogitAgreement:
    def divergence(own: Tensor, other: Tensor) -> Tensor:  # a row at a time, since float64 logits are large
        own, other = own.double().log_softmax(0), other.double().log_softmax(0)
        return functional.kl_div(own, other, reduction="sum", log_target=True).clamp(min=0)

    divergences = torch.stack([divergence(*rows) for rows in zip(got, expected, strict=True)])
    differing = (got.argmax(1) != expected.argmax(1)).nonzero().flatten().tolist()
    summary = (float(divergences.mean()), float(divergences.max()), 1 - len(differing) / len(got))
    if not differing:
        return LogitAgreement(*summary)
    token = differing[0]
    own, other = int(got[token].argmax()), int(expected[token].argmax())
    return LogitAgreement(*summary, token, own, other, float(expected[token, other] - expected[token, own]))
