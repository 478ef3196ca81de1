"""What a quantised model loses against its float one, a layer at a time, both in plain float32 on the host.

Smoothing rescales the norms' outputs, the values and the up projection. It leaves the stream, the branches
that join it and the logits as they were, so only those are compared.
"""

import dataclasses
import math
import os

import torch

from ascend_llm.checkpoint.formats.modelslim import Int8Piece
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import TINY, logit_agreement, norm, relative_l2, row_errors, typical
from ascend_llm.compare.progress import with_progress
from ascend_llm.compare.report.results import BlockLoss, HeadLoss, LayerLoss, Loss, Relation
from ascend_llm.compare.run.references import at_hand, embedding_of, input_of
from ascend_llm.compare.run.runner import Runner, Stream
from ascend_llm.compare.run.tested import Subject
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EXPERT_IDS, HEAD, Sizes, Taps
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.pieces import Pieces
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.weights import StoredExperts

SAMPLED_ROWS = 64
STORAGE_ERROR = 1e-2  # more than a change between 16-bit dtypes gives
UNLIKE = 0.7  # unrelated vectors of one size are 1.41 apart
PROJECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "attention": {"qkv": ("q", "k", "v"), "output": ("o",)},
    "feed_forward": {"router": ("router",), "gate_up": ("gate", "up"), "down": ("down",)},
    "head": {"head": ("head",)},
}
RELATIONS = {
    "altered": "The embeddings differ by {:.1%}, and quantisation leaves them alone. The float model is "
    "another version, such as a fine-tune, and that difference counts as loss here.",
    "rotated": "The quantised model's stream is rotated, as by QuaRot, so its layers cannot be compared with "
    "the float model's. The logits can.",
    "unrelated": "The embeddings are unrelated, so the quantised model was not made from this float one, and "
    "no layers are ranked.",
}


@dataclasses.dataclass(frozen=True)
class Original:
    name: str
    stored: StoredModel


def open_original(model: str | os.PathLike[str], subject: Subject) -> Original:
    """Fetches and checks the shards that `measure` needs."""
    if not subject.is_quantized:
        raise InvalidInputError(
            f"{subject.name} is not quantised, so it has no loss to rank. Give the W8A8 model first, and the "
            "one that it was made from as --float."
        )
    stored = StoredModel(ModelSource.find(model))
    if stored.description:
        raise InvalidInputError(f"--float needs a float model, and {model} is quantised.")
    if differences := Sizes.of(stored.config).differences(subject.sizes):
        raise InvalidInputError(
            f"{model} has other shapes than {subject.name} ({differences:.200}). Give the float model that "
            "it was made from."
        )
    stored.check(None if subject.layer is None else [subject.layer])
    return Original(os.fspath(model), stored)


def measure(subject: Subject, original: Original, tokens: tuple[int, ...]) -> Loss:
    workload, models = Workload(tokens), (subject.stored, original.stored)
    relation, distance = _relation(*models)
    notes = [RELATIONS[relation].format(distance)] if relation in RELATIONS else []
    if settings := _other_settings(*models):
        notes.append(f"The two configs differ in {', '.join(settings)}, which counts as loss here.")
    is_comparable, is_whole = relation in ("same", "altered"), subject.layer is None
    quantized, exact = (Stream(Runner.widening(stored, workload)) for stored in models)
    layers, head, logits = [], None, None
    if subject.layer is not None and is_comparable:
        exact.hidden = Hidden(input_of(subject.layer, original.stored, workload, notes))
    for part in with_progress(subject.parts if is_whole or is_comparable else [], "Measuring the loss"):
        quantized.runner.load(part)
        exact.runner.load(part)
        entering, wanted = exact.hidden, exact.advance()
        own = quantized.advance() if is_whole else None
        if part.layer is not None and is_comparable:
            layers.append(_of_layer(quantized.runner, entering, wanted, own))
        elif part == HEAD and own:
            logits = logit_agreement(own["logits"], wanted["logits"])
            if is_comparable:
                kinds = _kinds(subject.stored, subject.stored.layout.ends(), "head") or {"head": "float"}
                head = HeadLoss(
                    kinds, logit_agreement(quantized.runner.run(entering)["logits"], wanted["logits"])
                )
    if layers and all(block.isolated > UNLIKE for layer in layers for block in layer.blocks):
        relation = "unrelated"
        notes.append(
            "All blocks' outputs are unlike the float model's, which int8 hardly explains. The stream may "
            "be rotated, as by QuaRot, the export broken, or the float model another one."
        )
    layers.sort(key=lambda layer: -math.inf if math.isnan(layer.isolated) else -layer.isolated)
    return Loss(original.name, len(tokens), relation, notes, layers, head, logits)


def _of_layer(runner: Runner, entering: Hidden | None, wanted: Taps, own: Taps | None) -> LayerLoss:
    """own: the quantised model's taps on its own stream."""
    stored, index, is_moe = runner.stored, runner.part.layer, EXPERT_IDS in wanted
    assert index is not None
    # A near-tie in the routing changes a token far more than int8 does, and would rank layers by chance.
    replay = {EXPERT_IDS: wanted[EXPERT_IDS]} if is_moe else {}
    whole, apart = (
        runner.run(entering, replay),
        runner.run(entering, replay | {"ffn_input": wanted["ffn_input"]}),
    )
    pieces = stored.layout.layer(index)

    def error(taps: Taps, stage: str) -> float:
        return typical(row_errors(stage, taps[stage], wanted[stage]))

    def block(name: str, branch: str, stream: str) -> BlockLoss:
        added = stored.config.residual_scale * norm(apart[branch] - wanted[branch], 1)
        return BlockLoss(
            name,
            _kinds(stored, pieces, name),
            isolated=error(apart, branch),
            of_stream=typical(added / (norm(wanted[stream], 1) + TINY)),
            accumulated=error(own, branch) if own else None,
        )

    errors = row_errors("output", whole["output"], wanted["output"])
    return LayerLoss(
        index,
        isolated=typical(errors),
        worst_token=int(errors.argmax()),
        worst_error=float(errors.max()),
        accumulated=error(own, "output") if own else None,
        rerouted=int(routing.differs(own[EXPERT_IDS], wanted[EXPERT_IDS]).sum()) if own and is_moe else None,
        blocks=[
            block("attention", "attn.out", "ffn_input"),
            block("feed_forward", "moe.out" if is_moe else "mlp.out", "output"),
        ],
    )


def _kinds(stored: StoredModel, pieces: Pieces, block: str) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for role, names in PROJECTIONS[block].items():
        if stack := pieces.experts.get(role):
            is_widened = StoredExperts(stored.shards, stack).is_widened
            kinds |= dict.fromkeys(names, "widened" if is_widened else _kind(stack[0][0]))
        elif matrix := pieces.matrices.get(role):
            kinds |= dict(zip(names, map(_kind, matrix.parts), strict=True))
    return kinds


def _kind(piece: Piece) -> str:
    return ("static" if piece.static else "dynamic") if isinstance(piece, Int8Piece) else "float"


def _relation(quantized: StoredModel, original: StoredModel) -> tuple[Relation, float]:
    """From some rows of the embeddings, with their distance. A rotation keeps the rows' inner products."""
    if not all(at_hand(stored.shards, [embedding_of(stored)]) for stored in (quantized, original)):
        return "same", 0.0  # unless the layer's outputs say otherwise
    rows = torch.linspace(0, original.config.vocab_size - 1, SAMPLED_ROWS).long().unique()
    own, other = (stored.shards.read(embedding_of(stored))[rows].float() for stored in (quantized, original))
    if (distance := relative_l2(own, other)) <= STORAGE_ERROR:
        return "same", distance
    if relative_l2(own @ own.T, other @ other.T) <= STORAGE_ERROR:
        return "rotated", distance
    return "altered" if distance < UNLIKE else "unrelated", distance


def _other_settings(quantized: StoredModel, original: StoredModel) -> list[str]:
    """Exporters untie the head and add biases, which changes no result."""
    own, other = quantized.config, original.config
    names = ("norm_epsilon", "attention_scale", "embedding_scale", "residual_scale", "logits_divisor", "moe")
    found = [name for name in names if getattr(own, name) != getattr(other, name)]
    return found if (own.rope.cos_sin([1]) == other.rope.cos_sin([1])).all() else [*found, "RoPE"]
