"""Names the likely cause of a fault: each common mistake is made on purpose, to see if it gives that output.

Mistakes are known by their stage's name. A stage of a new block gets those of any stage and any product.
"""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.compare.explain.differences import differences, weight_names
from ascend_llm.compare.explain.evidence import MOST_UNEXPLAINED, NORMS, Evidence, Mistakes
from ascend_llm.compare.explain.latent import in_latent_attention, in_sigmoid_routing
from ascend_llm.compare.explain.products import in_products
from ascend_llm.compare.explain.recurrence import in_convolution, in_delta_rule
from ascend_llm.compare.explain.rope import in_rope
from ascend_llm.compare.judge import routing
from ascend_llm.compare.run.widening import ExpertsOnDisk
from ascend_llm.compare.stages import (
    EXPERT_IDS,
    EXPERT_ROWS,
    EXPERT_WEIGHTS,
    ROUTER_LOGITS,
    SCORES,
    finalize_stage,
)
from ascend_llm.models.blocks.latent import EPSILON as LATENT_EPSILON
from ascend_llm.models.stored import StoredModel

GATED = {"attn.gated": ("attn.context", "attn.gate"), "delta.gated": ("delta.norm", "delta.z")}


def likely_cause(evidence: Evidence, stored: StoredModel | None) -> str | None:
    if cause := _not_finite(evidence):
        return cause
    if stored and evidence.exact is not None and evidence.unexplained(evidence.exact) < MOST_UNEXPLAINED:
        return _other_model(evidence, evidence.exact, stored)
    return _known_mistake(evidence, stored)


def _known_mistake(evidence: Evidence, stored: StoredModel | None) -> str | None:
    # These come first, because a fitted factor would always beat the one that has a name.
    if stored and (named := evidence.best_of(in_sigmoid_routing(evidence, stored))):
        return named
    need_the_model = (
        in_norms,
        in_rope,
        in_attention,
        in_latent_attention,
        in_convolution,
        in_delta_rule,
        in_products,
        in_experts,
    )
    specific = [mistakes(evidence, stored) for mistakes in need_the_model] if stored else []
    likeliest = evidence.best_of(itertools.chain(*specific, in_any_stage(evidence)))
    return likeliest or evidence.best_of(in_each_channel(evidence))


def _other_model(evidence: Evidence, exact: Tensor, stored: StoredModel) -> str:
    """The tested side computes its checkpoint as plain float32 does. Either side may be the right one."""
    mirrored = dataclasses.replace(
        evidence, got=evidence.expected, known=evidence.known | {evidence.stage: exact}
    )
    difference = mirrored.best_of(differences(mirrored, stored))
    if not difference and (mistake := _known_mistake(mirrored, stored)):
        difference = f"Seen from the tested checkpoint, the reference differs like this: {mistake}"
    if not difference and (names := weight_names(evidence, stored)):
        difference = f"They differ in {names}."
    finding = "The arithmetic is right, but the two sides have other weights or settings."
    return f"{finding} {difference}" if difference else finding


def _not_finite(evidence: Evidence) -> str | None:
    for side, values in (("reference", evidence.expected), ("output", evidence.got)):
        if values.isfinite().all():
            continue
        first = (~values.isfinite()).nonzero()[0].tolist()
        cause = f"The {side} has {int(values.isnan().sum())} NaN and {int(values.isinf().sum())} Inf, "
        cause += f"the first at {first}."
        largest = max(float(tap.abs().max()) for tap in evidence.known.values())
        if evidence.dtype == torch.float16 and largest > torch.finfo(torch.float16).max:
            cause += f" Values here reach {largest:.3g}, more than float16 holds: use bfloat16."
        return cause
    return None


def in_any_stage(evidence: Evidence) -> Mistakes:
    expected = evidence.expected
    yield "The output is zero, as if it had never been written.", torch.zeros_like(expected)
    if abs(gain := evidence.gain) > 1e-3:
        yield f"The output is {gain:.4g} times what it should be: a wrong scale factor.", gain * expected
    if evidence.stage.endswith("gate_up"):
        yield "The gate and up projections are swapped.", expected.roll(expected.shape[-1] // 2, -1)
    gate_up = evidence.known.get(evidence.stage.replace(".act", ".gate_up"))
    if evidence.stage.endswith(".act") and gate_up is not None:
        gate, up = gate_up.chunk(2, -1)
        yield "SwiGLU has gate and up swapped.", functional.silu(up) * gate
        yield "The activation is GELU, not SiLU.", functional.gelu(gate) * up
    if evidence.stage in GATED and set(GATED[evidence.stage]) <= evidence.known.keys():
        x, gate = (evidence.known[stage] for stage in GATED[evidence.stage])
        yield "The gate is not applied.", x
        yield "The gate is a sigmoid, not a SiLU.", x * gate.sigmoid()
        yield "The gate is a SiLU, not a sigmoid.", x * functional.silu(gate)
    if evidence.stage == EXPERT_WEIGHTS and {ROUTER_LOGITS, EXPERT_IDS} <= evidence.known.keys():
        if SCORES in evidence.known:
            return
        shares = evidence.known[ROUTER_LOGITS].softmax(1).gather(1, evidence.known[EXPERT_IDS].long())
        yield "The top-k weights are not renormalised to sum to 1.", shares
        yield "The top-k weights are renormalised, unlike this model's.", shares / shares.sum(1, keepdim=True)


def in_norms(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if evidence.stage not in NORMS:
        return
    source, role = NORMS[evidence.stage]
    bias, vectors = torch.zeros(1), evidence.section.pieces(stored).vectors
    if piece := vectors.get(f"{role}_bias"):
        bias = stored.shards.read(piece).float()
        yield from evidence.bias_mistakes(bias, f"The norm's bias {piece.name}")
    right, expected = (
        (LATENT_EPSILON if evidence.stage.startswith("mla.") else stored.config.norm_epsilon),
        evidence.expected - bias,
    )
    weight, offset = stored.shards.read(vectors[role]).float(), vectors[role].offset
    mistake = (
        "The norm multiplies by its weight, not by 1 + weight."
        if offset
        else "The norm adds 1 to its weight."
    )
    yield mistake, expected * ((weight + 1 - offset) / (weight + offset)).nan_to_num(0, 0, 0) + bias
    # Another epsilon scales each row by a factor that depends on its mean square, so solve for it.
    power = evidence.known[source].square().mean(-1, keepdim=True)
    gains = ((evidence.got - bias) * expected).sum(-1, keepdim=True) / expected.square().sum(-1, keepdim=True)
    used = float(((power + right) / gains.square() - power).median())
    if used > -right:
        output = expected * ((power + right) / (power + used)).sqrt() + bias
        yield f"The norm's epsilon is about {max(used, 0):.1e}, not {right:g}.", output


def in_attention(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if evidence.stage != "attn.context":
        return
    query, key, value = (evidence.known[f"attn.{name}"].transpose(0, 1) for name in ("q_rope", "k_rope", "v"))
    workload, right_scale = evidence.workload, stored.config.attention_scale
    visible, group = workload.visible, len(query) // len(key)

    def attend(sees: Tensor, k: Tensor = key, v: Tensor = value, scale: float = right_scale) -> Tensor:
        out = functional.scaled_dot_product_attention(query, k, v, sees, scale=scale, enable_gqa=True)
        return out.transpose(0, 1)

    if tree := workload.steps.get("tree"):
        leaky = visible.clone()
        leaky[tree, tree] = torch.ones_like(leaky[tree, tree]).tril()
        leaked = attend(leaky)
        yield "The tree mask leaks: a draft token sees earlier branches, as under a causal mask.", leaked
        last = workload.steps["accepted"].start
        stale = visible.clone()
        stale[last:, :last] = torch.arange(last) < workload.positions[last]
        yield "The keys and values of an accepted branch were not moved into place.", attend(stale)
    unmasked = visible.clone()
    for rows in workload.steps.values():
        unmasked[rows, rows] = True
    yield "The mask leaks or is missing: a token sees all tokens of its step.", attend(unmasked)
    late_key, late_value = (functional.pad(x, (0, 0, 1, 0))[:, :-1] for x in (key, value))
    late = attend(visible, late_key, late_value)
    yield "The KV slots are off by one: keys and values are written a slot late.", late
    tiled = attend(visible, key.repeat(group, 1, 1), value.repeat(group, 1, 1))
    yield "Query heads take the KV heads in turn, not in groups.", tiled
    for scale in (1.0, query.shape[-1] ** -0.5):
        yield f"The scores are scaled by {scale:.4g}, not {right_scale:.4g}.", attend(visible, scale=scale)


def in_experts(evidence: Evidence, stored: StoredModel) -> Mistakes:
    known, product = evidence.known, evidence.product

    def by_step(compute: Callable[..., Tensor], *arguments: object) -> Tensor:
        """Rows are sorted by expert within each step."""
        steps = evidence.workload.steps.values()
        return torch.cat([compute(rows, known[EXPERT_IDS][rows], *arguments) for rows in steps])

    def finalize(rows: slice, ids: Tensor, convention: str) -> Tensor:
        index = routing.by_convention(routing.expanded_rows(ids))[convention]
        gathered = routing.sorted_by_expert(known["moe.down"][rows], ids)[index]
        return routing.manual_finalize(gathered, known[EXPERT_WEIGHTS][rows])

    def up_to_each_count(rows: slice, ids: Tensor, source: str, experts: ExpertsOnDisk) -> Tensor:
        x = routing.sorted_by_expert(known[source][rows], ids)
        out, start = x.new_zeros(len(x), experts.width), 0
        for expert, end in enumerate(routing.expert_counts(ids, len(experts)).tolist()):
            if end > start:
                out[start:end] = experts.matrix(expert).multiply(x[start:end])
            start = end
        return out[routing.expanded_rows(ids)]

    if evidence.stage == finalize_stage(evidence.section):
        for name in routing.by_convention(known[EXPERT_IDS]):
            if name != routing.OUR_CONVENTION:
                output = by_step(finalize, name)
                yield f"Finalize reads the row index as {name}, not as it is written.", output
        yield "Finalize does not weight the experts.", known["moe.down"].sum(1)
    if product and evidence.stage in EXPERT_ROWS:
        experts = ExpertsOnDisk(stored.shards, evidence.section.pieces(stored).experts[product.role])
        output = by_step(up_to_each_count, product.source, experts)
        yield "The grouped product reads the counts as running sums.", output


def in_each_channel(evidence: Evidence) -> Mistakes:
    """A factor for each channel fits many mistakes, and any few rows, so this is the last resort."""
    got, expected = evidence.wrong_rows
    if evidence.product and len(got) >= 4:
        gains = ((got * expected).sum(0) / expected.square().sum(0)).nan_to_num(1)
        output = (evidence.expected.reshape(-1, len(gains)) * gains).view_as(evidence.got)
        yield "Each output channel is off by a factor of its own: check the weights' scales.", output
