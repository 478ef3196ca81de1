"""transformers as the reference: its own config reader, loader and forward pass, watched through hooks."""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ascend_llm.compare.run.prompts import tap_bytes
from ascend_llm.compare.run.references import Reference
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import (
    EXPERT_IDS,
    EXPERT_ROWS,
    EXPERT_WEIGHTS,
    GROUP_LEAD,
    ROUTED,
    ROUTER_LOGITS,
    SCORES,
    SELECTED,
    SHARED_GATE,
    Taps,
    shapes_of,
    stage_in,
)
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.stored import StoredModel
from ascend_llm.runtime.layerwise import Section
from ascend_llm.util.host import host_memory

# In older releases Qwen's router gives probabilities as its logits, and Granite's gives no expert ids.
OLDEST_RELEASES = {
    "granitemoe": (5, 13),
    "llama": (5, 0),
    "qwen2": (5, 0),
    "qwen3": (5, 0),
    "qwen3_moe": (5, 6),
    # These are tested with no older release.
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), (5, 27)),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa"), (5, 27)),
}
WATCHED_ATTENTION = "ascend_llm_watched"
# For each module of a layer that may exist, the stages that its input and its output are.
LAYER_MODULES = {
    "input_layernorm": ("input", "attn_norm"),
    "self_attn.q_proj": (None, "attn.q"),
    "self_attn.k_proj": (None, "attn.k"),
    "self_attn.v_proj": (None, "attn.v"),
    "self_attn.q_norm": (None, "attn.q_norm"),
    "self_attn.k_norm": (None, "attn.k_norm"),
    "self_attn.o_proj": ("attn.gated", "attn.out"),
    "self_attn.q_a_proj": (None, "mla.q_a"),
    "self_attn.q_a_layernorm": (None, "mla.q_norm"),
    "self_attn.q_b_proj": (None, "mla.q"),
    "self_attn.kv_a_proj_with_mqa": (None, "mla.kv_a"),
    "self_attn.kv_a_layernorm": (None, "mla.latent"),
    "self_attn.indexer.wq_b": (None, "mla.index_q"),
    "self_attn.indexer.wk": (None, "mla.index_k"),
    "self_attn.indexer.k_norm": (None, "mla.index_k_norm"),
    "self_attn.indexer.weights_proj": (None, "mla.index_w"),
    "linear_attn": (None, "delta.out"),
    "post_attention_layernorm": ("ffn_input", "ffn_norm"),
    "mlp.gate_proj": (None, "gate"),
    "mlp.up_proj": (None, "up"),
    "mlp.down_proj": ("mlp.act", "mlp.out"),
    "mlp.experts": (None, ROUTED),
    "block_sparse_moe.experts": (None, ROUTED),
    **{
        f"mlp.{shared}.{part}_proj": stages
        for shared in ("shared_expert", "shared_experts")
        for part, stages in (
            ("gate", (None, "gate")),
            ("up", (None, "up")),
            ("down", ("moe.shared.act", "moe.shared.down")),
        )
    },
    "mlp.shared_expert_gate": (None, SHARED_GATE),
    "mlp": (None, "moe.out"),
    "": (None, "output"),
}
AFTER_RECURRENCE = ("delta.context", "delta.z", "delta.gated")  # its gated norm's inputs and output
# It expands the latents, and keeps the indexer's and the router's workings to itself.
HIDDEN = ("mla.q_latent", "mla.context", "mla.index_q_rope", "mla.index_k_rope", SCORES, GROUP_LEAD)
ROUTERS = ("mlp.gate", "block_sparse_moe.router")


class _ReachedLayer(Exception):
    """Ends the forward pass early."""


def _version() -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("transformers")
    return None


def obstacle(model: ModelUnderTest, workload: Workload) -> str | None:
    """Why transformers cannot be the reference."""
    version, stored, config = _version(), model.stored, model.stored.config
    if model.is_quantized:
        return "transformers cannot run quantised checkpoints without more packages, or ModelSlim's at all."
    if config.model_type not in OLDEST_RELEASES:
        return f"transformers has no code of its own for {config.model_type} models."
    major, minor = OLDEST_RELEASES[config.model_type]
    if version is None or tuple(map(int, re.findall(r"\d+", version))) < (major, minor):
        return f"transformers {major}.{minor} or later is not installed (`pip install -U transformers`)."
    width = 4 if stored.text_fields.text("dtype", "torch_dtype", default="float32") == "float32" else 2
    # The weights as stored, and one layer twice more: widened by transformers, and loaded by the backend.
    needed = stored.parameter_count() * (width + 8 / config.num_layers)
    needed += sum(tap_bytes(model.architecture, len(workload)))
    if needed > (free := host_memory()[0]):
        return f"transformers would need about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free."
    return None


class TransformersReference(Reference):
    def __init__(self, model: ModelUnderTest, workload: Workload) -> None:
        self.workload, self.sections, self.notes = workload, model.sections, []
        self.description = f"transformers {_version()}, float32"
        self._model = model
        # It hides these, but the stages that follow from them check ours.
        in_recurrence = {stage for each in self.sections for stage in each.taps if stage.startswith("delta.")}
        self.borrowed = (*EXPERT_ROWS, *HIDDEN, *in_recurrence - {*AFTER_RECURRENCE, "delta.out"})

    def read(self, section: Section) -> Taps:
        if section == self.sections[0]:
            self._taps = _run(self._model, self.workload)
        return _in_our_shapes(self._taps.pop(section.name), section, self.workload)


def _run(tested: ModelUnderTest, workload: Workload) -> dict[str, Taps]:
    """By the name of the section."""
    model = _load(tested.stored)
    seen: dict[str, Taps] = {section.name: {} for section in tested.architecture.sections}
    for index, layer in enumerate(model.model.layers):
        _watch_layer(layer, seen[f"layers.{index}"], workload)
    _watch(model.model.norm, seen["head"], "final_input", "final_norm")
    _widen_while_running([model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head])
    if tested.layer is not None:
        model.model.layers[tested.layer].register_forward_hook(_stop)

    # All phases in one pass: the mask and the positions say what each token follows.
    mask = torch.zeros(workload.visible.shape).masked_fill(~workload.visible, -torch.inf)[None, None]
    config, masks = (
        tested.stored.config,
        {"full_attention": mask, "linear_attention": None, "indexed_attention": None},
    )
    has_kinds = config.delta or (config.latent and config.latent.indexer)
    with torch.no_grad(), contextlib.suppress(_ReachedLayer):
        seen["head"]["logits"] = model(
            torch.tensor([workload.tokens]),
            attention_mask=masks if has_kinds else mask,
            position_ids=torch.tensor([workload.positions]),
            use_cache=False,
        ).logits
    seen["embed"]["embed"] = seen["layers.0"]["input"]
    return {section.name: seen[section.name] for section in tested.sections}


def _load(stored: StoredModel) -> Any:
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend(module: Any, query: Tensor, key: Tensor, *others: Any, **options: Any) -> Any:
        module.taps.update({"attn.q_rope": query.transpose(1, 2), "attn.k_rope": key.transpose(1, 2)})
        if (indices := options.pop("indices", None)) is not None:
            module.taps[SELECTED] = indices
        results = sdpa_attention_forward(module, query, key, *others, **options)
        module.taps["attn.context"] = results[0]
        return results

    transformers.AttentionInterface.register(WATCHED_ATTENTION, attend)
    stored.check()
    sections = [stored.layout.ends(), *map(stored.layout.layer, range(stored.config.num_layers))]
    dtypes = {
        stored.shards.dtype(piece.name)
        for pieces in sections
        for piece in pieces
        if not piece.is_wide or stored.config.delta
    }
    try:
        with _no_progress_bar(transformers.utils.logging):
            return transformers.AutoModelForCausalLM.from_pretrained(
                stored.source.folder,
                dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,  # so that loading rounds nothing
                attn_implementation=WATCHED_ATTENTION,
                experts_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
            ).eval()
    except Exception as error:  # its config validators have a base class of their own
        reason = " ".join(str(error).split())
        raise InvalidInputError(
            f"transformers cannot load {stored.source.folder}: {reason:.300} Use `--reference reference`."
        ) from error


@contextlib.contextmanager
def _no_progress_bar(logging: Any) -> Iterator[None]:
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


def _watch_layer(layer: Any, taps: Taps, workload: Workload) -> None:
    def keep_routing(module: Module, inputs: Any, output: tuple[Tensor, ...]) -> None:
        if len(output) == 3 and not output[0].is_floating_point():  # Granite's order before 5.21
            output = output[::-1]
        taps.update(zip((ROUTER_LOGITS, EXPERT_WEIGHTS, EXPERT_IDS), output, strict=False))

    if hasattr(layer, "linear_attn"):
        _run_each_branch(layer.linear_attn, taps, workload)
    else:
        layer.self_attn.taps = taps
        if indexer := getattr(layer.self_attn, "indexer", None):
            _select_on_each_branch(indexer, workload)
    for name, module in layer.named_modules():
        if name in LAYER_MODULES:
            _watch(module, taps, *LAYER_MODULES[name])
        elif name in ROUTERS:
            module.register_forward_hook(keep_routing)


def _run_each_branch(mixer: Any, taps: Taps, workload: Workload) -> None:
    """No mask separates a recurrence's branches, so it runs on the path to each leaf in turn."""
    forward, in_norm = mixer.forward, list[Tensor]()
    leaves = sorted(set(range(len(workload))) - set(workload.parents))

    def on_paths(hidden_states: Tensor, **options: Any) -> Tensor:
        out = torch.empty_like(hidden_states)
        for path in workload.visible[leaves]:
            in_norm.clear()
            out[:, path] = forward(hidden_states[:, path], **options)
            for stage, values in zip(AFTER_RECURRENCE, in_norm, strict=True):
                rows = values.reshape(int(path.sum()), -1)
                taps.setdefault(stage, rows.new_empty(len(workload), rows.shape[1]))[path] = rows
        return out

    mixer.norm.register_forward_hook(lambda module, inputs, output: in_norm.extend([*inputs, output]))
    mixer.forward = on_paths


def _select_on_each_branch(indexer: Any, workload: Workload) -> None:
    """It takes no tree's mask either. A last run on all tokens is only for the hooks."""
    forward, leaves = indexer.forward, sorted(set(range(len(workload))) - set(workload.parents))

    def on_paths(hidden_states: Tensor, q_resid: Tensor, position_embeddings: Any, **_: Any) -> Tensor:
        def select(path: Tensor) -> Tensor:
            angles, counts = (
                tuple(each[:, path] for each in position_embeddings),
                torch.arange(len(path) + 1)[None],
            )
            positions: Tensor = forward(hidden_states[:, path], q_resid[:, path], angles, counts)
            return torch.where(positions < 0, -1, path[positions]).int()

        selected = torch.empty(1, len(workload), indexer.index_topk, dtype=torch.int32)
        for path in (sees.nonzero().flatten() for sees in workload.visible[leaves]):
            selected[:, path] = select(path)
        select(torch.arange(len(workload)))
        return selected

    indexer.forward = on_paths


def _watch(module: Module, taps: Taps, input_stage: str | None, output_stage: str) -> None:
    def keep(module: Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        taps[output_stage] = output[0] if isinstance(output, tuple) else output
        if input_stage:
            taps[input_stage] = inputs[0]

    module.register_forward_hook(keep)


def _widen_while_running(modules: list[Module]) -> None:
    """The arithmetic is all float32, at little more than the memory of the stored weights."""
    stored = {parameter: parameter.data for module in modules for parameter in module.parameters()}
    # One buffer for all: fresh memory costs more in page faults than the forward pass does.
    buffer = torch.empty(max(sum(map(Tensor.numel, module.parameters())) for module in modules))

    def widen(module: Module, _: object) -> None:
        free = buffer
        for parameter in module.parameters():
            own, free = free[: parameter.numel()], free[parameter.numel() :]
            parameter.data = own.view(parameter.shape).copy_(stored[parameter])

    for module in modules:
        module.register_forward_pre_hook(widen)


def _stop(*_: object) -> None:
    raise _ReachedLayer


def _in_our_shapes(taps: Taps, section: Section, workload: Workload) -> Taps:
    shapes = shapes_of(section, len(workload))
    taps = {stage_in(section, stage): tap for stage, tap in taps.items()}
    if "mla.k_rope" in shapes:
        rotary = slice(-shapes["mla.k_rope"][-1], None)
        taps["mla.q_rope"], taps["mla.k_rope"] = (
            taps["attn.q_rope"][..., rotary],
            taps["attn.k_rope"][..., 0, rotary],
        )
    if SELECTED in taps:
        positions = torch.tensor([*workload.positions, -1], dtype=torch.int32)[taps[SELECTED][0]]
        taps[SELECTED] = positions.sort(descending=True).values
    if "gate" in taps:
        taps["mlp.gate_up"] = taps["moe.shared.gate_up"] = torch.cat([taps["gate"], taps["up"]], -1)
    if "attn.gate" in shapes:
        taps["attn.q"], taps["attn.gate"] = taps["attn.q"].view(*shapes["attn.q"][:2], 2, -1).unbind(2)
    if ROUTED in taps and ROUTED not in shapes:
        taps["moe.out"] = taps[ROUTED]
    # Routers have changed what they return, and in which order, between releases.
    if EXPERT_IDS in shapes and (EXPERT_IDS not in taps or taps[EXPERT_IDS].is_floating_point()):
        raise InvalidInputError(
            f"The router of transformers {_version()} has no known form. Use `--reference reference`."
        )
    return {stage: taps[stage].reshape(shape) for stage, shape in shapes.items() if stage in taps}
