"""The tiled layout, FRACTAL_NZ.

The wheel keeps each tensor's format, but simulated memory stays in row order whatever that says. So a kernel
that assumes NZ gets the right matrix from an NZ tensor, and a scrambled one from any other.
"""

from __future__ import annotations

from npu_sim.kernels.base import Compute, kernel
from torch import Tensor

ND, NZ = 2, 29
TILE_ROWS, TILE_COLUMNS = 16, 32  # of int8


def is_nz(weight: Tensor) -> bool:
    """The dispatcher notes it on the host's view of a grouped product's weights."""
    return getattr(weight, "is_nz", False)


def matrix_shape(weight: Tensor) -> tuple[int, ...]:
    """(groups, depth, width), also of weights given as tiles: [groups, width / 32, depth / 16, 16, 32]."""
    if weight.shape[3:] == (TILE_ROWS, TILE_COLUMNS):
        return len(weight), weight.shape[2] * TILE_ROWS, weight.shape[1] * TILE_COLUMNS
    if weight.dim() != 3 or weight.shape[1] % TILE_ROWS or weight.shape[2] % TILE_COLUMNS:
        raise NotImplementedError("The simulated NPU models only NZ weights of whole tiles.")
    return tuple(weight.shape)


def read_as_nz(weight: Tensor) -> Tensor:
    """Returns int8 [groups, depth, width], from memory that is taken for [groups, width / 32, depth, 32]."""
    groups, depth, width = matrix_shape(weight)
    if is_nz(weight):
        return weight.view(groups, depth, width)
    return weight.reshape(groups, width // TILE_COLUMNS, depth, TILE_COLUMNS).transpose(1, 2).flatten(2)


@kernel(on_310p=True)
def npu_format_cast(input: Tensor, acl_format: int) -> Compute:
    if acl_format not in (ND, NZ):
        raise NotImplementedError("The simulated NPU models npu_format_cast only to ND and FRACTAL_NZ.")
    return input.clone
