"""What one forward pass works on."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Step:
    """The new tokens of several sequences, packed end to end. Tensors are int32 unless they say otherwise.

    Causal sequences (prefill, decode, a single draft chain) come first, and those with a draft tree last.
    A token's position is its distance from the start of its text; its slot is where its key and value go.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: page * page_size + offset
    cos: Tensor  # [tokens, head_size / 2] float32, from each sequence's own RoPE
    sin: Tensor
    query_scale: Tensor | None  # [tokens] float32
    page_table: Tensor  # [sequences, pages]; unused entries name a valid page
    query_lengths: Tensor  # [sequences]
    kv_lengths: Tensor  # [sequences], the new tokens included
    tree_mask: Tensor | None  # [tree tokens, words]: bit j is set if the row sees its sequence's new token j
    logit_rows: Tensor  # [rows]: the tokens that need logits
    # Vendor attention takes its lengths from the host.
    host_query_lengths: tuple[int, ...]
    host_kv_lengths: tuple[int, ...]
    causal_sequences: int


class BareStep:
    """What every backend's prepared step has, so that a block can read the step's own tensors."""

    def __init__(self, step: Step) -> None:
        self.step = step
