"""Common mistakes, each computed on purpose, to see whether a faulty stage's output looks like it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ascend_llm.compare.explain.evidence import Evidence, Mistakes
from ascend_llm.compare.explain.products import in_products
from ascend_llm.compare.judge import routing
from ascend_llm.compare.run.widening import ExpertsOnDisk, plain_product
from ascend_llm.compare.stages import EXPERT_IDS, EXPERT_ROWS, EXPERT_WEIGHTS, PRODUCTS, ROUTER_LOGITS
from ascend_llm.models.stored import StoredModel

# The input of each norm, and the role of its weight.
NORMS = {
    "attn_norm": ("input", "attention_norm"),
    "ffn_norm": ("ffn_input", "ffn_norm"),
    "final_norm": ("final_input", "final_norm"),
    "attn.q_norm": ("attn.q", "query_norm"),
    "attn.k_norm": ("attn.k", "key_norm"),
}


def in_any_stage(evidence: Evidence) -> Mistakes:
    expected = evidence.expected
    yield "The output is zero, as if it had never been written.", torch.zeros_like(expected)
    got, rows = evidence.wrong_rows
    gain = float(((got * rows).sum(1) / rows.square().sum(1)).median())
    if abs(gain) > 1e-3:
        yield f"The output is {gain:.4g} times what it should be: a wrong scale factor.", gain * expected
    if evidence.stage.endswith("gate_up"):
        yield "The gate and up projections are swapped.", expected.roll(expected.shape[-1] // 2, -1)
    if evidence.stage.endswith(".act") and (source := evidence.stage[:3] + ".gate_up") in evidence.known:
        gate, up = evidence.known[source].chunk(2, -1)
        yield "SwiGLU has gate and up swapped.", functional.silu(up) * gate
        yield "The activation is GELU, not SiLU.", functional.gelu(gate) * up
    if evidence.stage == EXPERT_WEIGHTS and {ROUTER_LOGITS, EXPERT_IDS} <= evidence.known.keys():
        shares = evidence.known[ROUTER_LOGITS].softmax(1).gather(1, evidence.known[EXPERT_IDS].long())
        yield "The top-k weights are not renormalised to sum to 1.", shares
        yield "The top-k weights are renormalised, unlike this model's.", shares / shares.sum(1, keepdim=True)


def in_norms(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if evidence.stage not in NORMS:
        return
    (source, role), bias = NORMS[evidence.stage], torch.zeros(1)
    if piece := evidence.pieces(stored).vectors.get(f"{role}_bias"):
        bias = stored.shards.read(piece).float()
        yield from evidence.miscounted(bias, f"The norm's bias {piece.name}")
    right, expected = stored.config.norm_epsilon, evidence.expected - bias
    power = evidence.known[source].square().mean(-1, keepdim=True)
    gains = ((evidence.got - bias) * expected).sum(-1, keepdim=True) / expected.square().sum(-1, keepdim=True)
    used = float(((power + right) / gains.square() - power).median())
    if used > -right:
        output = expected * ((power + right) / (power + used)).sqrt() + bias
        yield f"The norm's epsilon is about {max(used, 0):.1e}, not {right:g}.", output


def in_rope(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if not evidence.stage.endswith("_rope"):
        return
    name, workload = evidence.stage.removesuffix("_rope"), evidence.workload
    x = evidence.known.get(f"{name}_norm", evidence.known[name])  # [tokens, heads, head_size]
    rope = stored.config.rope_for(len(workload.prompt))

    def turned(first: Tensor, second: Tensor, positions: list[int], sign: int = 1) -> list[Tensor]:
        cos, sin = torch.from_numpy(rope.cos_sin(positions))[:, :, None]
        return [first * cos - sign * second * sin, second * cos + sign * first * sin]

    (first, second), positions = x.chunk(2, -1), workload.positions
    paired = torch.stack(turned(x[..., ::2], x[..., 1::2], positions), -1).flatten(-2)
    yield "RoPE pairs neighbouring channels (interleaved), but this model pairs the two halves.", paired
    yield "RoPE is not applied.", x
    yield "RoPE turns the wrong way.", torch.cat(turned(first, second, positions, -1), -1)
    yield "RoPE counts positions from 1.", torch.cat(turned(first, second, [p + 1 for p in positions]), -1)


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
        yield (
            "The tree mask leaks: a draft token sees earlier branches, as under a causal mask.",
            attend(leaky),
        )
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
    known, steps = evidence.known, evidence.workload.steps.values()

    def by_step(compute: Callable[[slice, Tensor], Tensor]) -> Tensor:
        return torch.cat([compute(rows, known[EXPERT_IDS][rows]) for rows in steps])

    def sorted_rows(stage: str, rows: slice, ids: Tensor) -> Tensor:
        return known[stage][rows].flatten(0, 1)[routing.expanded_order(ids)]

    if evidence.stage == "moe.out":
        for reading in routing.readings(known[EXPERT_IDS]):

            def finalize(rows: slice, ids: Tensor, reading: str = reading) -> Tensor:
                index = routing.readings(routing.expanded_rows(ids))[reading]
                gathered = sorted_rows("moe.down", rows, ids)[index]
                return routing.manual_finalize(gathered, known[EXPERT_WEIGHTS][rows])

            if reading != routing.INTERFACE_READING:
                yield f"Finalize reads the row index as {reading}, not as it is written.", by_step(finalize)
        yield "Finalize does not weight the experts.", known[EXPERT_ROWS[-1]].sum(1)
    if evidence.stage in PRODUCTS and evidence.stage in EXPERT_ROWS:
        source, role, _ = PRODUCTS[evidence.stage]
        experts = ExpertsOnDisk(stored.shards, evidence.pieces(stored).experts[role])

        def up_to_each_count(rows: slice, ids: Tensor) -> Tensor:
            x, start = sorted_rows(source, rows, ids), 0
            out = x.new_zeros(len(x), evidence.got.shape[-1])
            for expert, end in enumerate(routing.expert_counts(ids, len(experts)).tolist()):
                if end > start:
                    out[start:end] = plain_product(x[start:end], experts.read(expert))
                start = end
            return out[routing.expanded_rows(ids)]

        yield "The grouped product reads the counts as running sums.", by_step(up_to_each_count)


def in_each_channel(evidence: Evidence) -> Mistakes:
    """A factor for each channel fits many mistakes, and any few rows, so this is the last resort."""
    got, expected = evidence.wrong_rows
    if evidence.stage in PRODUCTS and len(got) >= 4:
        gains = ((got * expected).sum(0) / expected.square().sum(0)).nan_to_num(1)
        output = evidence.expected.reshape(-1, len(gains)) * gains
        yield (
            "Each output channel is off by a factor of its own: check the weights' scales.",
            output.view_as(evidence.got),
        )


WITH_THE_MODEL = (in_norms, in_rope, in_attention, in_products, in_experts)
