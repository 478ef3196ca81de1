"""Runs the calibration text through one float layer, and measures what int8 would do to each group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_llm.backends.quantized import Int8Weight
from ascend_llm.errors import CheckpointError
from ascend_llm.models.decoder import Ends, Layer
from ascend_llm.models.stored import StoredModel
from ascend_llm.quantize.batches import Batch
from ascend_llm.quantize.projections import HEAD, NORM_BEFORE, Group, head_group, layer_groups, to_int8
from ascend_llm.quantize.smoothing import Loudness, Smoothing, Source, choose_smoothing, relative_error

Taps = dict[str, Tensor]
KEPT_TAPS = {"attn_norm", "attn.context", "attn.out", "ffn_norm", "mlp.act", "moe.act", "moe.counts"}


@dataclass(frozen=True)
class Finding:
    name: str
    weights: int
    weights_read: float  # by one token
    smoothing: Smoothing
    error: float  # squared, that this group alone adds to the residual stream, as a share of the stream


def survey_layer(stored: StoredModel, index: int, layer: Layer, batches: list[Batch]) -> list[Finding]:
    """Advances the batches. Loudness comes from all but the first, and choices are tried on the first."""
    groups, config = layer_groups(stored, index), stored.config
    trial = _Trial(stored, layer, batches[0], _advance(stored, layer, batches[0]))
    inputs = _inputs(trial.taps)
    loudness = {role: Loudness(len(rows), rows[0].shape[1]) for role, rows in inputs.items()}
    for batch in batches[1:]:
        for role, rows in _inputs(_advance(stored, layer, batch)).items():
            for expert, own in enumerate(rows):
                loudness[role].add(expert, own)

    norms = stored.layout.layer(index).vectors
    sources = {role: Source(stored.shards.read(norms[NORM_BEFORE[role]])) for role in ("qkv", "gate_up")}
    sources |= {"output": Source(heads=(config.num_kv_heads, config.head_size)), "down": Source()}
    findings = []
    for role, group in groups.items():
        smoothing = choose_smoothing(stored.shards, group, loudness[role], inputs[role], sources[role])
        error = trial.error(group, smoothing)
        findings.append(
            Finding(group.name, group.weights, group.weights * group.share_read, smoothing, error)
        )
    return findings


def smooth_head(stored: StoredModel, ends: Ends, batches: list[Batch]) -> Smoothing:
    inputs: list[Tensor] = []
    for batch in batches:
        batch.logits(ends, lambda name, x: inputs.append(x.clone()) if name == "final_norm" else None)
    loudness = Loudness(1, stored.config.hidden_size)
    for rows in inputs[1:]:
        loudness.add(0, rows)
    norm = stored.shards.read(stored.layout.ends().vectors[NORM_BEFORE[HEAD]])
    return choose_smoothing(stored.shards, head_group(stored), loudness, inputs[:1], Source(norm))


def _advance(stored: StoredModel, layer: Layer, batch: Batch) -> Taps:
    taps = {}

    def keep(name: str, tensor: Tensor) -> None:
        if (stage := name.removeprefix(layer.prefix)) in KEPT_TAPS:
            taps[stage] = tensor.clone()

    batch.advance(layer, keep)
    if not all(part is None or part.sum().isfinite() for part in batch.hidden):
        raise CheckpointError(
            f"{stored.source.hub_name or stored.source.folder} gives numbers that are not finite in "
            f"{layer.prefix[:-1]}, before any quantising. Download it again."
        )
    return taps


def _inputs(taps: Taps) -> dict[str, list[Tensor]]:
    """By role: [tokens, in] for each expert, or one entry if all have the same input."""
    is_moe = "moe.counts" in taps
    return {
        "qkv": [taps["attn_norm"]],
        "output": [taps["attn.context"].flatten(1)],
        "gate_up": [taps["ffn_norm"]],
        "down": list(taps["moe.act"].split(taps["moe.counts"].tolist())) if is_moe else [taps["mlp.act"]],
    }


@dataclass(frozen=True)
class _Trial:
    """Repeats one branch of a float layer with a single group in int8. The routing stays as it was."""

    stored: StoredModel
    layer: Layer
    batch: Batch
    taps: Taps

    def error(self, group: Group, smoothing: Smoothing) -> float:
        weights, role, (stream, branch) = self.layer.weights, group.role, self.batch.hidden
        assert branch is not None
        original, weights[role] = weights[role], self._load(group, smoothing)
        try:
            if role in ("qkv", "output"):
                result, exact = self._attend(role, smoothing.of(0)), self.taps["attn.out"]
            else:
                result, exact = self._feed_forward(role, smoothing.divisors), branch
        finally:
            weights[role] = original
        scale = self.stored.config.residual_scale
        return scale**2 * relative_error(result, exact, stream + scale * branch)

    def _load(self, group: Group, smoothing: Smoothing) -> object:
        shards, backend = self.stored.shards, self.layer.backend

        def parts(expert: int) -> list[Int8Weight]:
            divisors = smoothing.of(expert)
            return [to_int8(part.read(shards).mul_(divisors), part.module) for part in group.stack[expert]]

        if "moe.counts" in self.taps and group.role in ("gate_up", "down"):
            return backend.load_experts(len(group.stack), map(parts, range(len(group.stack))))
        biases = [shards.read(part.bias).float() for part in group.stack[0] if part.bias]
        return backend.load_matrix(parts(0), torch.cat(biases) if biases else None)

    def _attend(self, role: str, divisors: Tensor) -> Tensor:
        def tap(name: str, x: Tensor) -> Tensor:
            return x / divisors.view(x.shape[1:]) if (role, name) == ("output", "attn.context") else x

        x = self.taps["attn_norm"] / divisors if role == "qkv" else self.taps["attn_norm"]
        return self.layer.mix(x, self.batch.prepared, self.batch.new_cache(self.layer), tap)

    def _feed_forward(self, role: str, divisors: Tensor) -> Tensor:
        x, counts = self.taps["ffn_norm"], self.taps.get("moe.counts")
        divided = ("moe.expanded_x",) if role == "gate_up" else ("mlp.act", "moe.act")
        if counts is None and role == "gate_up":
            x = x / divisors
        elif counts is not None and role == "down":
            divisors = divisors.repeat_interleave(counts, 0)
        return self.layer.feed_forward(x, lambda name, rows: rows / divisors if name in divided else rows)
