"""What was seen of another engine's run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import Taps
from ascend_llm.runtime.layerwise import Section


@dataclass
class Recording:
    """It may have any of the taps. Where it has the logits of only some tokens, `logit_rows` lists those."""

    description: str
    workload: Workload
    dtype: torch.dtype
    read: Callable[[Section], Taps]  # in our shapes
    notes: list[str] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    facts: dict[str, object] = field(default_factory=dict)
