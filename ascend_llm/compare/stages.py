"""The parts that a model is compared in, and the names and shapes of their taps."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ascend_llm.models.config import ModelConfig

# One part's tensors on the host, by stage ("moe.out"). The first axis is the token.
Taps = dict[str, Tensor]

EXPERT_IDS, EXPERT_WEIGHTS, ROUTER_LOGITS = "moe.topk_idx", "moe.topk_w", "moe.router_logits"
COUNTS, ROW_INDEX = "moe.counts", "moe.row_idx"
INTEGER_STAGES = (EXPERT_IDS, COUNTS, ROW_INDEX)
# A backend sorts these rows by expert. We keep them as [tokens, top_k, width], whatever the steps were.
EXPERT_ROWS = ("moe.expanded_x", "moe.gate_up", "moe.act", "moe.down")
SUMMED = ("attn.out", "mlp.out", "moe.down", "moe.out")  # over the ranks
AFTER_ROUTING = (EXPERT_WEIGHTS, *EXPERT_ROWS, "moe.out", "output")


class Product(NamedTuple):
    source: str  # the stage that is its input
    role: str  # of its weight
    parts: slice = slice(None)  # of that weight


PRODUCTS = {
    "attn.q": Product("attn_norm", "qkv", slice(0, 1)),
    "attn.k": Product("attn_norm", "qkv", slice(1, 2)),
    "attn.v": Product("attn_norm", "qkv", slice(2, 3)),
    "attn.out": Product("attn.context", "output"),
    "mlp.gate_up": Product("ffn_norm", "gate_up"),
    "mlp.out": Product("mlp.act", "down"),
    ROUTER_LOGITS: Product("ffn_norm", "router"),
    "moe.gate_up": Product("moe.expanded_x", "gate_up"),
    "moe.down": Product("moe.act", "down"),
    "logits": Product("final_norm", "head"),
}


@dataclass(frozen=True)
class Part:
    """What is loaded at one time: the embedding, one layer, or the final norm with the head."""

    name: str
    layer: int | None = None

    @classmethod
    def of_layer(cls, index: int) -> "Part":
        return cls(f"layers.{index}", index)

    @property
    def prefix(self) -> str:
        return "" if self.layer is None else f"{self.name}."

    @property
    def entry(self) -> str:
        """The stage that holds the stream on its way in."""
        return "final_input" if self == HEAD else "input"


EMBED, HEAD = Part("embed"), Part("head")


@dataclass(frozen=True)
class Sizes:
    """All of a config that the taps' shapes depend on."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_size: int
    num_experts: int
    top_k: int
    expert_size: int
    moe_layers: tuple[int, ...]
    qk_norm: bool

    OF_EXPERTS = ("num_experts", "top_k", "expert_size")  # 0 in a dense model

    @classmethod
    def of(cls, config: ModelConfig) -> "Sizes":
        moe = config.moe
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_layers=config.num_layers,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            mlp_size=config.mlp_size,
            num_experts=moe.num_experts if moe else 0,
            top_k=moe.top_k if moe else 0,
            expert_size=moe.expert_size if moe else 0,
            moe_layers=tuple(sorted(config.moe_layers)),
            qk_norm=config.qk_norm,
        )

    def differences(self, wanted: "Sizes") -> str:
        """Empty if there are none."""
        own, other = vars(self), vars(wanted)
        return "; ".join(f"{key} {own[key]}, not {other[key]}" for key in own if own[key] != other[key])

    def shapes(self, part: Part, tokens: int, steps: int = 1) -> dict[str, tuple[int, ...]]:
        """Each stage of a part, in the order that they are computed."""
        stream = (tokens, self.hidden_size)
        if part == EMBED:
            return {"embed": stream}
        if part == HEAD:
            return {"final_input": stream, "final_norm": stream, "logits": (tokens, self.vocab_size)}
        query, key = (tokens, self.num_heads, self.head_size), (tokens, self.num_kv_heads, self.head_size)
        shapes: dict[str, tuple[int, ...]] = {"input": stream, "attn_norm": stream}
        shapes |= {"attn.q": query, "attn.k": key, "attn.v": key}
        if self.qk_norm:
            shapes |= {"attn.q_norm": query, "attn.k_norm": key}
        shapes |= {"attn.q_rope": query, "attn.k_rope": key, "attn.context": query, "attn.out": stream}
        shapes |= {"ffn_input": stream, "ffn_norm": stream}
        if part.layer in self.moe_layers:
            slots = (tokens, self.top_k)
            widths = (self.hidden_size, 2 * self.expert_size, self.expert_size, self.hidden_size)
            shapes |= {ROUTER_LOGITS: (tokens, self.num_experts), EXPERT_IDS: slots, EXPERT_WEIGHTS: slots}
            shapes |= {COUNTS: (steps, self.num_experts), ROW_INDEX: slots}
            shapes |= {stage: (*slots, width) for stage, width in zip(EXPERT_ROWS, widths, strict=True)}
            shapes["moe.out"] = stream
        else:
            shapes |= {"mlp.gate_up": (tokens, 2 * self.mlp_size), "mlp.act": (tokens, self.mlp_size)}
            shapes["mlp.out"] = stream
        return shapes | {"output": stream}


def parts_of(sizes: Sizes, layer: int | None) -> list[Part]:
    """One layer, or the whole model."""
    if layer is not None:
        return [Part.of_layer(layer)]
    return [EMBED, *map(Part.of_layer, range(sizes.num_layers)), HEAD]
