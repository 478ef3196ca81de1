"""A model's taps as a comparison sees them. A stage is a tap's name without its layer, such as "moe.out"."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.errors import check_integer
from ascend_llm.models.blocks.moe import Moe
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.rope import Rope
from ascend_llm.runtime.layerwise import Section, sections_of

# One section's tensors on the host, by stage. The first axis is the token.
Taps = dict[str, Tensor]

# Routing has checks of its own, so these stages are known by name.
EXPERT_IDS, EXPERT_WEIGHTS, ROUTER_LOGITS = "moe.topk_idx", "moe.topk_w", "moe.router_logits"
COUNTS, ROW_INDEX = "moe.counts", "moe.row_idx"
SCORES, GROUP_LEAD = "moe.scores", "moe.group_lead"  # where a sigmoid and a bias decide, and not the logits
SELECTED = "mla.selected"  # the positions that an indexer chose
CHOICES = (EXPERT_IDS, SELECTED)  # one side follows the other's, so that a near-tie does not part them
INTEGER_STAGES = (*CHOICES, COUNTS, ROW_INDEX)
# A backend sorts these rows by expert. We keep them as [tokens, top_k, width], whatever the steps were.
EXPERT_ROWS = ("moe.expanded_x", "moe.gate_up", "moe.act", "moe.down")
ROUTED = "moe.routed"  # the experts' weighted sum, where a shared expert is still to be added
SHARED_GATE = "moe.shared.gate"

HEAD_SIZES = ("num_heads", "num_kv_heads", "head_size")
MODEL_SIZES = ("vocab_size", "hidden_size", "num_layers", *HEAD_SIZES, "mlp_size")
EXPERT_SIZES = ("num_experts", "top_k", "expert_size")  # 0 in a dense model


@dataclass(frozen=True)
class Architecture:
    """All that a comparison needs to know of a model without its weights. A trace stores it."""

    sizes: dict[str, Any]
    sections: list[Section]  # the embedding, each layer, and the head

    @classmethod
    def of(cls, config: ModelConfig) -> "Architecture":
        sizes = {name: getattr(config, name) for name in MODEL_SIZES}
        sizes |= {name: getattr(config.moe, name, 0) for name in EXPERT_SIZES}
        sizes |= {"moe_layers": tuple(sorted(config.moe_layers)), "qk_norm": config.qk_norm}
        return cls(sizes, [_with_output(section) for section in sections_of(config)])

    @classmethod
    def of_sizes(cls, fields: Fields) -> "Architecture":
        """Of a model with those `sizes`, and the plain attention, MLP and MoE blocks."""
        sizes: dict[str, Any] = {name: fields.integer(name) for name in MODEL_SIZES}
        check_integer(f"In {fields.origin}, num_layers", sizes["num_layers"], 1, 1 << 16)
        sizes |= {"moe_layers": frozenset(fields.integers("moe_layers")), "qk_norm": fields.flag("qk_norm")}
        experts = {name: fields.integer(name, low=1 if sizes["moe_layers"] else 0) for name in EXPERT_SIZES}
        # No shape depends on these.
        sizes |= {"max_positions": 1, "norm_epsilon": 0, "attention_scale": 1, "tied_embeddings": False}
        return cls.of(ModelConfig("", rope=Rope(np.zeros(0)), moe=Moe(**experts, renormalize=False), **sizes))

    def select(self, layer: int | None) -> list[Section]:
        """One layer, or the whole model."""
        return [section for section in self.sections if layer in (None, section.layer)]

    def differences(self, other: "Architecture") -> str:
        """In words. Empty if there are none."""
        differing = [name for name, size in self.sizes.items() if size != other.sizes[name]]
        if differing:
            return "; ".join(f"{name} {self.sizes[name]}, not {other.sizes[name]}" for name in differing)
        for own, theirs in zip(self.sections, other.sections, strict=True):
            if stages := {stage for stage, _ in shapes_of(own, 1).items() ^ shapes_of(theirs, 1).items()}:
                return f"{own.name} differs in {', '.join(sorted(stages))}"
        return ""


def _with_output(section: Section) -> Section:
    """A layer leaves its last sum to the next one's norm. A comparison makes that sum, and taps it."""
    if section.layer is None:
        return section
    return dataclasses.replace(section, taps={**section.taps, "output": section.taps["input"]})


def shapes_of(section: Section, tokens: int, steps: int = 1) -> dict[str, tuple[int, ...]]:
    """By stage. The counts have a row for each step, and all others for each token."""
    return {stage: (steps if stage == COUNTS else tokens, *tap.shape) for stage, tap in section.taps.items()}


def stage_in(section: Section, stage: str) -> str:
    """A module of one name makes another stage in another kind of attention."""
    others = {"attn.gated": ("attn.context", "mla.values"), "attn.out": ("mla.out",), "attn.q": ("mla.q",)}
    return next((name for name in (stage, *others.get(stage, ())) if name in section.taps), stage)


def finalize_stage(section: Section) -> str:
    return ROUTED if ROUTED in section.taps else "moe.out"


def branch_before(section: Section, stream: str) -> str:
    """The output of the block that is added to give `stream`, which is "ffn_input" or "output"."""
    stages = list(section.taps)
    return stages[stages.index(stream) - 1]
