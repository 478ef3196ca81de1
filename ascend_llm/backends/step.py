"""What one forward pass works on."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# The first two state slots, and the first two rows of the log. Nobody writes the blank one, which is all
# zeros, and no request reads the spare one.
BLANK, SPARE, FIRST_USABLE = 0, 1, 2
MAX_GRAPH_TOKENS = 256  # a larger step keeps a device busy for longer than its launches take


class PackedRun(NamedTuple):
    """Adjacent tokens of a step that continue one recurrent state.

    The state in slot `source` takes the first `tokens`, and is written to slot `target`. The `drafts` after
    them see that state and leave it alone. Each writes what it would add to the state in a row of the log,
    from which a later commit takes the accepted ones.
    """

    source: int
    target: int
    first_token: int
    tokens: int
    drafts: int


@dataclass(frozen=True)
class StateStep:
    """What recurrent layers need of a step. A run may read what an earlier run of the step wrote."""

    runs: Tensor  # [runs, 5]: PackedRuns that cover the step's tokens in order
    parents: Tensor  # [tokens]: the token that each follows, or -1 - run if that came in an earlier step
    log_rows: Tensor  # [tokens], of which only the drafts' matter
    host_runs: tuple[PackedRun, ...]


@dataclass(frozen=True)
class Step:
    """The new tokens of several sequences, packed end to end. Tensors are int32 unless they say otherwise.

    Causal sequences (prefill, decode, a single draft chain) come first, and those with a draft tree last.
    A token's position is its distance from the start of its text; its slot is where its key and value go.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: page * page_size + offset
    cos: Tensor  # [tokens, rotary_size / 2] float32, from each sequence's own RoPE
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
    states: StateStep | None = None  # only if the model has recurrent layers


class BareStep:
    """What every backend's prepared step has, so that a block can read the step's own tensors."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.selected: Tensor | None = None  # the last indexer's choice of keys, which later layers may share

    @property
    def states(self) -> StateStep:
        assert self.step.states is not None
        return self.step.states
