"""Tells our taps from the inputs and outputs of modules that are named as in transformers or vLLM."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_llm.compare.run.hugging_face import LAYER_MODULES, ROUTERS
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_WEIGHTS, ROUTED, ROUTER_LOGITS, Taps, stage_in
from ascend_llm.errors import InvalidInputError, quote
from ascend_llm.models.config import ModelConfig
from ascend_llm.runtime.layerwise import EMBED, HEAD, Section, sections_of

Stages = tuple[str | None, str]  # those that a module's input and output are
QKV, ROUTER = "qkv", "router"  # outputs that hold several stages
# What the experts' own module returns differs between engines, so it is left out.
IN_A_LAYER: dict[str, Stages] = {
    **{name: stages for name, stages in LAYER_MODULES.items() if stages[1] != ROUTED},
    **dict.fromkeys(ROUTERS, (None, ROUTER)),
    "self_attn.qkv_proj": (None, QKV),
    "linear_attn.norm": ("delta.context", "delta.gated"),
    "mlp.gate_up_proj": (None, "mlp.gate_up"),
    "mlp.shared_experts.gate_up_proj": (None, "moe.shared.gate_up"),
    "block_sparse_moe": (None, "moe.out"),
}
AT_THE_ENDS: dict[str, tuple[Section, Stages]] = {
    "embed_tokens": (EMBED, (None, "embed")),
    "norm": (HEAD, ("final_input", "final_norm")),
    "lm_head": (HEAD, (None, "unscaled logits")),
    "logits_processor": (HEAD, (None, "logits")),
}
OUTSIDE_THE_TEXT_MODEL = re.compile(r"(^|\.)(visual|vision_\w+|mtp)\.")


class Place(NamedTuple):
    section: str
    stages: Stages


class Call(NamedTuple):
    """One call of a module. A dump's tensors are read only when they are needed."""

    module: str
    place: Place
    inputs: Callable[[], list[Tensor]]
    outputs: Callable[[], list[Tensor]]


class ModuleNames:
    def __init__(self, config: ModelConfig, own: Mapping[str, str] | None) -> None:
        """own: the user's map from a module's name, with * for the layer, to the stage that it returns."""
        self._own = []
        if not isinstance(own, Mapping | None):
            raise InvalidInputError(f'names must be like {{"blocks.*.wq": "attn.q"}}, got {quote(own)}.')
        embed, *layers, head = sections_of(config)
        ends = dict.fromkeys(embed.taps, embed.name) | dict.fromkeys(head.taps, head.name)
        in_layers = {"output", *(stage for layer in layers for stage in layer.taps)}
        for pattern, stage in (own or {}).items():
            known = sorted(in_layers if "*" in str(pattern) else ends)
            if stage not in known or str(pattern).count("*") > 1:
                raise InvalidInputError(
                    f"names maps {quote(pattern)} to {quote(stage)}. Use one of {', '.join(known)}. "
                    "The name of a module in a layer has one * for the layer's number."
                )
            self._own.append((re.escape(str(pattern)).replace(r"\*", r"(\d+)"), ends.get(stage), stage))

    def place_of(self, module: str) -> Place | None:
        for pattern, end, stage in self._own:
            if found := re.fullmatch(pattern, module):
                return Place(end or f"layers.{int(found[1])}", (None, stage))
        if OUTSIDE_THE_TEXT_MODEL.search(module):
            return None
        if found := re.search(r"(?:^|\.)layers\.(\d+)(?:\.(.*))?$", module):
            stages = IN_A_LAYER.get(found[2] or "")
            return Place(f"layers.{found[1]}", stages) if stages else None
        section, stages = AT_THE_ENDS.get(module.rpartition(".")[2], (None, None))
        return Place(section.name, stages) if section and stages else None


class CallReader:
    def __init__(self, config: ModelConfig, calls: Sequence[Call], passes: Sequence[int]) -> None:
        """passes: the number of tokens in each forward pass, in order."""
        self._config, self._calls, self._passes = config, calls, passes
        self.notes: list[str] = []
        self.pass_ends = [sum(passes[: index + 1]) - 1 for index in range(len(passes))]

    def read(self, section: Section) -> Taps:
        found: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for call in self._calls:
            if call.place.section == section.name:
                for stage, tensor in self._stages_of(call, section):
                    found[stage][call.module].append(tensor.flatten())
        # Where two modules show one stage, the outer one, which ends later, has what the model goes on with.
        taps = {stage: torch.cat([*by_module.values()][-1]) for stage, by_module in found.items()}
        self._join_and_split(taps, section)
        shaped = {stage: self._shaped(stage, taps[stage], section) for stage in section.taps if stage in taps}
        return {stage: tap for stage, tap in shaped.items() if tap is not None}

    def _stages_of(self, call: Call, section: Section) -> Iterator[tuple[str, Tensor]]:
        (before, after), outputs = call.place.stages, call.outputs()
        if not outputs:
            return
        if after == ROUTER:
            yield from _routing(outputs, section)
            return
        # vLLM adds the last branch inside the next norm, and passes the stream on beside the result.
        has_stream = len(outputs) == 2 and outputs[0].shape == outputs[1].shape
        if before and (inputs := outputs[1:] if has_stream else call.inputs()):
            yield stage_in(section, before), inputs[0]
        if after == "unscaled logits":
            yield "logits", outputs[0] / self._config.logits_divisor
        elif after == "embed" and call.module.endswith("embed_tokens"):
            yield after, outputs[0] * self._config.embedding_scale
        elif not (after == "output" and has_stream):
            yield stage_in(section, after), outputs[0]

    def _join_and_split(self, taps: Taps, section: Section) -> None:
        """Where the engine joins other projections than we do. The taps are flat."""
        tokens = sum(self._passes)

        def width(stage: str) -> int:
            return math.prod(section.taps[stage].shape) if stage in section.taps else 0

        def has(name: str, size: int) -> bool:
            return size > 0 and name in taps and len(taps[name]) == tokens * size

        for stage in ("mlp.gate_up", "moe.shared.gate_up"):
            if has("gate", width(stage) // 2) and has("up", width(stage) // 2):
                taps[stage] = torch.cat([taps[name].view(tokens, -1) for name in ("gate", "up")], 1).flatten()
        widths = [width("attn.q") + width("attn.gate"), width("attn.k"), width("attn.v")]
        if has(QKV, sum(widths)):
            parts = taps[QKV].view(tokens, -1).split(widths, 1)
            taps |= {f"attn.{name}": part.flatten() for name, part in zip("qkv", parts, strict=True)}
        if width("attn.gate") and has("attn.q", widths[0]):  # each head's gate follows its query
            halves = taps["attn.q"].view(-1, 2, section.taps["attn.q"].shape[-1])
            taps["attn.q"], taps["attn.gate"] = halves[:, 0].flatten(), halves[:, 1].flatten()

    def _shaped(self, stage: str, flat: Tensor, section: Section) -> Tensor | None:
        shape = section.taps[stage].shape
        rows, rest = divmod(len(flat), math.prod(shape))
        counts = {sum(self._passes), *([len(self._passes)] if stage == "logits" else [])}
        if not rest and rows in counts and flat.is_floating_point() != (stage == EXPERT_IDS):
            return flat.view(rows, *shape)
        self.notes.append(f"{stage} is left out for its size or type, as if it were split or quantised.")
        return None


def _routing(outputs: list[Tensor], section: Section) -> Iterator[tuple[str, Tensor]]:
    """Routers differ in what they return, and in which order."""
    if EXPERT_IDS not in section.taps:
        return
    experts, top_k = (section.taps[stage].shape for stage in (ROUTER_LOGITS, EXPERT_IDS))
    for output in outputs:
        if output.shape[-1:] == top_k and output.ndim > 1 and top_k != experts:
            yield EXPERT_WEIGHTS if output.is_floating_point() else EXPERT_IDS, output
        elif output.shape[-1:] == experts and output.is_floating_point() and not _is_distribution(output):
            yield ROUTER_LOGITS, output


def _is_distribution(rows: Tensor) -> bool:
    return bool((rows >= 0).all() and ((rows.float().sum(-1) - 1).abs() < 0.02).all())
