"""Mistakes in latent attention, its indexer and sigmoid routing that other engines have shipped."""

import torch
from torch import Tensor

from ascend_llm.backends.torch_ops.attention import deinterleave, rotate
from ascend_llm.backends.weights import as_float
from ascend_llm.checkpoint.formats.base import read_weight
from ascend_llm.compare.explain.evidence import Evidence, Mistakes
from ascend_llm.compare.judge.selection import places
from ascend_llm.compare.stages import (
    EXPERT_IDS,
    EXPERT_WEIGHTS,
    ROUTED,
    ROUTER_LOGITS,
    SCORES,
    SELECTED,
    Taps,
)
from ascend_llm.models.blocks.latent import LatentAttention
from ascend_llm.models.blocks.sigmoid_moe import SigmoidMoe
from ascend_llm.models.stored import StoredModel

PAIRINGS = {True: "neighbouring channels (interleaved)", False: "the two halves"}


def in_sigmoid_routing(evidence: Evidence, stored: StoredModel) -> Mistakes:
    moe, known = stored.config.moe, evidence.known
    if not isinstance(moe, SigmoidMoe) or evidence.stage not in (EXPERT_WEIGHTS, ROUTED, "moe.out"):
        return

    def output(weights: Tensor) -> Tensor:
        """Where the weights cannot be seen, they show in the experts' sum."""
        if evidence.stage == EXPERT_WEIGHTS:
            return weights
        return evidence.expected + ((weights - known[EXPERT_WEIGHTS])[..., None] * known["moe.down"]).sum(1)

    ids, logits, scale = known[EXPERT_IDS].long(), known[ROUTER_LOGITS], moe.routing.scale
    shares, scores, softmax = (
        each.gather(1, ids) for each in (logits.sigmoid(), known[SCORES], logits.softmax(1))
    )
    yield (
        "The routing bias is in the experts' weights, but it may only choose the experts.",
        output(moe.weigh(scores)),
    )
    yield f"The experts' weights lack routed_scaling_factor, {scale:g}.", output(moe.weigh(shares) / scale)
    yield "routed_scaling_factor is applied twice.", output(scale * moe.weigh(shares))
    yield "The experts' weights are not renormalised.", output(scale * shares)
    yield "The router takes a softmax, not a sigmoid.", output(moe.weigh(softmax))


def in_latent_attention(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if (block := stored.config.latent) is None:
        return
    redo = _Recomputation(evidence, stored, block)
    pairings = {"RoPE": (block.is_interleaved, ("mla.q_rope", "mla.k_rope"))}
    if block.indexer:
        pairings["The indexer's RoPE"] = (
            block.indexer.is_interleaved,
            ("mla.index_q_rope", "mla.index_k_rope"),
        )
    for name, (right, stages) in pairings.items():
        words = f"{name} pairs {PAIRINGS[not right]}, but this model's pairs {PAIRINGS[right]}."
        if evidence.stage in stages:
            yield words, redo.rotated(evidence.stage, not right)
            if not right:  # a kernel for neighbours may also leave them in place
                yield words, redo.rotated(evidence.stage, True, in_place=True)
        elif redo.follows_attention and stages[0] in evidence.known:
            yield words, redo.output({stage: redo.rotated(stage, not right) for stage in stages})
    if not redo.follows_attention:
        return
    if (plain := block.query_size**-0.5) != block.scale:
        yield (
            f"The scores lack YaRN's scale (mscale squared), {block.scale / plain:.4g}.",
            redo.output({}, plain),
        )
    absorbed = (block.latent_size + block.rotary_size) ** -0.5 * block.scale / plain
    yield "The scores are scaled by the latent's size, not by the head's.", redo.output({}, absorbed)
    if block.indexer:
        yield "Attention ignores the indexer, and sees every key.", redo.output({}, is_dense=True)


class _Recomputation:
    """Computes the faulty stage again, with some step done in another way."""

    def __init__(self, evidence: Evidence, stored: StoredModel, block: LatentAttention) -> None:
        self._evidence, self._stored, self._block = evidence, stored, block
        self.follows_attention = evidence.stage in ("mla.context", "mla.values")

    def rotated(self, stage: str, interleaved: bool, *, in_place: bool = False) -> Tensor:
        known, size = self._evidence.known, self._block.rotary_size
        if stage.startswith("mla.index"):
            x = known["mla.index_q" if "_q_" in stage else "mla.index_k_norm"]
        else:
            x = known["mla.q" if stage == "mla.q_rope" else "mla.kv_a"][..., -size:]
        angles = torch.from_numpy(self._stored.config.rope.cos_sin(self._evidence.workload.positions))
        cos, sin = angles.repeat(1, 1, 2).view(2, len(x), *[1] * (x.ndim - 2), size)
        turned = rotate(deinterleave(x, size) if interleaved else x, cos, sin)
        return turned[..., deinterleave(torch.arange(x.shape[-1]), size).argsort()] if in_place else turned

    def output(self, changed: Taps, scale: float | None = None, *, is_dense: bool = False) -> Tensor:
        evidence, known = self._evidence, self._evidence.known | changed
        sees = evidence.workload.visible
        if "mla.index_q_rope" in changed:
            keys, pairs = (
                known["mla.index_k_rope"],
                zip(known["mla.index_w"], known["mla.index_q_rope"], strict=True),
            )
            totals = torch.stack([weights @ (query @ keys.T).relu() for weights, query in pairs])
            best = (
                totals.masked_fill(~sees, -torch.inf).topk(min(len(sees), known[SELECTED].shape[1])).indices
            )
            sees = sees & torch.zeros_like(sees).scatter(1, best, True)
        elif SELECTED in known and not is_dense:
            sees = places(known[SELECTED], evidence.workload)
        latents, rows = known["mla.latent"], []
        for query, rotary, seen in zip(known["mla.q_latent"], known["mla.q_rope"], sees, strict=True):
            scores = query @ latents[seen].T + rotary @ known["mla.k_rope"][seen].T
            rows.append((scores * (scale or self._block.scale)).softmax(-1) @ latents[seen])
        context = torch.stack(rows)
        if evidence.stage == "mla.context":
            return context
        piece = evidence.section.pieces(self._stored).parts_of("kv_up")[1]
        value_up = (
            as_float(read_weight(self._stored.shards, piece))
            .float()
            .view(context.shape[1], -1, context.shape[2])
        )
        return torch.einsum("thl,hvl->thv", context, value_up)
