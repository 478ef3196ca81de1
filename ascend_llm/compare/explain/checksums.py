"""Checksums of the matrices whose products are summed over the ranks, one for each input column.

A trace holds only the sums. These tell in which rank's columns its checkpoint differs from another.
"""

import torch
from torch import Tensor

from ascend_llm.backends.quantized import as_float
from ascend_llm.checkpoint.formats.modelslim import read_part
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.compare.stages import EXPERT_IDS, Part, Taps
from ascend_llm.models.stored import StoredModel

MATRICES = {"attn.out": "output", "mlp.out": "down"}


def checksums(stored: StoredModel, part: Part, taps: Taps) -> Taps:
    """By stage, [matrices, in]. An expert that no token of `taps` chose is not read, and has NaN."""
    if part.layer is None:
        return {}
    pieces = stored.layout.layer(part.layer)

    def checksum(piece: Piece) -> Tensor:
        matrix = as_float(read_part(stored.shards, piece))
        return torch.arange(len(matrix), dtype=torch.float64).square().cos().float() @ matrix.float()

    sums = {
        stage: checksum(pieces.matrices[role].parts[0])[None]
        for stage, role in MATRICES.items()
        if role in pieces.matrices
    }
    if experts := pieces.experts.get("down"):
        chosen, unread = (
            set(taps[EXPERT_IDS].flatten().tolist()),
            torch.full(experts[0][0].sliced_shape[1:], torch.nan),
        )
        sums["moe.down"] = torch.stack(
            [checksum(piece) if e in chosen else unread for e, (piece,) in enumerate(experts)]
        )
    stored.shards.unmap()
    return sums
